"""Pictures of training. Each function draws on a matplotlib Axes, or a new one, and returns it.

matplotlib, which the `plot` extra installs, is imported by the first call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_mlp import extras
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.data import as_numbers, require_aligned, require_finite
from tinygrad_mlp.nn.layers import Sequential
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.activations import sigmoid
from tinygrad_mlp.ops.softmax import softmax
from tinygrad_mlp.train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["curves", "decision_boundary", "gradient_sizes"]

_MARKERS = "os^Dv<>"  # so that classes differ in print, and to the colour-blind


def curves(history: History, metric: str = "loss", *, ax: Axes | None = None) -> Axes:
    """The loss, or a metric that `fit` tracked, by epoch: on training and on validation data.

    A dotted line marks the best epoch, if there was one. A loss that spans more than a factor
    of 20 gets a logarithmic scale, which `ax.set_yscale("linear")` undoes.

    >>> history = tg.fit(tg.MLP([4, 8, 3]), *tg.datasets.iris(), epochs=3, validation_fraction=0.2)
    >>> tg.plot.curves(history).get_ylabel()
    'loss'
    """
    if not isinstance(history, History):
        raise TypeError(
            "curves takes the History that fit returns, or an estimator's history_, "
            f"not a {type(history).__name__}."
        )
    metric = metric.removeprefix("val_")
    keys = {"training": metric, "validation": f"val_{metric}"}
    lines = {label: history.curves[key] for label, key in keys.items() if history.curves.get(key)}
    if not lines:
        tracked = [name for name, values in history.curves.items() if values]
        raise ValueError(
            f"This history has no {metric!r}, only {tracked}. "
            "Train for at least one epoch, and name the metric in fit(..., metrics=[...])."
        )
    ax = _axes(ax)
    for label, values in lines.items():
        ax.plot(range(1, len(values) + 1), values, "-" if len(values) > 1 else "o", label=label)
    if history.best_epoch is not None:
        best = history.best_epoch + 1
        ax.axvline(best, color="0.4", linestyle=":", label=f"best epoch, {best}")
    drawn = np.concatenate(list(lines.values()))
    if metric == "loss" and 0 < 20 * drawn.min() < drawn.max():
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel=metric)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(alpha=0.3)
    ax.legend()
    return ax


def decision_boundary(
    model: Any,
    x: Any,
    y: Any,
    *,
    features: Sequence[int] | None = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """The samples, over the regions that `model` gives to each class: paler where it is unsure.

    `model` is a Module, or a scikit-learn classifier or Pipeline with `predict_proba`. If `x`
    has more than two columns, `features` numbers the two to draw; the picture is then a slice,
    with the others held at their medians.

    >>> x, y = tg.datasets.iris()
    >>> tg.plot.decision_boundary(tg.MLP([4, 8, 3]), x, y, features=(2, 3)).get_xlabel()
    'feature 2'
    """
    require_aligned(x=x, y=y)
    table, labels = as_numbers(x, "x"), np.asarray(y)
    if table.ndim != 2 or len(table) == 0 or labels.shape not in [(len(table),), (len(table), 1)]:
        raise ValueError(
            "x must be a table with at least one row, and y must have one label for each row; "
            f"their shapes are {table.shape} and {labels.shape}."
        )
    require_finite(table, "x")
    pair = _two_features(features, table.shape[1])
    if resolution < 2:
        raise ValueError(f"resolution must be at least 2 points per side, not {resolution}.")
    points, labels = table[:, pair].astype(np.float64), labels.ravel()

    across, up = (_span(values, resolution) for values in points.T)
    line = np.tile(np.median(table, axis=0).astype(np.float64), (resolution, 1))

    def chances_along(height: float) -> Array:  # a line at a time, since x may be very wide
        line[:, pair[0]], line[:, pair[1]] = across, height
        return _chances(model, line, like=x)

    chances = np.stack([chances_along(height) for height in up])
    classes = getattr(model, "classes_", np.arange(chances.shape[-1]))
    if unknown := set(labels.tolist()) - set(classes.tolist()):
        raise ValueError(
            f"y has the label {unknown.pop()!r}, but the model's classes are "
            f"{classes.tolist()}. Pass the labels in the form that the model was trained on."
        )

    ax = _axes(ax)
    colours = _colours(len(classes))
    _draw_regions(ax, across, up, chances, colours)
    for k, label in enumerate(classes):
        members, marker = points[labels == label], _MARKERS[k % len(_MARKERS)]
        ax.scatter(
            members[:, 0], members[:, 1], s=22, color=colours[k], marker=marker,
            edgecolors="white", linewidths=0.5, label=str(label), zorder=3,
        )  # fmt: skip
    names = getattr(x, "columns", [f"feature {k}" for k in range(table.shape[1])])
    ax.set(xlabel=names[pair[0]], ylabel=names[pair[1]])
    ax.legend(title="class", ncols=1 + len(classes) // 7)
    return ax


def gradient_sizes(model: Module, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The root mean square of each layer's gradient, as the last `backward` left it.

    A line that falls towards the inputs, on the left, shows vanishing gradients. A gradient
    that is zero or not finite has no place on the logarithmic scale, and is written as text.
    To compare models, draw each on the same `ax` with a `label`.

    >>> model, (x, y) = tg.MLP([4, 8, 8, 3]), tg.datasets.iris()
    >>> tg.softmax_cross_entropy(model(x), y).backward()
    >>> [tick.get_text() for tick in tg.plot.gradient_sizes(model).get_xticklabels()]
    ['0', '1', '2']
    """
    layers: dict[str, list[Array]] = {}
    for name, weight in model.named_parameters().items():
        layer = name.removesuffix(".weight").removesuffix(".bias").replace("layers.", "")
        grads = layers.setdefault(layer, [])  # a frozen layer keeps its place, so models line up
        if weight.requires_grad and weight.grad is not None:
            grads.append(weight.grad.ravel())
    has_gradient = np.array([bool(grads) for grads in layers.values()])
    if not has_gradient.any():
        raise ValueError("No weight has a gradient. Call loss(model(x), y).backward() first.")
    sizes = np.array([_root_mean_square(grads) if grads else np.nan for grads in layers.values()])
    drawable = np.isfinite(sizes) & (sizes > 0)

    ax = _axes(ax)
    ax.set(xlabel="layer", ylabel="gradient (root mean square)", yscale="log")
    (line,) = ax.plot(np.where(drawable, sizes, np.nan), "o-", markersize=4, label=label)
    for place in np.flatnonzero(has_gradient & ~drawable).tolist():
        ax.text(
            place, 0.02 if sizes[place] == 0 else 0.94, f"{sizes[place]:g}", ha="center",
            color=line.get_color(), transform=ax.get_xaxis_transform(),
        )  # fmt: skip
    if len(layers) >= max(len(drawn.get_xydata()) for drawn in ax.lines):  # type: ignore[arg-type]
        _name_ticks(ax, list(layers))
    ax.grid(alpha=0.3)
    if label is not None:
        ax.legend()
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    extras.require("matplotlib", "Plotting")
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained").add_subplot()


def _two_features(features: Sequence[int] | None, width: int) -> list[int]:
    pair = list(range(width) if features is None else features)
    if len(pair) != 2 or pair[0] == pair[1] or not all(k in range(width) for k in pair):
        raise ValueError(
            f"A boundary is drawn over two different columns, and x has {width}. "
            f"Choose them by number, as in features=(0, 1); got {features}."
        )
    return pair


def _span(values: Array, count: int) -> Array:
    margin = 0.1 * np.ptp(values) or 0.5
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _chances(model: Any, rows: Array, like: Any) -> Array:
    """Each class's probability for each row."""
    # A model that was fitted to a DataFrame finds its columns by name.
    named = type(like)(rows, columns=like.columns) if hasattr(like, "iloc") else rows
    if not isinstance(model, Module):
        return np.asarray(model.predict_proba(named))
    outputs = model.predict_raw(named).reshape(len(rows), -1)
    last: Any = model
    while isinstance(last, Sequential) and len(last):
        last = last[-1]
    is_squashed = getattr(last, "activation", last) in (sigmoid, softmax)
    is_lone = outputs.shape[1] == 1
    if is_lone and (is_squashed or model.data_schema.estimates_targets):
        yes = np.clip(outputs, 0, 1)
        return np.column_stack([1 - yes, yes])
    if is_lone:  # a yes-or-no logit is the lead of "yes" over "no"
        outputs = np.column_stack([np.zeros_like(outputs), outputs])
    return outputs if is_squashed else np.asarray(softmax(outputs))


def _colours(count: int) -> Array:
    from matplotlib import colormaps

    palette = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count)
    return palette(np.arange(count))[:, :3]


def _draw_regions(ax: Axes, across: Array, up: Array, chances: Array, colours: Array) -> None:
    winner = chances.argmax(axis=-1)
    second, first = np.moveaxis(np.sort(chances)[..., -2:], -1, 0)
    opacity = 0.05 + 0.3 * (first - second)
    ax.imshow(
        np.dstack([colours[winner], opacity]), extent=(across[0], across[-1], up[0], up[-1]),
        origin="lower", aspect="auto", interpolation="bilinear",
    )  # fmt: skip
    # A class's border is where its lead over the best of the others is zero. Tracing that gives
    # a smooth line, where tracing the winners would give the grid's staircase.
    for k in np.unique(winner):
        lead = chances[..., k] - np.where(winner == k, second, first)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, levels=[0], colors="0.25", linewidths=0.8)


def _root_mean_square(grads: list[Array]) -> float:
    """With `hypot`, since the gradients worth looking at are those whose squares overflow."""
    values = np.concatenate(grads)
    return float(np.hypot.reduce(values / np.sqrt(values.size), dtype=np.float64, initial=0))


def _name_ticks(ax: Axes, names: list[str]) -> None:
    every = 1 + (len(names) - 1) // 16
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 3 else {}
    ax.set_xticks(range(0, len(names), every), names[::every], **slanted)
    ax.set_xlim(-0.5, len(names) - 0.5)

"""What `fit` learned about the data: the names of its columns, and what its targets stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.nn.data import as_numbers, as_table, blocks, is_sparse
from tinygrad_mlp.nn.losses import huber, mae, mse, sigmoid_cross_entropy, softmax_cross_entropy
from tinygrad_mlp.nn.tuples import lone_or_tuple, named

if TYPE_CHECKING:
    from tinygrad_mlp.nn.module import Module

Names: TypeAlias = tuple[Any, ...] | None  # None for data that had none, such as an array

# For each kind of target, what to do about `predict` if it has no class to choose.
TARGET_KINDS = {
    "classes": None,
    "values": "real-valued targets. Use model.predict_raw(x) for its outputs",
    "labels": "rows of yes-or-no labels. Use model.predict_raw(x) for its outputs: if they are "
    "logits, above 0 means yes, and tg.sigmoid gives the probabilities",
    "mixed": "several targets that are not all classes. Use model.predict_raw(x) for its outputs",
}
_DISTANCES = (mse, mae, huber)


@dataclass(frozen=True)
class Schema:
    """A model's `data_schema`. Before any `fit`, columns go by position and outputs are classes."""

    x_columns: Names = None
    y_columns: Names = None
    targets: str = "classes"
    estimates_targets: bool = False  # the outputs are in the targets' own units, and not logits
    more_x_columns: tuple[Names, ...] = ()  # of each further input, if there are several
    more_y_columns: tuple[Names, ...] = ()

    @property
    def has_input_names(self) -> bool:
        return self.x_columns is not None or any(self.more_x_columns)

    def with_names_of(self, inputs: Sequence[Any], targets: Sequence[Any]) -> Schema:
        """Known names keep their order, unless a target has all new ones: that is a new task."""
        x_pairs = zip_longest([self.x_columns, *self.more_x_columns], map(_columns, inputs))
        y_pairs = zip_longest([self.y_columns, *self.more_y_columns], map(_columns, targets))
        x = tuple(old or new for old, new in x_pairs)
        y = tuple(new if new and set(new).isdisjoint(old or ()) else old for old, new in y_pairs)
        more = {"more_x_columns": x[1:], "more_y_columns": y[1 : len(targets)]}
        return replace(self, x_columns=x[0], y_columns=y[0], **more)  # type: ignore[arg-type]

    def record(self) -> dict[str, Any]:
        """For a file. What only several inputs or targets need is left out without them."""
        return {name: value for name, value in asdict(self).items() if value != ()}

    def match_inputs(self, inputs: Sequence[Any], role: str = "x") -> list[Any]:
        """Each with the columns that were fitted, in their order. A Series is one row."""
        wanted = [self.x_columns, *self.more_x_columns, *[None] * len(inputs)]
        return [
            x if names is None else _select(x, _columns(x, or_index=True), names, name)
            for (name, x), names in zip(named(role, inputs).items(), wanted, strict=False)
        ]

    def match_targets(self, targets: Sequence[Any], role: str = "y") -> list[Any]:
        """Each with the columns that were fitted, in their order. A lone one may have any name."""
        wanted, matched = [self.y_columns, *self.more_y_columns, *[None] * len(targets)], []
        for (name, y), names in zip(named(role, targets).items(), wanted, strict=False):
            given = _columns(y)
            is_lone = len(given or ()) == len(names or ()) == 1
            matched.append(y if is_lone else _select(y, given, names, name))
        return matched

    def require_classes(self, outputs: int) -> None:
        remedy = TARGET_KINDS[self.targets]
        if outputs not in (1, 1 + len(self.more_y_columns)):
            remedy = f"no classes for some of its {outputs} outputs. Use model.predict_raw(x)"
        if remedy:
            raise ValueError(
                f"There are no classes to choose among: the model was fitted to {remedy}."
            )


def schema_after_fit(
    model: Module, inputs: Sequence[Any], targets: Sequence[Any], loss: Callable[..., Any]
) -> Schema:
    """What `model` knows once it is fitted to this data."""
    names = model.data_schema.with_names_of(inputs, targets)

    def output_ndim(position: int) -> int:
        rows = [(as_table(x, "x") if is_sparse(x) else getattr(x, "iloc", x))[:1] for x in inputs]
        outputs = leaves(model.predict_raw(lone_or_tuple(rows)))
        return int(outputs[position if position < len(outputs) else 0].ndim)

    loss = getattr(loss, "func", loss)  # inside a partial
    kinds = [
        _kind_of_targets(y, loss, partial(output_ndim, position))
        for position, y in enumerate(names.match_targets(targets))
    ]
    kind = kinds[0] if len(kinds) == 1 or set(kinds) == {"classes"} else "mixed"
    return replace(names, targets=kind, estimates_targets=loss in _DISTANCES)


def plain_name(name: Any) -> Any:
    """A column's name in a form that JSON keeps: text, a whole number, or a tuple of those."""
    if isinstance(name, tuple | list):
        return tuple(map(plain_name, name))
    is_whole = isinstance(name, int | float | np.integer) and float(name).is_integer()
    return int(name) if is_whole else str(name)


def _columns(data: Any, or_index: bool = False) -> Names:
    """The names in a table of Arrow, pandas or Polars."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(data), attribute):
            return tuple(map(plain_name, getattr(data, attribute)))
    return tuple(map(plain_name, data.index)) if or_index and hasattr(data, "iloc") else None


def _select(data: Any, given: Names, wanted: Names, role: str) -> Any:
    if given is None or wanted is None or given == wanted:
        return data
    if _is_unnamed(given, wanted) or _is_unnamed(wanted, given):
        return data
    counts, needed = Counter(given), Counter(wanted)
    by_position = f"or pass {role.split()[-1]}.to_numpy() to take the columns by position"
    if missing := [name for name in needed if name not in counts]:
        raise ValueError(
            f"{role} lacks {len(missing)} of the columns that the model was fitted to: "
            f"{missing[:10]}. Add or rename them, {by_position}."
        )
    if repeated := [name for name in needed if max(counts[name], needed[name]) > 1]:
        raise ValueError(
            f"The columns of {role} are not as they were in fit, and the names {repeated[:10]} "
            f"stand for several each. Give every column its own name, {by_position}."
        )
    if not hasattr(data, "iloc"):
        return data.select(list(wanted))
    position = {name: k for k, name in enumerate(given)}
    return data.take([position[name] for name in wanted], axis=data.ndim - 1)


def _is_unnamed(names: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    """pandas numbers the columns that it has no names for. Beside real names, they are an array."""
    return names == tuple(range(len(others))) and not any(isinstance(n, int) for n in others)


def _kind_of_targets(y: Any, loss: Any, output_ndim: Callable[[], int]) -> str:
    if loss is softmax_cross_entropy:
        return "classes"
    y = as_numbers(y, "y")
    if y.size == 0:
        return "classes"
    has_rows = y.ndim > 1 and y.shape[-1] > 1
    low, high = y.min(), y.max()

    def everywhere(test: Callable[[Array], Any]) -> bool:
        return all(np.all(test(y[block])) for block in blocks(y))

    two_valued = everywhere(lambda rows: (rows == low) | (rows == high))
    if has_rows and two_valued and everywhere(lambda rows: (rows == high).sum(axis=-1) == 1):
        return "classes"  # one-hot, whether as 0 and 1, -1 and 1, or smoothed
    if loss is sigmoid_cross_entropy:
        return "labels"
    if loss not in _DISTANCES and low >= 0:  # the user's own loss: the targets must tell
        if has_rows and everywhere(lambda rows: abs(rows.sum(axis=-1) - 1) < 1e-3):
            return "classes"  # probabilities
        is_whole = everywhere(lambda rows: rows == np.floor(rows, dtype=np.float64))
        if is_whole and (not has_rows or output_ndim() > y.ndim):
            return "classes"
    return "labels" if two_valued and (low, high) == (0, 1) else "values"

"""What `fit` learned about the data: the names of its columns, and what its targets stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.data import as_numbers, blocks
from tinygrad_mlp.nn.losses import huber, mae, mse, sigmoid_cross_entropy, softmax_cross_entropy

if TYPE_CHECKING:
    from tinygrad_mlp.nn.module import Module

Names: TypeAlias = tuple[Any, ...] | None  # None for data that had none, such as an array

# For each kind of target, what to do about `predict` if it has no class to choose.
TARGET_KINDS = {
    "classes": None,
    "values": "real-valued targets. Use model.predict_raw(x) for its outputs",
    "labels": "rows of yes-or-no labels. Use model.predict_raw(x) for its outputs: if they are "
    "logits, above 0 means yes, and tg.sigmoid gives the probabilities",
}
_DISTANCES = (mse, mae, huber)


@dataclass(frozen=True)
class Schema:
    """A model's `data_schema`. Before any `fit`, columns go by position and outputs are classes."""

    x_columns: Names = None
    y_columns: Names = None
    targets: str = "classes"
    estimates_targets: bool = False  # the outputs are in the targets' own units, and not logits

    def match_x(self, x: Any, role: str = "x") -> Any:
        """`x` with the columns that were fitted, in their order. A Series is one row."""
        return _select(x, _columns(x, or_index=True), self.x_columns, role)

    def match_y(self, y: Any, role: str = "y") -> Any:
        """`y` with the columns that were fitted, in their order. A lone one may have any name."""
        given = _columns(y)
        is_lone = len(given or ()) == len(self.y_columns or ()) == 1
        return y if is_lone else _select(y, given, self.y_columns, role)

    def require_classes(self) -> None:
        if remedy := TARGET_KINDS[self.targets]:
            raise ValueError(
                f"There are no classes to choose among: the model was fitted to {remedy}."
            )


def schema_after_fit(model: Module, x: Any, y: Any, loss: Callable[..., Any]) -> Schema:
    """What `model` knows once it is fitted to this data. Names that it knew keep their order."""
    known, y_columns = model.data_schema, _columns(y)
    is_new_task = y_columns is not None and set(y_columns).isdisjoint(known.y_columns or ())
    names = Schema(known.x_columns or _columns(x), y_columns if is_new_task else known.y_columns)

    def output_ndim() -> int:
        return model.predict_raw(getattr(x, "iloc", x)[:1]).ndim

    loss = getattr(loss, "func", loss)  # inside a partial
    kind = _kind_of_targets(names.match_y(y), loss, output_ndim)
    return Schema(names.x_columns, names.y_columns, kind, loss in _DISTANCES)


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

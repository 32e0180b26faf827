"""Padding, rolling, inserting and deleting: all of them pick elements out, or join them."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import NumpyLike, Value, as_value, implements, unsupported
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.indexing import take
from tinygrad_mlp.ops.shapes import along, flat_unless

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# The modes of np.pad, each with its option and that option's default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
    **{mode: {"stat_length": None} for mode in _STATISTICS},
    **{mode: {} for mode in ("edge", "wrap", "reflect", "symmetric")},
}


def _margin(a: Value, axis: int, side: int, width: int, mode: Any, option: Value) -> Value:
    """What `np.pad` puts before (side 0) or after (side 1) one axis."""
    length, shape = a.shape[axis], (*a.shape[:axis], width, *a.shape[axis + 1 :])
    if mode == "constant":
        return np.broadcast_to(as_value(option).astype(a.dtype), shape)
    if mode == "linear_ramp":
        ramp = np.linspace(option, take(a, -side, axis), width, False, dtype=a.dtype, axis=axis)
        return np.flip(ramp, axis) if side else ramp
    if mode in _STATISTICS:
        count = length if option is None else min(int(option), length)
        near = a[along(axis, slice(length - count, None) if side else slice(count))]
        level = _STATISTICS[mode](near, axis, keepdims=True)
        level = np.rint(level) if a.dtype.kind in "iu" else level
        return np.broadcast_to(level.astype(a.dtype), shape)
    places = np.pad(np.arange(length), width, mode)
    return take(a, places[-width:] if side else places[:width], axis)


@implements(np.pad)
def _pad(array: Value, pad_width: Any, mode: Any = "constant", **options: Any) -> Value:
    if mode not in _OPTIONS or options.keys() - _OPTIONS[mode]:
        raise unsupported(f"numpy.pad with mode={mode!r} and the options {list(options)}")
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(k, array.ndim): w for k, w in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(k, 0), 2) for k in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"The widths of pad must be whole numbers from 0 up, not {pad_width}.")
    option: Any = next(iter((_OPTIONS[mode] | options).values()), None)
    choices = np.broadcast_to(option, widths.shape)
    padded = array
    for axis, pair in enumerate(widths.tolist()):
        before, after = (
            [_margin(padded, axis, side, width, mode, choices[axis, side])] if width else []
            for side, width in enumerate(pair)
        )
        if before or after:
            padded = np.concatenate([*before, padded, *after], axis)
    return array.copy() if padded is array else padded


def _rolled(x: Value, shift: int, axis: int) -> Value:
    cut = -shift % max(x.shape[axis], 1)
    return np.concatenate([x[along(axis, slice(cut, None))], x[along(axis, slice(cut))]], axis)


roll: Op = op(
    "roll",
    _rolled,
    lambda grad, out, x, shift, axis: roll(grad, shift=-shift, axis=axis),
    spelling="np.roll",
)


@implements(np.roll)
def _roll(a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for steps, k in np.broadcast(shift, axis):
        a = roll(a, shift=int(steps), axis=normalize_axis_index(k, a.ndim))
    return a


@implements(np.append)
def _append(arr: Value, values: Value, axis: int | None = None) -> Value:
    return np.concatenate([arr, values], axis)


def _plain(positions: Any) -> Any:
    return np.asarray(positions) if isinstance(positions, NumpyLike) else positions


@implements(np.delete)
def _delete(arr: Value, obj: Any, axis: int | None = None) -> Value:
    arr, axis = flat_unless(axis, arr)
    return take(arr, np.delete(np.arange(arr.shape[axis]), _plain(obj)), axis)


@implements(np.insert)
def _insert(arr: Value, obj: Any, values: Value, axis: int | None = None) -> Value:
    """NumPy inserts the elements' numbers, and so tells us where each element goes."""
    arr, values = as_value(arr), as_value(values)
    old, new = np.split(np.arange(arr.size + values.size), [arr.size])
    places = np.insert(old.reshape(arr.shape), _plain(obj), new.reshape(values.shape), axis)
    return np.concatenate([arr, values.astype(arr.dtype)], None)[places]


def _on_or_below(m: Value, k: int) -> Value:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


implements(np.tril)(lambda m, k=0: np.where(_on_or_below(m, k), m, np.zeros((), m.dtype)))
implements(np.triu)(lambda m, k=0: np.where(_on_or_below(m, k - 1), np.zeros((), m.dtype), m))

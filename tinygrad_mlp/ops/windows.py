"""Sliding windows and convolution. Eagerly, neither makes a copy for each window."""

from functools import reduce
from operator import add, index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array, NumpyLike, Value, as_value, implements
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.indexing import Picked
from tinygrad_mlp.ops.shapes import along
from tinygrad_mlp.ops.views import ViewOp


def _runs(x: Value, axis: int, length: int) -> list[tuple[Any, ...]]:
    """The key of each run of `length` neighbours along `axis`."""
    return [along(axis, slice(k, k + length)) for k in range(x.shape[axis] - length + 1)]


# Element j of window i is x[i + j]. So the windows are runs of x, and so are their j-th elements;
# whichever are fewer get a Python loop.


def _windows(x: Value, axis: int, window_shape: int) -> Value:
    if not isinstance(x, NumpyLike):
        return sliding_window_view(x, window_shape, axis)
    count = x.shape[axis] - window_shape + 1
    runs = np.stack([x[key] for key in _runs(x, axis, max(window_shape, count))], -1)
    return runs if window_shape <= count else runs.swapaxes(axis, -1)


def _windows_rule(grad: Value, out: Value, x: Value, axis: int, window_shape: int) -> Value:
    runs = grad if window_shape <= grad.shape[axis] else grad.swapaxes(axis, -1)
    keys = _runs(x, axis, runs.shape[axis])
    return dense(
        reduce(add, (Picked(runs[..., k], key, (), x.shape) for k, key in enumerate(keys)))
    )


windows = ViewOp(
    "sliding_window_view",
    _windows,
    _windows_rule,
    picks_elements=True,
    spelling="np.lib.stride_tricks.sliding_window_view",
)


@implements(sliding_window_view)
def _sliding_window_view(x: Value, window_shape: Any, axis: Any = None) -> Value:
    sizes = [*map(index, np.atleast_1d(window_shape))]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis", True)
    if len(sizes) != len(axes):
        raise ValueError(f"Give the window a length for each of {len(axes)} axes, not {sizes}.")
    for k, size in zip(axes, sizes, strict=True):
        if not 1 <= size <= x.shape[k]:
            raise ValueError(f"A window of {size} does not fit an axis of length {x.shape[k]}.")
        x = windows(x, axis=k, window_shape=size)
    return x


def _convolved(a: Array, v: Array, mode: Any) -> Value:
    """Along the last axis. The others are a batch, as they are to np.linalg."""
    if a.ndim == v.ndim == 1:
        return np.convolve(a, v, mode)
    return np.vectorize(np.convolve, signature="(n),(m),()->(k)")(a, v, mode)


def _convolve_share(grad: Value, x: Value, other: Value, mode: str) -> Value:
    spreads = mode == "valid" and x.shape[-1] > other.shape[-1]
    return convolve(grad, other[..., ::-1], mode="full" if spreads else "valid")


convolve: Op = op(
    "convolve",
    _convolved,
    lambda grad, out, a, v, mode: _convolve_share(grad, a, v, mode),
    lambda grad, out, a, v, mode: _convolve_share(grad, v, a, mode),
    primitive=True,
    spelling="np.convolve",
)


@implements(np.convolve)
def _convolve(a: Value, v: Value, mode: str = "full") -> Value:
    a, v = np.atleast_1d(as_value(a)), np.atleast_1d(as_value(v))
    if a.ndim > 1 or v.ndim > 1 or mode not in ("full", "same", "valid"):
        raise ValueError('A convolution takes two vectors, and mode "full", "same" or "valid".')
    if mode != "same":
        return convolve(a, v, mode=mode)
    shorter, longer = sorted([len(a), len(v)])
    return convolve(a, v, mode="full")[(shorter - 1) // 2 :][:longer]


@implements(np.correlate)
def _correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    a, v = as_value(a), as_value(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]

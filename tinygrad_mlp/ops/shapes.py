"""Rearranging and joining. The gradient of a rearrangement is the opposite rearrangement."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_mlp.engine.dispatch import NumpyLike, Value, as_value, implements
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.ops.define import JoiningOp
from tinygrad_mlp.ops.views import MaybeViewOp, ViewOp

reshape = MaybeViewOp(
    "reshape",
    lambda x, shape: x.reshape(shape),
    lambda grad, out, x, shape: grad.reshape(x.shape),
    primitive=True,
)
transpose = ViewOp(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda grad, out, x, axes: grad.transpose([axes.index(axis) for axis in range(len(axes))]),
    primitive=True,
)
broadcast_to = ViewOp(
    "broadcast_to", np.broadcast_to, lambda grad, out, x, shape: grad, primitive=True
)


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis and leaves the others whole."""
    return (slice(None),) * axis + (key,)


def flat_unless(axis: int | None, a: Value) -> tuple[Value, int]:
    """An array and an axis of it. Given no axis, NumPy works along the flattened array."""
    a = as_value(a)
    if axis is None or a.ndim == 0:
        a, axis = a.ravel(), axis or 0
    return a, normalize_axis_index(axis, a.ndim)


concatenate = JoiningOp(
    "concatenate",
    lambda *parts, axis, edges: np.concatenate(parts, axis),
    lambda k, grad, parts, axis, edges: grad[along(axis, slice(edges[k], edges[k + 1]))],
)


def _stacked(*parts: Value, axis: int) -> Value:
    if axis == 0 and not any(isinstance(part, NumpyLike) for part in parts):
        return np.array(parts)  # several times quicker
    shape = parts[0].shape
    return np.concatenate([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


stack = JoiningOp(
    "stack", _stacked, lambda k, grad, parts, axis: grad[along(axis, k)], primitive=False
)


def _as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(index, shape)) if np.iterable(shape) else (index(shape),)


@implements(np.reshape)
def _reshape(a: Value, shape: Any) -> Value:
    return reshape(a, shape=_as_shape(shape))


@implements(np.broadcast_to)
def _broadcast_to(array: Value, shape: Any) -> Value:
    return broadcast_to(array, shape=_as_shape(shape))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Value) -> tuple[Value, ...]:
    arrays = [as_value(arg) for arg in args]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(broadcast_to(array, shape=shape) for array in arrays)


@implements(np.ravel)
def _ravel(a: Value) -> Value:
    return reshape(a, shape=(-1,))


@implements(np.squeeze)
def _squeeze(a: Value, axis: Any = None) -> Value:
    return reshape(a, shape=np.broadcast_to(0, a.shape).squeeze(axis).shape)


@implements(np.expand_dims)
def _expand_dims(a: Value, axis: Any) -> Value:
    return reshape(a, shape=np.expand_dims(np.broadcast_to(0, a.shape), axis).shape)


def _at_least(ndim: int, a: Value) -> Value:
    a = as_value(a)
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


implements(np.atleast_1d)(lambda a: _at_least(1, a))
implements(np.atleast_2d)(lambda a: _at_least(2, a))


@implements(np.atleast_3d)
def _atleast_3d(a: Value) -> Value:
    a = _at_least(2, a)
    return a[..., None] if a.ndim == 2 else a


@implements(np.transpose)
def _transpose(a: Value, axes: Any = None) -> Value:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return transpose(a, axes=tuple(order))


@implements(np.swapaxes)
def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return transpose(a, axes=tuple(axes))


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: _swapaxes(x, -1, -2))


@implements(np.moveaxis)
def _moveaxis(a: Value, source: Any, destination: Any) -> Value:
    # Let NumPy move the axes of an empty array whose lengths are the axes' own numbers.
    return transpose(a, axes=np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@implements(np.rollaxis)
def _rollaxis(a: Value, axis: int, start: int = 0) -> Value:
    return transpose(a, axes=np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@implements(np.concatenate)
def _concatenate(arrays: Iterable[Value], axis: int | None = 0) -> Value:
    parts = [as_value(part) for part in arrays]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    if len({part.ndim for part in parts}) != 1 or parts[0].ndim == 0:
        raise ValueError("concatenate needs arrays with the same number of axes, at least one.")
    axis = normalize_axis_index(axis, parts[0].ndim)
    edges = tuple(accumulate((part.shape[axis] for part in parts), initial=0))
    return concatenate(*parts, axis=axis, edges=edges)


@implements(np.stack)
def _stack(arrays: Iterable[Value], axis: int = 0) -> Value:
    parts = [as_value(part) for part in arrays]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError("stack needs arrays that all have the same shape.")
    return stack(*parts, axis=normalize_axis_index(axis, len(shape) + 1))


@implements(np.hstack)
def _hstack(tup: Sequence[Value]) -> Value:
    parts = [_at_least(1, part) for part in tup]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements(np.vstack)
def _vstack(tup: Sequence[Value]) -> Value:
    return _concatenate([_at_least(2, part) for part in tup], 0)


@implements(np.dstack)
def _dstack(tup: Sequence[Value]) -> Value:
    return _concatenate([*map(_atleast_3d, tup)], 2)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Value]) -> Value:
    parts = map(as_value, tup)
    return _concatenate([part.reshape(-1, 1) if part.ndim < 2 else part for part in parts], 1)


def _depth(blocks: Any) -> int:
    return 1 + _depth(blocks[0]) if isinstance(blocks, list) else 0


@implements(np.block)
def _block(arrays: Any) -> Value:
    """The innermost lists are joined along the last axis, those around them along the next."""
    ndim = max(_depth(arrays), *map(np.ndim, leaves(arrays)))

    def joined(blocks: Any, depth: int) -> Value:
        if _depth(blocks) != depth:
            raise ValueError("block needs all its arrays at the same depth of lists.")
        if not depth:
            return _at_least(ndim, blocks)
        return _concatenate([joined(block, depth - 1) for block in blocks], -depth)

    return joined(arrays, _depth(arrays)).copy()


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: int, arr: Value, *args: Any, **kwargs: Any) -> Value:
    axis = normalize_axis_index(axis, arr.ndim)
    rows = _moveaxis(arr, axis, -1)
    results = _stack([func1d(rows[k], *args, **kwargs) for k in np.ndindex(rows.shape[:-1])])
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    made = range(arr.ndim - 1, results.ndim)
    return _moveaxis(results, made, range(axis, axis + len(made)))

"""Picking elements out, and adding them back in. Each of the two is the other's derivative."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.dispatch import Array, NumpyLike, Value, as_float, as_value, implements
from tinygrad_mlp.engine.patches import Patch
from tinygrad_mlp.engine.sums import accumulator
from tinygrad_mlp.ops import views
from tinygrad_mlp.ops.define import JoiningOp, op
from tinygrad_mlp.ops.masks import Selection
from tinygrad_mlp.ops.shapes import along, flat_unless


class Slot(Enum):
    """Stands for an index array in a key. The arrays are inputs of the op, since they may vary."""

    ARRAY = "array"


Key: TypeAlias = tuple[Any, ...]


def fill(key: Key, arrays: Iterator[Any]) -> Key:
    """`key` with the next of `arrays` in each of its slots."""
    return tuple(next(arrays) if part is Slot.ARRAY else part for part in key)


@dataclass(slots=True)
class Picked(Patch):
    """The gradient of `x[key]` with respect to `x`: `grad` at `key`, and zero elsewhere."""

    grad: Value
    key: Key
    arrays: Sequence[Value]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.grad.dtype  # type: ignore[no-any-return]

    @staticmethod
    def assemble(patches: Sequence[Any]) -> Value:
        if not any(patch.arrays or isinstance(patch.grad, NumpyLike) for patch in patches):
            return _add_slices(patches)  # nothing to record, and no index that could repeat
        grads = [patch.grad for patch in patches]
        arrays = [array for patch in patches for array in patch.arrays]
        keys = tuple(patch.key for patch in patches)
        edges = tuple(accumulate((len(patch.arrays) for patch in patches), initial=len(keys)))
        return scatter_add(*grads, *arrays, keys=keys, edges=edges, shape=patches[0].shape)


def _add_slices(patches: Sequence[Picked]) -> Array:
    total = np.zeros(patches[0].shape, accumulator(patches[0].dtype, len(patches)))
    for patch in patches:
        total[patch.key] += patch.grad
    return total.astype(patches[0].dtype, copy=False)


index = op(
    "index",
    lambda x, *arrays, key: x[fill(key, iter(arrays)) if arrays else key],
    lambda grad, out, x, *arrays, key: Picked(grad, key, arrays, x.shape),
    primitive=True,
    picks_elements=True,
)


def _scatter_add(
    *inputs: Array, keys: Sequence[Key], edges: Sequence[int], shape: tuple[int, ...]
) -> Array:
    """The inputs are one array of values for each key, and then the keys' index arrays."""
    parts = [(inputs[k], key, inputs[edges[k] : edges[k + 1]]) for k, key in enumerate(keys)]
    most_repeats = sum(
        min(values.size, math.prod(array.size for array in arrays)) for values, _, arrays in parts
    )
    total = np.zeros(shape, accumulator(inputs[0].dtype, most_repeats))
    for values, key, arrays in parts:
        if arrays:  # `+=` would miss repeats
            np.add.at(total, fill(key, iter(arrays)), values.astype(total.dtype, copy=False))
        else:
            total[key] += values
    return total.astype(inputs[0].dtype, copy=False)


scatter_add = JoiningOp(
    "scatter_add",
    _scatter_add,
    lambda k, grad, inputs, keys, edges, shape: index(
        grad, *inputs[edges[k] : edges[k + 1]], key=keys[k]
    ),
)


@implements(operator.getitem)
def _getitem(x: Value, key: Any) -> Value:
    if type(key) is int and len(x.shape) == 1 and not views.is_stale(x):  # common, and no view
        return index(x, key=(key,))
    key, arrays = parsed(key)
    if arrays and not all(map(_stands_for_a_number, arrays)):
        return _gathered(x, key, arrays)
    numbers = arrays and [*map(_frozen, arrays)]

    def recipe(positions: Value) -> Value:
        return positions_at(positions, key, numbers)

    if views.is_stale(x):
        return views.picked(x, recipe, _gives_view(key, recipe(x.place.positions).shape))
    out = index(x, *arrays, key=key)
    return views.as_view(out, x, recipe) if _gives_view(key, out.shape) else out


def _gathered(x: Value, key: Key, arrays: list[Value]) -> Value:
    first, is_traced = arrays[0], any(map(views.is_traced, arrays))
    if is_traced and len(key) == 1 and first.dtype == bool and x.shape[: first.ndim] == first.shape:
        return Selection(x.copy(), first.copy(), value_of(first).mask_refusal())
    if views.is_stale(x) and not is_traced:
        return views.picked(x, lambda positions: positions_at(positions, key, arrays), False)
    return index(x, *arrays, key=key)


def _stands_for_a_number(array: Value) -> bool:
    """Such as the result of argmax, which in NumPy is a scalar, and so picks a view."""
    return isinstance(array, NumpyLike) and not array.shape and array.dtype != bool


def _frozen(number: Value) -> Value:
    return value_of(number).unshared() if views.is_traced(number) else int(number)


def _gives_view(key: Key, shape: tuple[int, ...]) -> bool:
    return bool(shape or Ellipsis in key) and bool not in map(type, key)


def positions_at(positions: Value, key: Key, arrays: Sequence[Value]) -> Value:
    """`positions[key]`, where neither needs a gradient but either may be traced."""
    arrays = [*map(value_of, arrays)]
    if any(map(views.is_traced, arrays)):
        return index(positions, *arrays, key=key)
    return positions[fill(key, iter(arrays))]


def parsed(key: Any) -> tuple[Key, list[Value]]:
    """`key` in Python's own integers, with a slot for each index array; and those arrays."""
    if type(key) is int:  # as in every loop over a Tensor
        return (key,), []
    parts: list[Any] = []
    arrays = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            parts.append(slice(*(None if n is None else operator.index(n) for n in bounds)))
        elif part is None or part is Ellipsis or isinstance(part, int):
            parts.append(part)
        elif isinstance(part, np.integer):
            parts.append(int(part))
        else:
            parts.append(Slot.ARRAY)
            arrays.append(_index_array(part))
    return tuple(parts), arrays


def _index_array(indices: Any) -> Value:
    array = as_value(indices)
    if array.size == 0 and isinstance(indices, list | tuple | range):
        return array.astype(int)  # NumPy would take an empty list for floats
    if array.dtype.kind not in "biu":
        raise IndexError(f"An index must hold integers or booleans, not {array.dtype}.")
    return array


@implements(np.take)
def take(a: Value, indices: Value, axis: int | None = None) -> Value:
    a, axis = flat_unless(axis, a)
    indices = _index_array(indices)
    is_mask = indices.dtype == bool  # to `take` these are the numbers 0 and 1
    taken = _getitem(a, along(axis, indices.astype(int) if is_mask else indices))
    return taken.copy() if _stands_for_a_number(indices) else taken  # `take` never gives a view


@implements(np.take_along_axis)
def _take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr, axis = flat_unless(axis, arr)
    if indices.ndim != arr.ndim:
        raise ValueError("take_along_axis needs indices with as many axes as the array.")
    key = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    return _getitem(arr, tuple(key))


@implements(np.repeat)
def _repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, axis = flat_unless(axis, a)
    return take(a, np.arange(a.shape[axis]).repeat(repeats), axis)


@implements(np.tile)
def _tile(A: Value, reps: Any) -> Value:  # noqa: N803
    return take(A, np.tile(np.arange(A.size).reshape(A.shape), reps))


@implements(np.flip)
def _flip(m: Value, axis: Any = None) -> Value:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else None) for k in range(m.ndim))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.rot90)
def _rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = _flip(m, [(), second, (first, second), first][k % 4])
    return flipped.swapaxes(first, second) if k % 2 else flipped


def _splitter(split: Any) -> None:
    @implements(split)
    def implementation(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
        axis = normalize_axis_index(axis, ary.ndim)
        runs = split(np.arange(ary.shape[axis]), indices_or_sections)
        return [ary[along(axis, slice(r[0], r[-1] + 1) if len(r) else slice(0))] for r in runs]


_splitter(np.split)
_splitter(np.array_split)
implements(np.vsplit)(lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 2))
implements(np.hsplit)(
    lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(ary.ndim - 1, 1))
)


@implements(np.diff)
def _diff(
    a: Value, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None
) -> Value:
    a = as_value(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_value(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    if n < 0:
        raise ValueError(f"The order of diff must not be negative, as {n} is.")
    difference = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = difference(a[along(axis, slice(1, None))], a[along(axis, slice(-1))])
    return a


def _diagonal_of_matrices(a: Value, offset: int) -> Value:
    if not isinstance(a, NumpyLike):
        return a.diagonal(offset, -2, -1).copy()
    top, left = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(a.shape[-2] - top, a.shape[-1] - left))
    return a[..., top + steps, left + steps]


def _diagonal_rule(grad: Value, out: Value, a: Value, offset: int) -> Value:
    """In a matrix that is laid out row by row, a diagonal is a slice."""
    *batch, rows, columns = a.shape
    start, step = max(offset, -offset * columns), columns + 1
    key = (..., slice(start, start + grad.shape[-1] * step, step))
    return Picked(grad, key, (), (*batch, rows * columns)).dense().reshape(a.shape)


diagonal = op("diagonal", _diagonal_of_matrices, _diagonal_rule, picks_elements=True)


@implements(np.diagonal)
def _diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    if (a.ndim, axis1, axis2) != (2, 0, 1):
        a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    out = diagonal(a, offset=operator.index(offset))
    return views.as_view(out, a, lambda array: np.diagonal(array, offset, -2, -1))


@implements(np.trace)
def _trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return _diagonal(a, offset, axis1, axis2).sum(axis=-1)


implements(np.linalg.diagonal)(lambda x, *, offset=0: _diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0: _trace(x, offset, -2, -1))


@implements(np.diag)
def _diag(v: Value, k: int = 0) -> Value:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag needs a vector or a matrix, not shape {v.shape}.")
    steps, side = np.arange(len(v)), len(v) + abs(k)
    places = (steps + max(-k, 0), steps + max(k, 0))
    return Picked(v, (Slot.ARRAY, Slot.ARRAY), places, (side, side)).dense()


@implements(np.bincount)
def _bincount(x: Value, weights: Value = None, minlength: int = 0) -> Value:
    """The sum of the weights in each bin. The number of bins depends on `x`, a constant."""
    bins = np.asarray(x)
    counts = np.bincount(bins, minlength=minlength)
    if weights is None:
        return counts
    if np.shape(weights) != bins.shape:
        raise ValueError(f"bincount needs weights of shape {bins.shape}, not {np.shape(weights)}.")
    weights = as_float(weights, np.dtype(np.float64))
    return Picked(weights, (Slot.ARRAY,), [bins.astype(np.intp)], counts.shape).dense()

"""Sums, means and extremes. What a reduction gathers in, its rule spreads back out."""

import math
from collections.abc import Callable
from operator import index
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import NumpyLike, Value, implements
from tinygrad_mlp.engine.sums import accumulator, sum_over
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.shapes import flat_unless

Axis: TypeAlias = int | tuple[int, ...] | None


def as_axis(axis: Any) -> Axis:
    """`axis` in Python's own integers, which a graph can keep and a program can compare."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(index, axis)) if np.iterable(axis) else index(axis)


def axes_of(x: Value, axis: Axis) -> tuple[int, ...]:
    """The axes that `axis` names, counted from the front."""
    if axis is None or (x.ndim == 0 and axis in (0, -1)):
        return tuple(range(x.ndim))
    if type(axis) is int:  # the usual case, several times quicker this way
        return (normalize_axis_index(axis, x.ndim),)
    return tuple(normalize_axis_tuple(axis, x.ndim))


def line_up(reduced: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    """Put the reduced axes back with length one, so that `reduced` broadcasts against `x`."""
    if keepdims or axis is None:
        return reduced
    axes = axes_of(x, axis)
    return reduced.reshape([1 if k in axes else n for k, n in enumerate(x.shape)])


def count(x: Value, axis: Axis) -> int:
    """How many elements go into each result."""
    terms: int = x.size if axis is None else math.prod(x.shape[k] for k in axes_of(x, axis))
    return terms


def gathered_in_front(x: Value, axis: Axis, keepdims: bool) -> Value:
    """`x` with the axes to be reduced as one first axis, and then the shape of the result."""
    axes = axes_of(x, axis)
    kept = [k for k in range(x.ndim) if k not in axes]
    shape = [1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k in kept]
    return x.transpose([*axes, *kept]).reshape(count(x, axis), *shape)


def in_dtype(dtype: Any, function: Callable[..., Value], a: Value, **settings: Any) -> Value:
    """`function(a)`, under the `dtype=` of a NumPy reduction."""
    if dtype is None:
        return function(a, **settings)
    return function(a.astype(dtype), **settings).astype(dtype)


def widened(x: Value) -> Value:
    """`x` in floats that have room for a sum or a count. Float16 ends at 65,504."""
    if x.dtype.kind != "f":
        return x.astype(np.float64)
    return x.astype(np.float32) if x.dtype.char == "e" else x


def narrowed(result: Value, dtype: np.dtype[Any]) -> Value:
    """Undo `widened`, for a result that was computed from numbers of `dtype`."""
    return result.astype(dtype) if dtype.char == "e" else result


def summed(x: Value, axis: Axis, keepdims: bool) -> Value:
    """`x.sum(...)`, but accurate on a plain array too."""
    if isinstance(x, NumpyLike):
        return x.sum(axis=axis, keepdims=keepdims)
    return sum_over(x, axes_of(x, axis), keepdims)


def _sum_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    grad = line_up(grad, x, axis, keepdims)
    # For a small array, filling is several times quicker than broadcasting.
    if isinstance(grad, NumpyLike) or x.size > 4096:
        return np.broadcast_to(grad, x.shape)
    return np.full(x.shape, grad)


def _mean(x: Value, axis: Axis, keepdims: bool) -> Value:
    return narrowed(summed(widened(x), axis, keepdims) / count(x, axis), x.dtype)


def _mean_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    return _sum_rule(widened(grad) / max(count(x, axis), 1), out, x, axis, keepdims)


def _extreme_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    """The elements that reach the extreme share its gradient evenly."""
    winners = widened((x == line_up(out, x, axis, keepdims)).astype(x.dtype))
    return line_up(grad, x, axis, keepdims) * winners / winners.sum(axis=axis, keepdims=True)


def _running_total(x: Value, axis: int) -> Value:
    if x.dtype.kind != "f":
        return np.cumsum(x, axis)
    return np.cumsum(x, axis, accumulator(x.dtype, x.shape[axis])).astype(x.dtype, copy=False)


def _accumulation(reduce: Op, numpy_function: Any) -> Op:
    @implements(numpy_function)
    def implementation(
        a: Value, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False
    ) -> Value:
        return in_dtype(dtype, reduce, a, axis=as_axis(axis), keepdims=keepdims)

    return reduce


def _extreme(reduce: Op, *numpy_functions: Any) -> Op:
    @implements(*numpy_functions)
    def implementation(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
        return reduce(a, axis=as_axis(axis), keepdims=keepdims)

    return reduce


total = _accumulation(op("sum", summed, _sum_rule, primitive=True), np.sum)
mean = _accumulation(op("mean", _mean, _mean_rule), np.mean)
largest = _extreme(op("max", np.maximum.reduce, _extreme_rule, primitive=True), np.max, np.amax)
smallest = _extreme(op("min", np.minimum.reduce, _extreme_rule, primitive=True), np.min, np.amin)
cumsum: Op = op(
    "cumsum",
    _running_total,
    lambda grad, out, x, axis: np.flip(cumsum(np.flip(grad, axis), axis=axis), axis),
    primitive=True,
)


@implements(np.cumsum)
def _cumsum(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    a, axis = flat_unless(axis, a)
    return in_dtype(dtype, cumsum, a, axis=axis)


@implements(np.ptp)
def _ptp(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)

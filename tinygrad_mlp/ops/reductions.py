"""Sums, extremes and statistics. What a reduction gathers in, its rule spreads back out."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import NotRecordableError, NumpyLike, Value, as_value, implements
from tinygrad_mlp.ops.define import op

Axis: TypeAlias = int | tuple[int, ...] | None


def axes_of(x: Value, axis: Axis) -> tuple[int, ...]:
    """The axes that `axis` names, counted from the front."""
    if axis is None or (x.ndim == 0 and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(normalize_axis_tuple(axis, x.ndim))


def line_up(reduced: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    """Put the reduced axes back with length one, so that `reduced` broadcasts against `x`."""
    if keepdims or axis is None:
        return reduced
    axes = axes_of(x, axis)
    return reduced.reshape([1 if k in axes else n for k, n in enumerate(x.shape)])


def _count(x: Value, axis: Axis) -> int:
    count: int = x.size if axis is None else math.prod(x.shape[k] for k in axes_of(x, axis))
    return count


def _sum_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    grad = line_up(grad, x, axis, keepdims)
    # For a small array, filling is several times quicker than broadcasting.
    if isinstance(grad, NumpyLike) or x.size > 4096:
        return np.broadcast_to(grad, x.shape)
    return np.full(x.shape, grad)


def _mean(x: Value, axis: Axis, keepdims: bool) -> Value:
    if x.dtype.char == "e":  # float16, whose sums overflow too soon
        return _mean(x.astype(np.float32), axis, keepdims).astype(np.float16)
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return x.sum(axis=axis, keepdims=keepdims) / _count(x, axis)


def _mean_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    return _sum_rule(grad / max(_count(x, axis), 1), out, x, axis, keepdims)


def _extreme_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    """The elements that reach the extreme share its gradient evenly."""
    winners = (x == line_up(out, x, axis, keepdims)).astype(x.dtype)
    return line_up(grad, x, axis, keepdims) * winners / winners.sum(axis=axis, keepdims=True)


def _reduction(reduce: Op, *numpy_functions: Any) -> Op:
    @implements(*numpy_functions)
    def implementation(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
        return reduce(a, axis=axis, keepdims=keepdims)

    return reduce


total = _reduction(op("sum", np.add.reduce, _sum_rule, primitive=True), np.sum)
mean = _reduction(op("mean", _mean, _mean_rule), np.mean)
largest = _reduction(op("max", np.maximum.reduce, _extreme_rule, primitive=True), np.max, np.amax)
smallest = _reduction(op("min", np.minimum.reduce, _extreme_rule, primitive=True), np.min, np.amin)
cumsum = op(
    "cumsum",
    np.cumsum,
    lambda grad, out, x, axis: np.flip(np.cumsum(np.flip(grad, axis), axis), axis),
    primitive=True,
)


@implements(np.cumsum)
def _cumsum(a: Value, axis: int | None = None) -> Value:
    if axis is None or a.ndim == 0:
        a, axis = a.ravel(), axis or 0
    return cumsum(a, axis=normalize_axis_index(axis, a.ndim))


@implements(np.prod)
def _prod(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    # Multiplying halves together needs no rule of its own, and unlike the usual rule,
    # `out / x`, it is right at zeros, to every order.
    axes = axes_of(a, axis)
    kept = [k for k in range(a.ndim) if k not in axes]
    shape = [1 if k in axes else n for k, n in enumerate(a.shape) if keepdims or k in kept]
    factors = a.transpose([*axes, *kept]).reshape(_count(a, axis), *shape)
    if a.dtype.kind != "f":
        factors = factors.astype(np.zeros(0, a.dtype).prod().dtype)
    if len(factors) == 0:
        return factors.sum(axis=0) + 1
    leftovers = []
    while len(factors) > 1:
        half, odd = divmod(len(factors), 2)
        if odd:
            leftovers.append(factors[-1])
        factors = factors[:half] * factors[half : 2 * half]
    return math.prod(leftovers, start=factors[0])


@implements(np.average)
def _average(
    a: Value, axis: Axis = None, weights: Value = None, *, keepdims: bool = False
) -> Value:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = as_value(a), as_value(weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise ValueError("average needs weights shaped like the array, or like its one axis.")
        weights = np.moveaxis(weights.reshape((-1,) + (1,) * (a.ndim - 1)), 0, axis)
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


@implements(np.var)
def _var(a: Value, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    deviations = a - a.mean(axis, keepdims=True)
    return np.square(deviations).sum(axis, keepdims=keepdims) / max(_count(a, axis) - ddof, 0)


@implements(np.std)
def _std(a: Value, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    return _root(_var(a, axis, ddof=ddof, keepdims=keepdims), 2)


def _root(sum_of_powers: Value, degree: float) -> Value:
    """A root whose gradient at zero is zero: a norm has a corner there, not a cliff."""
    at_zero = sum_of_powers == 0
    safe = np.where(at_zero, 1, sum_of_powers)
    return np.where(at_zero, 0, np.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@implements(np.linalg.norm)
def _norm(x: Value, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Value:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    axes = axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return _root(np.square(x).sum(axis, keepdims=keepdims), 2)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return (largest if ord > 0 else smallest)(sums, axis=axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise NotRecordableError(
            f"numpy.linalg.norm with ord={ord!r} over {len(axes)} axes is not supported on "
            "Tensors. Give it a derivative with tg.define_op."
        )
    if ord in (np.inf, -np.inf):
        return (largest if ord > 0 else smallest)(abs(x), axis=axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else (x != 0).astype(x.dtype)).sum(axis, keepdims=keepdims)
    return _root((abs(x) ** ord).sum(axis, keepdims=keepdims), ord)

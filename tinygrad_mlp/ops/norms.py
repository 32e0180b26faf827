"""Norms, and the statistics that are built like them.

The square of 3e19 overflows float32, though the length of [3e19, 4e19] does not. So numbers that
are very large or very small are measured in a unit of their own size.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.elementwise import corner
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.reductions import (
    Axis,
    as_axis,
    axes_of,
    count,
    gathered_in_front,
    in_dtype,
    line_up,
    narrowed,
    summed,
    widened,
)
from tinygrad_mlp.ops.views import scalar_if_0d


def _unit(x: Value, axis: Axis, p: float) -> Value:
    """What to divide `x` by before summing its p-th powers: 1, unless they are extreme."""
    if x.size == 0:
        return np.ones((), x.dtype)
    dominant = (np.max if p > 0 else np.min)(abs(x), axis, keepdims=True)
    limit = float(np.finfo(x.dtype).max) ** (0.5 / max(abs(p), 1))
    is_extreme = (dominant > limit) | (dominant < 1 / limit)
    return np.where(is_extreme & (dominant > 0) & np.isfinite(dominant), dominant, 1)


unit = op("unit", _unit, None)  # no result depends on the choice of unit, so it has no gradient


def _root_of_powers(x: Value, axis: Axis, p: float, divisor: float) -> Value:
    total = summed(np.square(x) if p == 2 else abs(x) ** p, axis, keepdims=True) / divisor
    return np.sqrt(total) if p == 2 else total ** (1 / p)


def _p_norm(x: Value, axis: Axis, keepdims: bool, p: float, divisor: float) -> Value:
    """`(sum(abs(x) ** p) / divisor) ** (1 / p)`."""
    scale = _unit(x, axis, p)
    norm = scale * _root_of_powers(x / scale, axis, p, divisor)
    return norm if keepdims else norm.squeeze(axes_of(x, axis))


def _p_norm_rule(
    grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool, p: float, divisor: float
) -> Value:
    """The slope depends only on the direction of `x`, so it is right even if `out` overflowed."""
    x = x / unit(x, axis=axis, p=p)
    norm = p_norm(x, axis=axis, keepdims=True, p=p, divisor=divisor)
    direction = x / np.where(norm == 0, 1, norm)
    slope = direction if p == 2 else np.sign(x) * abs(direction) ** (p - 1)
    return line_up(grad, x, axis, keepdims) / divisor * corner(slope, norm == 0)


p_norm = op("p_norm", _p_norm, _p_norm_rule)


@implements(np.linalg.norm)
def _norm(x: Value, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Value:
    return narrowed(_norm_of_floats(widened(x), ord, axes_of(x, axis), keepdims), x.dtype)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Value, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Value:
    return _norm(gathered_in_front(x, axis, keepdims), ord, 0)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Value, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return _norm(x, ord, (-2, -1), keepdims)


def _norm_of_floats(x: Value, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Value:
    if ord is None or (ord, len(axes)) == ("fro", 2):
        return p_norm(x, axis=axes, keepdims=keepdims, p=2, divisor=1)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return _extreme(sums, ord, axes, keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        sizes = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        norm = (
            sizes.sum(-1) if ord == "nuc" or not sizes.size else sizes[..., 0 if ord == 2 else -1]
        )
        return np.expand_dims(norm, axes) if keepdims else scalar_if_0d(norm)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"There is no norm with ord={ord!r} over {len(axes)} axes.")
    if ord in (np.inf, -np.inf):
        return _extreme(abs(x), ord, axes, keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else (x != 0).astype(x.dtype)).sum(axes, keepdims=keepdims)
    return p_norm(x, axis=axes, keepdims=keepdims, p=float(ord), divisor=1)


def _extreme(sizes: Value, ord: float, axes: tuple[int, ...], keepdims: bool) -> Value:
    if ord < 0:
        return sizes.min(axes, keepdims=keepdims)
    return (np.max if sizes.size else np.sum)(sizes, axes, keepdims=keepdims)  # of nothing, 0


def _deviations(a: Value, axis: Axis, ddof: float) -> tuple[Value, float]:
    """The distances from the mean, and their degrees of freedom."""
    a = widened(a)
    return a - a.mean(axis, keepdims=True), max(count(a, axis) - np.asarray(ddof).item(), 0)


@implements(np.var)
def _var(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    if dtype is not None:
        return in_dtype(dtype, _var, a, axis=axis, ddof=ddof, keepdims=keepdims)
    deviations, freedom = _deviations(a, axis, ddof)
    return narrowed(np.square(deviations).sum(axis, keepdims=keepdims) / freedom, a.dtype)


@implements(np.std)
def _std(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    if dtype is not None:
        return in_dtype(dtype, _std, a, axis=axis, ddof=ddof, keepdims=keepdims)
    if count(a, axis) == 1:  # 0 for any number, so it has no corner
        return _var(a, axis, ddof=ddof, keepdims=keepdims)
    deviations, freedom = _deviations(a, axis, ddof)
    spread = p_norm(deviations, axis=as_axis(axis), keepdims=keepdims, p=2, divisor=freedom)
    return narrowed(spread, a.dtype)


@implements(np.average)
def _average(a: Value, axis: Any = None, weights: Value = None, *, keepdims: bool = False) -> Value:
    a = as_value(a)
    axes = tuple(range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim))
    if weights is None:
        return np.mean(a, axes, keepdims=keepdims)
    weights = as_value(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[k] for k in axes):
            raise ValueError("average needs weights shaped like the array, or like its given axes.")
        padded = weights.reshape(weights.shape + (1,) * (a.ndim - len(axes)))
        weights = np.moveaxis(padded, range(len(axes)), axes)
    dtype = np.result_type(a.dtype if a.dtype.kind == "f" else np.float64, weights.dtype)
    weights = widened(weights.astype(dtype))
    weights = weights / unit(weights, axis=axes, p=2)
    mass = summed(weights, axes, keepdims)
    if not assertion(np.all(mass != 0)):
        raise ZeroDivisionError("The weights of an average must not sum to zero.")
    return narrowed(summed(a * weights, axes, keepdims) / mass, dtype)

"""Sorting, and what follows from it. The order has no gradient; the elements keep their own."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import NumpyLike, Value, as_float, as_value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.indexing import take
from tinygrad_mlp.ops.reductions import Axis, gathered_in_front
from tinygrad_mlp.ops.shapes import flat_unless

argsort = op("argsort", np.argsort, None, primitive=True)


@implements(np.argsort)
def _argsort(a: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    a, axis = flat_unless(axis, a)
    return argsort(a, axis=axis, kind="stable" if stable else kind)


@implements(np.sort)
def _sort(a: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    a, axis = flat_unless(axis, a)
    return np.take_along_axis(a, argsort(a, axis=axis, kind="stable"), axis)


@implements(np.argpartition)
def _argpartition(a: Value, kth: Any, axis: Any = -1, kind: Any = None) -> Value:
    """NumPy leaves the order on either side of `kth` open, so a full sort will do."""
    a, axis = flat_unless(axis, a)
    np.partition(np.zeros(a.shape[axis], bool), kth)  # refuses a kth that is out of range
    return argsort(a, axis=axis, kind="stable")


@implements(np.partition)
def _partition(a: Value, kth: Any, axis: Any = -1, kind: Any = None) -> Value:
    return np.take_along_axis(a, _argpartition(a, kth, axis), axis)


def _unless_nan(statistic: Value, ordered: Value) -> Value:
    """NaN sorts last, and spoils the statistic wherever that lies."""
    if ordered.dtype.kind != "f":
        return statistic
    return statistic * np.where(np.isnan(ordered[-1]), np.nan, np.ones((), statistic.dtype))


@implements(np.median)
def _median(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    ordered = _sort(gathered_in_front(a, axis, keepdims), 0)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean(0)
    return _unless_nan(middle, ordered) if len(ordered) else middle


def _order_statistic(function: Any) -> None:
    @implements(function)
    def implementation(
        a: Value, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
    ) -> Value:
        ordered = _sort(gathered_in_front(as_value(a), axis, keepdims), 0)
        q = q if np.isscalar(q) else np.asarray(q)
        # Of the numbers 0, 1, 2, ..., each quantile is its own rank, whatever the method.
        rank = function(np.arange(len(ordered), dtype=float), q, method=method)
        dtype = function(np.zeros(2, a.dtype), q, method=method).dtype
        below, above = (
            take(ordered, nearest(rank).astype(int), 0).astype(dtype)
            for nearest in (np.floor, np.ceil)
        )
        if not np.any(rank % 1):
            return _unless_nan(below, ordered)
        fraction = np.reshape(rank % 1, np.shape(rank) + (1,) * (ordered.ndim - 1)).astype(dtype)
        return _unless_nan(below + fraction * (above - below), ordered)


_order_statistic(np.quantile)
_order_statistic(np.percentile)


def _bisect(a: Value, v: Value, side: Any) -> Value:
    """For each of `v`, how many of the sorted `a` come before it."""
    if not isinstance(a, NumpyLike) and not isinstance(v, NumpyLike):
        return np.searchsorted(a, v, side)
    count: Value = np.zeros(v.shape, np.intp)
    for bit in reversed(range(len(a).bit_length())):  # a search with no branch, for tracing
        trial = np.minimum(count + 2**bit, len(a))
        met = take(a, trial - 1)
        is_before = (met <= v) | (v != v) if side == "right" else (met == met) & ~(met >= v)
        count = np.where(is_before, trial, count)
    return count


searchsorted = op("searchsorted", _bisect, None, None, spelling="np.searchsorted")


@implements(np.searchsorted)
def _searchsorted(a: Value, v: Value, side: Any = "left") -> Value:
    a = as_value(a)
    np.searchsorted(np.empty((0,) * a.ndim), 0, side)  # refuses a matrix, and other sides
    return searchsorted(a, as_value(v), side=side)


@implements(np.interp)
def _interp(
    x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None, period: Any = None
) -> Value:
    x, xp, fp = (as_float(part, np.dtype(np.float64)) for part in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size or period == 0:
        raise ValueError(
            "interp needs xp and fp as vectors of one length, and a period other than 0."
        )
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = argsort(xp, axis=0, kind="stable")
        xp, fp = take(xp, order), take(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])

    end = np.minimum(np.maximum(searchsorted(xp, x, side="right"), 1), len(xp) - 1)
    x0, x1, f0, f1 = take(xp, end - 1), take(xp, end), take(fp, end - 1), take(fp, end)
    is_left, is_right = x < xp[0], x > xp[-1]
    is_level = is_left | is_right | ((x == x0) & (x == x1))
    fraction = np.where(is_level, 0, x1 - x) / np.where(is_level, 1, x1 - x0)
    inside = fraction * f0 + (1 - fraction) * f1
    inside = np.where(is_right, fp[-1] if right is None else right, inside)
    return np.where(is_left, fp[0] if left is None else left, inside)

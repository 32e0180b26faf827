"""Functions that pass over NaN. Each replaces it first, so that it gets a gradient of 0."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import as_operand
from tinygrad_mlp.engine.dispatch import Value, implements, unsupported
from tinygrad_mlp.ops.reductions import Axis, narrowed, widened


def _filled(a: Value, fill: float) -> Value:
    return np.where(np.isnan(a), fill, a) if a.dtype.kind == "f" else a


@implements(np.nan_to_num)
def _nan_to_num(
    x: Value, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    if not copy:
        raise unsupported("numpy.nan_to_num in place (write `t = np.nan_to_num(t)`)")
    if x.dtype.kind != "f":
        return x.copy()
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    fill = np.where(x == np.inf, high, np.where(x == -np.inf, low, nan))
    return np.where(np.isfinite(x), x, fill.astype(x.dtype))


def _skipping(function: Any, plain: Any, identity: float) -> None:
    implements(function)(lambda a, *args, **kwargs: plain(_filled(a, identity), *args, **kwargs))


_skipping(np.nansum, np.sum, 0)
_skipping(np.nanprod, np.prod, 1)
_skipping(np.nancumsum, np.cumsum, 0)


def _mean_of_present(terms: Value, a: Value, axis: Axis, ddof: float, keepdims: bool) -> Value:
    """The mean of `terms` where `a` is not NaN. Over too few, it is NaN with no gradient."""
    is_present = ~np.isnan(a)
    freedom = (is_present.sum(axis, keepdims=keepdims) - ddof).astype(terms.dtype)
    total = np.where(is_present, terms, 0).sum(axis, keepdims=keepdims)
    return np.where(freedom > 0, total / np.where(freedom > 0, freedom, 1), np.nan)


@implements(np.nanmean)
def _nanmean(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    return narrowed(_mean_of_present(widened(a), a, axis, 0, keepdims), a.dtype)


@implements(np.nanvar)
def _nanvar(a: Value, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    deviations = np.where(np.isnan(a), 0, a - _nanmean(widened(a), axis, keepdims=True))
    return narrowed(_mean_of_present(np.square(deviations), a, axis, ddof, keepdims), a.dtype)


@implements(np.nanstd)
def _nanstd(a: Value, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    return np.sqrt(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _extremes(
    of_array: Any, reduce: Any, of_pair: np.ufunc, choose: np.ufunc, worst: float
) -> None:
    @implements(of_array)
    def reduction(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
        extreme = reduce(_filled(a, worst), axis, keepdims=keepdims)
        if a.dtype.kind != "f":
            return extreme
        return np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, extreme)

    @implements(of_pair)
    def pairwise(x: Value, y: Value) -> Value:
        x, y = as_operand(x), as_operand(y)
        return np.where(x != x, y, np.where(y != y, x, choose(x, y)))


_extremes(np.nanmax, np.max, np.fmax, np.maximum, -np.inf)
_extremes(np.nanmin, np.min, np.fmin, np.minimum, np.inf)

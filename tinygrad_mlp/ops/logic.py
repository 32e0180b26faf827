"""Masks, positions and questions about shape. None of them carries a gradient.

They are ops all the same, so that a traced program computes its masks afresh for each batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, Value, as_value, implements
from tinygrad_mlp.ops.define import op, ufunc_op
from tinygrad_mlp.ops.reductions import as_axis

for _ufunc in (
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.right_shift),
    *(np.isfinite, np.isinf, np.isnan, np.sign, np.floor, np.ceil, np.rint, np.trunc),
    np.floor_divide,
):
    ufunc_op(_ufunc)

# `if not assertion(condition): raise ...` is a check on values that survives compilation: a traced
# program tests the condition at every step, where a plain `if` would have no value to look at.
assertion = op("assertion", np.bool_, None, primitive=True)


def _along_axis(function: Callable[..., Any]) -> None:
    along = op(function.__name__, function, None, primitive=True)

    @implements(function)
    def implementation(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        if function is np.count_nonzero and axis is None:  # NumPy 2.0 would give a bare int
            axis = tuple(range(np.ndim(a)))
        return along(a, axis=as_axis(axis), keepdims=keepdims)


for _function in (np.argmax, np.argmin, np.any, np.all, np.count_nonzero):
    _along_axis(_function)


@implements(np.round, np.around)
def _round(a: Value, decimals: int = 0) -> Value:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    if decimals == 0:
        return np.rint(a)
    scale = 10.0 ** abs(int(decimals))
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return rounded.astype(a.dtype)


def _positions(function: Callable[..., Any]) -> None:
    """How many there are depends on the values, so these give ndarrays and cannot be traced."""
    implements(function)(lambda a: function(np.asarray(a != 0)))


for _search in (np.nonzero, np.flatnonzero, np.argwhere):
    _positions(_search)


@implements(np.isclose)
def _isclose(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8) -> Value:
    a, b = (x if isinstance(x, int | float) else as_value(x) for x in (a, b))
    b = b * 1.0  # a difference of integers could wrap around
    with np.errstate(invalid="ignore"):
        return (a == b) | (np.isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))


@implements(np.allclose)
def _allclose(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(np.all(_isclose(a, b, rtol, atol)))


@implements(np.array_equal)
def _array_equal(a1: Value, a2: Value) -> bool:
    return np.shape(a1) == np.shape(a2) and bool(np.all(a1 == a2))


def _blank(a: Value) -> Array:
    """An ndarray of `a`'s shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), a.dtype), a.shape)


def _from_shape_alone(function: Callable[..., Any]) -> None:
    implements(function)(lambda a, *args, **kwargs: function(_blank(a), *args, **kwargs))


for _query in (np.size, np.iscomplexobj, np.isrealobj):
    _from_shape_alone(_query)
for _places in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _from_shape_alone(_places)
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    return np.result_type(
        *(a if isinstance(a, type) else getattr(a, "dtype", a) for a in arrays_and_dtypes)
    )

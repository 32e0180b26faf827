"""Counts, positions and simple powers, as elementwise steps and reductions."""

from collections.abc import Callable
from functools import reduce
from operator import mul

import numpy as np

from tinygrad_mlp.engine.dispatch import Value

EXPONENTS = (-4, -3, -2, -1, 0.5, 2, 3, 4)  # each further multiplication would add a rounding


def power(x: Value, exponent: Value) -> Value:
    n = exponent.item()
    if n == 0.5:
        return np.sqrt(x)
    return reduce(mul, [x if n > 0 else 1 / x] * abs(int(n)))


def count_nonzero(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return x.astype(bool).sum(axis=axis, keepdims=keepdims)


def truth(extreme: Callable[..., Value], x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """`any` or `all`, in lanes as wide as a float's: vectors of single bits are slow to combine."""
    return extreme(x.astype(bool).astype(np.int32), axis=axis, keepdims=keepdims).astype(bool)


def position_of(extreme: Callable[..., Value], x: Value, axis: int | None, keepdims: bool) -> Value:
    """The first position that holds the extreme, or a NaN."""
    if axis is None or x.ndim == 0:
        first = position_of(extreme, x.reshape(-1), 0, False)
        return first.reshape((1,) * x.ndim) if keepdims else first
    length = x.shape[axis]
    positions = np.arange(length, dtype=np.int32 if length < 2**31 else np.int64)
    positions = positions.reshape(length, *[1] * (x.ndim - 1 - axis % x.ndim))
    is_found = (x == extreme(x, axis=axis, keepdims=True)) | (x != x)
    return np.where(is_found, positions, length).min(axis=axis, keepdims=keepdims).astype(np.intp)

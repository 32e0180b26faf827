"""Sums that stay accurate however many terms they have.

A running total rounds at every addition. NumPy avoids that by adding in pairs, but only along
contiguous memory: down the rows of a float32 matrix, its sum of a million terms is 1% off.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import NumpyLike, Value

FLOAT32_TERMS = 1024  # a running total of this many is off by 3e-5 at the very worst
_FLOAT64 = np.dtype(np.float64)
_add_up: Callable[..., Value] = np.add.reduce


def accumulator(dtype: np.dtype[Any], terms: int) -> np.dtype[Any]:
    """The dtype in which to keep a running total of this many numbers of `dtype`."""
    is_too_narrow = dtype.char == "e" or (dtype.char == "f" and terms > FLOAT32_TERMS)
    return _FLOAT64 if is_too_narrow else dtype


def sum_over(array: Value, axes: tuple[int, ...], keepdims: bool = False) -> Value:
    """`array.sum(axes, keepdims=keepdims)`, for `axes` that are counted from the front."""
    if isinstance(array, NumpyLike):  # a Tensor's sum comes back here, and so does a program's
        return array.sum(axis=axes, keepdims=keepdims)

    dtype, size = array.dtype, array.size
    is_small_matrix = axes == (0,) and array.ndim == 2 and size <= 1 << 14
    if is_small_matrix and (ones := _ones(len(array), dtype)) is not None:
        total = ones.dot(array)  # several times quicker than a reduction
        return total[None] if keepdims else total

    if accumulator(dtype, size) is not dtype and not _is_added_in_pairs(array, axes):
        wide = accumulator(dtype, math.prod([array.shape[axis] for axis in axes]))
        return _add_up(array, axes, wide, keepdims=keepdims).astype(dtype, copy=False)
    return _add_up(array, axes, keepdims=keepdims)


def is_long_product(x: Value, y: Value) -> bool:
    """Whether BLAS would keep a long running total for these matrices, as it does with a vector."""
    terms, columns = y.shape
    if terms <= FLOAT32_TERMS or min(x.shape[0], columns) != 1:
        return False
    return bool(x.dtype == y.dtype == np.float32 and x.shape[1] == terms)


def long_product(x: Value, y: Value) -> Value:
    """`x @ y`, from blocks of terms whose totals are added in float64."""
    count, rest = divmod(len(y), FLOAT32_TERMS)
    left = x[:, rest:].reshape(len(x), count, FLOAT32_TERMS).swapaxes(0, 1)
    right = y[rest:].reshape(count, FLOAT32_TERMS, y.shape[1])
    return (_add_up(left @ right, 0, _FLOAT64) + x[:, :rest] @ y[:rest]).astype(x.dtype)


def _is_added_in_pairs(array: Value, axes: tuple[int, ...]) -> bool:
    are_last = not axes or min(axes) + len(axes) == array.ndim
    return are_last and bool(array.flags.c_contiguous)


@lru_cache(8)
def _ones(length: int, dtype: np.dtype[Any]) -> Value:
    return np.ones(length, dtype) if length <= FLOAT32_TERMS and dtype.char in "fd" else None

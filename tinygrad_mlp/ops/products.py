"""The products that are matrix products in disguise."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.essentials import matmul
from tinygrad_mlp.ops.views import scalar_if_0d


@implements(np.dot)
def _dot(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    return a * b if a.ndim == 0 or b.ndim == 0 else scalar_if_0d(_tensordot(a, b, (-1, -1)))


@implements(np.vdot)
def _vdot(a: Value, b: Value) -> Value:
    return matmul(np.ravel(a), np.ravel(b))


@implements(np.outer, np.linalg.outer)
def _outer(a: Value, b: Value) -> Value:
    return as_value(a).reshape(-1, 1) * as_value(b).reshape(1, -1)


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[k] for k in left]
    if summed != [b.shape[k] for k in right]:
        raise ValueError(f"Axes {left} of {a.shape} do not match axes {right} of {b.shape}.")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, depth = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = a.reshape(math.prod(rows), depth) @ b.reshape(depth, math.prod(columns))
    return product.reshape(rows + columns)


implements(np.linalg.matmul)(lambda x1, x2: matmul(x1, x2))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Value, x2: Value, *, axis: int = -1) -> Value:
    x1, x2 = (np.moveaxis(as_value(x), axis, -1) for x in (x1, x2))
    return scalar_if_0d(matmul(x1[..., None, :], x2[..., None])[..., 0, 0])


@implements(np.kron)
def _kron(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    ndim = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([length for n in outer for length in (n, 1)])
    b = b.reshape([length for n in inner for length in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(outer, inner, strict=True)])


@implements(np.cross, np.linalg.cross)
def _cross(
    a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(as_value(a), axisa, -1), np.moveaxis(as_value(b), axisb, -1)
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError(f"cross needs two vectors of 3, or of 2, not {a.shape} and {b.shape}.")
    shifted = a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b
    return np.moveaxis(np.roll(shifted, -1, -1), -1, axisc)

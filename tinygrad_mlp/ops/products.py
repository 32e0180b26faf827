"""The products that are matrix products in disguise."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.essentials import matmul


@implements(np.dot)
def _dot(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    return a * b if a.ndim == 0 or b.ndim == 0 else _tensordot(a, b, (-1, -1))


@implements(np.vdot)
def _vdot(a: Value, b: Value) -> Value:
    return matmul(np.ravel(a), np.ravel(b))


@implements(np.outer)
def _outer(a: Value, b: Value) -> Value:
    return as_value(a).reshape(-1, 1) * as_value(b).reshape(1, -1)


@implements(np.tensordot)
def _tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[k] for k in left]
    if summed != [b.shape[k] for k in right]:
        raise ValueError(f"Axes {left} of {a.shape} do not match axes {right} of {b.shape}.")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, depth = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = a.reshape(math.prod(rows), depth) @ b.reshape(depth, math.prod(columns))
    return product.reshape(rows + columns)

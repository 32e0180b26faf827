"""The matrix product, and the products that are matrix products in disguise."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.define import op, ufunc_op


def _matmul_left_rule(grad: Value, out: Value, x: Value, y: Value) -> Value:
    if y.ndim == 1:
        return grad[..., None] * y
    if x.ndim == 1 and y.ndim > 2:
        grad = grad[..., None, :]
    return grad @ y.mT


def _matmul_right_rule(grad: Value, out: Value, x: Value, y: Value) -> Value:
    if x.ndim == 1:
        return grad * x if y.ndim == 1 else x[:, None] * grad[..., None, :]
    if y.ndim == 1:
        return grad @ x if x.ndim == 2 else grad[..., None, :] @ x
    return x.mT @ grad


matmul = ufunc_op(np.matmul, _matmul_left_rule, _matmul_right_rule)


def _times(x: Value, y: Value) -> Value:
    """`x @ y`. On two matrices, `dot` starts sooner."""
    are_matrices = type(x) is type(y) is np.ndarray and x.ndim == 2
    # `dot` treats a 1 x 1 operand as a scale, and BLAS scales even NaN by 0 to 0.
    return x.dot(y) if are_matrices and x.size > 1 and y.size > 1 else x @ y


# `x @ w + b` as one op, since on a small network recording a node costs as much as computing it.
affine = op(
    "affine",
    lambda x, w, b: _times(x, w) + b,
    lambda grad, out, x, w, b: _times(grad, w.T),
    lambda grad, out, x, w, b: (
        _times(x.T, grad) if x.ndim == 2 else _matmul_right_rule(grad, out, x, w)
    ),
    lambda grad, out, x, w, b: grad,
)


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

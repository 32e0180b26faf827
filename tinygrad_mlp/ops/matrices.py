"""What the matrix product needs beyond its two plain rules in essentials.py."""

from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.engine.dispatch import Settings, Value
from tinygrad_mlp.engine.sums import FLOAT32_TERMS, is_long_product, long_product
from tinygrad_mlp.ops.define import BuiltInOp


def product(x: Value, y: Value) -> Value:
    """`x @ y`. On two small matrices, `dot` takes half the time."""
    if not type(x) is type(y) is np.ndarray:
        return x @ y
    if x.ndim == y.ndim == 2:
        if len(y) > FLOAT32_TERMS and is_long_product(x, y):
            return long_product(x, y)
        # `dot` treats a 1 x 1 operand as a scale, and BLAS scales even NaN by 0 to 0.
        return x.dot(y) if x.size > 1 and y.size > 1 else x @ y
    if 0 < x.ndim <= 2 and 0 < y.ndim <= 2 and len(y) > FLOAT32_TERMS and y.dtype == np.float32:
        matrix = product(np.atleast_2d(x), y if y.ndim == 2 else y[:, None])  # for a long vector
        return matrix.reshape(x.shape[:-1] + y.shape[1:])
    return x @ y


class ProductOp(BuiltInOp):
    def compute(self, values: Sequence[Value], settings: Settings) -> Value:
        x, y = values
        return product(x, y) if type(x) is np.ndarray else np.matmul(x, y)


# The rules where an operand is a vector, or a stack of matrices.


def left_share(grad: Value, x: Value, y: Value) -> Value:
    if y.ndim == 1:
        return grad[..., None] * y
    if x.ndim == 1 and y.ndim > 2:
        grad = grad[..., None, :]
    return product(grad, y.mT)


def right_share(grad: Value, x: Value, y: Value) -> Value:
    if x.ndim == 1:
        return grad * x if y.ndim == 1 else x[:, None] * grad[..., None, :]
    if y.ndim == 1:
        return product(grad, x) if x.ndim == 2 else grad[..., None, :] @ x
    return x.mT @ grad

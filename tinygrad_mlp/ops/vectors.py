"""The rules of `x @ y` where an operand is a vector, or a stack of matrices."""

from tinygrad_mlp.engine.dispatch import Value


def left_share(grad: Value, x: Value, y: Value) -> Value:
    if y.ndim == 1:
        return grad[..., None] * y
    if x.ndim == 1 and y.ndim > 2:
        grad = grad[..., None, :]
    return grad @ y.mT


def right_share(grad: Value, x: Value, y: Value) -> Value:
    if x.ndim == 1:
        return grad * x if y.ndim == 1 else x[:, None] * grad[..., None, :]
    if y.ndim == 1:
        return grad @ x if x.ndim == 2 else grad[..., None, :] @ x
    return x.mT @ grad

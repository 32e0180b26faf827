"""Activation functions. None of them overflows, however large its input."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, as_float
from tinygrad_mlp.ops import essentials
from tinygrad_mlp.ops.define import op, ufunc_op
from tinygrad_mlp.ops.normal import FAR, normal_cdf, normal_density

_LOG_2 = math.log(2)


def _sigmoid(x: Value) -> Value:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _finite(x: Value) -> Value:
    """Infinity as the largest float: it is about to be multiplied by zero."""
    largest = float(np.finfo(x.dtype).max)
    return np.minimum(np.maximum(x, -largest), largest)


def _silu_rule(grad: Value, out: Value, x: Value) -> Value:
    gate = sigmoid_op(x)
    return grad * gate * (1 + _finite(x) * (1 - gate))


def _logaddexp_share(x: Value, y: Value) -> Value:
    """The part of `exp(x) + exp(y)` that is `exp(x)`: none at -inf, even if `y` is -inf too."""
    if not any(isinstance(term, int | float) and term > -np.inf for term in (x, y)):
        y = np.where(x == -np.inf, 0, y)
    return sigmoid_op(x - y)


_activation = partial(op, elementwise=True)
relu_op = _activation(
    "relu", lambda x: np.maximum(x, 0), lambda grad, out, x: np.where(out > 0, grad, 0)
)
leaky_relu_op = _activation(
    "leaky_relu",
    lambda x, slope: np.where(x > 0, x, slope * x),
    lambda grad, out, x, slope: np.where(x > 0, grad, slope * grad),
)
sigmoid_op = _activation("sigmoid", _sigmoid, lambda grad, out, x: grad * out * (1 - out))
softplus_op = _activation(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    lambda grad, out, x: grad * sigmoid_op(x),
)
silu_op = _activation("silu", lambda x: np.where(x < 0, _finite(x), x) * _sigmoid(x), _silu_rule)
gelu_op = _activation(
    "gelu",
    lambda x: np.maximum(x, -FAR) * normal_cdf(x),
    lambda grad, out, x: grad * (normal_cdf(x) + _finite(x) * normal_density(x)),
)
logaddexp = ufunc_op(
    np.logaddexp,
    lambda grad, out, x, y: grad * _logaddexp_share(x, y),
    lambda grad, out, x, y: grad * _logaddexp_share(y, x),
)
logaddexp2 = ufunc_op(
    np.logaddexp2,
    lambda grad, out, x, y: grad * _logaddexp_share(x * _LOG_2, y * _LOG_2),
    lambda grad, out, x, y: grad * _logaddexp_share(y * _LOG_2, x * _LOG_2),
)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent, the same as `np.tanh`."""
    return essentials.tanh(x)


def relu(x: Any) -> Any:
    """`max(x, 0)`. Its gradient at zero is zero."""
    return relu_op(x)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return leaky_relu_op(x, slope=float(negative_slope))


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return sigmoid_op(as_float(x))


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, a smooth ReLU."""
    return softplus_op(as_float(x))


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`, also called swish."""
    return silu_op(as_float(x))


def gelu(x: Any) -> Any:
    """`x` times the chance that a standard normal is below `x`: the exact form, as in PyTorch."""
    return gelu_op(as_float(x))


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    function.__name__: function
    for function in (tanh, relu, leaky_relu, sigmoid, softplus, silu, gelu)
}

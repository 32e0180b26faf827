"""The circular and hyperbolic functions, and their inverses. `tanh` is in essentials.py."""

import math

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, as_float, implements
from tinygrad_mlp.ops.define import ufunc_op
from tinygrad_mlp.ops.elementwise import corner, inexact

sin = ufunc_op(np.sin, lambda grad, out, x: grad * np.cos(x))
cos = ufunc_op(np.cos, lambda grad, out, x: -grad * np.sin(x))
tan = ufunc_op(np.tan, lambda grad, out, x: grad * (1 + out * out))
sinh = ufunc_op(np.sinh, lambda grad, out, x: grad * np.cosh(x))
cosh = ufunc_op(np.cosh, lambda grad, out, x: grad * np.sinh(x))


def _arctan_rule(grad: Value, out: Value, x: Value) -> Value:
    """`grad / (1 + x * x)`. Far from 0 it is written in `1 / x`, whose square cannot overflow."""
    is_far = abs(x) > 1
    inverse = 1 / np.where(is_far, x, 1)
    return grad * inverse * inverse / (1 + np.square(np.where(is_far, inverse, x)))


arctan = ufunc_op(np.arctan, _arctan_rule)
# Near 1, (1 - x) * (1 + x) keeps the digits that 1 - x * x would lose.
arcsin = ufunc_op(np.arcsin, lambda grad, out, x: grad / np.sqrt((1 - x) * (1 + x)))
arccos = ufunc_op(np.arccos, lambda grad, out, x: -grad / np.sqrt((1 - x) * (1 + x)))
arctanh = ufunc_op(np.arctanh, lambda grad, out, x: grad / ((1 - x) * (1 + x)))
arcsinh = ufunc_op(np.arcsinh, lambda grad, out, x: grad / np.hypot(x, 1))
arccosh = ufunc_op(np.arccosh, lambda grad, out, x: grad / np.sqrt(x - 1) / np.sqrt(x + 1))


def _cosine(side: Value, radius: Value) -> Value:
    return corner(side / np.where(radius == 0, 1, radius), radius == 0)


def _over_radius_squared(side: Value, other: Value) -> Value:
    radius = np.hypot(side, other)
    return side / radius / radius


hypot = ufunc_op(
    np.hypot,
    lambda grad, out, x, y: grad * _cosine(x, out),
    lambda grad, out, x, y: grad * _cosine(y, out),
)
arctan2 = ufunc_op(
    np.arctan2,
    lambda grad, out, y, x: grad * _over_radius_squared(x, y),
    lambda grad, out, y, x: -grad * _over_radius_squared(y, x),
)
implements(np.deg2rad, np.radians)(lambda x: inexact(x) * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x: inexact(x) * (180 / math.pi))


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    """Near 0 it is a Taylor series, since the derivatives of sin(y) / y cancel to noise there."""
    y = math.pi * as_float(x)
    is_near = abs(y) < 0.5
    square, far = np.square(np.where(is_near, y, 0)), np.where(is_near, 1, y)
    series: Value = 1
    for k in range(16, 0, -2):
        series = 1 - series * square / (k * (k + 1))
    return np.where(is_near, series, np.sin(far) / far)

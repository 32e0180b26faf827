"""The normal distribution, which GELU needs and NumPy lacks."""

import math
from functools import cache

import numpy as np

from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.ops.define import op

FAR = 40  # beyond this many standard deviations the density is zero, even in float64
_CENTRE = 4


def _near(x: Value) -> Value:
    return np.minimum(np.maximum(x, -FAR), FAR)


def normal_density(x: Value) -> Value:
    x = _near(x)
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _mills_ratio(x: float) -> float:
    """The area of the tail beyond `x`, divided by the density at `x`."""
    if x < 2:
        return math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) * math.sqrt(math.pi / 2)
    fraction = x  # Laplace's continued fraction, where erfc would underflow
    for k in range(200, 0, -1):
        fraction = x + k / fraction
    return 1 / fraction


@cache
def _tail_polynomial(degree: int) -> list[float]:
    """Coefficients, highest first, of `(x + c) * mills_ratio(x)` in `t = (x - c) / (x + c)`.

    The change of variable squeezes all positive x into -1 < t < 1, where the curve is gentle.
    """
    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(8 * degree)
    distances = _CENTRE * (1 + nodes) / (1 - nodes)
    heights = [(x + _CENTRE) * _mills_ratio(x) for x in distances]
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebfit(nodes, heights, degree))[::-1]]


def _normal_cdf(x: Value) -> Value:
    distance = abs(_near(x))
    shrink = 1 / (distance + _CENTRE)
    t = (distance - _CENTRE) * shrink
    polynomial, *coefficients = _tail_polynomial(23 if x.dtype.itemsize > 4 else 9)
    for coefficient in coefficients:
        polynomial = polynomial * t + coefficient
    tail = normal_density(x) * (polynomial * shrink)
    return np.where(x < 0, tail, 1 - tail)


normal_cdf = op(
    "normal_cdf", _normal_cdf, lambda grad, out, x: grad * normal_density(x), elementwise=True
)

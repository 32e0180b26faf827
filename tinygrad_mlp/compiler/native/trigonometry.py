"""sin, cos, tan and arctan on whole vectors, in the manner of elementary.py."""

import math
from fractions import Fraction

import numpy as np

from tinygrad_mlp.compiler.native import libm
from tinygrad_mlp.compiler.native.elementary import polynomial, rounded
from tinygrad_mlp.compiler.native.ir import Vector

_FLOAT64 = np.dtype(np.float64)
_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459") / 2
_FAR = 2.0**20  # beyond this, it takes more digits of pi than are used here


def sin(x: Vector) -> Vector:
    return libm.where_rare(abs(x) > _FAR, "sin", x, _sine(x, 0))


def cos(x: Vector) -> Vector:
    return libm.where_rare(abs(x) > _FAR, "cos", x, _sine(x, 1))


def tan(x: Vector) -> Vector:
    return libm.where_rare(abs(x) > _FAR, "tan", x, _sine(x, 0) / _sine(x, 1))


def arctan(x: Vector) -> Vector:
    """The angle is measured from the nearest of 0, 45 and 90 degrees."""
    size = abs(x)
    is_middle, is_steep = size > math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rise = size.unless(is_middle, size - 1).unless(is_steep, -1)
    run = x.like(1).unless(is_middle, size + 1).unless(is_steep, size)
    start = x.like(0).unless(is_middle, math.pi / 4).unless(is_steep, math.pi / 2)
    r, terms = rise / run, 9 if x.dtype.itemsize == 4 else 20
    series = polynomial(square := r * r, [(-1) ** k / (2 * k + 1) for k in range(1, terms)])
    return (start + (r * square).times_plus(series, r)).intrinsic("copysign", x)


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """With x + quarter_turns * pi / 2 = n * pi + r, the sine of that is (-1)**n * sin(r)."""
    is_single, r = x.dtype.itemsize == 4, x.astype(_FLOAT64)
    n, low_bits = rounded(r + math.pi / 2 if quarter_turns else r, 1 / math.pi, 0)
    quarters = n.times_plus(2, -quarter_turns)
    for part in _parts_of_half_pi(2 if is_single else 4):
        r = quarters.times_plus(-part, r)
    r = r.view("u").binary("xor", low_bits << 63).view("f").astype(x.dtype)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7 if is_single else 11)]
    square = r * r
    sine = (r * square).times_plus(polynomial(square, terms), r)
    sine = sine.unless(sine > 1, 1).unless(sine < -1, -1)
    return sine if quarter_turns else sine.unless(x.compare("eq", 0), x)  # which may be -0.0


def _parts_of_half_pi(count: int) -> list[float]:
    """All but the last are short enough that their multiples are exact."""
    parts, rest = [], _HALF_PI
    for k in range(1, count):
        parts.append(Fraction(round(rest * 2 ** (32 * k)), 2 ** (32 * k)))
        rest -= parts[-1]
    return [*map(float, parts), float(rest)]

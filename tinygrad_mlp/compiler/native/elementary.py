"""exp, log and the hyperbolic functions on whole vectors, to within a few units in the last place.

A call to the C library for each number would take longer than the rest of a small step. Each
function here moves its argument close to zero, sums a short series there, and moves back.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from tinygrad_mlp.compiler.native.ir import Vector


def exp(x: Vector, halvings: int = 0) -> Vector:
    """exp(x) / 2**halvings"""
    limits = np.finfo(x.dtype)
    underflow = (limits.minexp - limits.nmant - 3 + halvings) * math.log(2)
    clamped = _clamped(x, underflow, (limits.maxexp + 1 + halvings) * math.log(2))
    both, rest = _split(clamped, 2 * (limits.maxexp - 1) - halvings)
    # 2**n may itself be out of range when the result is not, so it is applied in two halves.
    half = both >> 1
    first, second = _from_exponent(half), _from_exponent(both - half)
    return first.times_plus(rest, first) * second


def expm1(x: Vector) -> Vector:
    limits = np.finfo(x.dtype)
    clamped = _clamped(x, -limits.nmant, (limits.maxexp + 0.25) * math.log(2))
    biased, rest = _split(clamped, limits.maxexp - 2)
    half = _from_exponent(biased)
    return (half.times_plus(rest, half - 0.5) * 2).unless(abs(x) < limits.eps / 2, x)


def cosh(x: Vector) -> Vector:
    half = exp(abs(x), halvings=1)
    return half + x.like(0.25) / half


def sinh(x: Vector) -> Vector:
    half, square = exp(size := abs(x), halvings=1), x * x
    terms = [1 / math.factorial(2 * k + 1) for k in range(1, 6 if x.dtype.itemsize == 4 else 10)]
    near_zero = (size * square).times_plus(polynomial(square, terms), size)
    return (half - x.like(0.25) / half).unless(size < 1, near_zero).intrinsic("copysign", x)


def tanh(x: Vector) -> Vector:
    """With |x| = n * log(2) / 2 + r, exp(2|x|) is 2**n * (1 + tanh(r)) / (1 - tanh(r))."""
    limits = np.finfo(x.dtype)
    size, flat, step = abs(x), limits.nmant / 2, math.log(2) / 2
    size = size.unless(size > flat, flat)
    n, biased = rounded(size, 1 / step, limits.maxexp - 2)
    r = n.times_plus(-step, size)
    # tanh(r) = odd / (1 + even), by Lambert's fraction r / (1 + r**2 / (3 + r**2 / (5 + ...)))
    order = 3 if x.dtype.itemsize == 4 else 6
    terms = [math.comb(order, k) * 2**k / math.perm(2 * order, k) for k in range(order + 1)]
    square = r * r
    even = square * polynomial(square, terms[2::2])
    odd = (r * square).times_plus(polynomial(square, terms[3::2]), r)
    # Both parts of (exp(2|x|) - 1) / (exp(2|x|) + 1), times (1 + even - odd) / 2.
    half = _from_exponent(biased)
    below = half - 0.5
    grown = below.times_plus(even, (half + 0.5).times_plus(odd, below))
    return (grown / (grown + ((even - odd) + 1))).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    limits = np.finfo(x.dtype)
    is_subnormal = x < limits.smallest_normal
    bits = x.unless(is_subnormal, x * 2.0**limits.nmant).view("i")
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
    n = (bits - x.like(math.sqrt(0.5)).view("i")) >> limits.nmant
    f = (bits - (n << limits.nmant)).view("f") - 1
    exponent = n.astype(np.dtype(np.int32)).astype(x.dtype)
    exponent = exponent.unless(is_subnormal, exponent - limits.nmant)
    # log(1 + f) = 2 * (s + s**3 / 3 + s**5 / 5 + ...), and 2 * s = f - s * f
    s = f / (f + 2)
    square, terms = s * s, 4 if x.dtype.itemsize == 4 else 10
    tail = square * polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    high, low = _ln2(x)
    result = exponent.times_plus(high, exponent.times_plus(low, s.times_plus(tail - f, f)))
    result = result.unless(x.compare("eq", math.inf, if_nan=True), x)
    return result.unless(x < 0, math.nan).unless(x.compare("eq", 0), -math.inf)


def log1p(x: Vector) -> Vector:
    total = x + 1
    lost = (x - (total - 1)) / total  # what rounding 1 + x cost the logarithm
    return log(total) + lost.unless(lost.compare("ne", lost, if_nan=True), 0)


def _clamped(x: Vector, low: float, high: float) -> Vector:
    """NaN fails both comparisons, and so stays NaN."""
    x = x.unless(x < low, low)
    return x.unless(x > high, high)


def rounded(x: Vector, factor: float, bias: int) -> tuple[Vector, Vector]:
    """The whole number nearest `x * factor`; and an integer whose low bits are that plus `bias`."""
    # Beside so large a number there is no room for a fraction, so adding it rounds.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias)
    shifted = x.times_plus(factor, rounder)
    return shifted - rounder, shifted.view("u")


def _split(x: Vector, bias: int) -> tuple[Vector, Vector]:
    """n + bias, in low bits, and the small `rest` for which exp(x) = 2**n * (1 + rest)."""
    n, biased = rounded(x, 1 / math.log(2), bias)
    high, low = _ln2(x)
    r = n.times_plus(-low, n.times_plus(-high, x))
    degree = 7 if x.dtype.itemsize == 4 else 13
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return biased, (r * r).times_plus(series, r)


def _ln2(x: Vector) -> tuple[float, float]:
    """log(2) in two parts. The first is short enough that its multiples are exact."""
    scale = 2 ** (np.finfo(x.dtype).nmant // 2)
    high = round(math.log(2) * scale) / scale
    return high, float(Decimal("0.69314718055994530941723212145817657") - Decimal(high))


def _from_exponent(biased: Vector) -> Vector:
    """The power of two whose exponent field is the low bits of `biased`."""
    return (biased << np.finfo(f"f{biased.dtype.itemsize}").nmant).view("f")


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total

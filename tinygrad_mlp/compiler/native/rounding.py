"""Division with a remainder, shifts, and casts to integers, on whole vectors.

LLVM leaves all of these undefined for some arguments, which are therefore kept away from it.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native import libm
from tinygrad_mlp.compiler.native.ir import Vector


def floor_divide(x: Vector, y: Vector) -> Vector:
    if not x.is_float:
        return _whole_divmod(x, y)[0]
    truncated = libm.call("fmod", x, y)
    quotient = (x - truncated) / y
    quotient = quotient.unless(_has_other_sign(truncated, y), quotient - 1)
    whole = quotient.intrinsic("floor")
    whole = whole.unless(quotient - whole > 0.5, whole + 1)  # the division may have fallen short
    whole = whole.unless(quotient.compare("eq", 0), x.like(0).intrinsic("copysign", x / y))
    return whole.unless(y.compare("eq", 0), x / y)


def remainder(x: Vector, y: Vector) -> Vector:
    """It has the sign of `y`, as in Python."""
    if not x.is_float:
        return _whole_divmod(x, y)[1]
    truncated = libm.call("fmod", x, y)
    return truncated.unless(_has_other_sign(truncated, y), truncated + y).intrinsic("copysign", y)


def _has_other_sign(rest: Vector, y: Vector) -> Vector:
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


def _whole_divmod(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    is_zero = y.compare("eq", 0)
    if x.dtype.kind == "u":
        quotient = x.binary("udiv", divisor := y.unless(is_zero, 1))
        return quotient.unless(is_zero, 0), x - quotient * divisor
    is_minus_one = y.compare("eq", -1)  # by which the lowest integer would overflow
    quotient = x.binary("sdiv", divisor := y.unless(is_zero | is_minus_one, 1))
    rest = x - quotient * divisor
    is_above = _has_other_sign(rest, y)
    quotient = quotient.unless(is_above, quotient - 1).unless(is_minus_one, -x)
    return quotient.unless(is_zero, 0), rest.unless(is_above, rest + y)


def shifted_left(x: Vector, by: Vector) -> Vector:
    return (x << by).unless(_is_too_far(by), 0)


def shifted_right(x: Vector, by: Vector) -> Vector:
    sign = x >> 8 * x.dtype.itemsize - 1 if x.dtype.kind == "i" else 0
    return (x >> by).unless(_is_too_far(by), sign)


def _is_too_far(by: Vector) -> Vector:
    return by.view("u").compare("ge", 8 * by.dtype.itemsize)


def to_integer(x: Vector, dtype: np.dtype[Any]) -> Vector:
    """What does not fit becomes the lowest int32 or int64, as on x86, and so is no valid index."""
    signed: np.dtype[Any] = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    limit = -float(np.iinfo(signed).min)
    whole = x.convert("fptosi", signed).unless(abs(x).compare("ge", limit, True), -int(limit))
    if dtype != np.uint64:
        return whole.astype(dtype)
    is_upper_half = x.compare("ge", limit) & (x < 2 * limit)
    return whole.astype(dtype).unless(is_upper_half, x.convert("fptoui", dtype))

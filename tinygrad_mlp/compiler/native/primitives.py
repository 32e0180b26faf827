"""The elementwise primitives on vectors, with NumPy's answers for NaN and infinity."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.canonical import COMBINERS
from tinygrad_mlp.compiler.native import elementary, libm, rounding, trigonometry
from tinygrad_mlp.compiler.native.ir import Vector
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import scalar_of

_FLOATS, _NUMBERS, _BITS, _ANY = "f", "fiu", "biu", "bfiu"
_DTYPES = {np.dtype(code) for code in "?fd" + np.typecodes["AllInteger"]}  # in our byte order


def _is_nan(x: Vector) -> Vector:
    return x.compare("ne", x, if_nan=True)


def _extreme(relation: str) -> Callable[[Vector, Vector], Vector]:
    def choose(x: Vector, y: Vector) -> Vector:
        chosen = y.unless(x.compare(relation, y), x)  # y if either is NaN
        return chosen.unless(_is_nan(x), x) if x.is_float else chosen

    return choose


def _comparison(relation: str) -> Callable[[Vector, Vector], Vector]:
    return lambda x, y: x.compare(relation, y, if_nan=relation == "ne")


def _logical(instruction: str) -> Callable[[Vector, Vector], Vector]:
    return lambda x, y: x.astype(np.dtype(bool)).binary(instruction, y.astype(np.dtype(bool)))


def _sign(x: Vector) -> Vector:
    return x.unless(x > 0, 1).unless(x < 0, -1)


def _heaviside(x: Vector, at_zero: Vector) -> Vector:
    return _sign(x).unless(x < 0, 0).unless(x.compare("eq", 0), at_zero)


def _in_float64(code: Callable[..., Vector]) -> Callable[..., Vector]:
    return lambda *args: code(*(x.astype(np.dtype(float)) for x in args)).astype(args[0].dtype)


def _to_whole(intrinsic: str) -> Callable[[Vector], Vector]:
    return lambda x: x.intrinsic(intrinsic) if x.is_float else x


def _logaddexp(x: Vector, y: Vector) -> Vector:
    gap = abs(x - y).unless(x.compare("eq", y), 0)  # between equal infinities too
    return y.unless(x > y, x) + elementary.log1p(elementary.exp(-gap))


# For each primitive: the kinds of dtype that it takes, and its code.
_PRIMITIVES: dict[str, tuple[str, Callable[..., Vector]]] = {
    "add": (_NUMBERS, operator.add),
    "subtract": (_NUMBERS, operator.sub),
    "multiply": (_NUMBERS, operator.mul),
    "divide": (_FLOATS, operator.truediv),
    "negative": (_NUMBERS, operator.neg),
    "square": (_NUMBERS, lambda x: x * x),
    "reciprocal": (_FLOATS, lambda x: x.like(1) / x),
    "absolute": (_NUMBERS, lambda x: abs(x) if x.is_float else x.unless(x < 0, -x)),
    "remainder": (_NUMBERS, rounding.remainder),
    "floor_divide": (_NUMBERS, rounding.floor_divide),
    **{name: (_NUMBERS, _to_whole(name)) for name in ("floor", "ceil", "rint", "trunc")},
    "sign": (_NUMBERS, _sign),
    "sqrt": (_FLOATS, lambda x: x.intrinsic("sqrt")),
    "exp": (_FLOATS, elementary.exp),
    "expm1": (_FLOATS, elementary.expm1),
    "log": (_FLOATS, elementary.log),
    "log1p": (_FLOATS, elementary.log1p),
    "log2": (_FLOATS, lambda x: elementary.log(x) * (1 / math.log(2))),
    "log10": (_FLOATS, lambda x: elementary.log(x) * (1 / math.log(10))),
    "tanh": (_FLOATS, elementary.tanh),
    "sinh": (_FLOATS, elementary.sinh),
    "cosh": (_FLOATS, elementary.cosh),
    "sin": (_FLOATS, trigonometry.sin),
    "cos": (_FLOATS, trigonometry.cos),
    "tan": (_FLOATS, trigonometry.tan),
    "arctan": (_FLOATS, trigonometry.arctan),
    "heaviside": (_FLOATS, _heaviside),
    "hypot": (_FLOATS, _in_float64(partial(libm.call, "hypot"))),  # Windows has no hypotf
    "ndtr": (_FLOATS, _in_float64(lambda x: libm.call("erfc", x * -math.sqrt(0.5)) * 0.5)),
    "logaddexp": (_FLOATS, _logaddexp),
    **{kind: (_FLOATS, partial(libm.call, name)) for kind, name in libm.FUNCTIONS.items()},
    "maximum": (_ANY, _extreme("gt")),
    "minimum": (_ANY, _extreme("lt")),
    "less": (_ANY, _comparison("lt")),
    "less_equal": (_ANY, _comparison("le")),
    "greater": (_ANY, _comparison("gt")),
    "greater_equal": (_ANY, _comparison("ge")),
    "equal": (_ANY, _comparison("eq")),
    "not_equal": (_ANY, _comparison("ne")),
    "isnan": (_FLOATS, _is_nan),
    "isinf": (_FLOATS, lambda x: abs(x).compare("eq", math.inf)),
    "isfinite": (_FLOATS, lambda x: abs(x) < math.inf),
    "logical_and": (_ANY, _logical("and")),
    "logical_or": (_ANY, _logical("or")),
    "logical_xor": (_ANY, _logical("xor")),
    "logical_not": (_ANY, lambda x: x.compare("eq", 0)),
    "bitwise_and": (_BITS, operator.and_),
    "bitwise_or": (_BITS, operator.or_),
    "bitwise_xor": (_BITS, lambda x, y: x.binary("xor", y)),
    "invert": (_BITS, lambda x: x.binary("xor", -1)),
    "left_shift": ("iu", rounding.shifted_left),
    "right_shift": ("iu", rounding.shifted_right),
    "where": (_ANY, lambda condition, x, y: y.unless(condition, x)),
    "copy": (_ANY, lambda x: x),
}


def fits_in_vectors(step: Var) -> bool:
    """Whether the step's result and arguments are all arrays that a register can hold part of."""
    for var in (step, *step.args):
        if not isinstance(var, Var) or 0 in var.shape or var.dtype not in _DTYPES:
            return False
    return True


def is_supported(step: Var) -> bool:
    """Whether `step` is an elementwise step or a reduction that has code here."""
    kind = COMBINERS.get(step.kind, step.kind)
    if (kind not in _PRIMITIVES and kind != "astype") or not fits_in_vectors(step):
        return False
    last = step.args[-1]
    if kind == "astype":
        return True
    same_dtypes = kind == "where" or step.args[0].dtype == last.dtype
    return same_dtypes and last.dtype.kind in _PRIMITIVES[kind][0]


def evaluate(step: Var, args: list[Vector]) -> Vector:
    if step.kind == "astype":
        is_truncated = args[0].is_float and step.dtype.kind in "iu"
        return (rounding.to_integer if is_truncated else Vector.astype)(args[0], step.dtype)
    bound = scalar_of(step.args[1]) if step.kind in ("maximum", "minimum") else None
    if bound is not None and not math.isnan(bound):  # so a NaN need only stay as it is
        relation = "l" if step.kind == "maximum" else "g"
        relation += "t" if bound else "e"  # a tie matters only between 0.0 and -0.0
        return args[0].unless(args[0].compare(relation, args[1]), args[1])
    return _PRIMITIVES[step.kind][1](*args)


def combine(reduction: Var, x: Vector, y: Vector) -> Vector:
    return _PRIMITIVES[COMBINERS[reduction.kind]][1](x, y)


def identity(reduction: Var) -> Any:
    """The value from which a reduction starts."""
    if reduction.kind == "sum":
        return 0
    dtype = reduction.dtype
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction.kind == "max" else np.iinfo(dtype).max
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (False, True)
    return low if reduction.kind == "max" else high

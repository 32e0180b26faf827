"""Arithmetic and the elementary functions.

No rule here thinks about broadcasting: the backward walk undoes it for all of them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.conversions import as_operand
from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.define import op, ufunc_op

subtract = ufunc_op(np.subtract, lambda grad, out, x, y: grad, lambda grad, out, x, y: -grad)
multiply = ufunc_op(np.multiply, lambda grad, out, x, y: grad * y, lambda grad, out, x, y: grad * x)
divide = ufunc_op(
    np.divide, lambda grad, out, x, y: grad / y, lambda grad, out, x, y: -grad * out / y
)
remainder = ufunc_op(
    np.remainder, lambda grad, out, x, y: grad, lambda grad, out, x, y: -grad * (x // y)
)
negative = ufunc_op(np.negative, lambda grad, out, x: -grad)
square = ufunc_op(np.square, lambda grad, out, x: grad * 2 * x)
sqrt = ufunc_op(np.sqrt, lambda grad, out, x: grad / (2 * out))
cbrt = ufunc_op(np.cbrt, lambda grad, out, x: grad / (3 * out * out))
reciprocal = ufunc_op(np.reciprocal, lambda grad, out, x: -grad * out * out)

exp = ufunc_op(np.exp, lambda grad, out, x: grad * out)
exp2 = ufunc_op(np.exp2, lambda grad, out, x: grad * out * math.log(2))
expm1 = ufunc_op(np.expm1, lambda grad, out, x: grad * np.exp(x))
log = ufunc_op(np.log, lambda grad, out, x: grad / x)
log1p = ufunc_op(np.log1p, lambda grad, out, x: grad / (1 + x))
log2 = ufunc_op(np.log2, lambda grad, out, x: grad / x / math.log(2))
log10 = ufunc_op(np.log10, lambda grad, out, x: grad / math.log(10) / x)
heaviside = ufunc_op(np.heaviside, None, lambda grad, out, x, at_zero: np.where(x == 0, grad, 0))

# The slope at a corner is 0 by convention. Differentiating the convention would give x**2, written
# as abs(x)**2, a second derivative of 0. So this op, which sets the slope, has NaN for its own.
corner = op(
    "corner",
    lambda slope, at: np.where(at, 0, slope),
    lambda grad, out, slope, at: np.where(at, np.nan, grad),
    None,
    elementwise=True,
)


def _absolute_rule(grad: Value, out: Value, x: Value) -> Value:
    if not getattr(grad, "requires_grad", False):  # then nothing curves on either side of 0
        return grad * np.sign(x)
    is_smoothed = (x == 0) & (grad == 0)  # by what comes after, such as a square
    return grad * corner(np.where(is_smoothed, x, np.sign(x)), is_smoothed)


absolute = ufunc_op(np.absolute, _absolute_rule)


def _power_base_rule(grad: Value, out: Value, x: Value, y: Value) -> Value:
    # x**0 is constant, but the formula y * x**(y - 1) would make it 0 * inf at x = 0.
    if isinstance(y, int | float):
        return grad * y * (x if y == 2 else x ** (y - 1)) if y else np.zeros(grad.shape, grad.dtype)
    y = y.astype(out.dtype)
    return grad * y * x ** np.where((x == 0) & (y == 0), 1, y - 1)


def _power_exponent_rule(grad: Value, out: Value, x: Value, y: Value) -> Value:
    base = np.where(x == 0, 1, x)  # 0**y is 0 for every positive y
    return grad * out * np.log(base.astype(out.dtype))  # the log of an int8 would be a float16


power = ufunc_op(np.power, _power_base_rule, _power_exponent_rule)


def _to_winner(grad: Value, wins: Value, ties: Value) -> Value:
    """The gradient goes to the argument that was chosen; a tie splits it evenly."""
    return np.where(wins, grad, np.where(ties, 0.5 * grad, 0))


maximum = ufunc_op(
    np.maximum,
    lambda grad, out, x, y: _to_winner(grad, x > y, x == y),
    lambda grad, out, x, y: _to_winner(grad, y > x, x == y),
)
minimum = ufunc_op(
    np.minimum,
    lambda grad, out, x, y: _to_winner(grad, x < y, x == y),
    lambda grad, out, x, y: _to_winner(grad, y < x, x == y),
)
where = op(
    "where",
    np.where,
    None,
    lambda grad, out, condition, x, y: np.where(condition, grad, 0),
    lambda grad, out, condition, x, y: np.where(condition, 0, grad),
    elementwise=True,
    primitive=True,
)

copy = op("copy", np.array, lambda grad, out, x: grad, elementwise=True, primitive=True)
cast = op(
    "astype",
    lambda x, dtype: x.astype(dtype),
    lambda grad, out, x, dtype: grad,
    elementwise=True,
    primitive=True,
)


def inexact(x: Value) -> Value:
    """`x` in the floats that a ufunc would choose for it."""
    return x if x.dtype.kind == "f" else x.astype(np.result_type(x.dtype, np.float16))


implements(np.conjugate)(lambda x: x.astype(np.int8) if x.dtype == bool else copy(x))
implements(np.fabs)(lambda x: absolute(inexact(x)))


@implements(np.where)
def _where(condition: Value, *choices: Value) -> Value:
    if len(choices) not in (0, 2):
        raise ValueError("where needs both of the values to choose from, or neither.")
    return where(condition, *choices) if choices else np.nonzero(condition)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Value = 0) -> Value:
    chosen = as_value(default).astype(np.result_type(*map(as_operand, [*choicelist, default])))
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        chosen = where(condition, choice, chosen)
    return chosen


@implements(np.copy, np.positive)
def _copy(a: Value) -> Value:
    return copy(a)


implements(np.real)(lambda val: val)


@implements(np.astype)
def _astype(x: Value, dtype: DTypeLike, *, copy: bool = True) -> Value:
    return x if not copy and x.dtype == dtype else cast(x, dtype=np.dtype(dtype))


@implements(np.clip)
def _clip(
    a: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = as_value(a)
    if a.dtype.kind in "iu":  # a bound that the dtype cannot hold, such as -1 for uint8, is idle
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low < limits.min else low
        high = None if type(high) is int and high > limits.max else high
    if a.dtype.kind != "f":  # all three are promoted together, not in pairs
        bounds = [bound for bound in (low, high) if bound is not None]
        a = a.astype(np.result_type(a, *(b if np.isscalar(b) else as_value(b) for b in bounds)))
    raised = copy(a) if low is None else maximum(a, low)
    return raised if high is None else minimum(raised, high)

"""The product of an array's elements. Its slope in each one is the product of the others.

The usual rule, `out / x`, fails at zeros, so the others are really multiplied. Their powers of two
are set aside first, so that nothing overflows or underflows on the way to a result that fits.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.reductions import Axis, gathered_in_front, in_dtype
from tinygrad_mlp.ops.shapes import flat_unless


def _others_in_pairs(factors: Value) -> Value:
    """For each row, the product of all other rows: its neighbour, times all other pairs."""
    length, one = len(factors), np.ones((1, *factors.shape[1:]), factors.dtype)
    if length == 1:
        return one
    if length % 2:
        factors = np.concatenate([factors, one])
    left, right = factors[0::2], factors[1::2]
    other_pairs = _others_in_pairs(left * right)
    others = np.stack([right * other_pairs, left * other_pairs], axis=1)
    return others.reshape(factors.shape)[:length]


def _split(factors: Value) -> tuple[Value, Value]:
    """Mantissas and exponents, such that any run of mantissas has a product between 1/2 and 2."""
    factors = factors.astype(np.float64)
    sizes = np.where(np.isfinite(factors) & (factors != 0), abs(factors), 1)
    running = np.rint(np.cumsum(np.log2(sizes), axis=0))
    exponents = np.concatenate([running[:1], np.diff(running, axis=0)])
    return _times_power_of_two(factors, -exponents), exponents


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    """In two steps, since the power itself may be out of range."""
    exponent = np.clip(exponent, -2000, 2000)
    half = np.floor(exponent / 2)
    return x * 2.0**half * 2.0 ** (exponent - half)


def _prod_of_rows(factors: Value) -> Value:
    if factors.dtype.kind != "f":
        return factors[0] * _others_in_pairs(factors)[0]
    mantissas, exponents = _split(factors)
    product = mantissas[0] * _others_in_pairs(mantissas)[0]
    return _times_power_of_two(product, exponents.sum(axis=0)).astype(factors.dtype)


def product_of_others(factors: Value) -> Value:
    """For each row, the product of all other rows, in float64."""
    mantissas, exponents = _split(factors)
    return _times_power_of_two(_others_in_pairs(mantissas), exponents.sum(axis=0) - exponents)


prod = op("prod", _prod_of_rows, lambda grad, out, factors: grad * product_of_others(factors))


@implements(np.prod)
def _prod(a: Value, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    if dtype is not None:
        return in_dtype(dtype, _prod, a, axis=axis, keepdims=keepdims)
    factors = gathered_in_front(a, axis, keepdims)
    if a.dtype.kind != "f":
        factors = factors.astype(np.zeros(0, a.dtype).prod().dtype)
    return prod(factors) if len(factors) else factors.sum(axis=0) + 1


def _cumprod_rule(grad: Value, out: Value, x: Value, axis: int) -> Value:
    """Factor i gets the product before it, times `later[i] = grad[i] + x[i + 1] * later[i + 1]`.

    That recurrence is solved without dividing, in passes that each reach twice as far.
    """
    later, out, x = (np.moveaxis(array, axis, 0) for array in (grad, out, x))
    between, reach = x[1:].astype(np.float64), 1  # the product of the next `reach` factors
    while reach < len(x):
        later = np.concatenate([later[:-reach] + between * later[reach:], later[-reach:]])
        between, reach = between[:-reach] * between[reach:], 2 * reach
    return np.moveaxis(np.concatenate([later[:1], out[:-1] * later[1:]]), 0, axis)


cumprod = op("cumprod", np.cumprod, _cumprod_rule, primitive=True)


@implements(np.cumprod)
def _cumprod(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    a, axis = flat_unless(axis, a)
    return in_dtype(dtype, cumprod, a, axis=axis)

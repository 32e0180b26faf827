"""The product of an array's elements. Its slope in each one is the product of the others.

The usual rule, `out / x`, fails at zeros, so the others are really multiplied. Their powers of two
are set aside first, so that nothing overflows or underflows on the way to a result that fits.
"""

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.reductions import Axis, axes_of, count


def _product_of_others(factors: Value) -> Value:
    """For each row, the product of all other rows: its neighbour, times all other pairs."""
    length, one = len(factors), np.ones((1, *factors.shape[1:]), factors.dtype)
    if length == 1:
        return one
    if length % 2:
        factors = np.concatenate([factors, one])
    left, right = factors[0::2], factors[1::2]
    other_pairs = _product_of_others(left * right)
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
        return factors[0] * _product_of_others(factors)[0]
    mantissas, exponents = _split(factors)
    product = mantissas[0] * _product_of_others(mantissas)[0]
    return _times_power_of_two(product, exponents.sum(axis=0)).astype(factors.dtype)


def _prod_rule(grad: Value, out: Value, factors: Value) -> Value:
    mantissas, exponents = _split(factors)
    others = _product_of_others(mantissas)
    return grad * _times_power_of_two(others, exponents.sum(axis=0) - exponents)


prod = op("prod", _prod_of_rows, _prod_rule)


@implements(np.prod)
def _prod(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    axes = axes_of(a, axis)
    kept = [k for k in range(a.ndim) if k not in axes]
    shape = [1 if k in axes else n for k, n in enumerate(a.shape) if keepdims or k in kept]
    factors = a.transpose([*axes, *kept]).reshape(count(a, axis), *shape)
    if a.dtype.kind != "f":
        factors = factors.astype(np.zeros(0, a.dtype).prod().dtype)
    return prod(factors) if len(factors) else factors.sum(axis=0) + 1

"""Determinants. The slope of one is its matrix of cofactors, which a singular matrix has too."""

import numpy as np

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import NumpyLike, Value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.factors import Factorization, SlogdetResult
from tinygrad_mlp.ops.linalg import identity, inv, nan_where
from tinygrad_mlp.ops.prod import product_of_others
from tinygrad_mlp.ops.views import scalar_if_0d

_WORST_CONDITION = 1e7  # beyond it, the roundings of det and inv may not cancel to 8 digits


def _others(factors: Value) -> Value:
    """Along the last axis, the product of all the other factors."""
    return np.moveaxis(product_of_others(np.moveaxis(factors, -1, 0)), 0, -1).astype(factors.dtype)


def _rotations(a: Value) -> tuple[Value, Value, Value, Value]:
    """The SVD of `a`, and whether it turns space inside out. NaN is passed on, not refused."""
    is_finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(is_finite, a, 0))
    return u, s, vh, nan_where(~is_finite, np.sign(det(u @ vh))[..., None, None])


def _cofactors(a: Value) -> Value:
    """`det(a) * inv(a).T`. Where that fails, those of the diagonal matrix of singular values."""
    volume = det(a)[..., None, None]
    is_flat = (abs(volume) < np.finfo(a.dtype).tiny) | np.isinf(volume)
    inverse = inv(np.where(is_flat, identity(a), a))
    condition = abs(a * inverse.mT).max(axis=(-2, -1), keepdims=True)  # whatever the rows' units
    is_flat = is_flat | (condition > _WORST_CONDITION)
    regular = np.where(is_flat, 0, inverse.mT) * np.where(is_flat, 0, volume)
    if not isinstance(is_flat, NumpyLike) and not is_flat.any():  # a traced program does both
        return regular
    u, s, vh, sign = _rotations(np.where(is_flat, a, identity(a)))
    return np.where(is_flat, sign * (u * _others(s)[..., None, :]) @ vh, regular)


def _cofactors_rule(grad: Value, out: Value, a: Value) -> Value:
    """At a diagonal matrix, the determinant curves by the products that leave out two entries."""
    u, s, vh, sign = _rotations(a)
    eye = identity(a)
    without_two = _others(np.where(eye == 1, 1, s[..., None, :])) * (1 - eye)
    turned = u.mT @ grad @ vh.mT
    diagonal = without_two @ (turned * eye).sum(axis=-1, keepdims=True)
    return sign * u @ (diagonal * eye - without_two * turned.mT) @ vh


cofactors = op("cofactors", _cofactors, _cofactors_rule)
det: Op = op(
    "det",
    np.linalg.det,
    lambda grad, out, a: grad[..., None, None] * (cofactors(a) if a.size else a),
    primitive=True,
)
implements(np.linalg.det)(lambda a: det(a))


def _slogdet_rule(grad: Value, out: Value, a: Value) -> Value:
    is_singular = out[..., :1, None] == 0
    inverse = inv(np.where(is_singular, identity(a), a))
    return nan_where(is_singular, grad[..., 1:, None]) * inverse.mT


slogdet = Factorization(np.linalg.slogdet, _slogdet_rule)


@implements(np.linalg.slogdet)
def _slogdet(a: Value) -> SlogdetResult:
    packed = slogdet(a)
    return SlogdetResult(np.sign(packed[..., 0]), scalar_if_0d(packed[..., 1]))

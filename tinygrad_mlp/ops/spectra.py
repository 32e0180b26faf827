"""Eigenvalues and singular values, with their vectors.

A vector turns toward each other one at a rate of 1 / (the gap between their values). Where values
repeat, their vectors are an arbitrary choice, and what depends on that choice gets a NaN gradient.
"""

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, implements
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.elementwise import corner
from tinygrad_mlp.ops.factors import EighResult, Factorization, SVDResult, unpack
from tinygrad_mlp.ops.linalg import identity, nan_where, onto_lower_triangle

_ROUNDING = 32  # epsilons: equal values come out of LAPACK a few of them apart


# Vectors with a gradient of 0 may be unused, or just multiplied by 0, as in `v * log(w) @ v.T` at
# the identity. Only the graph knows which. So the factors are packed with a flag, and the vectors
# are reached through an op whose rule sets the flag's gradient to 1.
def _raise_flag(grad: Value, out: Value, packed: Value) -> Value:
    return np.concatenate([grad, np.ones((*grad.shape[:-1], 1), grad.dtype)], -1)


vectors_of = op("vectors_of", lambda packed: packed[..., :-1], _raise_flag, primitive=True)


def _resolution(values: Value) -> Value:
    """For each row of `values`, the least gap that is more than rounding."""
    return _ROUNDING * np.finfo(values.dtype).eps * abs(values).max(axis=-1, keepdims=True)


def _over(numerator: Value, gaps: Value, is_tied: Value) -> Value:
    return np.where(is_tied, 0, numerator) / np.where(is_tied, 1, gaps)


def _within_basis(
    values: Value, d_values: Value, turning: Value, is_used: Value, is_at_edge: Value = False
) -> Value:
    """The gradient at the diagonal matrix of `values`, which are a row.

    `turning[i, j]` is the gradient of turning vector j toward vector i. `is_used` marks the
    vectors that count, and `is_at_edge` the values that are tied with something besides `values`.
    """
    eye, eps = identity(turning), np.finfo(values.dtype).eps
    gaps = values - values.mT
    is_tied = abs(gaps) <= _resolution(values)
    is_repeated = (is_tied.sum(axis=-2, keepdims=True) > 1) | is_at_edge

    # Equal values trade places at the least change. That is a corner, unless their slopes agree.
    are_equal = abs(gaps) <= _ROUNDING * eps * abs(values)
    slack = np.sqrt(eps) * abs(d_values).max(axis=-1, keepdims=True) + abs(gaps) / np.sqrt(eps)
    is_corner = (are_equal & (abs(d_values - d_values.mT) > slack)).any(axis=-2, keepdims=True)
    if getattr(d_values, "requires_grad", False):  # forward mode cannot see whether they will
        d_values = np.where(is_repeated, d_values, 0) + corner(d_values, is_repeated)

    inner = d_values * eye + _over(turning - turning.mT, 2 * gaps, is_tied)
    return nan_where(is_corner | (is_repeated & is_used), inner)


def _are_used(grad: Value, d_values: Value, *d_vectors: Value) -> Value:
    """Which vectors have a gradient, or might be hidden behind a factor of 0."""
    is_used = (grad[..., -1:, None] != 0) & (d_values != 0)
    for columns in d_vectors:
        is_used = is_used | (columns != 0).any(axis=-2, keepdims=True)
    return is_used


def _eigh_parts(packed: Value, n: int) -> EighResult:
    return EighResult(packed[..., :n], unpack(vectors_of(packed), [(n,), (n, n)])[1])


def _eigh_rule(grad: Value, out: Value, a: Value) -> Value:
    if not a.size:
        return np.zeros(a.shape, a.dtype)
    n = a.shape[-1]
    (w, v), (d_w, d_v) = _eigh_parts(out, n), unpack(grad, [(1, n), (n, n)])
    inner = _within_basis(w[..., None, :], d_w, v.mT @ d_v, _are_used(grad, d_w, d_v))
    return onto_lower_triangle(v @ inner @ v.mT)


eigh = Factorization(np.linalg.eigh, _eigh_rule, has_flag=True)


@implements(np.linalg.eigh)
def _eigh(a: Value, UPLO: str = "L") -> EighResult:  # noqa: N803
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f'UPLO names the triangle to read, "L" or "U", not {UPLO!r}.')
    return _eigh_parts(eigh(a.mT if UPLO.upper() == "U" else a), a.shape[-1])


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(a, UPLO).eigenvalues)  # noqa: N803


def _svd_shapes(a: Value, full_matrices: bool) -> list[tuple[int, ...]]:
    m, n = a.shape[-2:]
    k = min(m, n)
    return [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]


def _svd_parts(packed: Value, a: Value, full_matrices: bool) -> SVDResult:
    shapes = _svd_shapes(a, full_matrices)
    u, _, vh = unpack(vectors_of(packed), shapes)
    return SVDResult(u, unpack(packed, shapes[:2])[1], vh)


def _svd_rule(grad: Value, out: Value, a: Value, full_matrices: bool) -> Value:
    if not a.size:
        return np.zeros(a.shape, a.dtype)
    u, s, vh = _svd_parts(out, a, full_matrices)
    d_u, d_s, d_vh = unpack(grad, _svd_shapes(a, full_matrices))
    s, d_s = s[..., None, :], d_s[..., None, :]
    if a.shape[-2] < a.shape[-1]:
        return _tall_svd_share(grad, vh.mT, s, u, d_vh.mT, d_s, d_u).mT
    return _tall_svd_share(grad, u, s, vh.mT, d_u, d_s, d_vh.mT)


def _tall_svd_share(
    grad: Value, u: Value, s: Value, v: Value, d_u: Value, d_s: Value, d_v: Value
) -> Value:
    k = s.shape[-1]
    (u, spare), (d_u, d_spare) = ((part[..., :k], part[..., k:]) for part in (u, d_u))
    is_zero = s <= _resolution(s)
    # A singular value is like an absolute value: it has a corner at 0, where its vectors flip.
    is_used = _are_used(grad, d_s, d_u, d_v) | ((s == 0) & (d_s != 0))
    if spare.size:  # these belong to values of 0, so they are tied unless there is just one
        uses_spare = (d_spare != 0).any(axis=(-2, -1), keepdims=True)
        is_used = is_used | (uses_spare & is_zero)
        d_spare = nan_where(uses_spare & (spare.shape[-1] > 1), d_spare)

    left, right = u.mT @ d_u, v.mT @ d_v
    apart = left - right
    share = u @ (
        _within_basis(s, d_s, left + right, is_used, is_zero)
        + _over(apart - apart.mT, 2 * (s + s.mT), is_zero & is_zero.mT)
    )
    if u.shape[-2] > k:  # u can also turn out of its own span
        share = share + _over(d_u - u @ left - spare @ (d_spare.mT @ u), s, is_zero)
    return share @ v.mT


svd = Factorization(np.linalg.svd, _svd_rule, has_flag=True)


@implements(np.linalg.svd)
def _svd(a: Value, full_matrices: bool = True, compute_uv: bool = True) -> Value:
    is_full = bool(full_matrices and compute_uv)
    parts = _svd_parts(svd(a, full_matrices=is_full), a, is_full)
    return parts if compute_uv else parts.S


implements(np.linalg.svdvals)(lambda x: _svd(x, compute_uv=False))

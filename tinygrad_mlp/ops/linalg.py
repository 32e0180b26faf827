"""Solving, inverting and triangular factors, for a matrix or a stack of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Value, as_value, implements, unsupported
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.factors import Factorization, QRResult, unpack


def identity(a: Value) -> Value:
    return np.eye(a.shape[-1], dtype=a.dtype)


def nan_where(is_undefined: Value, grad: Value) -> Value:
    """A product, and no choice, so that forward mode meets the NaN too."""
    return grad * np.where(is_undefined, np.nan, np.ones((), grad.dtype))


def half_triangle(a: Value) -> Value:
    """The lower triangle, with half of the diagonal."""
    return a * np.tri(a.shape[-1], dtype=a.dtype) * (1 - identity(a) / 2)


def onto_lower_triangle(grad: Value) -> Value:
    """The gradient of a triangle that was read as a symmetric matrix: its entries count twice."""
    return half_triangle(grad + grad.mT)


def require_square(a: Value) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"The last two axes must be square, not as in {a.shape}.")


# From a @ x = b follows a @ dx = db - da @ x.
solve: Op = op(
    "solve",
    np.linalg.solve,
    lambda grad, x, a, b: -solve(a.mT, grad) @ x.mT,
    lambda grad, x, a, b: solve(a.mT, grad),
    primitive=True,
)
solve_vector: Op = op(
    "solve_vector",
    lambda a, b: np.linalg.solve(a, b[..., None])[..., 0],
    lambda grad, x, a, b: solve_vector(a.mT, -grad)[..., None] * x[..., None, :],
    lambda grad, x, a, b: solve_vector(a.mT, grad),
)
inv = op("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT, primitive=True)
implements(np.linalg.inv)(lambda a: inv(a))


@implements(np.linalg.solve)
def _solve(a: Value, b: Value) -> Value:
    b = as_value(b)
    return solve_vector(a, b) if b.ndim == 1 else solve(a, b)


def _cholesky_rule(grad: Value, lower: Value, a: Value) -> Value:
    """From a = L @ L.T follows dL = L @ half_triangle(inv(L) @ da @ inv(L).T)."""
    inverse = inv(lower)
    return onto_lower_triangle(inverse.mT @ half_triangle(lower.mT @ grad) @ inverse)


cholesky = op("cholesky", np.linalg.cholesky, _cholesky_rule, primitive=True)


@implements(np.linalg.cholesky)
def _cholesky(a: Value, *, upper: bool = False) -> Value:
    return cholesky(a.mT).mT if upper else cholesky(a)


def _qr_parts(packed: Value, a: Value) -> list[Value]:
    return unpack(packed, [a.shape[-2:], (a.shape[-1],) * 2])


def _qr_rule(grad: Value, out: Value, a: Value) -> Value:
    (q, r), (d_q, d_r) = _qr_parts(out, a), _qr_parts(grad, a)
    half = half_triangle(r @ d_r.mT - d_q.mT @ q)
    return solve(r, (d_q + q @ (half + half.mT)).mT).mT


qr = Factorization(np.linalg.qr, _qr_rule)


@implements(np.linalg.qr)
def _qr(a: Value, mode: str = "reduced") -> Value:
    if mode not in ("reduced", "r"):
        raise unsupported(f"numpy.linalg.qr with mode={mode!r}")
    if a.ndim > 1 and (rows := a.shape[-2]) < a.shape[-1]:  # the first columns settle Q
        q, r = _qr(a[..., :rows])
        r = np.concatenate([r, q.mT @ a[..., rows:]], -1)
    else:
        q, r = _qr_parts(qr(a), a)
    return r if mode == "r" else QRResult(q, r)


def _pinv_rule(grad: Value, out: Value, a: Value, **cutoff: float) -> Value:
    """Below full rank, the least change of `a` makes its pseudo-inverse jump."""
    rows, columns = a.shape[-2:]
    if rows < columns:
        return _pinv_rule(grad.mT, out.mT, a.mT).mT
    rank = (a * out.mT).sum(axis=(-2, -1), keepdims=True)  # the trace of a projection
    grad = nan_where(rank < columns - 0.5, grad)
    beside = grad.mT @ (out @ out.mT)
    return beside - a @ (out @ beside) - out.mT @ (grad @ out.mT)


pinv = op("pinv", np.linalg.pinv, _pinv_rule, primitive=True)


@implements(np.linalg.pinv)
def _pinv(a: Value, rcond: float | None = None, *, rtol: float | None = 1e-15) -> Value:
    cutoff = rtol if rcond is None else rcond
    return pinv(a, rtol=None if cutoff is None else float(cutoff))


@implements(np.linalg.lstsq)
def _lstsq(a: Value, b: Value, rcond: float | None = None) -> tuple[Value, ...]:
    a, b = as_value(a), as_value(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq cannot fit shape {a.shape} to {b.shape}.")
    eps = float(np.finfo(np.float64).eps)  # LAPACK works in float64, whatever it is given
    rcond = eps * max(a.shape) if rcond is None else eps if rcond < 0 else float(rcond)
    x, sizes = pinv(a, rtol=rcond) @ b, np.linalg.svdvals(a)
    residuals = np.atleast_1d(np.square(b - a @ x).sum(0))
    rank = np.sum(sizes > rcond * sizes[:1]).astype(np.int32)
    return x, residuals if len(a) > len(x) else residuals[:0], rank, sizes.astype(x.dtype)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Value, n: Any) -> Value:
    require_square(a)
    if not isinstance(n, int | np.integer):
        raise TypeError(f"The exponent of matrix_power must be an integer, not {n!r}.")
    if n < 0:
        return _matrix_power(inv(a), -n)
    if n < 2:
        return a if n else np.broadcast_to(identity(a), a.shape).copy()
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Value]) -> Value:
    """The smallest product first, so that a chain that ends in a vector makes only vectors."""
    chain = [as_value(array) for array in arrays]
    if len(chain) < 2 or any(matrix.ndim != 2 for matrix in chain[1:-1]):
        raise ValueError("multi_dot needs two arrays or more, and matrices between the ends.")

    def size_of_product(k: int) -> int:
        return math.prod(chain[k].shape[:-1] + chain[k + 1].shape[1:])

    while len(chain) > 1:
        k = min(range(len(chain) - 1), key=size_of_product)
        chain[k : k + 2] = [np.dot(chain[k], chain[k + 1])]
    return chain[0]

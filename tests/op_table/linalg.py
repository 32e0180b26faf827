"""Linear algebra. A symmetric function gets an unsymmetric matrix, of which it reads a triangle."""

import numpy as np
from numpy import linalg

from op_table.cases import SMALL, calls, case, each, joined
from tinygrad_mlp.ops.determinants import cofactors

SQUARE = [(3, 3)], [(2, 2, 2)], [(1, 1)], [(0, 0)]
OBLONG = [(3, 3)], [(4, 2)], [(2, 4)], [(2, 3, 2)]


def _spread(x):
    """Far from singular, positive definite, and with its eigenvalues well apart."""
    rows, columns = x.shape[-2:]
    return x / 2 + (np.eye(rows, columns) * (1.5 + np.arange(columns))).astype(x.dtype)


def _on_matrices(fn, *signatures, **options):
    return each(lambda a, *rest: fn(_spread(a), *rest), *signatures, domain=SMALL, **options)


def _minors(x):
    a = _spread(x)
    signed = np.zeros_like(a)
    for i, j in np.ndindex(a.shape[-2:]):
        signed[..., i, j] = (-1) ** (i + j) * linalg.det(np.delete(np.delete(a, i, -2), j, -1))
    return signed


EIGH = [
    *_on_matrices(lambda a: joined(linalg.eigh(a)), *SQUARE),
    *_on_matrices(lambda a: linalg.eigh(a, "U").eigenvectors[:, -1], [(3, 3)]),
]
SVD = [
    *_on_matrices(lambda a: joined(linalg.svd(a, full_matrices=False)), *OBLONG, [(0, 2)]),
    *_on_matrices(lambda a: joined(linalg.svd(a)), [(3, 2)], [(2, 2, 3)]),
    *_on_matrices(lambda a: linalg.svd(a).U[:, :2], [(4, 2)]),
    *_on_matrices(lambda a: linalg.svd(a, compute_uv=False), [(2, 3)]),
]

ROWS = {
    "solve": _on_matrices(
        linalg.solve,
        *([(3, 3), (3,)], [(3, 3), (3, 2)], [(2, 2, 2), (2,)], [(2, 1, 2, 2), (3, 2, 1)]),
        [(0, 0), (0,)],
    ),
    "solve_vector": _on_matrices(linalg.solve, [(2, 2), (2,)]),
    "inv": _on_matrices(linalg.inv, *SQUARE),
    "det": [*each(linalg.det, *SQUARE), case(lambda x: linalg.det(x * np.int8([1, 1, 0])), (3, 3))],
    "cofactors": _on_matrices(cofactors, [(3, 3)], [(2, 2, 2)], oracle=_minors),
    "slogdet": [
        *_on_matrices(lambda a: joined(linalg.slogdet(a)), *SQUARE),
        *_on_matrices(lambda a: linalg.slogdet(-a).sign * linalg.slogdet(-a).logabsdet, [(3, 3)]),
    ],
    "cholesky": [
        *_on_matrices(linalg.cholesky, *SQUARE),
        *_on_matrices(lambda a: linalg.cholesky(a, upper=True), [(3, 3)]),
    ],
    "qr": [
        *_on_matrices(lambda a: joined(linalg.qr(a)), *OBLONG),
        *_on_matrices(lambda a: linalg.qr(a, "r"), [(3, 2)]),
    ],
    "eigh": EIGH,
    "vectors_of": EIGH[:1],
    "eigvalsh": [
        *_on_matrices(linalg.eigvalsh, *SQUARE),
        *_on_matrices(lambda a: linalg.eigvalsh(a, UPLO="U"), [(3, 3)]),
    ],
    "svd": SVD,
    "svdvals": _on_matrices(linalg.svdvals, *OBLONG),
    "norm": calls(linalg.norm, (3, 2, 2), (2, (2, 0)), (-2, (0, 1), True), ("nuc", (1, 2))),
    "vector_norm": calls(
        linalg.vector_norm, (2, 3, 2), (), ({"axis": (0, 2), "ord": 1, "keepdims": True},)
    ),
    "matrix_norm": calls(linalg.matrix_norm, (2, 3, 2), (), ({"ord": 2},)),
    "diagonal": [
        *calls(np.diagonal, (4, 2), (1,), (-1,), (-3,), (-9,), (2,)),
        case(linalg.diagonal, (2, 2, 3)),
    ],
    "pinv": _on_matrices(linalg.pinv, *OBLONG),
    "lstsq": _on_matrices(
        lambda a, b: joined(linalg.lstsq(a, b)), [(4, 2), (4,)], [(3, 2), (3, 2)], [(2, 3), (2,)]
    ),
    "matrix_power": [
        *calls(lambda x, n: linalg.matrix_power(x / 3, n), (2, 2, 2), (0,), (1,), (2,), (5,)),
        *_on_matrices(lambda a: linalg.matrix_power(a, np.int64(-3)), [(3, 3)]),
    ],
    "multi_dot": each(
        lambda *chain: linalg.multi_dot(chain),
        *([(2, 3), (3, 2)], [(2,), (2, 3), (3,)], [(3, 2), (2, 3), (3, 2), (2,)]),
        domain=SMALL,
    ),
    "tensordot": [
        case(lambda x, y: np.tensordot(x, y, np.int64(1)), (2, 3), (3,)),
        case(linalg.tensordot, (2, 3), (2, 3)),
    ],
    "vecdot": [
        *each(np.vecdot, [(3,), (3,)], [(2, 1, 3), (2, 3)]),
        case(lambda x, y: linalg.vecdot(x, y, axis=0), (3, 2), (3,)),
    ],
    "matmul": [case(linalg.matmul, (2, 3), (3,))],
    "outer": [case(linalg.outer, (2,), (3,))],
    "trace": [case(linalg.trace, (2, 3, 3))],
    "matrix_transpose": [case(linalg.matrix_transpose, (2, 1, 3))],
    "kron": each(np.kron, [(2, 3), (2, 2)], [(2,), (2, 3)], [(), (2,)], [(0, 2), (2,)]),
    "cross": [
        *each(np.cross, [(3,), (3,)], [(2, 3), (3,)]),
        case(lambda x, y: np.cross(x, y, axis=0), (3, 2), (3, 2)),
        case(lambda x, y: np.cross(x, y, 0, 1, 0), (3, 2), (2, 3)),
        case(linalg.cross, (3,), (2, 3)),
    ],
}

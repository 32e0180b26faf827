"""Arithmetic, reductions, products, shapes, indexing and activations."""

import math

import numpy as np

import tinygrad_mlp as tg
from op_table.cases import (
    POSITIVE,
    SMALL,
    binary,
    case,
    each,
    einsum,
    joined,
    on_masks,
    over_axes,
    reduction,
    unary,
    with_options,
)
from tinygrad_mlp.ops.elementwise import corner
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.normal import normal_cdf
from tinygrad_mlp.ops.norms import unit


def _integers(x):
    return (x * 40).astype(np.int64)


def _spoiled(x):
    """`x` with an infinity for its large elements and NaN for its small ones."""
    return np.where(x > 1, np.inf, np.where(x < -1, np.nan, x))


# Oracles for what NumPy lacks: the textbook formulas, which are accurate on these small inputs.


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x):
    areas = [math.erfc(-value / math.sqrt(2)) / 2 for value in np.ravel(x).tolist()]
    return np.array(areas, x.dtype).reshape(x.shape)


def _softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _logsumexp(x, **options):
    return np.log(np.exp(x).sum(**options))


def _cross_entropy(labels, shape, reduction="none"):
    reduce = np.mean if reduction == "mean" else np.asarray
    targets = np.eye(shape[-1])[labels] if labels.dtype.kind == "i" else labels
    return case(
        lambda x: tg.softmax_cross_entropy(x, labels, reduction),
        shape,
        oracle=lambda x: reduce(-(targets.astype(x.dtype) * np.log(_softmax(x))).sum(-1)),
    )


MASK = np.array([[True, False, True], [False, False, True]])
PICKS = np.array([[2, 0], [1, 1]])

ROWS = {
    # Arithmetic and the elementary functions
    "add": binary(np.add) + binary(lambda x, y: x + y)[-2:],
    "subtract": binary(np.subtract) + binary(lambda x, y: x - y)[-2:],
    "multiply": binary(np.multiply) + binary(lambda x, y: x * y)[-2:],
    "divide": binary(np.divide, domain=POSITIVE) + binary(lambda x, y: x / y, domain=POSITIVE)[-2:],
    "remainder": [*binary(np.remainder), *binary(lambda x, y: x % y)[-2:]],
    "power": [
        *binary(np.power, domain=POSITIVE),
        case(lambda x: x**0 + x**1 + x**2 + x**3, (4,)),
        case(lambda x: x**-2 + 2**x, (4,), domain=POSITIVE),
        case(lambda x: x ** np.arange(4, dtype=np.int8), (2, 4)),
    ],
    "negative": [*unary(np.negative), case(lambda x: -x, (3,))],
    "positive": [*unary(np.positive), case(lambda x: +x, (3,))],
    "absolute": [*unary(np.absolute), case(abs, (5,))],
    **{
        fn.__name__: unary(fn)
        for fn in (np.fabs, np.square, np.tanh, np.exp, np.expm1, np.sin, np.cos, np.arctan)
    },
    **{fn.__name__: unary(fn) for fn in (np.sinh, np.cosh, np.copy)},
    **{
        fn.__name__: unary(fn, domain=POSITIVE)
        for fn in (np.sqrt, np.reciprocal, np.log, np.log2, np.log10)
    },
    "log1p": unary(np.log1p, domain=SMALL),
    "tan": unary(np.tan, domain=SMALL),
    "logaddexp": binary(np.logaddexp),
    "maximum": binary(np.maximum),
    "minimum": binary(np.minimum),
    "clip": [
        *unary(lambda x: np.clip(x, -1, 0.5)),
        case(lambda x: x.clip(min=0) + np.clip(x, None, 1), (6,)),
        case(lambda x, low, high: np.clip(x, low - 1, high + 1), (4, 3), (3,), (4, 1)),
    ],
    "where": [
        *each(lambda x, y: np.where(x > y, x, 2 * y), [(2, 3), (3,)], [(), ()], [(0,), ()]),
        case(lambda x: np.where(MASK, x, 0), (3,)),
        case(lambda x: np.where(MASK, 1.5, x), ()),
    ],
    "astype": [
        *unary(lambda x: x.astype(np.float64)),
        case(lambda x: np.astype(x * 3, np.int32), (5,)),
    ],
    # Masks, positions and shapes
    **{
        fn.__name__: [*binary(fn), case(lambda x, y, fn=fn: fn(np.rint(x), np.rint(y)), (9,), (9,))]
        for fn in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
    },
    **{fn.__name__: on_masks(fn) for fn in (np.logical_and, np.logical_or, np.logical_xor)},
    "bitwise_and": on_masks(lambda a, b: a & b),
    "bitwise_or": on_masks(lambda a, b: a | b),
    "bitwise_xor": on_masks(lambda a, b: a ^ b),
    "logical_not": unary(lambda x: np.logical_not(x > 0)),
    "invert": unary(lambda x: ~(x > 0)),
    "right_shift": unary(lambda x: _integers(x) >> 2),
    **{
        fn.__name__: each(lambda x, fn=fn: fn(_spoiled(x)), [(12,)], [()], [(0,)])
        for fn in (np.isfinite, np.isinf, np.isnan)
    },
    **{fn.__name__: unary(fn) for fn in (np.sign, np.floor, np.ceil, np.rint)},
    "floor_divide": [*binary(np.floor_divide), *binary(lambda x, y: x // y)[-2:]],
    "assertion": [
        case(lambda x: x * 2 if assertion(np.all(x < 3)) else x, (3,), oracle=lambda x: x * 2),
    ],
    "argmax": reduction(np.argmax, tuples=False, empty=False),
    "argmin": reduction(np.argmin, tuples=False, empty=False),
    "any": reduction(lambda x, **options: np.any(x > 1, **options)),
    "all": reduction(lambda x, **options: np.all(x > -1, **options)),
    "count_nonzero": reduction(lambda x, **options: np.count_nonzero(x > 0, **options)),
    "isclose": binary(lambda x, y: np.isclose(x, y, rtol=0.3, atol=0.5)),
    "allclose": [
        case(lambda x: np.allclose(x, x + 1e-10), (3,), traceable=False),
        case(np.allclose, (3,), (3,), traceable=False),
    ],
    "array_equal": [
        case(lambda x: np.array_equal(x, x), (3,), traceable=False),
        *each(np.array_equal, [(3,), (3,)], [(3,), (2,)], traceable=False),
    ],
    **{fn.__name__: unary(fn) for fn in (np.size, np.ndim, np.zeros_like, np.ones_like)},
    "shape": unary(lambda x: np.array(np.shape(x), int)),
    "empty_like": unary(lambda x: np.ones_like(np.empty_like(x))),
    "full_like": [*unary(lambda x: np.full_like(x, 1.5)), case(lambda x: np.full_like(x, 2), (2,))],
    "result_type": unary(lambda x: np.ones(2, np.result_type(x, np.float16, 1.0))),
    # Reductions
    "sum": [*reduction(np.sum), case(lambda x: x.sum(1), (2, 3))],
    "mean": [*reduction(np.mean, empty=False), case(lambda x: (x > 0).mean(0), (4, 3))],
    "prod": [*reduction(np.prod), case(lambda x: x.prod(), (7,))],
    "max": [*reduction(np.max, empty=False), case(lambda x: x.max(-1), (2, 3))],
    "min": [*reduction(np.min, empty=False), case(lambda x: x.min(-1), (2, 3))],
    "amax": [case(np.amax, (2, 3))],
    "amin": [case(np.amin, (2, 3))],
    "var": [*reduction(np.var, empty=False), case(lambda x: x.var(0, ddof=1), (4, 2))],
    "std": [*reduction(np.std, empty=False), case(lambda x: x.std(0, ddof=1), (4, 2))],
    "average": [
        case(lambda x: np.average(x, 1), (2, 3)),
        case(lambda x, w: np.average(x, weights=w), (2, 3), (2, 3), domain=POSITIVE),
        case(lambda x, w: np.average(x, -2, w, keepdims=True), (2, 3, 2), (3,), domain=POSITIVE),
        case(lambda x, w: np.average(x, (2, 0), w), (2, 3, 4), (4, 2), domain=POSITIVE),
    ],
    "cumsum": [*unary(np.cumsum), *each(lambda x: x.cumsum(-2), [(2, 3, 2)], [(0, 2)])],
    "norm": [
        *unary(np.linalg.norm),
        case(lambda x: np.linalg.norm(x, axis=-1, keepdims=True), (2, 3)),
        *(
            case(with_options(np.linalg.norm, {"ord": order, "axis": 0}), (3, 2))
            for order in (0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)
        ),
        *(
            case(with_options(np.linalg.norm, {"ord": order, "axis": (2, 0)}), (3, 2, 2))
            for order in ("fro", 1, -1, np.inf, -np.inf)
        ),
    ],
    "p_norm": [case(lambda x: np.linalg.norm(x, 2.5, -1), (2, 3))],
    "unit": [case(lambda x: x / unit(x, axis=0, p=2), (3, 2), oracle=lambda x: x)],
    "corner": unary(lambda x: corner(x * x, x > 2), oracle=lambda x: x * x),
    # Products
    "matmul": [
        *each(np.matmul, [(2, 3), (3, 4)], [(3,), (3,)], [(2, 3), (3,)], [(3,), (3, 2)]),
        *each(np.matmul, [(2, 2, 3), (3,)], [(3,), (2, 3, 2)], [(2, 2, 3), (3, 2)]),
        *each(np.matmul, [(2, 1, 2, 3), (2, 3, 1)], [(0, 2), (2, 3)], [(2, 0), (0, 3)]),
        case(lambda x: x @ x, (3, 3)),
    ],
    "dot": [
        *each(np.dot, [(2, 3), (3, 2)], [(3,), (3,)], [(), (3,)], [(2, 2, 3), (3,)]),
        *each(lambda x, y: x.dot(y), [(2, 2, 3), (2, 3, 2)], [(3,), (2, 3, 2)], [(0,), (0,)]),
    ],
    "inner": each(np.inner, [(3,), (3,)], [(2, 3), (4, 3)], [(), (2,)], [(0, 2), (2,)]),
    "vdot": each(np.vdot, [(2, 3), (3, 2)], [(), ()], [(0,), (0,)]),
    "outer": each(np.outer, [(2,), (3,)], [(2, 2), ()], [(0,), (3,)], [(2,), (0,)]),
    "tensordot": [
        case(np.tensordot, (2, 3, 2), (3, 2)),
        case(lambda x, y: np.tensordot(x, y, 0), (2,), (3,)),
        case(lambda x, y: np.tensordot(x, y, ([0, -1], [1, 0])), (2, 2, 3), (3, 2, 2)),
    ],
    "einsum": [
        einsum("ij,jk->ik", (2, 3), (3, 2)),
        einsum("kj,ji", (2, 3), (3, 4)),
        einsum("ii", (3, 3)),
        einsum("iji->ji", (2, 3, 2)),
        einsum("iii,i->i", (2, 2, 2), (2,)),
        einsum("...ij,...jk->...ik", (2, 1, 2, 3), (2, 3, 1)),
        einsum("i...i", (2, 3, 2)),
        einsum("bi, ij, bj -> b", (2, 3), (3, 2), (2, 2)),
        einsum("ij,ij->j", (1, 3), (2, 3)),
        einsum(",i->", (), (3,)),
        einsum("ij,jk", (2, 0), (0, 3)),
    ],
    "diag": [
        *each(np.diag, [(3,)], [(2, 3)], [(0,)]),
        *each(lambda x: np.diag(x, -1), [(2,)], [(3, 3)]),
    ],
    "scatter_add": [case(lambda x: np.diag(x, 1), (3,))],
    "diagonal": [
        *each(np.diagonal, [(3, 2)], [(0, 2)]),
        case(lambda x: x.diagonal(1, -1, 0), (3, 2, 3)),
        case(lambda x: x.diagonal(5), (2, 2)),
    ],
    "trace": [*each(np.trace, [(3, 3)], [(0, 0)]), case(lambda x: x.trace(-1, 1, 2), (2, 3, 3))],
    # Rearranging and joining
    "reshape": [
        case(lambda x: np.reshape(x, (3, -1)), (2, 3)),
        case(lambda x: x.T.reshape(2, 3), (2, 3)),
        case(lambda x: x.reshape(()), (1, 1)),
        case(lambda x: x.reshape(3, 0), (0, 2)),
    ],
    "ravel": [*unary(np.ravel), case(lambda x: x.T.flatten(), (2, 3))],
    "transpose": [
        *unary(np.transpose),
        case(lambda x: x.transpose(1, -1, 0), (2, 3, 2)),
        case(lambda x: x.transpose((2, 0, 1)), (2, 2, 2)),
    ],
    "matrix_transpose": [case(np.matrix_transpose, (2, 3)), case(lambda x: x.mT, (2, 1, 3))],
    "swapaxes": each(lambda x: np.swapaxes(x, 0, -1), [(2, 3, 2)], [(0, 2)], [(3,)]),
    "moveaxis": each(lambda x: np.moveaxis(x, (0, 1), (-1, 0)), [(2, 3, 2)], [(0, 2)]),
    "squeeze": [
        *each(np.squeeze, [(1, 3, 1)], [(1,)], [()], [(0, 1)]),
        case(lambda x: x.squeeze(-1), (1, 3, 1)),
    ],
    "expand_dims": unary(lambda x: np.expand_dims(x, (0, -1))),
    "atleast_1d": unary(np.atleast_1d),
    "atleast_2d": each(np.atleast_2d, [()], [(3,)], [(0,)], [(2, 1, 2)]),
    "broadcast_to": [
        *each(lambda x: np.broadcast_to(x, (2, 2, 3)), [(2, 1)], [()], [(2, 2, 3)]),
        case(lambda x: np.broadcast_to(x, (0, 3)), (1, 3)),
    ],
    "concatenate": [
        *each(lambda x, y: np.concatenate([x, y, x]), [(2, 3), (1, 3)], [(0,), (2,)]),
        case(lambda x, y: np.concatenate((x, np.ones((2, 1), x.dtype), y), -1), (2, 3), (2, 2)),
        case(lambda x, y: np.concatenate([x, y], axis=None), (2, 2), ()),
    ],
    "stack": each(lambda x, y: np.stack([x, y], -1), [(2, 3), (2, 3)], [(), ()], [(0,), (0,)]),
    "hstack": each(lambda x, y: np.hstack([x, y]), [(2, 3), (2, 1)], [(), (2,)], [(0,), (2,)]),
    "vstack": each(lambda x, y: np.vstack([x, y]), [(2, 3), (3,)], [(), ()], [(0, 2), (2,)]),
    "column_stack": each(lambda x, y: np.column_stack([x, y]), [(2, 3), (2,)], [(), ()]),
    "split": [
        *each(lambda x: joined(np.split(x, 2)), [(4, 2)], [(0, 2)]),
        case(lambda x: joined(np.split(x, [1, 1, 3, 9], axis=-1)), (2, 4)),
    ],
    "array_split": each(lambda x: joined(np.array_split(x, 3)), [(5,)], [(2, 2)]),
    # Indexing
    "getitem": [
        case(lambda x: x[1], (3, 2)),
        case(lambda x: x[-1, np.int64(0)], (3, 2)),
        case(lambda x: x[::-2, None, ..., 1:], (3, 2, 3)),
        case(lambda x: x[2:1], (3,)),
        *each(lambda x: x[()] + x[...] + x[None], [()], [(0,)]),
        case(lambda x: x[True] * x[np.True_], (2,)),
    ],
    "index": [
        case(lambda x: x[[0, 2, 0, -1]], (3, 2)),
        case(lambda x: x[PICKS, [1, 0]], (3, 2)),
        case(lambda x: x[[1, 1], :, [0, 0]], (2, 3, 2)),
        case(lambda x: x[1, :, PICKS], (2, 2, 3)),
        case(lambda x: x[[]], (3, 2)),
        case(lambda x: x[MASK], (2, 3)),
        case(lambda x: x[:, MASK[0]], (2, 3)),
        case(lambda x: x[x > 0], (3, 3), traceable=False),
        case(lambda x, y: x[np.arange(3), y.argmax(1)], (3, 4), (3, 4)),
        case(lambda x: x[0] * x[1] + x[[1, 1]] + x[:2], (3, 2)),
    ],
    "take": [
        case(lambda x: np.take(x, PICKS), (2, 2)),
        case(lambda x: x.take(1, axis=-1), (2, 3)),
        case(lambda x: np.take(x, MASK, axis=0), (2, 2)),
        case(lambda x: np.take(x, []), (2,)),
    ],
    "take_along_axis": [
        case(lambda x: np.take_along_axis(x, PICKS, 1), (2, 3)),
        case(lambda x: np.take_along_axis(x, PICKS[0], None), (2, 3)),
        case(lambda x, y: np.take_along_axis(x, y.argmin(0, keepdims=True), 0), (3, 2), (3, 2)),
    ],
    "repeat": [*unary(lambda x: np.repeat(x, 2)), case(lambda x: x.repeat([2, 0, 1], 1), (2, 3))],
    "tile": [*unary(lambda x: np.tile(x, 2)), case(lambda x: np.tile(x, (2, 1, 2)), (2, 2))],
    "flip": [*unary(np.flip), case(lambda x: np.flip(x, -1), (2, 3))],
    "diff": [*each(np.diff, [(2, 3)], [(0,)]), case(lambda x: np.diff(x, 2, axis=0), (4, 2))],
    # Activations and losses
    "relu": unary(tg.relu, oracle=lambda x: np.where(x > 0, x, 0)),
    "leaky_relu": [
        *unary(tg.leaky_relu, oracle=lambda x: np.maximum(x, 0.01 * x)),
        case(lambda x: tg.leaky_relu(x, 0.3), (5,), oracle=lambda x: np.maximum(x, 0.3 * x)),
    ],
    "sigmoid": unary(tg.sigmoid, oracle=_sigmoid),
    "softplus": unary(tg.softplus, oracle=lambda x: np.log(1 + np.exp(x))),
    "silu": unary(tg.silu, oracle=lambda x: x * _sigmoid(x)),
    "gelu": unary(tg.gelu, oracle=lambda x: x * _normal_cdf(x)),
    "normal_cdf": unary(normal_cdf, oracle=_normal_cdf),
    "softmax": over_axes(tg.softmax, _softmax),
    "log_softmax": over_axes(tg.log_softmax, lambda x, axis: np.log(_softmax(x, axis))),
    "logsumexp": reduction(tg.logsumexp, _logsumexp, empty=False),
    "cross_entropy": [
        _cross_entropy(np.array([2, 0, 2, 1]), (4, 3)),
        _cross_entropy(np.array([[0.25, 0.75, 0], [0.5, 0.25, 0.25]]), (2, 3)),
        _cross_entropy(PICKS, (2, 2, 3)),
        _cross_entropy(np.array(1), (3,)),
        _cross_entropy(np.zeros(0, int), (0, 3)),
        _cross_entropy(np.array([2, 0, 2, 1]), (4, 3), "mean"),
        _cross_entropy(PICKS, (2, 2, 3), "mean"),
        _cross_entropy(np.array(1), (3,), "mean"),
    ],
}

"""Sorting, editing, windows, missing values, grids and statistics."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from op_table.cases import POSITIVE, binary, calls, case, each, joined, reduction, unary
from tinygrad_mlp.ops.windows import convolve

GAPS = np.array([[0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]], bool)
KNOTS = np.array([-1.5, -0.4, 0.1, 1.2])
MODES = ("full", "same", "valid")


def _skipping_gaps(fn, *more):
    return [
        *calls(lambda x, *a, **k: fn(np.where(GAPS, np.nan, x), *a, **k), (3, 4), (), (0,), *more),
        case(fn, (3,)),
    ]


def _sliding(fn):
    lengths = [((5,), (2,)), ((2,), (5,)), ((3,), (4,)), ((3,), (3,)), ((1,), (3,))]
    return [
        case(lambda a, v, mode=mode: fn(a, v, mode), *pair) for mode in MODES for pair in lengths
    ]


def _ranked(fn, whole):
    return [
        *calls(fn, (5,), (0.3 * whole,), (whole,), ([0.1 * whole, 0.5 * whole],)),
        *calls(fn, (2, 3, 2), (0.7 * whole, (0, 2)), ([0, 0.4 * whole], 1, {"keepdims": True})),
        *calls(fn, (6,), *((0.45 * whole, {"method": m}) for m in ("lower", "midpoint", "hazen"))),
    ]


def _spaced(x):
    """Increasing numbers, from four."""
    return x / 10 + KNOTS.astype(x.dtype)


KEPT = (1, {"keepdims": True})
ROWS = {
    # Sorting
    "sort": [*calls(np.sort, (3, 4), (), (0,), (None,)), case(np.sort, (0, 2))],
    "argsort": [
        *calls(np.argsort, (3, 4), (), (None,)),
        case(lambda x: np.rint(x).argsort(0, stable=True), (30, 2)),
    ],
    "partition": [case(lambda x: np.partition(x, 2)[:, 2], (2, 5))],
    "argpartition": [case(lambda x: x.argpartition(-2, 0)[-2], (5, 2))],
    "median": [*reduction(np.median, empty=False), case(np.median, (5,))],
    "quantile": _ranked(np.quantile, 1),
    "percentile": _ranked(np.percentile, 100),
    "ptp": reduction(np.ptp, empty=False),
    "searchsorted": [
        case(lambda x: np.searchsorted(KNOTS, x), (2, 5)),
        *(
            case(lambda a, v, s=side: np.sort(np.rint(a)).searchsorted(np.rint(v), s), (7,), (9,))
            for side in ("left", "right")
        ),
    ],
    "interp": [
        *each(
            lambda x, xp, fp: np.interp(x, _spaced(xp), fp), [(9,), (4,), (4,)], [(), (4,), (4,)]
        ),
        case(lambda x, fp: np.interp(x, KNOTS, fp, -3, 4), (3, 4), (4,)),
        case(lambda x, fp: np.interp(3 * x, KNOTS, fp, period=2.5), (6,), (4,)),
        case(lambda x, fp: np.interp(x, [0], fp), (4,), (1,)),
    ],
    **{
        fn.__name__: [case(lambda x, fn=fn: np.array(fn(x > 0)), (2, 3), traceable=False)]
        for fn in (np.nonzero, np.flatnonzero, np.argwhere)
    },
    "where": [case(lambda x: x[np.where(x > 0)], (2, 3), traceable=False)],
    "select": [case(lambda x, y: np.select([x > 1, x > -1], [y, x * x], 0.5), (8,), ())],
    # Editing
    "pad": [
        *calls(
            np.pad, (2, 3), (1,), (0,), (((0, 2), (1, 0)), {"constant_values": ((1, 2), (3, 4))})
        ),
        *(
            case(lambda x, m=mode: np.pad(x, (1, 4), m), (2, 3))
            for mode in ("edge", "wrap", "reflect", "symmetric")
        ),
        *(
            case(lambda x, m=mode: np.pad(x, (2, 1), m), (3, 2))
            for mode in ("maximum", "minimum", "median")
        ),
        *calls(
            np.pad,
            (3, 3),
            (1, "mean", {"stat_length": 2}),
            (2, "linear_ramp", {"end_values": (1, -1)}),
        ),
        case(lambda x: np.pad(x, 2), (0,)),
        case(lambda x, fill: np.pad(x, 1, constant_values=fill), (2, 2), ()),
    ],
    "roll": [
        *calls(np.roll, (3, 4), (1,), (-5, 1), ((1, 2), (0, -1)), (1, (0, 1)), ((1, 1), 0), (0, 0)),
        *unary(lambda x: np.roll(x, 2)),
    ],
    "tril": [*calls(np.tril, (2, 3, 4), (), (1,), (-1,)), case(np.tril, (3,))],
    "triu": [*calls(np.triu, (4, 3), (), (1,), (-1,)), case(np.triu, (0, 2))],
    "append": [
        *each(np.append, [(2, 2), (3,)], [(2,), ()]),
        case(lambda x, y: np.append(x, y, axis=0), (2, 3), (1, 3)),
        case(lambda x: np.append(1, x), (2,)),
    ],
    "insert": [
        case(lambda x, y: np.insert(x, 1, y), (2, 2), ()),
        case(lambda x, y: np.insert(x, -1, y, axis=1), (2, 3), (2,)),
        case(lambda x, y: np.insert(x, [0, 2, 2], y), (3,), (3,)),
        *calls(np.insert, (3, 2), (0, 1.0, 0), (slice(1, 3), 7, 0)),
    ],
    "delete": calls(np.delete, (3, 4), (1,), ([0, -1], 1), (slice(0, 3, 2), 0), (GAPS[0], -1)),
    "flipud": [case(np.flipud, (3, 2))],
    "fliplr": [case(np.fliplr, (2, 3))],
    "rot90": calls(np.rot90, (2, 3, 2), (), (0,), (2,), (-1, (2, 1))),
    "rollaxis": calls(np.rollaxis, (2, 3, 1), (2,), (0, 3)),
    "atleast_3d": each(np.atleast_3d, [()], [(2,)], [(2, 3)], [(2, 1, 2)]),
    "stack": [case(lambda x, y: np.stack([x, y, x]), (2,), (2,))],
    "dstack": each(lambda x, y: np.dstack([x, y]), [(2, 3), (2, 3)], [(2,), (2,)]),
    "hsplit": each(lambda x: joined(np.hsplit(x, 2)), [(2, 4)], [(4,)]),
    "vsplit": [case(lambda x: joined(np.vsplit(x, [1])), (3, 2))],
    "dsplit": [case(lambda x: joined(np.dsplit(x, 2)), (2, 1, 2))],
    "broadcast_arrays": [case(lambda x, y: joined(np.broadcast_arrays(x, y)), (2, 1), (3,))],
    "block": [
        case(lambda a, b: np.block([[a, b], [b.T, 1]]), (2, 2), (2, 1)),
        case(lambda a, b: np.block([a, b]), (), (2,)),
    ],
    "apply_along_axis": [
        case(lambda x: np.apply_along_axis(np.sum, 0, x), (2, 3)),
        case(lambda x: np.apply_along_axis(np.diag, 1, x, k=1), (2, 2, 1)),
    ],
    "bincount": [case(lambda w: np.bincount([2, 0, 2], w, minlength=4), (3,))],
    **{
        fn.__name__: [case(lambda x, fn=fn: x[fn(x)], (3, 3))]
        for fn in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from)
    },
    **{
        fn.__name__: [case(lambda x, fn=fn: x * fn(x), (2,))]
        for fn in (np.iscomplexobj, np.isrealobj)
    },
    # Windows
    "sliding_window_view": [
        *calls(sliding_window_view, (6,), (2,), (5,), (6,), ((2, 3), (0, 0))),
        *calls(sliding_window_view, (3, 4), ((2, 2),), (3, -1), (3, 0)),
    ],
    "convolve": [
        *_sliding(np.convolve),
        case(
            lambda a, v: convolve(a, v, mode="valid"),
            *((2, 4), (2,)),
            oracle=lambda a, v: np.array([np.convolve(row, v, "valid") for row in a]),
        ),
    ],
    "correlate": _sliding(np.correlate),
    # Missing values
    "nan_to_num": [
        *_skipping_gaps(lambda x, *fill: np.nan_to_num(x, nan=sum(fill))),
        case(lambda x: np.nan_to_num(np.where(GAPS, -np.inf, x), neginf=-9), (3, 4)),
    ],
    **{fn.__name__: _skipping_gaps(fn, KEPT) for fn in (np.nansum, np.nanprod, np.nanmean)},
    **{fn.__name__: _skipping_gaps(fn, KEPT) for fn in (np.nanmax, np.nanmin)},
    **{fn.__name__: _skipping_gaps(fn, (1, {"ddof": 1})) for fn in (np.nanvar, np.nanstd)},
    "nancumsum": _skipping_gaps(np.nancumsum),
    **{
        fn.__name__: [
            *binary(fn),
            case(lambda x, y, fn=fn: fn(np.where(GAPS, np.nan, x), y), (3, 4), (4,)),
        ]
        for fn in (np.fmax, np.fmin)
    },
    # Running products, rounding and other names for reductions
    "cumprod": [
        *unary(np.cumprod),
        *calls(np.cumprod, (3, 2), (0,), (-1,)),
        case(lambda x: (x * np.int8([1, 1, 0, 1, 1, 0, 1])).cumprod(), (7,)),
    ],
    "round": [
        *unary(np.round),
        case(lambda x: x.round(2), (4,)),
        case(lambda x: np.round(x * 50, -1), (4,)),
    ],
    "around": [case(lambda x: np.around((x * 50).astype(int), -1), (4,))],
    **{
        fn.__name__: [case(lambda x, fn=fn: fn(x, 0, np.float64), (3, 2))]
        for fn in (np.sum, np.mean, np.prod, np.var, np.std, np.cumsum)
    },
    "reduce": [
        one
        for ufunc in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp)
        for one in calls(ufunc.reduce, (3, 2), (), KEPT)
    ],
    "accumulate": [case(np.add.accumulate, (3, 2)), *calls(np.multiply.accumulate, (2, 3), (1,))],
    "outer": [case(np.subtract.outer, (2,), (3, 2)), case(np.maximum.outer, (2,), (3,))],
    # Grids, polynomials, calculus and covariance
    "linspace": [
        *each(lambda a, b: np.linspace(a, b, 4), [(), ()], [(2,), ()]),
        case(lambda a, b: joined(np.linspace(a, b, 3, False, True, axis=-1)), (2,), (2,)),
        *calls(lambda b, num: np.linspace(0, b, num), (), (0,), (1,), (3,)),
    ],
    "meshgrid": [
        case(lambda x, y: np.stack(np.meshgrid(x, y)), (2,), (3,)),
        case(lambda x, y: np.stack(np.meshgrid(x, y, x, indexing="ij")), (2,), (3,)),
        case(lambda x, y: np.multiply(*np.meshgrid(x, y, sparse=True)), (2,), (3,)),
    ],
    "polyval": [
        *each(np.polyval, [(3,), (2, 2)], [(1,), ()], [(0,), (2,)]),
        case(lambda x: np.polyval([1, -2, 0.5], x), (3,)),
    ],
    "vander": calls(np.vander, (3,), (), (4, True)),
    "diff": [case(lambda x, y: np.diff(x, prepend=y, append=x[:, :1]), (2, 3), ())],
    "trapezoid": [
        *calls(np.trapezoid, (3, 4), (), ({"dx": 0.5, "axis": 0},)),
        *each(lambda y, x: np.trapezoid(y, x, axis=0), [(3, 2), (3,)], [(3, 2), (3, 2)]),
    ],
    "gradient": [
        *calls(
            lambda x, *a, **k: joined(np.gradient(x, *a, **k)),
            (3, 4),
            (),
            (2, 0.5),
            (2, {"axis": 1}),
        ),
        case(lambda x: np.gradient(x, KNOTS), (4,)),
    ],
    "cov": [
        *calls(np.cov, (2, 4), (), ({"rowvar": False},), ({"bias": True},), ({"ddof": 2},)),
        *each(np.cov, [(4,)], [(4,), (2, 4)]),
        case(lambda x, w: np.cov(x, fweights=[1, 2, 1], aweights=w), (2, 3), (3,), domain=POSITIVE),
    ],
    "corrcoef": [
        *each(np.corrcoef, [(3, 4)], [(4,), (4,)]),
        *calls(np.corrcoef, (4, 2), (None, False)),
    ],
}

"""On every dtype and every way to name an axis, a Tensor gives what an ndarray gives."""

import re

import numpy as np
import pytest
from back_ends import run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tinygrad_mlp as tg
from tinygrad_mlp.engine.dispatch import IMPLEMENTATIONS

DTYPES = [np.dtype(code) for code in "?BbHhIiQqefd"]
NUMBERS = st.sampled_from([True, 0, 2, -1, 300, 0.5, np.uint8(200), np.int64(3), np.float32(1.5)])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
SEEDS = st.integers(0, 99)
INTEGERS = st.integers(-3, 2).flatmap(lambda k: st.sampled_from([k, np.int64(k), np.int8(k)]))
SEVERAL = st.lists(INTEGERS, max_size=3)
AXES = st.one_of(st.none(), INTEGERS, INTEGERS.map(np.array), SEVERAL, SEVERAL.map(tuple))

UFUNCS = [fn for fn in IMPLEMENTATIONS if isinstance(fn, np.ufunc)]
OF_ONE = [
    *(fn for fn in UFUNCS if fn.nin == 1),
    *(np.ravel, np.copy, np.matrix_transpose, np.atleast_1d, np.atleast_2d, np.diag, np.trace),
    *(np.shape, np.ndim, np.zeros_like, np.ones_like),
    *(np.sort, np.tril, np.triu, np.round, np.nan_to_num, np.real, np.rot90, np.fliplr),
    *(np.atleast_3d, np.trapezoid, np.argwhere),
]
OF_TWO = {
    **{fn.__name__: fn for fn in UFUNCS if fn.nin == 2},
    **{fn.__name__: fn for fn in (np.dot, np.vdot, np.inner, np.outer)},
    **{fn.__name__: fn for fn in (np.isclose, np.allclose, np.array_equal)},
    **{
        fn.__name__: lambda a, b, fn=fn: fn([a, b])
        for fn in (np.hstack, np.vstack, np.column_stack)
    },
    "result_type": lambda a, b: np.zeros(1, np.result_type(a, b)),
    "astype": lambda a, b: np.astype(np.ravel(a), np.result_type(b)),
    "full_like": lambda a, b: np.full_like(a + b, b),
    "isclose, loosely": lambda a, b: np.isclose(a, b, rtol=1, atol=2),
    "where": lambda a, b: np.where(a, a, b),
    "clip below": lambda a, b: np.clip(a, b, None),
    "clip above": lambda a, b: np.clip(a, 1, b),
    "einsum": lambda a, b: np.einsum("...,...->...", a, b),
    "einsum, summed": lambda a, b: np.einsum("...i,...j->...", a, b),
    **{fn.__name__: fn for fn in (np.append, np.kron, np.convolve, np.correlate)},
    "insert": lambda a, b: np.insert(a, 0, np.ravel(b)[:1]),
    "polyval": lambda a, b: np.polyval(np.ravel(a), b),
    "linspace": lambda a, b: np.linspace(a, b, 3),
    "select": lambda a, b: np.select([np.greater(a, 1), np.less(a, 1)], [a, b]),
    "searchsorted": lambda a, b: np.searchsorted(np.sort(a), b),
    "interp": lambda a, b: np.interp(b, np.arange(np.size(a)), np.ravel(a)),
    "average": lambda a, b: np.average(a, weights=b),
}
ALONG_AXES = {
    **{
        fn.__name__: lambda a, axis, fn=fn: fn(a, axis=axis)
        for fn in (
            *(np.sum, np.mean, np.prod, np.max, np.min, np.var, np.std, np.average, np.cumsum),
            *(np.any, np.all, np.argmax, np.argmin, np.count_nonzero, np.linalg.norm, np.diff),
            *(np.flip, np.squeeze, np.expand_dims, np.size),
            *(np.sort, np.median, np.ptp, np.cumprod, np.nansum, np.nanmean, np.nanmax, np.nanvar),
        )
    },
    **{
        f"{p}-norm": lambda a, axis, p=p: np.linalg.norm(a, p, axis, keepdims=True)
        for p in (0, 1, 3, np.inf, -np.inf, "fro")
    },
    "weighted average": lambda a, axis: np.average(a, axis, a, keepdims=True),
    "argsort": lambda a, axis: np.argsort(a, axis, stable=True),
    "quantile": lambda a, axis: np.quantile(a // 2, 0.25, axis),
    "lower quantile": lambda a, axis: np.quantile(a, [0.25], axis, method="lower"),
    "roll": lambda a, axis: np.roll(a, 1, axis),
    "delete": lambda a, axis: np.delete(a, 0, axis),
    "round": lambda a, axis: np.round(a, axis),
    **{
        f"pad, {mode}": lambda a, axis, mode=mode: np.pad(a, axis, mode)
        for mode in ("constant", "reflect", "mean", "linear_ramp")
    },
    "transpose": np.transpose,
    "swapaxes": lambda a, axis: np.swapaxes(a, axis, 0),
    "moveaxis": lambda a, axis: np.moveaxis(a, axis, -1),
    "diagonal": lambda a, axis: np.diagonal(a, 0, axis, -1),
    "take": lambda a, axis: np.take(a, np.uint8([0, 0]), axis),
    "take_along_axis": lambda a, axis: np.take_along_axis(a, np.zeros(a.shape, np.uint8), axis),
    "repeat": lambda a, axis: np.repeat(a, 2, axis),
    "tile": np.tile,
    "array_split": lambda a, axis: np.array_split(a, 2, axis)[0],
    "concatenate": lambda a, axis: np.concatenate([a, a], axis),
    "stack": lambda a, axis: np.stack([a, a], axis),
    "tensordot": lambda a, axis: np.tensordot(a, a, (axis, axis)),
}


def filled(shape, dtype, seed):
    """Numbers that wrap around in 8 bits as soon as they are added, multiplied or negated."""
    choices = [-1.5, 0, 0.25, 1, 3] if dtype.kind == "f" else [-128, -3, 0, 1, 2, 100, 127]
    return np.asarray(np.random.default_rng(seed).choice(choices, shape)).astype(dtype)


def check(fn, *args, tensors):
    """`tensors` says which arguments become Tensors. What NumPy refuses is not compared."""
    with np.errstate(all="ignore"):
        try:
            expected = np.asarray(fn(*args))
        except (TypeError, ValueError, IndexError, ArithmeticError):
            return
        actual = np.asarray(fn(*(tg.Tensor(x) if k in tensors else x for k, x in enumerate(args))))
    if expected.dtype.kind == "f":
        rounding = 8 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rounding, rounding, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("fn", OF_ONE, ids=lambda fn: fn.__name__)
@settings(max_examples=6)
@given(SHAPES, SEEDS)
def test_functions_of_one_array(fn, shape, seed):
    for dtype in DTYPES:
        check(fn, filled(shape, dtype, seed), tensors=[0])


@pytest.mark.parametrize("fn", OF_TWO.values(), ids=OF_TWO)
@settings(max_examples=8)
@given(SHAPES, SEEDS, st.sampled_from(DTYPES), NUMBERS)
def test_functions_of_two(fn, shape, seed, other, number):
    for dtype in DTYPES:
        a = filled(shape, dtype, seed)
        for b in (filled(shape, dtype, seed + 1), filled(shape, other, seed + 1), number):
            check(fn, a, b, tensors=[0])
            check(fn, b, a, tensors=[1])


@pytest.mark.parametrize(
    "name", [name for name in OF_TWO if not re.match("bitwise|right_shift|astype|insert", name)]
)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8])
def test_a_gradient_is_the_same_beside_small_integers_as_beside_floats(name, dtype):
    def gradients(constant):
        fn, x = OF_TWO[name], np.array([0.5, 1.5, 2.5])
        with np.errstate(all="ignore"):
            return tg.grad(lambda x: 1.0 * np.sum(fn(x, constant)) + np.sum(fn(constant, x)))(x)

    small = np.array([0, 100, 127]).astype(dtype)
    np.testing.assert_allclose(gradients(small), gradients(small.astype(float)), rtol=1e-14)


@pytest.mark.parametrize("fn", ALONG_AXES.values(), ids=ALONG_AXES)
@settings(max_examples=30)
@given(SHAPES, SEEDS, AXES)
def test_functions_along_axes(fn, shape, seed, axis):
    for dtype in DTYPES:
        check(fn, filled(shape, dtype, seed), axis, tensors=[0])


@pytest.mark.parametrize("reduce", [np.sum, np.max, np.any, np.std, tg.logsumexp])
def test_a_numpy_integer_names_an_axis_in_a_compiled_program(reduce):
    for x in (np.array(2.0), np.eye(2)):
        compiled = run_on("numpy", lambda x: reduce(x, np.int64(-1)), x)
        np.testing.assert_allclose(compiled, reduce(tg.Tensor(x), -1))


def test_backward_uses_the_axis_of_the_forward_pass():
    x, axis = tg.Tensor(np.ones((2, 2)), requires_grad=True), np.array(0)
    totals = x.sum(axis)
    axis += 1
    totals.backward([1, 2])
    assert x.grad.tolist() == [[1, 2], [1, 2]]


def test_an_average_of_bytes_does_not_wrap_around():
    pixels = np.uint8([200, 200])
    assert np.average(tg.Tensor(pixels), weights=pixels).item() == 200
    gradient = tg.grad(lambda x: np.average(x, weights=pixels))(np.ones(2))
    assert gradient.tolist() == [0.5, 0.5]


def test_weights_that_sum_to_zero_are_refused():
    with pytest.raises(ZeroDivisionError, match="sum to zero"):
        np.average(tg.Tensor([1.0, 2.0]), weights=[1, -1])

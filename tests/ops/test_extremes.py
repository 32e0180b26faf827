"""Results that fit in their dtype, though a naive step on the way to them would not."""

import math
from fractions import Fraction

import numpy as np
import pytest
from back_ends import BACK_ENDS, run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

INF = np.inf
norm = np.linalg.norm
# A function, a float32 input, the value and the gradient.
WORKED = {
    "prod with zeros": (np.prod, [0, 1e20, 0, 1e20], 0, [0, 0, 0, 0]),
    "prod, alternating": (np.prod, [10, 0.1] * 64, 1, [0.1, 10] * 64),
    "prod, sorted": (np.prod, [10] * 64 + [0.1] * 64, 1, [0.1] * 64 + [10] * 64),
    "prod that underflows": (np.prod, [1e-30, -1e-30], 0, [-1e-30, 1e-30]),
    "large norm": (norm, [3e19, 4e19], 5e19, [0.6, 0.8]),
    "small norm": (norm, [3e-30, -4e-30], 5e-30, [0.6, -0.8]),
    "100-norm": (lambda x: norm(x, 100), [1, -30], 30, [0, -1]),
    "negative norm": (lambda x: norm(x, -2), [3e-25, 4e-25], 2.4e-25, [0.512, 0.216]),
    "norms of unlike rows": (
        lambda x: norm(x, axis=1).prod(),
        [[3e25, 4e25], [0, 1e-25]],
        5,
        [[6e-26, 8e-26], [0, 5e25]],
    ),
    "large std": (np.std, [1e30, 3e30], 1e30, [-0.5, 0.5]),
    "small std": (np.std, [1e-30, 3e-30], 1e-30, [-0.5, 0.5]),
    "heavy weights": (
        lambda x: np.average(x, weights=np.float32([1e38, 3e38])),
        [0.1, 0.5],
        0.4,
        [0.25, 0.75],
    ),
    "light weights": (
        lambda x: np.average(x, weights=np.float32([1e-30, 3e-30])),
        [1e-20, 5e-20],
        4e-20,
        [0.25, 0.75],
    ),
    "arctan": (lambda x: 1e30 * np.arctan(x).sum(), [1e20, -INF], 0, [1e-10, 0]),
    "log10": (lambda x: 1e30 * np.log10(x), 2e38, 38.30103e30, 5e-9 / math.log(10)),
}


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize(("fn", "x", "value", "gradient"), WORKED.values(), ids=WORKED)
def test_worked_values_in_float32(fn, x, value, gradient, backend):
    def both(x):
        return np.concatenate([part.ravel() for part in tg.value_and_grad(fn)(x)])

    expected = np.float32([value, *np.ravel(gradient)])
    assert_allclose(run_on(backend, both, np.float32(x)), expected, rtol=1e-5, strict=True)


def test_the_gradient_of_a_norm_is_right_where_the_norm_overflows():
    with np.errstate(over="ignore"):
        assert_allclose(tg.grad(norm)(np.array([1.2e308, 1.6e308])), [0.6, 0.8])


def test_float16_statistics_have_room_for_their_squares():
    x = tg.Tensor(np.tile(np.float16([200, -200]), 8))
    assert [fn(x).item() for fn in (np.var, np.std, norm)] == [40_000, 200, 800]


def rounded(exact):
    too_large = abs(exact) > np.finfo(float).max
    return (INF if exact > 0 else -INF) if too_large else float(exact)


@settings(max_examples=100)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=9))
def test_prod_agrees_with_exact_fractions(factors):
    exact = [*map(Fraction, factors)]
    others = [math.prod(exact[:k] + exact[k + 1 :]) for k in range(len(exact))]
    with np.errstate(over="ignore"):
        actual = np.hstack(tg.value_and_grad(np.prod)(np.array(factors)))
    expected = np.array([*map(rounded, [math.prod(exact), *others])])
    assert_allclose(actual.clip(-1e308, 1e308), expected.clip(-1e308, 1e308), 1e-14, 1e-322)


NESTED = {
    "logsumexp": lambda x: tg.logsumexp(tg.logsumexp(x, 1)),
    "logaddexp": lambda x: np.logaddexp(*np.logaddexp(x[:, 0], x[:, 1])),
    "both": lambda x: tg.logsumexp(np.logaddexp(np.logaddexp(x[:, 0], -INF), x[:, 1])),
}
MASKED = np.array([[-INF, -INF], [0, math.log(3)]])


def in_the_last_row(block):
    return np.pad(block, (2, 0)).reshape(2, 2, 2, 2)


@pytest.mark.parametrize("fn", NESTED.values(), ids=NESTED)
def test_a_row_of_minus_infinity_has_no_gradient_and_no_curvature(fn):
    for backend in BACK_ENDS:
        assert_allclose(run_on(backend, tg.grad(fn), MASKED), [[0, 0], [0.25, 0.75]])
    assert_allclose(tg.hessian(fn)(MASKED), in_the_last_row(np.array([[1, -1], [-1, 1]]) * 3 / 16))


@pytest.mark.parametrize(
    ("fn", "slope", "curvature"), [(tg.softmax, 3 / 16, 3 / 32), (tg.log_softmax, 3 / 4, -3 / 16)]
)
def test_an_unused_row_that_is_all_masked_has_no_gradient(fn, slope, curvature):
    def picked(x):
        return fn(x)[1, 0]

    with np.errstate(invalid="ignore"):
        assert np.isnan(fn(MASKED)[0]).all()
        assert_allclose(tg.grad(picked)(MASKED), [[0, 0], [slope, -slope]])
        expected = in_the_last_row(np.array([[1, -1], [-1, 1]]) * curvature)
        assert_allclose(tg.hessian(picked)(MASKED), expected)


@pytest.mark.parametrize("fn", [np.prod, norm, np.std, tg.logsumexp])
def test_guards_against_overflow_do_not_hide_nan(fn):
    value, gradient = tg.value_and_grad(fn)(np.array([np.nan, 1e100]))
    assert_array_equal([value, gradient[1]], np.nan)

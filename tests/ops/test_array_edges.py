"""Zeros, gaps, ends of ranges and large arrays, which the op table's random inputs never meet."""

import tracemalloc

import numpy as np
import pytest
from back_ends import BACK_ENDS, run_on
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tinygrad_mlp as tg

NAN, INF = np.nan, np.inf
ODD = np.array([-INF, -1, -0.0, 1e-300, 0.5, 0.6, 1, 30, INF, NAN])


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize(
    "fn",
    [
        *(special.expit, special.log_expit, special.logit, special.ndtr, special.gammaln),
        lambda x: special.xlogy(x[:, None], x),
        lambda x: special.xlog1py(x[:, None], x),
        lambda x: np.fmax(x[:, None], x),
        lambda x: np.interp(x, [0, 0.5, 1, 1], [3, 1, 4, 5]),
        lambda x: np.searchsorted(x, x),
        lambda x: np.searchsorted(x, x, "right"),
        lambda x: np.median(np.stack([x, x[::-1], x]), 0),
        lambda x: np.quantile(x, [0.3, 0.5]),
        *(np.sort, np.nan_to_num, np.nanmax, np.sinc),
    ],
)
def test_infinities_and_nan_give_what_they_give_an_array(fn, backend):
    with np.errstate(all="ignore"):
        assert_allclose(run_on(backend, lambda x: fn(tg.Tensor(x)), ODD), fn(ODD), 1e-13, 1e-300)


@pytest.mark.parametrize("fn", [np.nansum, np.nanmean, np.nanmax, np.nanvar])
def test_a_row_with_nothing_in_it_leaves_the_others_their_gradients(fn):
    table = np.array([[NAN, NAN, NAN], [1, NAN, 3]])
    expected = {np.nansum: [1, 0, 1], np.nanmean: [0.5, 0, 0.5], np.nanmax: [0, 0, 1]}
    gradient = tg.grad(lambda x: fn(x, 1)[1])(table)
    assert_array_equal(gradient, [[0, 0, 0], expected.get(fn, [-1, 0, 1])])


def test_slopes_where_the_plain_formula_would_be_nan():
    assert tg.grad(lambda p: special.xlogy([0, 1], p).sum())(np.array([0, 0.5])).tolist() == [0, 2]
    assert tg.grad(lambda x: np.cumprod(x).sum())(np.array([2.0, 0, 3])).tolist() == [1, 8, 0]
    assert tg.grad(np.hypot, (0, 1))(0.0, 0.0) == (0, 0)
    assert_allclose(tg.grad(np.arctan2)(1e200, 1e200), 0.5e-200)
    assert_allclose(tg.grad(np.arcsinh)(1e200), 1e-200)
    assert_allclose(tg.grad(special.log_ndtr)(-1e5), 1e5)
    assert_allclose(tg.hessian(np.sinc)(0.0), -(np.pi**2) / 3)


def test_logit_keeps_its_digits_near_one_half():
    assert_allclose(special.logit(tg.Tensor(0.5 + 2**-40)).item(), 2**-38, 1e-15)


def test_interp_is_flat_outside_its_knots_and_takes_the_slope_to_the_right():
    slopes = tg.grad(lambda x: np.interp(x, [0, 1, 2], [0, 2, 5]).sum())
    assert slopes(np.array([-INF, 0, 1, 2, 3])).tolist() == [0, 2, 3, 3, 0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.convolve(x, x[:500], "same"),
        lambda x: np.correlate(x, x[500:]),
        lambda x: sliding_window_view(x, 500).mean(-1),
        lambda x: sliding_window_view(x, len(x) - 500).sum(0),
        lambda x: np.pad(x, len(x), "reflect"),
        lambda x: np.interp(x, np.sort(x), x),
        lambda x: np.insert(x, np.arange(len(x)), x),
        np.cumprod,
    ],
)
def test_a_gradient_takes_memory_in_proportion_to_the_input(fn):
    x = np.random.default_rng(0).uniform(0.5, 1, 20_000)
    tracemalloc.start()
    tg.grad(lambda x: fn(x).sum())(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * x.nbytes  # a copy for each window would be 500 times

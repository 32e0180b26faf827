"""Sums of many float32 or float16 terms. Equal terms are the worst case: their errors add up."""

import numpy as np
import pytest
from back_ends import BACK_ENDS, run_on
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.engine.sums import sum_over


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "shape", "axes", "tolerance"),
    [
        (np.float32, (1_000_000, 2), (0,), 1e-6),
        (np.float32, (2, 1_000_000), (1,), 1e-6),
        (np.float32, (500, 2, 500, 2), (2, 0), 1e-6),
        (np.float32, (8192, 2), (0,), 1e-6),
        (np.float32, (1024, 2), (0,), 3e-5),
        (np.float32, (3, 2), (), 0),
        (np.float16, (500, 2), (0,), 1e-3),
        (np.float16, (2, 50_000), (1,), 1e-3),
    ],
)
def test_sum_over_is_accurate_in_any_layout(dtype, shape, axes, tolerance, order, keepdims):
    terms = np.full(shape, 0.1, dtype, order)
    exact = terms.astype(np.float64).sum(axes, keepdims=keepdims)
    assert_allclose(sum_over(terms, axes, keepdims), exact.astype(dtype), tolerance, strict=True)


ROWS = 1_000_000
TENTH = np.float32(0.1)
INPUTS = np.ones((ROWS, 3), np.float32)


def slope_at_zero(spread, shape):
    """The gradient of `sum(x * spread(b))`: for each element of b, the sum of the x it meets."""
    return lambda x: tg.grad(lambda b: np.sum(x * spread(b)))(np.zeros(shape, x.dtype))


LONG_SUMS = {
    "sum": (lambda x: tg.Tensor(x).sum(0), ROWS * TENTH),
    "sum of all": (lambda x: tg.Tensor(x).sum(), 2 * ROWS * TENTH),
    "sum of a column": (lambda x: tg.Tensor(x)[:, 0].sum(), ROWS * TENTH),
    "mean": (lambda x: tg.Tensor(x).mean(0), TENTH),
    "var": (
        lambda x: np.var(tg.Tensor(x) * np.tile(np.int8([[1], [-1]]), (ROWS // 2, 1)), 0),
        0.01,
    ),
    "norm": (lambda x: np.linalg.norm(tg.Tensor(x), axis=0), 100),
    "average": (lambda x: np.average(tg.Tensor(x), 0, x), TENTH),
    "cumsum": (lambda x: tg.Tensor(x).cumsum(0)[-1], ROWS * TENTH),
    "logsumexp": (lambda x: tg.logsumexp(x, 0), np.log(ROWS) + TENTH),
    "cumsum's rule": (
        lambda x: slope_at_zero(lambda b: b.cumsum(0), x.shape)(x)[0],
        ROWS * TENTH,
    ),
    "a weight with one column": (slope_at_zero(lambda w: INPUTS @ w, (3, 1)), ROWS * TENTH * 2),
    "a vector of weights": (slope_at_zero(lambda w: (INPUTS @ w)[:, None], 3), ROWS * TENTH * 2),
    "a dot product": (lambda x: tg.Tensor(x)[:, 0] @ INPUTS[:, 0], ROWS * TENTH),
    "a bias": (slope_at_zero(lambda b: b, 2), ROWS * TENTH),
    "a bias in a row": (slope_at_zero(lambda b: b, (1, 2)), ROWS * TENTH),
    "broadcast_to": (slope_at_zero(lambda b: np.broadcast_to(b, (ROWS, 2)), 2), ROWS * TENTH),
    "a repeated index": (slope_at_zero(lambda b: b[np.zeros(ROWS, int)], (1, 2)), ROWS * TENTH),
}


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize(("fn", "expected"), LONG_SUMS.values(), ids=LONG_SUMS)
def test_a_million_float32_rows(fn, expected, backend):
    result = run_on(backend, fn, np.full((ROWS, 2), TENTH))
    assert result.dtype == np.float32
    assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("reduce", [np.mean, np.max])
def test_float16_shares_a_gradient_among_more_elements_than_it_can_count(reduce):
    assert_allclose(tg.grad(reduce)(np.ones(2**17, np.float16)), 2.0**-17)


def test_float16_cross_entropy_has_a_gradient_over_more_rows_than_it_can_count():
    labels = np.zeros(2**17, int)
    gradient = tg.grad(tg.softmax_cross_entropy)(np.zeros((2**17, 2), np.float16), labels)
    assert_allclose(gradient[0], [-(2.0**-18), 2.0**-18])

"""Ties, zeros, infinities and bad arguments: the points that random inputs never hit."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
from tinygrad_mlp.ops.normal import normal_cdf

INF = np.inf
CORNERS = {
    "repeated indices": (lambda x: x[[0, 2, 0]] * [1, 10, 100], [1, 2, 3], [101, 0, 10]),
    "tied max": (np.max, [4, 1, 4], [0.5, 0, 0.5]),
    "tied min by rows": (lambda x: x.min(1), [[1, 1], [2, 3]], [[0.5, 0.5], [1, 0]]),
    "tied maximum": (lambda x: np.maximum(x[0], x[1]), [2, 2], [0.5, 0.5]),
    "minimum with itself": (lambda x: np.minimum(x, x), 2, 1),
    "powers of zero": (lambda x: x**0 + x**1 + x**2, 0, 1),
    "array of powers": (lambda x: x ** np.arange(3), [0, 0, 0], [0, 1, 0]),
    "zero to a power": (lambda y: 0.0**y, [1, 2], [0, 0]),
    "negative base": (lambda x: x**3, -2, 12),
    "abs": (abs, [-1, 0, 1], [-1, 0, 1]),
    "relu": (tg.relu, [-INF, 0, INF], [0, 0, 1]),
    "prod with a zero": (np.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (np.prod, [0, 0, 3], [0, 0, 0]),
    "norm of zero": (np.linalg.norm, [0, 0], [0, 0]),
    "3-norm of zero": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "std of a constant": (np.std, [2, 2], [0, 0]),
    "std of a rounded constant": (np.std, [0.1] * 3, [0, 0, 0]),
    "sigmoid": (tg.sigmoid, [-INF, -1000, 0, 1000, INF], [0, 0, 0.25, 0, 0]),
    "softplus": (tg.softplus, [-INF, -1000, 0, 1000, INF], [0, 0, 0.5, 1, 1]),
    "silu": (tg.silu, [-INF, -1000, 0, 1000, INF], [0, 0, 0.5, 1, 1]),
    "gelu": (tg.gelu, [-INF, -1e30, 0, 1e30, INF], [0, 0, 0.5, 1, 1]),
    "tanh": (tg.tanh, [-INF, -1000, 0, 1000], [0, 0, 1, 0]),
    "logaddexp": (lambda x: np.logaddexp(x, 1000), [-INF, 0, 1000, 2000], [0, 0, 0.5, 1]),
    "logsumexp": (tg.logsumexp, [-INF, 0, 1000, 1000], [0, 0, 0.5, 0.5]),
    "softmax": (lambda x: tg.softmax(x)[2], [-INF, 0, 1000, 1000], [0, 0, 0.25, -0.25]),
    "log_softmax": (lambda x: tg.log_softmax(x)[1], [-INF, 0, 1000], [0, 1, -1]),
}


def summed(fn):
    return lambda x: np.sum(fn(x))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("fn", "x", "expected"), CORNERS.values(), ids=CORNERS)
def test_gradient_at_a_corner(fn, x, expected, dtype):
    rounding = 4 * np.finfo(dtype).eps
    assert_allclose(tg.grad(summed(fn))(np.array(x, dtype)), expected, rounding, rounding)


def test_values_at_extreme_inputs():
    x = np.array([-INF, -1000, 1000, INF])
    assert_array_equal(tg.sigmoid(x), [0, 0, 1, 1])
    for ramp in (tg.relu, tg.softplus, tg.silu, tg.gelu):
        assert_array_equal(ramp(x), [0, 0, 1000, INF])
    assert_array_equal(tg.softmax(x[:3]), [0, 0, 1])
    assert_array_equal(tg.log_softmax(x[:3]), [-INF, -2000, 0])
    assert [tg.logsumexp(x[:n]) for n in range(5)] == [-INF, -INF, -1000, 1000, INF]


def test_tails_keep_their_relative_accuracy():
    assert_allclose([tg.sigmoid(-700.0), tg.softplus(-700.0)], math.exp(-700), rtol=1e-14)
    x = np.linspace(-37, 8, 901)
    expected = [math.erfc(-value / math.sqrt(2)) / 2 for value in x]
    assert_allclose(normal_cdf(x), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("fn", "at_zero"),
    [(tg.softplus, 0.25), (tg.silu, 0.5), (tg.gelu, math.sqrt(2 / math.pi)), (tg.sigmoid, 0)],
)
def test_curvature_at_zero_and_far_away(fn, at_zero):
    curvature = tg.hessian(summed(fn))(np.array([-1e300, 0, 1e300]))
    assert_allclose(curvature, np.diag([0, at_zero, 0]), rtol=1e-14)


@pytest.mark.parametrize("fn", [tg.relu, tg.leaky_relu, tg.sigmoid, tg.softplus, tg.silu, tg.gelu])
def test_an_activation_does_not_hide_nan(fn):
    assert np.isnan(fn(np.array([np.nan])))


def test_second_derivatives_at_zeros():
    assert_array_equal(tg.hessian(np.prod)(np.array([0, 0, 3])), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])
    assert tg.hessian(lambda x: x**0 + x**1 + x**2 + x**3)(0.0) == 2


@pytest.mark.parametrize("narrow", [np.int8(3), np.uint8(3), np.float32(0.1), np.True_])
@pytest.mark.parametrize("fn", [np.power, np.divide, np.subtract, np.logaddexp, np.remainder])
def test_a_narrow_constant_does_not_cost_a_gradient_its_precision(fn, narrow):
    def slopes(constant):
        return tg.grad(lambda x: fn(x, constant))(1.7), tg.grad(lambda x: fn(constant, x))(1.7)

    assert_allclose(slopes(narrow), slopes(float(narrow)), rtol=1e-14)


def test_a_matrix_times_a_vector():
    grads = tg.grad(lambda m, v: np.sum((m @ v) * [1, 10]), (0, 1))
    by_m, by_v = grads(np.array([[1, 2], [3, 4]]), np.array([5, 6]))
    assert (by_m.tolist(), by_v.tolist()) == ([[5, 6], [50, 60]], [31, 42])


def test_no_rows_give_a_zero_gradient():
    grad = tg.grad(lambda w: np.sum(np.zeros((0, 2)) @ w))(np.ones((2, 3)))
    assert_array_equal(grad, np.zeros((2, 3)), strict=True)


def test_the_unused_branch_of_where_is_not_hidden():
    x = np.array([-1.0, 0.0, 4.0])
    with np.errstate(all="ignore"):
        grad = tg.grad(summed(lambda x: np.where(x > 0, np.sqrt(x), 0)))(x)
    assert_array_equal(grad, [np.nan, np.nan, 0.25])
    guarded = tg.grad(summed(lambda x: np.where(x > 0, np.sqrt(np.where(x > 0, x, 1)), 0)))
    assert_array_equal(guarded(x), [0, 0, 0.25])


def test_worked_values_of_softmax_and_one_hot():
    assert_allclose(tg.softmax([[0, 1], [2, 3]]), [[0.268941, 0.731059]] * 2, atol=5e-7)
    rows = [[1, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 0, 1]]
    assert_array_equal(tg.one_hot([0, 2, 1, 0, 2], 3), np.array(rows, float), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(2),
        lambda x: x.mean((0, 0)),
        lambda x: x.prod(-3),
        lambda x: x.cumsum(2),
        lambda x: x[:0].max(),
        lambda x: x.reshape(4),
        lambda x: x.reshape(2.5, 3),
        lambda x: x.transpose(0, 0),
        lambda x: x.transpose(0),
        lambda x: x.squeeze(0),
        lambda x: x[2],
        lambda x: x[0.5],
        lambda x: x[:1.5],
        lambda x: x[np.array([True])],
        lambda x: x @ x,
        lambda x: x + x.T,
        lambda x: np.dot(x, x),
        lambda x: np.tensordot(x, x.T),
        lambda x: np.concatenate([x, x.T]),
        lambda x: np.concatenate([x, x[0]]),
        lambda x: np.stack([x, x.T]),
        lambda x: np.split(x, 2, axis=1),
        lambda x: np.diag(x[None]),
        lambda x: np.diff(x, -1),
        lambda x: np.take_along_axis(x, np.array([0]), 1),
        lambda x: np.average(x, 0, [1, 2, 3]),
        lambda x: np.einsum("ii", x),
        lambda x: np.einsum("ij,ji", x, x),
        lambda x: np.einsum("ij->k", x),
        lambda x: np.einsum("ij->ii", x),
        lambda x: np.einsum("i", x),
        lambda x: np.einsum("ij,jk", x),
        lambda x: list(x[0, 0]),
    ],
)
def test_what_numpy_refuses_is_refused_in_the_same_way(call):
    with pytest.raises((ValueError, TypeError, IndexError)) as by_numpy:
        call(np.ones((2, 3)))
    with pytest.raises(by_numpy.type):
        call(tg.Tensor(np.ones((2, 3)), requires_grad=True))


def test_a_silent_relu_passes_no_gradient_however_large():
    with np.errstate(divide="ignore"):
        slope = tg.grad(lambda x: np.sqrt(tg.relu(x)).sum())(np.array([-1.0, 4.0]))
    assert slope.tolist() == [0, 0.25]


SMOOTHED_CORNERS = {
    "norm": (lambda x: np.linalg.norm(x) ** 2, [0, 0], 2 * np.eye(2)),
    "norm times itself": (lambda x: np.linalg.norm(x) * np.linalg.norm(x), [0], [[2]]),
    "cosine of a norm": (lambda x: np.cos(np.linalg.norm(x)), [0, 0], -np.eye(2)),
    "norm of a square": (lambda x: np.linalg.norm(x * x), [0], [[2]]),
    "std": (lambda x: np.std(x) ** 2, [2, 2], [[0.5, -0.5], [-0.5, 0.5]]),
    "abs": (lambda x: np.sum(abs(x) ** 2), [0, 1], 2 * np.eye(2)),
    **{
        f"{p}-norm": (lambda x, p=p: np.linalg.norm(x, p) ** 2, [0], [[2]])
        for p in (1, 1.5, 3, INF, -INF)
    },
}


@pytest.mark.parametrize(("fn", "x", "expected"), SMOOTHED_CORNERS.values(), ids=SMOOTHED_CORNERS)
def test_curvature_at_a_smoothed_corner_is_right_or_nan(fn, x, expected):
    x = np.array(x, float)
    assert np.isfinite(tg.grad(fn)(x)).all()
    assert np.isfinite(tg.jvp(fn, [x], [np.ones_like(x)])[1])
    with np.errstate(all="ignore"):
        curvature = tg.hessian(fn)(x)
    assert np.all(np.isnan(curvature) | np.isclose(curvature, expected))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (abs, [0, 0]),
        (lambda x: np.log1p(abs(x)), [0, -1 / 9]),
        (lambda x: np.where(abs(x) < 1, x * x / 2, abs(x) - 0.5), [1, 0]),
        (lambda x: tg.huber(x, np.zeros(2), "sum"), [1, 0]),
        (np.linalg.norm, [0.5, 0]),
        (lambda x: np.linalg.norm(x, 4), [0, 0]),
    ],
)
def test_other_zeros_keep_a_finite_curvature(fn, expected):
    assert_allclose(tg.hessian(summed(fn))(np.array([0.0, 2.0])), np.diag(expected), atol=1e-15)

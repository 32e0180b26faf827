"""Singular matrices and repeated values: the right derivative if there is one, and else NaN."""

import numpy as np
import pytest
from finite_differences import assert_matches, numeric_gradients
from numpy import linalg
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import compile_function

RNG = np.random.default_rng(0)
ROTATION = linalg.qr(RNG.normal(size=(4, 4))).Q
WEIGHTS = RNG.normal(size=(4, 4))
TURNS = pytest.mark.parametrize("turn", [np.eye(4), ROTATION], ids=["exact", "to rounding"])


def with_values(turn, *values):
    return turn * values @ turn.T


def assert_right(fn, a):
    (expected,) = numeric_gradients(fn, [a])
    assert_matches(tg.grad(fn)(a), expected)
    for backend in ("numpy", "native"):
        compiled = compile_function(lambda a: [tg.grad(fn)(a)], [np.eye(*a.shape)], backend)
        assert_matches(compiled(a)[0], expected)


def matrix_function(f):
    def of(a):
        w, v = linalg.eigh(a)
        return np.sum(WEIGHTS * (v * f(w) @ v.T))

    return of


@TURNS
@pytest.mark.parametrize("values", [(1, 1, 1, 1), (0, 0, 2, 2), (0, 0, 0, 0)])
def test_a_function_that_treats_repeated_values_alike(turn, values):
    a = with_values(turn, *values)
    assert_right(lambda a: np.sum(np.exp(linalg.eigvalsh(a))), a)
    assert_right(lambda a: np.sum((linalg.eigh(a).eigenvalues - 1) ** 2), a)
    assert_right(lambda a: np.sum(np.cos(linalg.svd(a).S)), a)


@TURNS
def test_a_simple_value_and_its_vector_beside_repeated_ones(turn):
    a = with_values(turn, 0, 0, 1, 3)
    assert_right(lambda a: linalg.eigvalsh(a)[-1], a)
    assert_right(lambda a: (WEIGHTS[0] @ linalg.eigh(a).eigenvectors[:, -1]) ** 2, a)

    def best_of_rank_two(a):
        u, s, vh = linalg.svd(a)
        return np.sum(WEIGHTS * (u[:4, :2] * s[:2] @ vh[:2]))

    assert_right(best_of_rank_two, a)
    assert_right(best_of_rank_two, np.vstack([a, a]))


@TURNS
@pytest.mark.parametrize(
    "fn",
    [
        lambda a: linalg.eigvalsh(a)[0],
        lambda a: linalg.eigh(a).eigenvectors[:, 0] @ WEIGHTS[0],
        lambda a: linalg.norm(a, -2),
        lambda a: linalg.svd(a).U[:, -1] @ WEIGHTS[0],
        # These have derivatives, but the chain rule through the vectors would give wrong ones.
        matrix_function(np.sqrt),
        matrix_function(np.log),
    ],
)
def test_what_tells_repeated_values_apart_is_nan(fn, turn):
    assert np.isnan(tg.grad(fn)(with_values(turn, 1, 1, 2, 3))).all()


@TURNS
def test_forward_mode_and_second_derivatives_at_repeated_values_are_nan(turn):
    a = with_values(turn, 1, 1, 2, 3)
    slopes = tg.jvp(linalg.eigvalsh, (a,), (WEIGHTS + WEIGHTS.T,))[1]
    assert np.isnan(slopes[:2]).all()
    assert_allclose(slopes[2:], 2 * np.diag(turn.T @ WEIGHTS @ turn)[2:])
    for centre in (0, 1):
        curvature = tg.hessian(lambda a, c=centre: np.sum((linalg.eigvalsh(a) - c) ** 2))(a)
        assert np.isnan(curvature[1, 0, 1, 0])


def test_nan_stays_within_its_own_matrix_of_a_stack():
    stack = np.array([np.eye(2), np.diag([1.0, 2.0])])
    gradient = tg.grad(lambda a: linalg.eigvalsh(a)[:, 0].sum())(stack)
    assert np.isnan(gradient[0]).all() and gradient[1].tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: linalg.slogdet(a).logabsdet,
        lambda a: linalg.pinv(a).sum(),
        lambda a: linalg.lstsq(a, np.ones(2))[0].sum(),
        lambda a: linalg.norm(a, "nuc"),
    ],
)
def test_what_jumps_or_bends_at_a_singular_matrix_is_nan(fn):
    assert np.isnan(tg.grad(fn)(np.diag([2.0, 0.0]))).all()


def test_least_squares_below_full_rank_has_a_gradient_in_its_targets():
    gradient = tg.grad(lambda b: linalg.lstsq(np.ones((4, 2)), b)[0].sum())(np.arange(4.0))
    assert_allclose(gradient, 0.25)


def test_extra_singular_vectors_are_arbitrary_if_there_are_several():
    assert np.isnan(tg.grad(lambda a: linalg.svd(a).Vh[-1, 0])(WEIGHTS[:2])).all()


@pytest.mark.parametrize("fn", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, [1, 1])])
def test_a_singular_matrix_raises_numpys_error(fn):
    with pytest.raises(linalg.LinAlgError):
        fn(tg.Tensor(np.ones((2, 2)), requires_grad=True))


@pytest.mark.parametrize(
    "a", [np.zeros((3, 3)), np.ones((3, 3)), np.arange(9.0).reshape(3, 3), np.eye(3)]
)
def test_a_determinant_has_two_derivatives_at_any_rank(a):
    def triple_product(a):
        return a[0] @ np.cross(a[1], a[2])

    assert_right(linalg.det, a)
    assert_allclose(tg.hessian(linalg.det)(a), tg.hessian(triple_product)(a), atol=1e-13)


@pytest.mark.parametrize("n", [3, 20, 150])
def test_the_cofactors_of_a_matrix_that_is_singular_to_rounding(n):
    left, right = linalg.qr(np.random.default_rng(n).normal(size=(2, n, n))).Q
    expected = linalg.det(left @ right.T) * np.outer(left[:, -1], right[:, -1])
    assert_allclose(tg.grad(linalg.det)(left[:, :-1] @ right[:, :-1].T), expected, atol=1e-12)


def test_cofactors_keep_their_digits_in_very_unequal_units():
    units = np.array([1e-6, 1e6, 1e-3, 1e3])
    gradient = tg.grad(lambda a: linalg.det(units[:, None] * a * units))(WEIGHTS)
    assert_allclose(gradient, linalg.det(WEIGHTS) * linalg.inv(WEIGHTS).T, 1e-10)


def test_cofactors_fit_where_the_determinant_does_not():
    assert_allclose(tg.grad(linalg.det)(1e-200 * np.eye(2)), 1e-200 * np.eye(2))


@pytest.mark.parametrize("fn", [linalg.cholesky, linalg.eigvalsh])
def test_the_triangle_that_is_not_read_has_no_gradient(fn):
    a = with_values(ROTATION, 1, 2, 3, 4)
    assert not np.triu(tg.grad(lambda a: np.sum(fn(a) ** 3))(a), 1).any()

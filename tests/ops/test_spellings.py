"""What cannot be intercepted, or is PyTorch's way, gets an error that says what to write."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import linalg, signal, special, stats

import tinygrad_mlp as tg
from tinygrad_mlp.engine.spellings import FUNCTIONS, METHODS


def matrix():
    return tg.Tensor([[2.0, 1.0], [1.0, 3.0]], requires_grad=True)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (special.logsumexp, "tg.logsumexp"),
        (special.softmax, "tg.softmax"),
        (special.log_softmax, "tg.log_softmax"),
        (lambda t: linalg.solve(t, [1, 1]), "np.linalg.solve"),
        (lambda t: linalg.solve_triangular(t, [1, 1]), "np.linalg.solve"),
        (lambda t: linalg.cho_solve((t, True), [1, 1]), "np.linalg.solve"),
        (linalg.cho_factor, "np.linalg.solve"),
        (linalg.cholesky, "lower factor"),
        (linalg.inv, "np.linalg.inv"),
        (linalg.det, "np.linalg.det"),
        (linalg.eigh, "np.linalg.eigh"),
        (linalg.svd, "np.linalg.svd"),
        (lambda t: signal.convolve(t[0], t[1]), "np.convolve"),
        (stats.norm.logpdf, "the formula in NumPy"),
        (lambda t: np.array([t[0, 0], t[1, 1]]), r"np.stack\(\[t, u\]\) for np.array"),
        (lambda t: np.full(3, t[0, 0]), r"np.ones\(shape\) for np.full"),
        (special.j0, "j0 is not supported"),
    ],
)
def test_a_conversion_names_our_equivalent(call, remedy):
    with pytest.raises(tg.NotRecordableError, match=remedy):
        call(matrix())


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda t: t.sum(dim=0), "axis= for dim="),
        (lambda t: t.max(1, keepdim=True), "keepdims= for keepdim="),
        (lambda t: t.mean(dim=0, keepdim=True), "axis= for dim=, and keepdims= for keepdim="),
        (lambda t: t.std(unbiased=False), "ddof="),
        (lambda t: tg.softmax(t, dim=-1), "axis= for dim="),
        (lambda t: tg.logsumexp(t, 1, keepdim=True), "keepdims="),
        (lambda t: t.view(-1), r"t.reshape\(shape\)"),
        (lambda t: t.tanh(), r"np.tanh\(t\)"),
        (lambda t: t.relu(), r"tg.relu\(t\)"),
        (lambda t: tg.cross_entropy(t, [0, 1]), "tg.softmax_cross_entropy"),
        (lambda t: tg.Linear(2, 2), "tg.Dense"),
    ],
)
def test_a_habit_from_pytorch_gets_our_spelling(call, remedy):
    with pytest.raises((TypeError, AttributeError), match=remedy):
        call(matrix())


def test_a_hint_is_no_attribute_and_hides_none():
    t = matrix()
    assert not [name for name in METHODS if hasattr(t, name) or name in dir(t)]
    assert not [name for name in FUNCTIONS if hasattr(tg, name)]


def test_scipy_is_not_imported_before_the_user_does():
    program = """
import sys, numpy as np, tinygrad_mlp as tg
tg.grad(lambda a: np.linalg.det(tg.gelu(a)))(np.eye(2))
assert "scipy" not in sys.modules
from scipy.special import erf
assert np.isclose(tg.grad(erf)(0.0), 2 / np.sqrt(np.pi))
"""
    subprocess.run([sys.executable, "-c", program], check=True)

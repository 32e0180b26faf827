"""grad and its relatives, against derivatives worked out by hand."""

import math
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
from tinygrad_mlp.engine import transforms

X = np.array([0.5, -1.0, 2.0])
Pair = namedtuple("Pair", ["left", "right"])


def forward_slope(fn):
    return lambda x: tg.jvp(fn, (x,), (1.0,))[1]


def reverse_slope(fn):
    return lambda x: tg.vjp(fn, x)[1](1.0)[0]


slopes = [tg.grad, tg.jacobian, forward_slope, reverse_slope]


def test_derivatives_of_any_order():
    fn, t = np.tanh, math.tanh(0.3)
    s = 1 - t * t
    for expected in (s, -2 * t * s, s * (6 * t * t - 2), 8 * t * s * (2 - 3 * t * t)):
        fn = tg.grad(fn)
        assert_allclose(fn(0.3), expected, rtol=1e-13)


@pytest.mark.parametrize("outer", slopes)
@pytest.mark.parametrize("inner", slopes)
def test_nested_transforms_keep_their_variables_apart(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(x))(2.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y * y)(x))(2.0) == 24
    assert outer(lambda x: x * inner(lambda y: x * y)(5.0))(2.0) == 4
    assert outer(lambda x: x * inner(lambda y: x)(x))(2.0) == 0
    assert outer(inner(outer(lambda x: x**4)))(2.0) == 48


def test_tangents_and_cotangents_can_be_differentiated():
    assert tg.grad(lambda v: tg.jvp(np.square, (3.0,), (v * v,))[1])(2.0) == 24
    assert tg.grad(lambda v: tg.vjp(np.square, 3.0)[1](v * v)[0])(2.0) == 24


def test_trees_keep_their_structure():
    tree = {"a": [1.0, Pair(X, None)], "b": (2,), "unused": np.float32([1, 1])}
    value, grads = tg.value_and_grad(lambda p: p["a"][0] * p["a"][1].left.sum() * p["b"][0])(tree)
    assert (value, grads["a"][0], grads["b"], grads["a"][1].right) == (3, 3, (1.5,), None)
    assert_array_equal(grads["a"][1].left, [2, 2, 2])
    assert_array_equal(grads["unused"], np.float32([0, 0]), strict=True)


def test_argnums_and_keyword_arguments():
    def fn(a, b, text, *, scale):
        return scale * len(text) * a * b**2

    assert tg.grad(fn, np.int64(1))(2.0, 3.0, "ab", scale=5) == 120
    assert tg.grad(fn, (-2, 0))(2.0, 3.0, "ab", scale=5) == (120, 90)
    for argnums in (3, (0, -3)):
        with pytest.raises(ValueError, match="argnums"):
            tg.grad(fn, argnums)(2.0, 3.0, "ab", scale=5)


def test_the_same_array_as_two_arguments():
    assert tg.grad(lambda a, b: a * b**2, (0, 1))(*[np.array(3.0)] * 2) == (9, 18)


def test_outputs_that_repeat_or_depend_on_each_other():
    def fn(x):
        y = x * x
        return [y * x, y, x, y, 7.0]

    assert tg.vjp(fn, 2.0)[1]([1, 10, 100, 1000, 5]) == (12 + 40 + 100 + 4000,)
    assert tg.jvp(fn, (2.0,), (1.0,))[1] == tg.jacobian(fn)(2.0) == [12, 4, 1, 4, 0]


def test_a_tall_jacobian_takes_a_walk_per_input_and_nests(monkeypatch):
    times, walks = np.linspace(0, 1, 5000).reshape(50, 100), []
    walk = transforms.walk
    monkeypatch.setattr(transforms, "walk", lambda *args: walks.append(1) or walk(*args))

    def curve(p, scale):
        return {"y": scale * np.exp(p[0] * times) + p[1], "unused": np.ones(2)}

    p, grown = np.array([0.5, 2.0]), np.exp(0.5 * times)
    blocks = tg.jacobian(curve, (0, 1))(p, 3.0)
    assert len(walks) == 4
    np.testing.assert_allclose(blocks["y"][0], np.stack([3 * times * grown, grown**0], axis=-1))
    np.testing.assert_allclose(blocks["y"][1], grown, strict=True)
    np.testing.assert_array_equal(blocks["unused"][0], np.zeros((2, 2)), strict=True)
    slope = tg.grad(lambda scale: tg.jacobian(curve)(p, scale)["y"].sum())(3.0)
    assert slope == pytest.approx(np.sum(times * grown))


def test_a_jacobian_is_shaped_output_then_input():
    w = np.arange(6.0).reshape(2, 3)
    by_w, by_x = tg.jacobian(lambda w, x: {"y": w @ x}, (0, 1))(w, X)["y"]
    assert_array_equal(by_x, w)
    assert_array_equal(by_w, np.einsum("ij,k->ijk", np.eye(2), X))
    assert tg.jacobian(lambda x: x[:0])(X).shape == (0, 3)


def test_hessian_blocks():
    blocks = tg.hessian(lambda p: p["s"] ** 2 * np.sum(p["x"] ** 3))({"s": 2.0, "x": X})
    assert_allclose(blocks["x"]["x"], np.diag(24 * X))
    assert_allclose(blocks["s"]["x"], 12 * X**2)
    assert_allclose(blocks["x"]["s"], 12 * X**2)
    assert_allclose(blocks["s"]["s"], 2 * np.sum(X**3))


def test_a_constant_function_has_zero_derivatives():
    assert_array_equal(tg.grad(lambda x: 3)(X), np.zeros(3), strict=True)
    assert_array_equal(tg.hessian(np.sum)(X), np.zeros((3, 3)), strict=True)


def test_a_gradient_stays_connected_to_outside_weights():
    w = tg.Tensor(3.0, requires_grad=True)
    slope = tg.grad(lambda x: w * w * x * x)(2.0)
    assert w.grad is None
    slope.backward()
    assert (slope.item(), w.grad) == (36, 24)


def test_under_no_grad_a_transform_works_and_gives_arrays():
    w = tg.Tensor(3.0, requires_grad=True)
    with tg.no_grad():
        curvature = tg.grad(tg.grad(lambda x: w * x * x))(w)
    assert_array_equal(curvature, np.array(6.0), strict=True)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"shape \(3,\).*jacobian"):
        tg.grad(np.sin)(X)
    with pytest.raises(TypeError, match="tuples"):
        tg.jvp(np.sin, X, X)
    with pytest.raises(ValueError, match=r"shape \(3,\), not \(\)"):
        tg.jvp(np.sin, (X,), (1.0,))
    with pytest.raises(ValueError, match=r"dict with entries \['y'\]"):
        tg.vjp(lambda x: {"y": x}, X)[1]({"z": X})

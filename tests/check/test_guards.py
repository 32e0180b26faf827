"""A guarded logarithm excuses the difference that it makes, and no other."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import xlogy

import tinygrad_mlp as tg

pytestmark = pytest.mark.usefixtures("no_search")

RNG = np.random.default_rng(0)
X, T = RNG.normal(size=(30, 3)), np.eye(3)[RNG.integers(3, size=30)]
W = RNG.normal(size=(3, 3))
EPS = 1e-7
CONFIG = SimpleNamespace(eps=np.float32(1e-7), settings={"eps": 1e-6})

GUARDED_LOGS = [
    lambda p: np.log(p + 1e-7),
    lambda p: np.log(p + 1e-4),
    lambda p: np.log(p + EPS),
    lambda p, eps=1e-7: np.log(p + eps),
    lambda p, *, eps=1e-7: np.log(np.maximum(p, eps)),
    lambda p: np.log(p + CONFIG.eps),
    lambda p: np.log(p.clip(CONFIG.settings["eps"], 1)),
    lambda p: np.log(np.clip(p, 1e-7, 1 - 1e-7)),
    lambda p: np.log(p + np.finfo("f").eps),
    lambda p: np.log(np.clip(p, np.finfo(np.float32).eps, 1)),
    lambda p: xlogy(1, p + 1e-7),
    lambda p: np.log2(p + 1e-7) * math.log(2),
    lambda p: np.array([[math.log(q + 1e-7) for q in row] for row in p]),
]
either_way = pytest.mark.parametrize("convert", [lambda w: w, np.asarray])


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def gradient(p, *_):
    error = softmax(X @ p[0] + p[1]) - T
    return [X.T @ error, error.sum(0)]


def minimum():
    params = [W, np.zeros(3)]
    for _ in range(500):
        params = [w - 0.05 * g for w, g in zip(params, gradient(params), strict=True)]
    assert max(abs(g).max() for g in gradient(params)) < 1e-10
    return params


PLACES = {"minimum": minimum(), "zero": [0 * W, 0 * W[0]], "sure": [6 * W, W[0]]}
PLACES["certain"] = [1000 * W, W[0]]


@either_way
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("log", GUARDED_LOGS)
def test_the_usual_gradient_passes_and_a_wrong_one_does_not(convert, place, log):
    def loss(p):
        return -np.sum(T * log(softmax(X @ convert(p[0]) + p[1])))

    params = PLACES[place]
    before = loss(params)
    assert tg.verify(loss, gradient, params)
    report = tg.verify(loss, lambda p: [-g for g in gradient(p)], params)
    assert [finding.kind for finding in report.findings] == ["sign"]
    assert loss(params) == before


def test_a_guard_that_is_passed_as_an_argument():
    def loss(p, eps):
        return -np.sum(T * np.log(softmax(X @ np.asarray(p[0]) + p[1]) + eps))

    report = tg.verify(loss, gradient, PLACES["sure"], 1e-8)
    assert report.ok and "guards the logarithm (1e-08)" in report.notes[1]


@either_way
@pytest.mark.parametrize("scale", [1, 8, 50, 1000])
def test_binary_cross_entropy_however_sure(convert, scale):
    def predict(w):
        return 1 / (1 + np.exp(-X @ convert(w)))

    def loss(w):
        return -np.sum(T * np.log(predict(w) + 1e-9) + (1 - T) * np.log(1 - predict(w) + 1e-9))

    assert tg.verify(loss, lambda w: X.T @ (predict(w) - T), scale * W)


@either_way
@pytest.mark.parametrize("guard", [0.0, 1e-7])
@pytest.mark.parametrize("limit", [4, 12])
def test_a_forgotten_clip_fades_at_smaller_weights_and_does_not_pass(convert, guard, limit):
    def predict(w):
        return softmax(np.clip(X @ convert(w), -limit, limit))

    def loss(w):
        return -np.sum(T * np.log(predict(w) + guard))

    w = limit / 2 * W
    assert tg.verify(loss, lambda w: X.T @ ((predict(w) - T) * (abs(X @ w) < limit)), w)
    report = tg.verify(loss, lambda w: X.T @ (predict(w) - T), w)
    assert not report.ok
    assert report.method == "autodiff" or "No guard on a logarithm" in report.notes[-1]


@pytest.mark.parametrize("guard", [1e-4, 1e-7])
def test_a_small_penalty_is_not_taken_for_a_guard(guard):
    def loss(p):
        z = X @ np.asarray(p[0]) + p[1]
        return -np.sum(T * np.log(softmax(z) + guard)) + 1e-4 * np.sum(z**2)

    assert not tg.verify(loss, gradient, PLACES["sure"])


def test_the_edge_of_a_logarithms_domain_is_no_excuse():
    def slope(w):
        return -1 / (1 - np.minimum(w, 0.55))

    assert not tg.verify(lambda w: np.sum(np.log(1 - w)), slope, np.array([0.1, 0.7]))


def test_a_guard_that_cannot_be_found_is_not_called_a_wrong_shape():
    def loss(w):
        return -np.sum(T * np.log(softmax(X @ np.asarray(w) + bias) + np.spacing(np.float32(1))))

    w, bias = PLACES["minimum"]
    report = tg.verify(loss, lambda w: gradient([w, bias])[0], w)
    assert [finding.kind for finding in report.findings] == ["unknown"]
    assert "No guard on a logarithm" in report.notes[-1]

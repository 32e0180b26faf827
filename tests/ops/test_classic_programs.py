"""Programs as people write them for an autograd library, against finite differences."""

import numpy as np
import pytest
from finite_differences import assert_matches, numeric_gradients
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import betaln, digamma, expit, gammaln, log_ndtr, xlogy

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import compile_function

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 2)), RNG.normal(size=8)
LABELS, COUNTS = Y > 0, RNG.poisson(3, 8)
NOISE, IMAGE = RNG.normal(size=(5, 2)), RNG.normal(size=(6, 6))


def gaussian_process(p):
    differences = np.expand_dims(X / np.exp(p[:2]), 1) - np.expand_dims(X / np.exp(p[:2]), 0)
    k = np.exp(p[2] - 0.5 * np.sum(differences**2, axis=2)) + np.exp(p[3]) * np.eye(len(X))
    _, logdet = np.linalg.slogdet(k)
    return 0.5 * np.dot(Y, np.linalg.solve(k, Y)) + 0.5 * logdet


def gaussian_mixture(p):
    log_weights = p[:2] - np.logaddexp.reduce(p[:2])
    terms = []
    for weight, mean, root in zip(
        log_weights, p[2:6].reshape(2, 2), p[6:14].reshape(2, 2, 2), strict=True
    ):
        root = np.tril(root) + np.eye(2)
        cov = root @ root.T
        distance = np.einsum("ni,ij,nj->n", X - mean, np.linalg.inv(cov), X - mean)
        terms.append(weight - 0.5 * (distance + np.log(np.linalg.det(2 * np.pi * cov))))
    return np.sum(tg.logsumexp(np.vstack(terms), axis=0))


def hidden_markov_model(p):
    transitions, rates = tg.log_softmax(p[:4].reshape(2, 2)), np.exp(p[4:6])
    alpha = np.log(np.linalg.matrix_power(np.exp(transitions), 8)[0])
    for count in COUNTS:
        emission = xlogy(count, rates) - rates - gammaln(count + 1)
        alpha = np.logaddexp.reduce(alpha[:, None] + transitions, axis=0) + emission
    return np.logaddexp.reduce(alpha)


def kalman_filter(p):
    a, q, r = p[:4].reshape(2, 2), np.diag(np.exp(p[4:6])), np.exp(p[6]) * np.eye(2)
    mean, cov, total = np.zeros(2), np.eye(2), 0.0
    for seen in X:
        mean, cov = a @ mean, np.linalg.multi_dot([a, cov, a.T]) + q
        gain, surprise = cov @ np.linalg.inv(cov + r), seen - mean
        total += surprise @ np.linalg.solve(cov + r, surprise) + np.linalg.slogdet(cov + r)[1]
        mean, cov = mean + gain @ surprise, (np.eye(2) - gain) @ cov
    return total


def logistic_and_probit_regression(p):
    chance = expit(np.insert(X, 0, 1, axis=1) @ p[:3])
    logistic = xlogy(LABELS, chance) + xlogy(1 - LABELS, 1 - chance)
    return -np.mean(logistic + log_ndtr(np.sign(Y) * (X @ p[3:5])))


def negative_binomial_regression(p):
    r, chance = np.exp(p[0]), expit(X @ p[1:3])
    ways = -betaln(r, COUNTS + 1) - np.log(r + COUNTS)
    return np.sum(ways + COUNTS * np.log(chance) + r * np.log1p(-chance))


def recurrent_network(p):
    weights, state = p[:10].reshape(5, 2), np.zeros(2)
    for row in X:
        state = np.tanh(np.dot(np.append(np.hstack((row, state)), 1), weights))
    return np.sum(state**2)


def variational_inference(p):
    samples = p[:2] + NOISE @ np.linalg.cholesky(np.outer(p[2:4], p[2:4]) + np.eye(2)).T
    alpha = np.exp(p[4:7])
    entropy = np.sum(gammaln(alpha)) - gammaln(alpha.sum()) - np.sum((alpha - 1) * digamma(alpha))
    return entropy - np.mean(np.hypot(*samples.T)) + np.trace(np.cov(samples.T))


def fluid(p):
    smoke, (vx, vy) = IMAGE + p[12], np.meshgrid(p[:6], p[6:12])
    columns, rows = np.meshgrid(np.arange(6), np.arange(6))
    for _ in range(2):
        vx = (np.roll(vx, 1, axis=0) + np.roll(vx, -1, axis=0) + np.roll(vy, 1, axis=1)) / 3
        origin = (rows - vx).ravel()
        left = np.floor(origin).astype(int)
        share = origin - left
        cells = np.mod(left, 6) * 6 + columns.ravel()
        moved = (1 - share) * np.take(smoke, cells) + share * np.take(smoke, (cells + 6) % 36)
        smoke = np.reshape(moved, (6, 6))
    return np.mean((smoke - IMAGE.T) ** 2)


def convolutional_network(p):
    patches = sliding_window_view(np.pad(IMAGE * p[9], 1), (3, 3))
    features = np.einsum("ijkl,kl->ij", patches, np.rot90(p[:9].reshape(3, 3), 2))
    return np.median(features.reshape(3, 2, 3, 2).max(axis=(1, 3)))


def principal_components(p):
    data = X @ p[:6].reshape(2, 3)
    values, vectors = np.linalg.eigh(np.cov(data, rowvar=False))
    return values[-1] + np.var(np.tanh(data @ vectors[:, -1]))


def curve_fit(p):
    grid = np.linspace(p[0] - 3, p[1] + 3, 9)
    curve = np.convolve(np.polyval(p[2:5], grid), np.ones(3) / 3, mode="same")
    misses = np.sort(np.abs(np.interp(X[:, 0], grid, curve) - Y))
    return misses[:-2].mean() + np.trapezoid(np.gradient(curve, grid) ** 2, grid)


def robot_arm(p):
    angles = np.cumsum(np.deg2rad(90 * p[:3]))
    tip = np.column_stack([np.cos(angles), np.sin(angles), p[3:6]]).sum(0)
    normal = np.cross(tip, [0, 0, 1])
    return np.arctan2(normal[1], normal[0]) + np.arccos(tip[2] / np.linalg.norm(tip))


@pytest.mark.parametrize(
    "program",
    [
        *(gaussian_process, gaussian_mixture, hidden_markov_model, kalman_filter, fluid),
        *(logistic_and_probit_regression, negative_binomial_regression, recurrent_network),
        *(variational_inference, convolutional_network, principal_components, curve_fit, robot_arm),
    ],
)
def test_the_gradient_is_right_eagerly_compiled_and_derived(program):
    first, point = np.random.default_rng(1).uniform(-0.5, 0.5, (2, 14))
    (expected,) = numeric_gradients(program, [point])
    assert_matches(tg.grad(program)(point), expected)
    for backend in ("numpy", "native"):
        compiled = compile_function(lambda p: [tg.grad(program)(p)], [first], backend)
        assert_matches(compiled(point)[0], expected)
    assert_matches(tg.derive(program, first)(point)[1], expected)

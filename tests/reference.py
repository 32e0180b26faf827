"""The two networks that people first write by hand, in plain NumPy with no use of the library.

Weights are a flat list: W1, b1, W2, b2, ... Targets are one-hot rows, and the loss is the
cross-entropy summed over the rows.
"""

import math

import numpy as np


def _sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _normal_cdf(z):
    return np.vectorize(math.erfc, otypes=[z.dtype])(-z / math.sqrt(2)) / 2


# Each activation, and its derivative as a function of the same argument.
ACTIVATIONS = {
    "identity": (lambda z: z, np.ones_like),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sigmoid": (_sigmoid, lambda z: _sigmoid(z) * _sigmoid(-z)),
    "relu": (lambda z: np.where(z > 0, z, 0), lambda z: z > 0),
    "leaky_relu": (lambda z: np.where(z > 0, z, z / 100), lambda z: np.where(z > 0, 1, 0.01)),
    "softplus": (lambda z: np.logaddexp(0, z), _sigmoid),
    "silu": (lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z))),
    "gelu": (
        lambda z: z * _normal_cdf(z),
        lambda z: _normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    ),
}


def one_hot(labels, classes):
    return np.eye(classes)[labels]


def softmax(z):
    weights = np.exp(z - z.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def cross_entropy(z, targets):
    return np.sum(np.logaddexp.reduce(z, axis=1) - np.sum(z * targets, axis=1))


def initial_weights(sizes, seed):
    """Standard normal weights and zero biases."""
    rng = np.random.default_rng(seed)
    weights = []
    for k in range(len(sizes) - 1):
        weights += [rng.standard_normal(sizes[k : k + 2]), np.zeros(sizes[k + 1])]
    return weights


def network_a(weights, x, targets):
    """The loss and gradients of network A: one tanh hidden layer and a softmax output."""
    w1, b1, w2, b2 = weights
    a = np.tanh(x @ w1 + b1)
    z = a @ w2 + b2
    d2 = softmax(z) - targets
    d1 = (d2 @ w2.T) * (1 - a**2)
    return cross_entropy(z, targets), [x.T @ d1, d1.sum(axis=0), a.T @ d2, d2.sum(axis=0)]


def train_a(weights, x, targets, rates):
    """The weights after one full-batch step at each of `rates`."""
    for rate in rates:
        weights = _descend(weights, network_a(weights, x, targets)[1], rate)
    return weights


def network_b(weights, activations, x, targets):
    """The loss and gradients of network B: any depth, and a named activation per hidden layer."""
    ws, bs = weights[::2], weights[1::2]
    layer_inputs, zs = [x], [x @ ws[0] + bs[0]]
    for name, w, b in zip(activations, ws[1:], bs[1:], strict=True):
        layer_inputs.append(ACTIVATIONS[name][0](zs[-1]))
        zs.append(layer_inputs[-1] @ w + b)
    d, grads = softmax(zs[-1]) - targets, []
    for k in reversed(range(len(ws))):
        grads = [layer_inputs[k].T @ d, d.sum(axis=0), *grads]
        if k:
            d = (d @ ws[k].T) * ACTIVATIONS[activations[k - 1]][1](zs[k - 1])
    return cross_entropy(zs[-1], targets), grads


def train_b(weights, activations, x, targets, rate, epochs):
    """The weights after `epochs` passes over the rows in order, with an update after each row."""
    for _ in range(epochs):
        for row in range(len(x)):
            _, grads = network_b(weights, activations, x[[row]], targets[[row]])
            weights = _descend(weights, grads, rate)
    return weights


def _descend(weights, grads, rate):
    return [weight - rate * grad for weight, grad in zip(weights, grads, strict=True)]

"""The data, first weights and sizes of the ten jobs, which every contender shares.

Weights are listed in the order of a model's parameters, and matrices are (inputs, outputs). Rows
come in whole batches, so that JAX can scan them.
"""

from itertools import pairwise, product
from types import SimpleNamespace as Problem

import numpy as np
import scipy.optimize


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _dense(rng, *sizes):
    weights = []
    for inputs, outputs in pairwise(sizes):
        weights += [_normal(rng, inputs, outputs) / inputs**0.5, np.zeros(outputs, np.float32)]
    return weights


def _noisy_labels(rng, scores):
    """Noise keeps the final loss away from zero, where it would depend on the shuffling."""
    return (3 * scores / scores.std() + rng.gumbel(size=scores.shape)).argmax(axis=1)


def _classes(rng, rows, features, classes):
    x = _normal(rng, rows, features)
    return x, _noisy_labels(rng, np.tanh(x) @ _normal(rng, features, classes))


def residual(rng):
    """Three residual blocks of width 64 classify a table."""
    x, y = _classes(rng, 8192, 20, 5)
    weights = _dense(rng, 20, *[64] * 7, 5)
    return Problem(x=x, y=y, weights=weights, width=64, blocks=3, batch=64, epochs=8)


def embedding(rng):
    """Ratings, from the embeddings of a user and of an item, joined and put through an MLP."""
    users, items, width, rows = 1000, 500, 16, 25_600
    x = rng.integers(users, size=rows), rng.integers(items, size=rows)
    y = _normal(rng, users, 1)[x[0]] + _normal(rng, items, 1)[x[1]] + _normal(rng, rows, 1) / 2
    sizes = 2 * width, 32, 1
    weights = [_normal(rng, users, width) / 10, _normal(rng, items, width) / 10]
    weights += _dense(rng, *sizes)
    shapes = {"users": users, "items": items, "width": width, "sizes": sizes}
    return Problem(x=x, y=y, weights=weights, batch=128, epochs=8, **shapes)


def autoencoder(rng):
    """A denoising autoencoder, with new Gaussian noise at each step."""
    x = np.tanh(_normal(rng, 2048, 6) @ _normal(rng, 6, 64) / 2) + _normal(rng, 2048, 64) / 5
    sizes = 64, 48, 12, 48, 64
    return Problem(
        x=x, y=x, weights=_dense(rng, *sizes), sizes=sizes, noise=0.3, batch=64, epochs=40
    )


def derivatives(rng):
    """A network solves u'' = f with u(0) = u(1) = 0. An epoch is 100 steps on all the points."""
    # On a symmetric interval the biases' gradients would be rounding noise, which Adam magnifies.
    x, sizes = np.linspace(0, 1, 128, dtype=np.float32)[:, None], (1, 32, 32, 1)
    data = {"x": x, "forcing": -(np.pi**2) * np.sin(np.pi * x), "ends": x[[0, -1]]}
    return Problem(weights=_dense(rng, *sizes), sizes=sizes, steps=100, epochs=8, **data)


def agent(rng):
    """An agent picks an action for one state, and then learns its rewards from a replayed batch."""
    sizes, steps = (8, 64, 64, 4), 1500
    world = {"payoffs": _normal(rng, 4, 8), "moves": _normal(rng, 4, 8) / 4}
    return Problem(weights=_dense(rng, *sizes), sizes=sizes, steps=steps, batch=32, **world)


def play(p, values, learn):
    """The agent's loop, given `values(one row)` and `learn(states, actions, rewards) -> loss`."""
    rng, losses = np.random.default_rng(0), []
    states, actions = _normal(rng, p.steps + 1, p.sizes[0]), rng.integers(p.sizes[-1], size=p.steps)
    rewards, explores = _normal(rng, p.steps), rng.random(p.steps) < 0.2
    for t in range(p.steps):
        if not explores[t]:
            actions[t] = values(states[t : t + 1]).argmax()
        rewards[t] += p.payoffs[actions[t]] @ states[t]
        states[t + 1] += p.moves[actions[t]]
        rows = rng.integers(t + 1, size=p.batch)
        losses.append(float(learn(states[rows], actions[rows], rewards[rows])))
    return np.mean(losses[-500:])


def recurrent(rng):
    """A GRU of width 32 classifies sequences of 20 steps."""
    x, width = _normal(rng, 1024, 20, 6), 32
    y = _noisy_labels(rng, x[:, -8:].sum(axis=1) @ _normal(rng, 6, 4))
    weights = _dense(rng, 6, 3 * width) + _dense(rng, width, 3 * width) + _dense(rng, width, 4)
    return Problem(x=x, y=y, weights=weights, width=width, classes=4, batch=32, epochs=10)


def attention(rng):
    """One transformer block, of width 32 with four heads, classifies 16 tokens."""
    tokens, length, width = 50, 16, 32
    x = rng.integers(tokens, size=(2048, length))
    y = _noisy_labels(rng, _normal(rng, tokens, 4)[x].sum(axis=1))
    norm = [np.ones(width, np.float32), np.zeros(width, np.float32)]
    weights = [_normal(rng, length, width) / 10, _normal(rng, tokens, width)]
    weights += [*norm, *_dense(rng, width, 3 * width), *_dense(rng, width, width)]
    weights += [*norm, *_dense(rng, width, 2 * width, width), *_dense(rng, width, 4)]
    shapes = {"tokens": tokens, "length": length, "width": width, "heads": 4, "classes": 4}
    return Problem(x=x, y=y, weights=weights, batch=32, epochs=8, **shapes)


def validation(rng):
    """Epochs of eight steps at a falling rate, each with accuracies and a validation loss."""
    (x, y), sizes = _classes(rng, 384, 10, 3), (10, 32, 32, 3)
    data = {"x": x[:256], "y": y[:256], "held_out": (x[256:], y[256:])}
    return Problem(
        weights=_dense(rng, *sizes), sizes=sizes, rate=5e-4, batch=32, epochs=150, **data
    )


def search(rng):
    """Eighteen short fits, over widths, rates and weight decays, each scored on held-out rows."""
    x, y = _classes(rng, 320, 10, 3)
    weights = {sizes: _dense(rng, *sizes) for sizes in [(10, 16, 3), (10, 32, 3), (10, 64, 3)]}
    grid = list(product(weights, [1e-3, 3e-3, 1e-2], [1e-4, 1e-2]))
    data = {"x": x[:192], "y": y[:192], "held_out": (x[192:], y[192:])}
    return Problem(weights=weights, grid=grid, batch=32, epochs=20, **data)


def minimizer(rng):
    """SciPy's L-BFGS fits a sum of 12 Gaussian peaks to a spectrum, in float64."""
    x, centres = np.linspace(0, 12, 600), np.arange(12) + 0.5
    start = np.concatenate([np.ones(12), centres, np.full(12, -1.0)])
    heights, centres, log_widths = (start + rng.normal(0, 0.2, 36)).reshape(3, 12)
    peaks = np.exp(-0.5 * ((x[:, None] - centres) / np.exp(log_widths)) ** 2)
    starts = start + rng.normal(0, 0.05, (8, 36))
    return Problem(x=x, y=peaks @ heights + rng.normal(0, 0.05, 600), starts=starts)


def misfit(xp, theta, x, y):
    """The minimizer's loss, where `xp` is NumPy or what stands for it."""
    heights, centres, log_widths = theta[:12], theta[12:24], theta[24:]
    peaks = xp.exp(-0.5 * ((x[:, None] - centres) / xp.exp(log_widths)) ** 2)
    return xp.mean((peaks @ heights - y) ** 2)


def minimize(p, value_and_grad):
    """The best of several starts. Each takes all its iterations, so that the work is equal."""
    options = {"maxiter": 150, "ftol": 0, "gtol": 0}
    return min(
        scipy.optimize.minimize(
            value_and_grad, start, jac=True, method="L-BFGS-B", options=options
        ).fun
        for start in p.starts
    )


JOBS = {
    job.__name__: job
    for job in (
        residual,
        embedding,
        autoencoder,
        derivatives,
        agent,
        recurrent,
        attention,
        validation,
        search,
        minimizer,
    )
}

"""The jobs with JAX. An epoch is one jitted scan, and later runs reuse the jitted functions.

Shuffling and the first optimizer state are left to NumPy, where they cost no compiling.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jobs.problems import minimize, misfit, play

jnp.zeros(1).block_until_ready()  # starting its runtime counts as importing
jax.random.key(0)
each = jax.tree.map


def mlp(w, x, activation=jax.nn.relu):
    for k in range(0, len(w) - 2, 2):
        x = activation(x @ w[k] + w[k + 1])
    return x @ w[-2] + w[-1]


def cross_entropy(logits, y):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[1]), 1))


def first_state(weights):
    zeros = each(np.zeros_like, weights)
    return jax.device_put(each(np.array, (weights, zeros, zeros, np.float32(1))))


def adam_step(loss, state, batch, rate=1e-3, decay=None):
    w, m, v, t = state
    value, grads = jax.value_and_grad(loss)(w, *batch)
    if decay is not None:
        grads = each(lambda g, w: g + decay * w, grads, w)
    m = each(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = each(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
    a, b = rate / (1 - 0.9**t), 1 / (1 - 0.999**t)
    w = each(lambda w, m, v: w - a * m / (jnp.sqrt(b * v) + 1e-8), w, m, v)
    return (w, m, v, t + 1), value


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def epoch(loss, state, data, order, **settings):
    batches = each(lambda column: column[order], data)
    state, losses = jax.lax.scan(partial(adam_step, loss, **settings), state, batches)
    return state, losses.mean()


def orders(p):
    rng = np.random.default_rng(0)
    return (rng.permutation(len(p.y)).reshape(-1, p.batch) for _ in range(p.epochs))


def train(loss, p, weights, run_epoch=epoch, **settings):
    """The last epoch's loss, and the weights."""
    state, data = first_state(weights), jax.device_put((p.x, p.y))
    for order in orders(p):
        state, value = run_epoch(loss, state, data, order, **settings)
        value = float(value)
    return value, state[0]


def residual_loss(w, x, y):
    x = mlp(w[:2], x)
    for k in range(2, len(w) - 2, 4):
        x = x + mlp(w[k : k + 4], x)
    return cross_entropy(mlp(w[-2:], x), y)


def residual(p):
    return train(residual_loss, p, p.weights)[0]


def rating_loss(w, ids, y):
    return jnp.mean((mlp(w[2:], jnp.concatenate([w[0][ids[0]], w[1][ids[1]]], axis=1)) - y) ** 2)


def embedding(p):
    return train(rating_loss, p, p.weights)[0]


def reconstruction_loss(w, x, y):
    return jnp.mean((mlp(w, x) - y) ** 2)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def noisy_epoch(loss, state, data, order, key, noise):
    (x, y), key = data, jax.random.fold_in(key, state[-1].astype(int))
    return epoch(loss, state, (x + noise * jax.random.normal(key, x.shape), y), order)


def autoencoder(p):
    return train(
        reconstruction_loss, p, p.weights, noisy_epoch, key=jax.random.key(0), noise=p.noise
    )[0]


def equation_loss(w, x, forcing, ends):
    slope = jax.grad(lambda x: mlp(w, x, jnp.tanh).sum())
    curvature = jax.grad(lambda x: slope(x).sum())
    return jnp.mean((curvature(x) - forcing) ** 2) + jnp.mean(mlp(w, ends, jnp.tanh) ** 2)


@partial(jax.jit, static_argnums=2, donate_argnums=0)
def equation_epoch(state, data, steps):
    state, losses = jax.lax.scan(
        lambda s, _: adam_step(equation_loss, s, data), state, length=steps
    )
    return state, losses.mean()


def derivatives(p):
    state, data = first_state(p.weights), jax.device_put((p.x, p.forcing, p.ends))
    for _ in range(p.epochs):
        state, loss = equation_epoch(state, data, p.steps)
        loss = float(loss)
    return loss


def reward_loss(w, states, actions, rewards):
    return jnp.mean((mlp(w, states)[jnp.arange(len(actions)), actions] - rewards) ** 2)


action_values = jax.jit(mlp)
agent_step = jax.jit(partial(adam_step, reward_loss), donate_argnums=0)


def agent(p):
    """The world is Python code, so there is nothing to scan."""
    state = first_state(p.weights)

    def learn(*batch):
        nonlocal state
        state, loss = agent_step(state, batch)
        return loss

    return play(p, lambda row: np.asarray(action_values(state[0], row)), learn)


def gru_loss(w, x, y):
    def cell(state, row):
        x_reset, x_keep, x_new = jnp.split(mlp(w[:2], row), 3, axis=1)
        h_reset, h_keep, h_new = jnp.split(mlp(w[2:4], state), 3, axis=1)
        reset, keep = jax.nn.sigmoid(x_reset + h_reset), jax.nn.sigmoid(x_keep + h_keep)
        return keep * state + (1 - keep) * jnp.tanh(x_new + reset * h_new), None

    state, _ = jax.lax.scan(cell, jnp.zeros((len(x), len(w[2]))), x.swapaxes(0, 1))
    return cross_entropy(mlp(w[4:], state), y)


def recurrent(p):
    return train(gru_loss, p, p.weights)[0]


def layer_norm(w, x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w[
        0
    ] + w[1]


@cache
def transformer_loss(heads):
    def loss(w, ids, y):
        x = w[1][ids] + w[0]
        qkv = mlp(w[4:6], layer_norm(w[2:4], x)).reshape(*ids.shape, 3, heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        attended = jax.nn.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) @ v
        x = x + mlp(w[6:8], attended.swapaxes(1, 2).reshape(x.shape))
        x = x + mlp(w[10:14], layer_norm(w[8:10], x))
        return cross_entropy(mlp(w[14:], x.mean(axis=1)), y)

    return loss


def attention(p):
    return train(transformer_loss(p.heads), p, p.weights)[0]


def classifier_loss(w, x, y):
    return cross_entropy(mlp(w, x), y)


@partial(jax.jit, donate_argnums=0)
def validated_epoch(state, data, held_out, order, rate):
    state, loss = epoch(classifier_loss, state, data, order, rate=rate)
    accuracies = [jnp.mean(mlp(state[0], x).argmax(axis=1) == y) for x, y in (data, held_out)]
    return state, jnp.stack([loss, classifier_loss(state[0], *held_out), *accuracies])


def validation(p):
    state, curves = first_state(p.weights), []
    data, held_out = jax.device_put(((p.x, p.y), p.held_out))
    for k, order in enumerate(orders(p)):
        rate = p.rate * (1 + np.cos(np.pi * k / p.epochs)) / 2
        state, scores = validated_epoch(state, data, held_out, order, rate)
        curves.append(scores.tolist())
    return curves[-1][1]


held_out_loss = jax.jit(classifier_loss)


def search(p):
    scores = []
    for sizes, rate, decay in p.grid:
        _, weights = train(classifier_loss, p, p.weights[sizes], rate=rate, decay=decay)
        scores.append(float(held_out_loss(weights, *p.held_out)))
    return np.mean(scores)


misfit_and_grad = jax.jit(jax.value_and_grad(partial(misfit, jnp)))


def minimizer(p):
    jax.config.update("jax_enable_x64", True)
    x, y = jax.device_put((p.x, p.y))
    return minimize(p, lambda theta: tuple(map(np.asarray, misfit_and_grad(theta, x, y))))

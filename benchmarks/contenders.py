"""The same training, written as a user of each tool would write it for speed.

A contender takes a Workload and returns `train(epochs)`, which gives the last epoch's mean loss,
or None if the tool cannot do that workload. All start from the same weights and compute the loss.
"""

import warnings
from functools import partial
from itertools import pairwise

import numpy as np


def _batches(work, x, y, rng):
    if work.shuffle:
        order = rng.permutation(len(x))
        x, y = x[order], y[order]
    return [(x[k : k + work.batch], y[k : k + work.batch]) for k in range(0, len(x), work.batch)]


def _loop(work, step, x, y, finish=float):
    """Train by calling `step` on each batch. Unshuffled batches are cut only once."""
    rng = np.random.default_rng(0)
    fixed = _batches(work, x, y, rng)

    def train(epochs):
        for _ in range(epochs):
            losses = [
                step(*batch) for batch in (_batches(work, x, y, rng) if work.shuffle else fixed)
            ]
        return np.mean([finish(loss) for loss in losses])

    return train


def our_parts(work):
    import tinygrad_mlp as tg

    model = tg.MLP(work.sizes, work.activation, 0, work.dtype, dropout=work.dropout)
    for param, weight in zip(model.parameters(), work.weights(), strict=True):
        param.data = weight
    kinds = {"sgd": tg.SGD, "momentum": partial(tg.SGD, momentum=0.9), "adam": tg.Adam}
    loss = tg.mse if work.loss == "mse" else tg.softmax_cross_entropy
    return model, loss, kinds[work.optimizer](model.parameters(), work.rate)


def our_fit(work, backend):
    import tinygrad_mlp as tg

    (model, loss, optimizer), (x, y) = our_parts(work), work.data()
    options = {"batch_size": work.batch, "shuffle": work.shuffle, "backend": backend, "seed": 0}
    fit = partial(tg.fit, model, x, y, loss, optimizer, progress=False, **options)
    return lambda epochs: fit(epochs=epochs).loss[-1]


def our_step(work):
    import tinygrad_mlp as tg

    return _loop(work, tg.compile_step(*our_parts(work), "native"), *work.data())


def our_eager(work):
    model, loss_function, optimizer = our_parts(work)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_function(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return _loop(work, step, *work.data())


def _jax_step(work):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", work.dtype == "float64")
    gelu = partial(jax.nn.gelu, approximate=False)
    activation = {"tanh": jnp.tanh, "relu": jax.nn.relu, "gelu": gelu}[work.activation]

    def loss(weights, x, y, key):
        for k in range(0, len(weights) - 2, 2):
            x = activation(x @ weights[k] + weights[k + 1])
            if work.dropout:
                keep = jax.random.bernoulli(jax.random.fold_in(key, k), 1 - work.dropout, x.shape)
                x = jnp.where(keep, x / (1 - work.dropout), 0)
        z = x @ weights[-2] + weights[-1]
        if work.loss == "mse":
            return jnp.mean((z - y) ** 2)
        return -jnp.mean(jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[1]), axis=1))

    def step(state, batch):
        state, key, each = dict(state), None, jax.tree.map
        if work.dropout:
            state["key"], key = jax.random.split(state["key"])
        value, change = jax.value_and_grad(loss)(state["w"], *batch, key)
        if work.optimizer == "momentum":
            change = state["m"] = each(lambda m, g: 0.9 * m + g, state["m"], change)
        elif work.optimizer == "adam":
            t = state["t"] = state["t"] + 1
            state["m"] = each(lambda m, g: 0.9 * m + 0.1 * g, state["m"], change)
            state["v"] = each(lambda v, g: 0.999 * v + 0.001 * g * g, state["v"], change)
            a, b = 1 / (1 - 0.9**t), 1 / (1 - 0.999**t)
            change = each(lambda m, v: a * m / (jnp.sqrt(b * v) + 1e-8), state["m"], state["v"])
        state["w"] = each(lambda w, c: w - work.rate * c, state["w"], change)
        return state, value

    state = {"w": [jnp.asarray(weight) for weight in work.weights()]}
    for name in {"sgd": "", "momentum": "m", "adam": "mv"}[work.optimizer]:
        state[name] = [jnp.zeros_like(weight) for weight in state["w"]]
    if work.optimizer == "adam":
        state["t"] = jnp.zeros((), work.dtype)
    if work.dropout:
        state["key"] = jax.random.key(0)
    return jax, step, state


def jax_scan(work):
    jax, step, state = _jax_step(work)
    x, y = map(jax.numpy.asarray, work.data())
    rng = np.random.default_rng(0)

    @partial(jax.jit, donate_argnums=0)
    def epoch(state, x, y, order):
        if work.shuffle:
            x, y = x[order], y[order]
        batches = [array.reshape(work.batches, work.batch, *array.shape[1:]) for array in (x, y)]
        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean()

    def train(epochs):
        nonlocal state
        for _ in range(epochs):
            state, loss = epoch(state, x, y, rng.permutation(len(x)) if work.shuffle else None)
        return float(loss)

    return train


def jax_jit(work):
    jax, pure_step, state = _jax_step(work)
    jitted = jax.jit(pure_step, donate_argnums=0)

    def step(x, y):
        nonlocal state
        state, loss = jitted(state, (x, y))
        return loss

    if work.shuffle:
        return _loop(work, step, *work.data())
    batches = jax.device_put(_batches(work, *work.data(), None))

    def train(epochs):
        for _ in range(epochs):
            losses = [step(x, y) for x, y in batches]
        return np.mean(jax.device_get(losses))

    return train


def pytorch(work):
    import torch
    from torch import nn

    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}[work.activation]
    layers, weights = [], work.weights()
    for w, b in zip(weights[::2], weights[1::2], strict=True):
        if layers:
            layers += [activation(), *([nn.Dropout(work.dropout)] if work.dropout else [])]
        layers.append(nn.Linear(*w.shape))
        layers[-1].weight.data, layers[-1].bias.data = torch.tensor(w.T.copy()), torch.tensor(b)
    model = nn.Sequential(*layers)
    sgd, adam = torch.optim.SGD, partial(torch.optim.Adam, fused=True)
    kind = {"sgd": sgd, "momentum": partial(sgd, momentum=0.9), "adam": adam}[work.optimizer]
    optimizer = kind(model.parameters(), lr=work.rate)
    criterion = nn.functional.mse_loss if work.loss == "mse" else nn.functional.cross_entropy

    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return _loop(work, step, *map(torch.from_numpy, work.data()))


def scikit_learn(work):
    """It has its own initial weights, and one output for two classes, so its loss differs."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    if work.dropout or work.activation == "gelu":
        return None
    warnings.simplefilter("ignore")
    x, y = work.data()
    model = (MLPRegressor if work.loss == "mse" else MLPClassifier)(
        hidden_layer_sizes=work.sizes[1:-1],
        activation=work.activation,
        solver="adam" if work.optimizer == "adam" else "sgd",
        momentum=0.9 * (work.optimizer == "momentum"),
        nesterovs_momentum=False,
        learning_rate_init=work.rate,
        alpha=0,
        batch_size=work.batch,
        shuffle=work.shuffle,
        n_iter_no_change=10**9,
    )
    return lambda epochs: model.set_params(max_iter=epochs).fit(x, y).loss_


def numpy_by_hand(work):
    if work.dropout or work.activation == "gelu":
        return None
    weights, rate, rows, count = work.weights(), work.rate, np.arange(work.batch), 0
    means, squares = ([np.zeros_like(weight) for weight in weights] for _ in range(2))
    is_tanh, is_mse, optimizer = work.activation == "tanh", work.loss == "mse", work.optimizer

    def update(k, grad):
        if optimizer == "momentum":
            grad = means[k] = 0.9 * means[k] + grad
        elif optimizer == "adam":
            means[k] = 0.9 * means[k] + 0.1 * grad
            squares[k] = 0.999 * squares[k] + 0.001 * grad * grad
            grad = means[k] / (1 - 0.9**count) / (np.sqrt(squares[k] / (1 - 0.999**count)) + 1e-8)
        weights[k] -= rate * grad

    def step(x, y):
        nonlocal count
        count += 1
        inputs = [x]
        for k in range(0, len(weights) - 2, 2):
            z = inputs[-1] @ weights[k] + weights[k + 1]
            inputs.append(np.tanh(z) if is_tanh else np.maximum(z, 0))
        z = inputs[-1] @ weights[-2] + weights[-1]
        if is_mse:
            error = z - y
            loss = np.mean(error * error)
            error *= 2 / error.size
        else:
            error = np.exp(z - z.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            loss = -np.log(error[rows, y]).mean()
            error[rows, y] -= 1
            error /= len(y)
        for k in range(len(weights) - 2, -1, -2):
            a = inputs.pop()
            grad, bias_grad = a.T @ error, error.sum(axis=0)
            if k:
                error = (error @ weights[k].T) * (1 - a * a if is_tanh else a > 0)
            update(k, grad)
            update(k + 1, bias_grad)
        return loss

    return _loop(work, step, *work.data())


def blas_alone(work):
    """Only the step's matrix products, into ready-made arrays: the limit for a tool on BLAS."""
    rng, products = np.random.default_rng(0), []
    for k, (inputs, outputs) in enumerate(pairwise(work.sizes)):
        shapes = (work.batch, inputs), (inputs, outputs), (work.batch, outputs)
        a, w, error = (rng.standard_normal(shape, work.dtype) for shape in shapes)
        products += [(a, w, error.copy()), (a.T, error, w.copy())]
        products += [(error, w.T, a.copy())] if k else []

    def train(epochs):
        for _ in range(epochs * work.batches):
            for product in products:
                np.matmul(*product)
        return np.nan

    return train


CONTENDERS = {
    "fit": partial(our_fit, backend="auto"),
    "fit, native": partial(our_fit, backend="native"),
    "fit, NumPy": partial(our_fit, backend="numpy"),
    "compile_step": our_step,
    "eager": our_eager,
    "JAX scan": jax_scan,
    "JAX jit": jax_jit,
    "NumPy by hand": numpy_by_hand,
    "scikit-learn": scikit_learn,
    "PyTorch": pytorch,
    "BLAS alone": blas_alone,
}
PEERS = ["JAX scan", "JAX jit", "NumPy by hand", "scikit-learn", "PyTorch"]

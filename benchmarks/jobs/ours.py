"""The jobs with tinygrad_mlp, as its manual suggests. Each returns its loss and its back end."""

import llvmlite.binding  # noqa: F401  (imports are outside everyone's timing)
import numpy as np
from jobs.problems import minimize, misfit, play

import tinygrad_mlp as tg

F32 = np.float32


def loaded(model, weights):
    for param, weight in zip(model.parameters(), weights, strict=True):
        param.data = weight.copy()
    return model


def backend(run):
    return f"{run.backend} ({run.reason})" if run.reason else run.backend


def train(model, p, loss=tg.softmax_cross_entropy):
    model = loaded(model, p.weights)
    history = tg.fit(model, p.x, p.y, loss, epochs=p.epochs, batch_size=p.batch, seed=0)
    return history.loss[-1], backend(history)


class ResidualNet(tg.Module):
    def __init__(self, features, width, blocks, classes):
        self.stem = tg.Dense(features, width, dtype=F32)
        self.blocks = [tg.MLP([width, width, width], "relu", dtype=F32) for _ in range(blocks)]
        self.head = tg.Dense(width, classes, dtype=F32)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def residual(p):
    return train(ResidualNet(p.x.shape[1], p.width, p.blocks, len(p.weights[-1])), p)


class Recommender(tg.Module):
    def __init__(self, users, items, width, sizes):
        self.users = tg.Embedding(users, width, dtype=F32)
        self.items = tg.Embedding(items, width, dtype=F32)
        self.head = tg.MLP(sizes, "relu", dtype=F32)

    def forward(self, user, item):
        return self.head(np.concatenate([self.users(user), self.items(item)], axis=1))


def embedding(p):
    return train(Recommender(p.users, p.items, p.width, p.sizes), p, tg.mse)


class Denoiser(tg.Module):
    def __init__(self, sizes, noise):
        self.layers, self.noise, self.rng = tg.MLP(sizes, "relu", dtype=F32), noise, tg.Random()

    def forward(self, x):
        return self.layers(self.rng.normal(x, self.noise) if self.training else x)


def autoencoder(p):
    return train(Denoiser(p.sizes, p.noise), p, tg.mse)


def derivatives(p):
    model = loaded(tg.MLP(p.sizes, "tanh", dtype=F32), p.weights)
    optimizer = tg.Adam(model.parameters())
    slope = tg.grad(lambda x: model(x).sum())
    curvature = tg.grad(lambda x: slope(x).sum())

    @tg.jit
    def step(x, forcing, ends):
        optimizer.zero_grad()
        loss = np.mean((curvature(x) - forcing) ** 2) + np.mean(model(ends) ** 2)
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(p.epochs):
        loss = np.mean([step(p.x, p.forcing, p.ends) for _ in range(p.steps)])
    return loss, "jit"


def reward_loss(values, targets):
    actions, rewards = targets
    return tg.mse(values[np.arange(len(actions)), actions], rewards)


def agent(p):
    model = loaded(tg.MLP(p.sizes, "relu", dtype=F32), p.weights)
    step = tg.compile_step(model, reward_loss, tg.Adam(model.parameters()))
    loss = play(p, model.predict_raw, lambda states, *targets: step(states, targets))
    return loss, backend(step)


class GRU(tg.Module):
    def __init__(self, features, width, classes):
        self.width = width
        self.from_input = tg.Dense(features, 3 * width, dtype=F32)
        self.from_state = tg.Dense(width, 3 * width, dtype=F32)
        self.head = tg.Dense(width, classes, dtype=F32)

    def forward(self, x):
        state = np.zeros((len(x), self.width), F32)
        for t in range(x.shape[1]):
            x_reset, x_keep, x_new = np.split(self.from_input(x[:, t]), 3, axis=1)
            h_reset, h_keep, h_new = np.split(self.from_state(state), 3, axis=1)
            reset, keep = tg.sigmoid(x_reset + h_reset), tg.sigmoid(x_keep + h_keep)
            state = keep * state + (1 - keep) * np.tanh(x_new + reset * h_new)
        return self.head(state)


def recurrent(p):
    return train(GRU(p.x.shape[2], p.width, p.classes), p)


class Transformer(tg.Module):
    def __init__(self, tokens, length, width, heads, classes):
        self.heads = heads
        self.positions = tg.Tensor(np.zeros((length, width), F32), requires_grad=True)
        self.embed = tg.Embedding(tokens, width, dtype=F32)
        self.norm1 = tg.LayerNorm(width, dtype=F32)
        self.qkv = tg.Dense(width, 3 * width, dtype=F32)
        self.mix = tg.Dense(width, width, dtype=F32)
        self.norm2 = tg.LayerNorm(width, dtype=F32)
        self.mlp = tg.MLP([width, 2 * width, width], "relu", dtype=F32)
        self.head = tg.Dense(width, classes, dtype=F32)

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        qkv = self.qkv(self.norm1(x)).reshape(*ids.shape, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        attended = tg.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) @ v
        x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
        x = x + self.mlp(self.norm2(x))
        return self.head(x.mean(axis=1))


def attention(p):
    return train(Transformer(p.tokens, p.length, p.width, p.heads, p.classes), p)


def validation(p):
    model = loaded(tg.MLP(p.sizes, "relu", dtype=F32), p.weights)
    optimizer = tg.Adam(model.parameters(), tg.CosineDecay(p.rate, p.epochs))
    options = {"validation_data": p.held_out, "metrics": ["accuracy"], "batch_size": p.batch}
    history = tg.fit(model, p.x, p.y, optimizer=optimizer, epochs=p.epochs, seed=0, **options)
    return history.val_loss[-1], backend(history)


def search(p):
    (x, y), scores, backends = p.held_out, [], set()
    for sizes, rate, decay in p.grid:
        model = loaded(tg.MLP(sizes, "relu", dtype=F32), p.weights[sizes])
        optimizer = tg.Adam(model.parameters(), rate, weight_decay=decay)
        history = tg.fit(
            model, p.x, p.y, optimizer=optimizer, epochs=p.epochs, batch_size=p.batch, seed=0
        )
        scores.append(tg.softmax_cross_entropy(model(x), y).item())
        backends.add(backend(history))
    return np.mean(scores), ", ".join(sorted(backends))


misfit_and_grad = tg.jit(tg.value_and_grad(lambda *args: misfit(np, *args)))


def minimizer(p):
    return minimize(p, lambda theta: misfit_and_grad(theta, p.x, p.y)), "jit"

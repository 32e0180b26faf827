"""The jobs with PyTorch, as its users write them, but without a DataLoader, which is slower."""

import numpy as np
import torch
from jobs.problems import minimize, misfit, play
from torch import nn
from torch.nn import functional

torch.optim.Adam(nn.Linear(1, 1).parameters())  # its first use imports more of PyTorch


def loaded(model, weights):
    """PyTorch transposes its layers' matrices, and a GRU lists both before its biases."""
    targets = []
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if isinstance(module, nn.Linear):
            own = [module.weight.T, module.bias]
        elif isinstance(module, nn.GRU):
            own = [own[0].T, own[2], own[1].T, own[3]]
        targets += own
    for target, weight in zip(targets, weights, strict=True):
        target.detach().copy_(torch.from_numpy(weight))
    torch.manual_seed(0)
    return model


def mlp(sizes, activation=nn.ReLU):
    layers = [nn.Linear(*sizes[:2])]
    for k in range(1, len(sizes) - 1):
        layers += [activation(), nn.Linear(*sizes[k : k + 2])]
    return nn.Sequential(*layers)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def epoch(model, optimizer, p, loss=functional.cross_entropy):
    inputs = [torch.from_numpy(x) for x in (p.x if isinstance(p.x, tuple) else [p.x])]
    y, losses = torch.from_numpy(p.y), []
    for rows in torch.randperm(len(y)).split(p.batch):
        losses.append(descend(optimizer, loss(model(*(x[rows] for x in inputs)), y[rows])))
    return np.mean(losses)


def train(model, p, loss=functional.cross_entropy):
    optimizer = torch.optim.Adam(loaded(model, p.weights).parameters())
    return [epoch(model, optimizer, p, loss) for _ in range(p.epochs)][-1]


@torch.no_grad()
def score(model, x, y):
    logits, y = model(torch.from_numpy(x)), torch.from_numpy(y)
    return functional.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()


class ResidualNet(nn.Module):
    def __init__(self, features, width, blocks, classes):
        super().__init__()
        self.stem = nn.Linear(features, width)
        self.blocks = nn.ModuleList(mlp([width, width, width]) for _ in range(blocks))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def residual(p):
    return train(ResidualNet(p.x.shape[1], p.width, p.blocks, len(p.weights[-1])), p)


class Recommender(nn.Module):
    def __init__(self, users, items, width, sizes):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.head = mlp(sizes)

    def forward(self, user, item):
        return self.head(torch.cat([self.users(user), self.items(item)], dim=1))


def embedding(p):
    return train(Recommender(p.users, p.items, p.width, p.sizes), p, functional.mse_loss)


class Denoiser(nn.Module):
    def __init__(self, sizes, noise):
        super().__init__()
        self.layers, self.noise = mlp(sizes), noise

    def forward(self, x):
        return self.layers(x + self.noise * torch.randn_like(x) if self.training else x)


def autoencoder(p):
    return train(Denoiser(p.sizes, p.noise), p, functional.mse_loss)


def derivatives(p):
    model = loaded(mlp(p.sizes, nn.Tanh), p.weights)
    optimizer = torch.optim.Adam(model.parameters())
    x, forcing, ends = (
        torch.tensor(p.x, requires_grad=True),
        *map(torch.tensor, (p.forcing, p.ends)),
    )

    def step():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return descend(optimizer, ((curvature - forcing) ** 2).mean() + (model(ends) ** 2).mean())

    return [np.mean([step() for _ in range(p.steps)]) for _ in range(p.epochs)][-1]


def agent(p):
    model = loaded(mlp(p.sizes), p.weights)
    optimizer = torch.optim.Adam(model.parameters())

    @torch.no_grad()
    def values(state):
        return model(torch.from_numpy(state)).numpy()

    def learn(*batch):
        states, actions, rewards = map(torch.from_numpy, batch)
        chosen = model(states).gather(1, actions[:, None])[:, 0]
        return descend(optimizer, functional.mse_loss(chosen, rewards))

    return play(p, values, learn)


class GRU(nn.Module):
    def __init__(self, features, width, classes):
        super().__init__()
        self.gru, self.head = nn.GRU(features, width, batch_first=True), nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.gru(x)[1][0])


def recurrent(p):
    return train(GRU(p.x.shape[2], p.width, p.classes), p)


class Transformer(nn.Module):
    def __init__(self, tokens, length, width, heads, classes):
        super().__init__()
        self.heads = heads
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.embed = nn.Embedding(tokens, width)
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = mlp([width, 2 * width, width])
        self.head = nn.Linear(width, classes)

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        qkv = self.qkv(self.norm1(x)).reshape(*ids.shape, 3, self.heads, -1)
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        x = x + self.mlp(self.norm2(x))
        return self.head(x.mean(dim=1))


def attention(p):
    return train(Transformer(p.tokens, p.length, p.width, p.heads, p.classes), p)


def validation(p):
    model, curves = loaded(mlp(p.sizes), p.weights), []
    optimizer = torch.optim.Adam(model.parameters(), p.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, p.epochs)
    for _ in range(p.epochs):
        loss = epoch(model, optimizer, p)
        schedule.step()
        curves.append((loss, score(model, p.x, p.y)[1], *score(model, *p.held_out)))
    return curves[-1][2]


def search(p):
    scores = []
    for sizes, rate, decay in p.grid:
        model = loaded(mlp(sizes), p.weights[sizes])
        optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
        for _ in range(p.epochs):
            epoch(model, optimizer, p)
        scores.append(score(model, *p.held_out)[0])
    return np.mean(scores)


def minimizer(p):
    x, y = torch.from_numpy(p.x), torch.from_numpy(p.y)

    def value_and_grad(theta):
        theta = torch.tensor(theta, requires_grad=True)
        loss = misfit(torch, theta, x, y)
        loss.backward()
        return loss.item(), theta.grad.numpy()

    return minimize(p, value_and_grad)

"""Losses, layers and optimizer trajectories against PyTorch's, where it is installed."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg

torch = pytest.importorskip("torch")
F = torch.nn.functional

rng = np.random.default_rng(0)
X, LABELS = rng.normal(0, 2, (12, 4)), rng.integers(4, size=12)
SOFT, WEIGHTS = rng.dirichlet(np.ones(4), 12), rng.uniform(0.5, 2, 4)


def assert_same_value_and_gradient(ours, theirs):
    value, pull_back = tg.vjp(ours, X)
    x = torch.tensor(X, requires_grad=True)
    expected = theirs(x)
    seed = np.random.default_rng(1).normal(size=value.shape)
    expected.backward(torch.tensor(seed))
    for found, wanted in [(value, expected.detach()), (pull_back(seed)[0], x.grad)]:
        assert_allclose(found, wanted.numpy(), rtol=1e-12, atol=1e-14)


LOSSES = {
    "classes": (tg.softmax_cross_entropy, F.cross_entropy, LABELS),
    "probabilities": (tg.softmax_cross_entropy, F.cross_entropy, SOFT),
    "smoothed": (
        partial(tg.softmax_cross_entropy, label_smoothing=0.1),
        partial(F.cross_entropy, label_smoothing=0.1),
        SOFT,
    ),
    "weighted and smoothed": (
        partial(tg.softmax_cross_entropy, class_weight=WEIGHTS, label_smoothing=0.1),
        partial(F.cross_entropy, weight=torch.tensor(WEIGHTS), label_smoothing=0.1),
        LABELS,
    ),
    "sigmoid": (tg.sigmoid_cross_entropy, F.binary_cross_entropy_with_logits, SOFT),
    "mse": (tg.mse, F.mse_loss, SOFT),
    "mae": (tg.mae, F.l1_loss, SOFT),
    "huber": (partial(tg.huber, delta=1.5), partial(F.huber_loss, delta=1.5), SOFT),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("ours", "theirs", "targets"), LOSSES.values(), ids=LOSSES)
def test_losses(ours, theirs, targets, reduction):
    assert_same_value_and_gradient(
        lambda x: ours(x, targets, reduction),
        lambda x: theirs(x, torch.tensor(targets), reduction=reduction),
    )


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "sigmoid", "softplus", "silu", "gelu"])
def test_activations(name):
    assert_same_value_and_gradient(getattr(tg, name), getattr(F, name))


def test_layer_norm():
    ours = tg.LayerNorm(4).requires_grad_(False)
    assert_same_value_and_gradient(ours, lambda x: F.layer_norm(x, [4]))


@pytest.mark.parametrize("shape", [(12, 4), (2, 4), (3, 4, 4), (1, 4, 5)])
def test_batch_norm_in_training_and_then_evaluation(shape):
    ours, theirs = tg.BatchNorm(4, 1e-3, 0.3), torch.nn.BatchNorm1d(4, 1e-3, 0.3).double()
    ours.weight.data, theirs.weight.data = WEIGHTS, torch.tensor(WEIGHTS)
    ours.bias.data, theirs.bias.data = X[0], torch.tensor(X[0])
    draws = np.random.default_rng(2)
    for mode in (True, True, False):
        values, seed = draws.normal(1, 2, (2, *shape))
        x, twin = tg.Tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
        out, expected = ours.train(mode)(x), theirs.train(mode)(twin)
        out.backward(seed)
        expected.backward(torch.tensor(seed))
        assert_allclose(out.numpy(), expected.detach().numpy(), rtol=1e-12, atol=1e-14)
        for a, b in [(x, twin), (ours.weight, theirs.weight), (ours.bias, theirs.bias)]:
            assert_allclose(a.grad, b.grad.numpy(), rtol=1e-12, atol=1e-14)
        for name, found in ours.state_dict().items():
            assert_allclose(found, theirs.state_dict()[name].numpy(), rtol=1e-12)


def test_embedding():
    ours, ids = tg.Embedding(12, 4), LABELS.reshape(3, 4)
    weight, seed = torch.tensor(ours.weight.data, requires_grad=True), X[ids]
    out, expected = ours(ids), F.embedding(torch.tensor(ids), weight)
    out.backward(seed)
    expected.backward(torch.tensor(seed))
    assert_allclose(out.numpy(), expected.detach().numpy(), rtol=0)
    assert_allclose(ours.weight.grad, weight.grad.numpy(), rtol=1e-12)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("Adam", {"lr": 1e-3}),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.01}),
        ("AdamW", {"lr": 0.01}),
    ],
)
def test_100_steps_under_a_cosine_schedule(name, settings, clip_norm):
    model = tg.MLP([4, 6, 4], seed=0)
    schedule = tg.CosineDecay(settings["lr"], epochs=100)
    ours = getattr(tg, name)(model.parameters(), **settings | {"lr": schedule}, clip_norm=clip_norm)
    w1, b1, w2, b2 = twins = [torch.tensor(p.data, requires_grad=True) for p in model.parameters()]
    theirs = getattr(torch.optim, name)(twins, **settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 100)

    for _ in range(100):
        ours.zero_grad()
        tg.softmax_cross_entropy(model(X), LABELS).backward()
        ours.step()
        ours.epoch += 1

        theirs.zero_grad()
        logits = torch.tanh(torch.tensor(X) @ w1 + b1) @ w2 + b2
        F.cross_entropy(logits, torch.tensor(LABELS)).backward()
        if clip_norm:  # clip_grad_norm_ adds 1e-6 to the norm that it is given
            norm = torch.nn.utils.get_total_norm([twin.grad for twin in twins])
            torch.nn.utils.clip_grads_with_norm_(twins, clip_norm, norm - 1e-6)
        theirs.step()
        scheduler.step()

        for parameter, twin in zip(model.parameters(), twins, strict=True):
            assert_allclose(parameter.data, twin.detach().numpy(), rtol=0, atol=1e-12)

"""Compiling never freezes something that changes."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg

compiled = pytest.mark.parametrize("backend", ["numpy", "native"])
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)), RNG.integers(2, size=8)


def new_model():
    return tg.MLP([3, 5, 2], seed=0, dropout=0.3)


def by_hand(model, loss, optimizer):
    def step(x, y):
        model.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value.item()

    return step


def replace_weight(model, optimizer):
    model[0].weight = optimizer.params[0] = tg.Tensor(np.ones((3, 5)), requires_grad=True)


def edit_weight(model, optimizer):
    model[0].weight.data[0] += 1


CHANGES = {
    "rate": lambda model, optimizer: setattr(optimizer, "lr", 0.3),
    "betas": lambda model, optimizer: setattr(optimizer, "betas", (0.5, 0.9)),
    "decay": lambda model, optimizer: setattr(optimizer, "weight_decay", 0.5),
    "new data": lambda model, optimizer: setattr(model[0].weight, "data", np.ones((3, 5))),
    "edited data": edit_weight,
    "new weight": replace_weight,
    "frozen": lambda model, optimizer: model[0].requires_grad_(False),
    "eval": lambda model, optimizer: model.eval(),
    "dropout rate": lambda model, optimizer: setattr(model[1], "p", 0.6),
    "activation": lambda model, optimizer: setattr(model[0], "activation", tg.relu),
    "new layer": lambda model, optimizer: model.layers.append(tg.tanh),
    "an eager step": lambda model, optimizer: by_hand(model, tg.mse, optimizer)(X, X[:, :2]),
}


@compiled
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_between_calls_take_effect(change, backend):
    runs = []
    for make_step in (by_hand, lambda *parts: tg.compile_step(*parts, backend)):
        model = new_model()
        optimizer = tg.Adam(model.parameters(), 0.1)
        step = make_step(model, tg.softmax_cross_entropy, optimizer)
        losses = [step(X, Y), step(X[:3], Y[:3]), step(X, Y)]
        change(model, optimizer)
        losses += [step(X, Y), step(X, Y)]
        runs.append(np.concatenate([losses, *model.state_dict().values()], axis=None))
    np.testing.assert_allclose(*runs, rtol=1e-9, atol=1e-12)


PENALTY = 0.0


@compiled
def test_what_a_users_loss_can_see_stays_live(backend, monkeypatch):
    model, scale, options = tg.MLP([3, 2], seed=0), np.ones(2), {"offset": 0.0}
    target = tg.Tensor([0.0, 0.0])

    def loss(outputs, y):
        return tg.mse(outputs * scale + target, tg.one_hot(y, 2)) + PENALTY + options["offset"]

    step = tg.compile_step(model, loss, tg.SGD(model.parameters(), 0.1), backend)
    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "PENALTY", 3.0),
        lambda: scale.fill(2),
        lambda: options.update(offset=5.0),
        lambda: target.data.fill(1),
    ]:
        change()
        expected = loss(model(X), Y).item()
        assert step(X, Y) == pytest.approx(expected, rel=1e-12)


@compiled
def test_later_steps_change_nothing_that_was_handed_out(backend):
    model = tg.MLP([3, 2], seed=0)
    weight = model[0].weight
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD([weight], 1.0), backend)
    step(X, Y)
    x = tg.Tensor(X, requires_grad=True)
    then, output, view = weight.numpy(), model(x).sum(), weight.T
    twins = [weight.detach(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    data = weight.data
    step(X, Y)
    output.backward()
    assert not np.array_equal(weight.data, then)
    np.testing.assert_allclose(x.grad[0], then.sum(axis=1))
    for kept in [data, view.numpy().T, *(twin.data for twin in twins)]:
        np.testing.assert_array_equal(kept, then)


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, np.where(Y, 2, 0), "Label 2 .* 0 to 1"),
        (X, Y - 1, "Label -1"),
        (X, Y / 2, "Label 0.5"),
        (np.where(X[4, 1] == X, np.nan, X), Y, "row 4, column 1"),
        (X[:, :2], Y, "3 features"),
        (X, Y[:5], "8 rows"),
        (X[:0], Y[:0], "no rows"),
    ],
)
def test_a_bad_batch_changes_nothing(x, y, message, backend):
    model = new_model()
    optimizer = tg.Adam(model.parameters())
    step = tg.compile_step(model, tg.softmax_cross_entropy, optimizer, backend)
    step(X, Y)
    tensors = [*model.named_tensors().values(), *optimizer.state.values()]
    before = [tensor.numpy() for tensor in tensors]
    with pytest.raises(ValueError, match=message):
        step(x, y)
    for tensor, value in zip(tensors, before, strict=True):
        np.testing.assert_array_equal(tensor.data, value)


@compiled
def test_lists_and_strided_arrays_are_batches_too(backend):
    def loss_on(x, y):
        model = new_model()
        optimizer = tg.SGD(model.parameters(), 0.1)
        return tg.compile_step(model, tg.softmax_cross_entropy, optimizer, backend)(x, y)

    strided = np.repeat(X, 2, axis=1)[:, ::2]
    assert loss_on(X, Y) == loss_on(X.tolist(), Y.tolist()) == loss_on(strided, Y.astype(bool))


class Branching(tg.Module):
    def __init__(self):
        self.layer = tg.Dense(3, 2, seed=0)

    def forward(self, x):
        return self.layer(x if x.sum() > 0 else -x)


class Noisy(Branching):
    def forward(self, x):
        return self.layer(x + RNG.normal(size=x.shape))


class Counting(Branching):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.layer(x) / self.calls


@pytest.mark.parametrize(
    ("kind", "line"), [(Branching, "x.sum"), (Noisy, "RNG.normal"), (Counting, "self.calls")]
)
def test_impure_code_is_refused_by_name_and_run_eagerly_by_auto(kind, line):
    model = kind()
    parts = (model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.1))
    with pytest.raises(tg.TraceError, match=f"test_compile_step.py, line \\d+:\n.*{line}"):
        tg.compile_step(*parts, "numpy")(X, Y)
    step = tg.compile_step(*parts)
    assert all(np.isfinite(step(X, Y)) for _ in range(300))
    assert step.backend == "eager"


def test_auto_moves_on_as_calls_add_up():
    model = new_model()
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()))
    backends = [(step(X, Y), step.backend)[1] for _ in range(5000)]
    assert list(dict.fromkeys(backends)) == ["eager", "native"]


@pytest.mark.parametrize("backend", ["auto", "numpy", "native"])
def test_data_that_would_be_misread_is_refused(backend):
    model = tg.MLP([1, 2], dtype=np.float32, seed=0)
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0), backend)
    ids, labels = np.arange(4)[:, None], np.array([0, 1, 0, 1])
    step(ids, labels)
    with pytest.raises(ValueError, match="would round"):
        step(ids + 10**9 + 1, labels)
    with pytest.raises(ValueError, match="different orders"):
        step(pd.DataFrame(ids), pd.Series(labels)[::-1])


def test_columns_are_matched_by_name():
    frame, labels = pd.DataFrame({"a": [0.0, 1.0], "b": [5.0, -3.0]}), np.array([0, 1])
    model = tg.MLP([2, 2], seed=0)
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0))
    assert step(frame, labels) == step(frame[["b", "a"]], labels)

"""A model's state is found wherever it is held, and survives assignment."""

import copy
import logging
import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

X = np.random.default_rng(0).normal(2, 1, size=(12, 3))
Y = np.arange(12) % 2
BACKENDS = ["eager", "numpy", "native"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assign(norm, mean):
    norm.mean = 0.5 * norm.mean + 0.5 * mean


def assign_an_array(norm, mean):
    norm.mean = 0.5 * norm.mean.data + 0.5 * mean.data


def assign_a_new_one(norm, mean):
    norm.mean = norm.kind(0.5 * norm.mean.data + 0.5 * mean.data)


def add_in_place(norm, mean):
    norm.mean += 0.5 * (mean - norm.mean)


def set_data(norm, mean):
    norm.mean.data = 0.5 * norm.mean + 0.5 * mean


def add_to_data(norm, mean):
    norm.mean.data += 0.5 * (mean.data - norm.mean.data)


UPDATES = [assign, assign_an_array, assign_a_new_one, add_in_place, set_data, add_to_data]


class BatchNorm(tg.Module):
    def __init__(self, update=assign, kind=tg.Buffer):
        self.update, self.kind = update, kind
        self.mean, self.variance = kind(np.zeros(3)), tg.Buffer(np.ones(3))
        self.batches = tg.Buffer(0)
        self.gain = tg.Tensor(np.ones(3), requires_grad=True)

    def forward(self, x):
        mean, variance = self.mean, self.variance
        if self.training:
            mean, variance = x.mean(axis=0), x.var(axis=0)
            self.update(self, mean)
            self.variance = 0.5 * self.variance + 0.5 * variance
            self.batches += 1
        return (x - mean) / np.sqrt(variance + 1e-5) * self.gain


def network(*args):
    return tg.Sequential(tg.Dense(3, 3, seed=0), BatchNorm(*args), tg.Dense(3, 2, seed=1))


def assert_same_state(model, expected):
    assert list(model.state_dict()) == list(expected)
    for name, array in model.state_dict().items():
        assert_array_equal(array, expected[name], strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_follows_every_kind_of_update(update, backend):
    model = network(update)
    buffer, means = model[1].mean, (X @ model[0].weight.data).reshape(2, 6, 3).mean(axis=1)
    tg.fit(
        model,
        X,
        Y,
        tg.softmax_cross_entropy,
        tg.SGD(model.parameters(), 0),
        1,
        6,
        False,
        0,
        backend,
    )
    assert model[1].mean is buffer
    assert_allclose(model.state_dict()["layers.1.mean"], 0.25 * means[0] + 0.5 * means[1])
    assert model.state_dict()["layers.1.batches"] == 2
    assert list(model[1].named_parameters()) == ["gain"]


def resumes_exactly(make, backend, path):
    model, other = make(), make()
    optimizer, resumed = (tg.Adam(m.parameters(), 0.05) for m in (model, other))
    settings = {"epochs": 3, "batch_size": 6, "seed": 0, "backend": backend}
    first = tg.fit(model, X, Y, optimizer=optimizer, **settings)
    tg.save(model, path, optimizer)
    tg.load(path, other, resumed)
    assert_array_equal(other.predict_raw(X), model.predict_raw(X))
    later = tg.fit(model, X, Y, optimizer=optimizer, **settings)
    assert tg.fit(other, X, Y, optimizer=resumed, **settings).loss == later.loss
    assert later.loss[-1] < first.loss[0]
    assert_same_state(other, model.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
def test_batch_normalization_trains_saves_and_resumes(backend, path):
    resumes_exactly(network, backend, path)


@pytest.mark.parametrize("update", [assign, assign_an_array, assign_a_new_one, add_in_place])
def test_a_constant_that_is_reassigned_stays_in_the_file(update, path):
    def update_without_graph(norm, mean):
        update(norm, mean.detach())

    resumes_exactly(partial(network, update_without_graph, tg.Tensor), "eager", path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_buffers_go_back_to_the_best_epoch(backend):
    model, states = network(), []
    tg.fit(
        model, X, Y, epochs=9, seed=0, backend=backend, patience=2, validation_data=(X, 1 - Y),
        metrics={"age": lambda *_: len(states)}, monitor="val_age",
        callback=lambda _: states.append(model.state_dict()),
    )  # fmt: skip
    assert states[-1]["layers.1.batches"] == 3
    assert_same_state(model, states[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_refused_batch_leaves_the_buffers_alone(backend):
    model = network()
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()), backend)
    step(X, Y)
    before = model.state_dict()
    with pytest.raises(ValueError):
        step(X, Y + 5)
    assert_same_state(model, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_buffers_of_its_own_that_never_train(duplicate):
    norm = BatchNorm()
    twin = duplicate(norm).requires_grad_(True)
    twin(tg.Tensor(X))
    assert (type(twin.mean), twin.mean.requires_grad) == (tg.Buffer, False)
    assert_allclose(twin.mean.data, X.mean(axis=0) / 2)
    assert not norm.mean.data.any()


def test_a_buffer_refuses_what_it_cannot_hold():
    norm = BatchNorm()
    with pytest.raises(ValueError, match=r"'mean'.*\(3,\).*\(1, 3\)"):
        norm.mean = np.ones((1, 3))
    with pytest.raises(TypeError, match="would round"):
        norm.batches += 0.5
    with pytest.raises(ValueError, match="never trained"):
        norm.mean.requires_grad = True
    assert_same_state(norm, BatchNorm().state_dict())


class Cell(tg.Module):
    """It carries `h` from call to call, and gradients must flow through that."""

    def __init__(self, start):
        self.w = tg.Tensor(3.0, requires_grad=True)
        self.start = self.h = start

    def forward(self):
        self.h = self.h * self.w
        return self.h


@pytest.mark.parametrize("kind", [tg.Tensor, tg.Buffer, partial(tg.Tensor, requires_grad=True)])
def test_a_hidden_state_may_start_from_any_declared_tensor(kind):
    cell = Cell(kind(2.0))
    for _ in range(2):
        cell.h = cell.start
        cell()
        cell().backward()
    assert cell.w.grad == 2 * (2 * 2 * 3)
    assert cell.state_dict() == {"w": 3, "start": 2}


def test_a_constant_keeps_the_graph_that_it_is_given(path):
    cell, fresh = Cell(tg.Tensor(2.0)), Cell(tg.Tensor(2.0))
    del cell.start, fresh.start
    cell()
    cell().backward()
    assert cell.w.grad == 2 * 2 * 3
    tg.save(cell, path, tg.Adam(cell.parameters()))
    assert tg.load(path, fresh, tg.Adam(fresh.parameters())).h.item() == 18


@pytest.mark.parametrize("kind", [tg.Tensor, tg.Buffer])
@pytest.mark.parametrize("order", [("now", "before"), ("before", "now")])
def test_state_that_is_handed_on_keeps_both_names(kind, order):
    model = tg.Module()
    for name in order:
        setattr(model, name, kind(0.0))
    for step in range(3):
        model.before = model.now
        model.now = model.now + 1
        assert model.state_dict() == {"before": step, "now": step + 1}


class Listed(tg.Module):
    def __init__(self, tensor, update):
        self.stats, self.update = {"sums": []}, update
        self.stats["sums"].append(tensor)

    def forward(self, x):
        self.stats["sums"][0] = self.update(self.stats["sums"][0], x)


def added_in_place(total, x):
    total += x
    return total


@pytest.mark.parametrize("kind", [tg.Buffer, tg.Tensor])
def test_state_in_a_list_can_be_added_to(kind):
    model = Listed(kind(1.0), added_in_place)
    model(tg.Tensor(2.0, requires_grad=True))
    assert model.state_dict() == {"stats.sums.0": 3}


@pytest.mark.parametrize(
    ("tensor", "update", "message"),
    [
        (tg.Buffer(1.0), np.add, r"Buffer at Listed.stats\['sums'\]\[0\].*\.data ="),
        (tg.Buffer(1.0), lambda total, x: total.data + x, "Buffer at"),
        (tg.Buffer(1.0), lambda total, x: tg.Buffer(total + x), "Buffer at"),
        (tg.Tensor(1.0, requires_grad=True), np.add, "is a weight"),
        (tg.Tensor(1.0), lambda total, x: total.data + x, "replaced by plain numbers"),
    ],
)
def test_state_in_a_list_cannot_be_lost(tensor, update, message, path):
    model = Listed(tensor, update)
    with pytest.raises(ValueError, match=message):
        model(2.0)
        tg.save(model, path)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_computed_tensor_cannot_take_a_weights_place(is_trained):
    model = tg.MLP([3, 2, 3], seed=0)
    model[1].requires_grad_(is_trained)
    before = model.state_dict()
    with pytest.raises(ValueError, match=r"Dense\.weight is a weight.*in forward"):
        model[1].weight = model[0].weight.T
    assert_same_state(model, before)

    model[1].bias = model[1].bias.detach() - 0.1
    for use in partial(model, X), model.parameters:
        with pytest.raises(ValueError, match=r"Dense\.bias is a weight.*\.data"):
            use()
    model[1].bias.requires_grad = True
    assert_array_equal(model.state_dict()["layers.1.bias"], [-0.1] * 3)

    del model[1].bias
    model[1].bias = model[0].weight[:, 0]
    assert model(X).shape == (12, 3)


def test_the_tie_that_the_error_shows_trains_one_weight():
    encoder = tg.Dense(3, 2, seed=0)
    model = tg.Sequential(encoder, lambda h: h @ encoder.weight.T)
    history = tg.fit(model, X, X, tg.mse, epochs=20, seed=0)
    assert history.loss[-1] < history.loss[0]
    assert list(model.state_dict()) == ["layers.0.weight", "layers.0.bias"]


def test_a_transform_may_put_its_argument_in_a_weights_place():
    layer = tg.Dense(3, 1)

    def total(flat):
        weight, layer.weight = layer.weight, flat.reshape(3, 1)
        outputs, layer.weight = layer(X), weight
        return outputs.sum()

    assert_allclose(tg.grad(total)(np.ones(3)).data, X.sum(axis=0))
    assert list(layer.state_dict()) == ["weight", "bias"]


class Linear(tg.Module):
    def __init__(self, weight):
        self.weight = weight

    def forward(self, x):
        return x @ self.weight


def test_a_weight_computed_in_the_constructor_is_refused_in_a_loop_of_ones_own():
    encoder = tg.Dense(3, 2)
    model = tg.Sequential(encoder, Linear(encoder.weight.T))
    model(X).sum().backward()  # fine so far: it might have been built for this one call
    tg.SGD(model.parameters(), 0.1).step()
    with pytest.raises(ValueError, match=r"Linear\.weight.*test_state\.py.*in forward"):
        model(X)


@dataclass
class Box:
    layer: object


@dataclass(slots=True)
class SlottedBox:
    layer: object


class SlottedModule(tg.Module):
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


def apply(layer, x):
    return layer(x)


HOLDERS = {
    "held.layer": [Box, SlottedBox, SlottedModule, lambda layer: lambda x: layer(x)],
    "held.args.0": [lambda layer: partial(apply, layer)],
    "held.__self__": [lambda layer: layer.forward],
    "held.0": [lambda layer: np.array([layer])],
}


@pytest.mark.parametrize(("name", "hold"), [(k, hold) for k in HOLDERS for hold in HOLDERS[k]])
def test_a_layer_is_found_in_any_object(name, hold, path):
    model, other = (tg.Dense(3, 3, bias=False, seed=seed) for seed in (0, 1))
    layer = tg.Dense(3, 2, bias=False, seed=2)
    model.held, other.held = hold(layer), hold(tg.Dense(3, 2, bias=False, seed=3))
    assert model.named_parameters()[f"{name}.weight"] is layer.weight
    assert not model.eval().named_modules()[name].training
    assert "Dense(3 -> 2" in repr(model)
    tg.save(model, path)
    assert_same_state(tg.load(path, other), model.state_dict())


def test_what_only_refers_to_weights_neither_names_them_nor_adds_to_them():
    model, layer = tg.Module(), tg.Dense(3, 2)
    model.box, model.log = Box(layer), logging.getLogger("test_state")
    model.layer, model.active = layer, {layer}
    model.optimizer = tg.Adam(layer.parameters())
    assert model.optimizer.state
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_set_cannot_name_its_layers():
    with pytest.raises(ValueError, match=r"self\.weight is a set.*list"):
        Linear({tg.Dense(3, 2)})

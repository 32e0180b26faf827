"""Models and optimizers come back as they were saved."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file

import tinygrad_mlp as tg
from tinygrad_mlp.nn.config import LAYERS
from tinygrad_mlp.storage import load, save

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = np.random.default_rng(0).normal(size=(12, 4))
Y = np.arange(12) % 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def train(model, optimizer, epochs, x=X, y=Y):
    for _ in range(epochs):
        optimizer.zero_grad()
        tg.softmax_cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.epoch += 1


def assert_same_tensors(first, second):
    expected, actual = first.named_tensors(), second.named_tensors()
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert_array_equal(actual[name].numpy(), tensor.numpy(), strict=True)


class Gated(tg.Module):
    def __init__(self, seed):
        self.parts = {"value": tg.Dense(4, 3, seed=seed), "drop": tg.Dropout(0.5, seed=seed)}
        self.gate = tg.Tensor(seed + 0.5, requires_grad=True)
        self.order = tg.Tensor(np.random.default_rng(seed).permutation(3))

    def forward(self, x):
        return self.parts["drop"](self.parts["value"](x))[:, self.order] * self.gate


class Doubled(tg.Dense):
    def forward(self, x):
        return 2 * super().forward(x)


def patched(seed):
    layer = tg.Dense(4, 3, seed=seed)
    layer.forward = lambda x: -tg.Dense.forward(layer, x)
    return layer


def with_extra_tensor(seed):
    model = tg.MLP([4, 3], seed=seed)
    model.temperature = tg.Tensor(float(seed))
    return model


def with_array_bias(seed):
    layer = tg.Dense(4, 3, seed=seed)
    layer.bias = np.ones(3)
    return layer


BUILT_IN = {
    "one layer": lambda: tg.Dense(4, 3, "sigmoid", bias=False),
    "float32": lambda: tg.MLP([4, 5, 3], "gelu", dtype=np.float32),
    "dropout": lambda: tg.MLP([4, 5, 6, 3], ["relu", np.tanh], dropout=0.5),
    "eval mode": lambda: tg.MLP([4, 5, 3], dropout=0.5).eval(),
    "nested": lambda: tg.Sequential(tg.MLP([4, 6]), tg.Sequential(tg.LayerNorm(6, 0.5), "silu")),
    "probabilities": lambda: tg.Sequential(tg.Dense(4, 3), tg.softmax),
    "module as activation": lambda: tg.Dense(4, 3, tg.LayerNorm(3)),
    "batch norm": lambda: tg.Sequential(tg.Dense(4, 1), tg.BatchNorm(1, 0.5, 0.2)),
    "no tensors": lambda: tg.Sequential("softplus"),
    "deep": lambda: tg.MLP([4] * 1200, "identity"),
}
CUSTOM = {
    "module": Gated,
    "subclass": lambda seed: tg.Sequential(Doubled(4, 3, seed=seed)),
    "activation": lambda seed: tg.MLP([4, 5, 3], np.sin, seed),
    "function named like ours": lambda seed: tg.MLP([4, 5, 3], relu, seed),
    "patched forward": patched,
    "extra tensor": with_extra_tensor,
    "array as a bias": with_array_bias,
}


def relu(x):
    return np.clip(x, 0, 0.1)


@pytest.mark.parametrize("make", BUILT_IN.values(), ids=BUILT_IN)
def test_a_built_in_model_is_rebuilt_from_the_file(make, path):
    model = make()
    save(model, path)
    loaded = load(str(path))
    assert type(loaded) is type(model)
    assert repr(loaded) == repr(model)
    assert_same_tensors(model, loaded)
    with tg.no_grad():
        assert_array_equal(np.asarray(loaded(X)), np.asarray(model(X)), strict=True)


@pytest.mark.parametrize("make", CUSTOM.values(), ids=CUSTOM)
def test_a_custom_model_loads_into_an_instance_and_only_so(make, path):
    model, other = make(0), make(1)
    save(model, path)
    with pytest.raises(ValueError, match=r"holds no code.*into=model"):
        load(path)
    assert load(path, into=other) is other
    assert_same_tensors(model, other)
    assert_array_equal(other(X).numpy(), model(X).numpy())


def test_ties_and_shared_layers_survive(path):
    first, second = tg.Dense(4, 4), tg.Dense(4, 4)
    second.weight = first.weight
    save(tg.Sequential(first, second, first), path)
    loaded = load(path)
    assert loaded[0] is loaded[2]
    assert loaded[0].weight is loaded[1].weight
    assert loaded[0].bias is not loaded[1].bias


@pytest.mark.parametrize("rebuilt", [True, False])
def test_frozen_weights_and_each_modules_flags_survive(rebuilt, path):
    model = tg.Sequential(tg.Dense(4, 3), tg.Dropout(seed=1).eval(), tg.Dropout())
    model[0].bias.requires_grad = False
    save(model, path)
    other = tg.Sequential(tg.Dense(4, 3), tg.Dropout(), tg.Dropout(seed=1).eval())
    other[0].weight.requires_grad = False
    loaded = load(path, into=None if rebuilt else other)
    assert [weight.requires_grad for weight in loaded.parameters()] == [True, False]
    assert [layer.training for layer in loaded] == [True, False, True]
    assert [loaded[1].seeded, loaded[2].seeded] == [True, False]


def test_a_sequential_takes_the_file_of_an_equal_mlp(path):
    model = tg.MLP([4, 5, 3], "relu")
    save(model, path)
    assert_same_tensors(model, load(path, tg.Sequential(tg.Dense(4, 5, "relu"), tg.Dense(5, 3))))


def test_any_safetensors_reader_sees_the_state_dict(path):
    model = tg.MLP([4, 5, 3])
    model[0].weight.data = np.arange(20.0).reshape(5, 4).T  # not in C order
    save(model, path)
    stored = load_file(path)
    assert stored.keys() == model.state_dict().keys()
    assert_array_equal(stored["layers.0.weight"], np.arange(20.0).reshape(5, 4).T)


def test_saving_what_was_loaded_gives_the_same_bytes(path, tmp_path):
    save(tg.MLP([np.int64(4), 5, 3], dropout=0.1), path)
    save(load(path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_a_loaded_model_owns_its_weights(path):
    model = tg.Dense(4, 3)
    save(model, path)
    first, second = load(path), load(path)
    first.weight.data[:] = 0
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_tensors(model, second)


class SignDescent(tg.Optimizer):
    def initial_state(self):
        yield "steps", np.zeros(())

    def updates(self, grads, rate):
        steps = self.state["steps"].numpy() + 1
        yield self.state["steps"], steps
        for k, grad in grads.items():
            yield self.params[k], self.params[k].numpy() - rate / steps * np.sign(grad)


def halving(epoch):
    return 0.1 / 2**epoch


# Each optimizer, and one of the same class with other settings, to be overwritten.
OPTIMIZERS = {
    "plain": (lambda p: tg.SGD(p, 0.1), lambda p: tg.SGD(p, halving, momentum=0.5)),
    "momentum": (lambda p: tg.SGD(p, 0.1, 0.9, True, 0.01), lambda p: tg.SGD(p, 1.0)),
    "adam": (lambda p: tg.Adam(p, 0.1, (0.5, 0.9), 1e-3, clip_value=0.05), tg.Adam),
    "cosine": (lambda p: tg.AdamW(p, tg.CosineDecay(0.1, np.int64(9)), clip_norm=0.1), tg.AdamW),
    "steps": (lambda p: tg.Adam(p, tg.StepDecay(0.1, 2, 0.5)), tg.Adam),
    "own schedule": (lambda p: tg.Adam(p, halving), lambda p: tg.Adam(p, halving)),
    "some weights": (lambda p: tg.Adam(p[2:], 0.1), lambda p: tg.Adam(p[2:])),
    "own optimizer": (lambda p: SignDescent(p, 0.1), lambda p: SignDescent(p, 1.0)),
}


@pytest.mark.parametrize(("make", "make_other"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_resumes_exactly(make, make_other, path):
    model, other = (tg.MLP([4, 5, 3], dropout=0.3, seed=seed) for seed in (0, 1))
    optimizer, other_optimizer = make(model.parameters()), make_other(other.parameters())
    train(model, optimizer, 3)
    train(other, other_optimizer, 1)
    save(model, path, optimizer)
    load(path, other, other_optimizer)
    assert other_optimizer.state.keys() == optimizer.state.keys()
    train(model, optimizer, 3)
    train(other, other_optimizer, 3)
    assert_same_tensors(model, other)


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
def test_fit_resumes_exactly_from_the_file_alone(backend, path):
    model = tg.MLP([4, 5, 3], dropout=0.3)
    optimizer = tg.Adam(model.parameters(), tg.CosineDecay(0.1, 6))
    settings = {"epochs": 3, "batch_size": 4, "backend": backend}
    tg.fit(model, X, Y, optimizer=optimizer, **settings)
    save(model, path, optimizer)
    expected = tg.fit(model, X, Y, optimizer=optimizer, **settings)

    loaded = load(path)
    resumed = tg.Adam(loaded.parameters())
    load(path, loaded, resumed)
    assert tg.fit(loaded, X, Y, optimizer=resumed, **settings).loss == expected.loss
    assert_same_tensors(model, loaded)


def test_a_compiled_step_sees_what_is_loaded_under_it(path):
    model = tg.MLP([4, 5, 3], dropout=0.3)
    optimizer = tg.Adam(model.parameters(), 0.1)
    step = tg.compile_step(model, tg.softmax_cross_entropy, optimizer, backend="numpy")
    step(X, Y)
    save(model, path, optimizer)
    expected = [step(X, Y) for _ in range(3)]
    load(path, model, optimizer)
    assert [step(X, Y) for _ in range(3)] == expected


def test_a_file_of_format_1_still_opens_and_resumes():
    known = json.loads((FIXTURES / "format-1.json").read_text())
    model = load(FIXTURES / "format-1.safetensors")
    assert_allclose(model.predict_raw(known["x"]), known["outputs"], rtol=1e-10)

    optimizer = tg.AdamW(model.parameters())
    load(FIXTURES / "format-1.safetensors", model, optimizer)
    assert (optimizer.epoch, optimizer.shuffle_seed) == (3, 12345)
    train(model, optimizer, 2, np.array(known["x"]), known["y"])
    # One layer's weights are float32, and each step rounds them.
    assert_allclose(model.predict_raw(known["x"]), known["outputs_after_two_steps"], atol=1e-6)


def test_arrays_that_lie_column_by_column_keep_their_values(path):
    class ByColumns(tg.Optimizer):
        def initial_state(self):
            yield "last", np.zeros((4, 3))

        def updates(self, grads, rate):
            yield self.state["last"], np.asfortranarray(grads[0])
            yield self.params[0], np.asfortranarray(self.params[0].data - rate * grads[0])

    model, other = tg.Dense(4, 3, seed=0), tg.Dense(4, 3, seed=1)
    optimizer, resumed = (ByColumns(layer.parameters(), 0.1) for layer in (model, other))
    train(model, optimizer, 1)
    save(model, path, optimizer)
    load(path, other, resumed)
    assert_same_tensors(model, other)
    assert_array_equal(resumed.state["last"].numpy(), optimizer.state["last"].numpy())


def test_an_old_file_opens_without_what_a_closure_held_and_says_so():
    scale = tg.Tensor(2.0)
    model = tg.Sequential(lambda x: x * scale, tg.Dense(4, 3, seed=1), tg.Dropout(0.25))
    model.mean = tg.Buffer(np.zeros(3))  # it was a constant then
    with pytest.warns(UserWarning, match=r"did not save \['layers\.0\.scale'\]"):
        load(FIXTURES / "format-1-closure.safetensors", model)
    assert_allclose(model.predict_raw(X), 2 * tg.Dense(4, 3, seed=0).predict_raw(X))
    assert model.mean.tolist() == [0, 1, 2]


def test_a_file_with_a_checksum_and_column_names_stays_readable():
    model = load(FIXTURES / "format-1-checksum.safetensors")
    row = pd.DataFrame([[1000, 100, 10, 1]], columns=["é", ("b", 2), 1, "a"])
    assert model.predict_raw(row).tolist() == [[6421, 7533]]
    with pytest.raises(ValueError, match="real-valued"):
        model.predict(row)


def test_a_file_with_an_embedding_batch_norm_and_a_random_stream_stays_readable():
    model = load(FIXTURES / "format-1-layers.safetensors")
    # The rows are [[1, 2], [3, 4], [5, 6]]; the means [1, 2], and the deviations [2, 4] with eps.
    assert model[:2].predict_raw([2, 0]).tolist() == [[2 * 2 + 10, 3 * 1 + 20], [10, 20]]
    assert [name for name in model.state_dict() if name not in model.named_parameters()] == [
        "layers.1.running_mean",
        "layers.1.running_var",
    ]
    assert model[2].random() == tg.Random(7).random()


def test_metadata_comes_back_without_the_models_code(path):
    save(Gated(0), path)
    assert tg.load_metadata(path) == {}
    save(
        Gated(0), path, metadata={"by": "Zoë", "n": "3", "classes": np.arange(2), "x": {"y": None}}
    )
    assert tg.load_metadata(path) == {"by": "Zoë", "n": "3", "classes": [0, 1], "x": {"y": None}}
    with safe_open(path, "numpy") as stored:
        assert (stored.metadata()["by"], stored.metadata()["classes"]) == ("Zoë", "[0, 1]")
    assert_same_tensors(Gated(0), load(path, Gated(1)))


@pytest.mark.parametrize(
    "metadata", [{1: 2}, ["a"], {"a": print}, {"a": np.nan}, {"a": b""}, {"tinygrad_mlp": ""}]
)
def test_metadata_that_a_file_cannot_hold_is_refused(metadata, path):
    with pytest.raises((TypeError, ValueError), match="metadata"):
        save(tg.Dense(2, 2), path, metadata=metadata)
    assert not path.exists()


def test_a_new_layer_needs_nothing_in_storage(path, monkeypatch):
    class Shift(tg.Module):
        def __init__(self, by):
            self.by = tg.Buffer(by)

        def config(self):
            return {"sizes": self.by.shape, "by": self.by}

        @classmethod
        def from_config(cls, saved):
            return cls(saved.tensor("by", saved.sizes(1)))

    monkeypatch.setitem(LAYERS, "Shift", Shift)
    model = tg.Sequential(Shift([1.0, 2.0]))
    save(model, path)
    assert_same_tensors(model, load(path))


def test_dropouts_that_share_a_stream_still_do(path):
    dropout = tg.Dropout(seed=0)
    save(tg.Sequential(dropout, copy.copy(dropout)), path)
    first, second = load(path)
    assert first.counter is second.counter


class CentredByHand(tg.Module):
    def __init__(self, keeps_arrays, scale=1.0):
        self.mean, self.scale, self.keeps_arrays = np.zeros(2), np.full(2, scale), keeps_arrays

    def forward(self, x):
        mean = x.mean(axis=0)
        self.mean = 0.5 * self.mean + 0.5 * (mean.numpy() if self.keeps_arrays else mean)
        return (x - self.mean) * self.scale


@pytest.mark.parametrize("keeps_arrays", [True, False])
def test_a_running_mean_in_a_plain_array_is_saved_and_a_setting_is_not(keeps_arrays, tmp_path):
    model = tg.Sequential(CentredByHand(keeps_arrays))
    model(tg.Tensor([[2.0, 4.0]]))
    tg.save(model, tmp_path / "model")
    loaded = tg.load(tmp_path / "model", into=tg.Sequential(CentredByHand(keeps_arrays, scale=3.0)))
    assert (loaded[0].mean.tolist(), loaded[0].scale.tolist()) == ([1, 2], [3, 3])
    with pytest.raises(ValueError, match=r"array/layers\.0\.mean"):
        tg.load(tmp_path / "model", into=tg.Sequential(tg.Module()))


def test_a_file_with_a_changed_array_stays_readable():
    model = load(FIXTURES / "format-1-array.safetensors", into=CentredByHand(True))
    assert model.mean.tolist() == [1, 2]

"""Modules and the built-in layers."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

X = np.random.default_rng(0).normal(size=(5, 3))


class Autoencoder(tg.Module):
    """It holds its parts in each way there is, and some of them twice."""

    def __init__(self):
        self.encoder = tg.Dense(3, 2, "tanh", seed=0)
        self.tied = self.encoder.weight
        self.extras = {
            "gains": [tg.Tensor(2.0, requires_grad=True)],
            "noise": (tg.Dropout(seed=0),),
        }
        self.again = self.encoder
        self.encoder.owner = self

    def forward(self, x):
        self.code = self.extras["noise"][0](self.encoder(x))
        return self.code @ self.tied.T * self.extras["gains"][0]


def test_parameters_are_found_by_attribute_once_each():
    model = Autoencoder()
    model(X)
    assert list(model.named_parameters()) == ["encoder.weight", "encoder.bias", "extras.gains.0"]
    assert [type(module) for module in model.modules()] == [Autoencoder, tg.Dense, tg.Dropout]


def test_a_tied_weight_gets_the_gradient_of_both_uses():
    model = Autoencoder().eval()
    model(X).sum().backward()
    w = model.tied.numpy()
    code = np.tanh(X @ w)
    as_encoder, as_decoder = X.T @ (2 * w.sum(0) * (1 - code**2)), 2 * code.sum(0)
    assert_allclose(model.tied.grad, as_encoder + as_decoder)
    model.zero_grad()
    assert model.tied.grad is None


def test_a_frozen_layer_passes_gradients_through_and_stays():
    model = tg.MLP([3, 4, 2], seed=0)
    model[1].requires_grad_(False)
    before = model.state_dict()
    model(X).sum().backward()
    tg.AdamW(model.parameters()).step()
    changed = [name for name, w in model.state_dict().items() if (w != before[name]).any()]
    assert changed == ["layers.0.weight", "layers.0.bias"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_ties_frozen_weights_and_the_dropout_stream(duplicate):
    model = Autoencoder()
    model.encoder.bias.requires_grad = False
    twin = duplicate(model)
    assert twin.tied is twin.encoder.weight is not model.tied
    assert [p.requires_grad for p in twin.parameters()] == [True, False, True]
    assert_array_equal(twin(X).data, model(X).data)


def test_an_mlp_with_every_activation_pickles():
    names = ["tanh", "relu", "leaky_relu", "sigmoid", "softplus", "silu", "gelu", np.sin, None]
    model = tg.MLP([3] * 10, names, seed=0)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_raw(X), model.predict_raw(X))


def test_a_state_loads_whole_or_not_at_all():
    source, model = tg.MLP([3, 4, 2], seed=0), tg.MLP([3, 4, 2], seed=1, dtype=np.float32)
    state, before = source.state_dict(), model.predict_raw(X)
    with pytest.raises(ValueError, match=r"layers\.1\.bias"):
        model.load_state_dict({**state, "layers.1.bias": np.zeros(3)})
    with pytest.raises(ValueError, match=r"no use for \['extra'"):
        model.load_state_dict({**state, "extra": 0})
    assert_array_equal(model.predict_raw(X), before)
    model.load_state_dict(state)
    state["layers.0.weight"][:] = 0
    assert model.predict_raw(X).dtype == np.float32
    assert_allclose(model.predict_raw(X), source.predict_raw(X), atol=1e-6)


def test_the_summary_shows_every_layer_in_order():
    shared = tg.Dense(4, 4, bias=False).requires_grad_(False)
    model = tg.Sequential(tg.MLP([3, 500, 4], dropout=0.1), "relu", shared, tg.LayerNorm(4), shared)
    assert repr(model).splitlines() == [
        "Sequential",
        "  layers.0: MLP",
        "    layers.0: Dense(3 -> 500, tanh)",
        "    layers.1: Dropout(0.1)",
        "    layers.2: Dense(500 -> 4)",
        "  layers.1: relu",
        "  layers.2: Dense(4 -> 4, no bias)",
        "  layers.3: LayerNorm(4)",
        "  layers.4: Dense(4 -> 4, no bias), shared",
        "4,028 parameters, 16 of them frozen",
    ]
    assert "owner: Autoencoder, shared" in repr(Autoencoder())


def test_a_slice_of_a_sequential_is_a_model_that_shares_its_layers():
    model = tg.MLP([3, 4, 2], seed=0)
    assert_array_equal(model[1:](model[:1](X)).data, model(X).data)
    assert model[:1].parameters()[0] is model[0].weight


def test_an_activation_may_be_a_module_with_weights():
    class Scale(tg.Module):
        def __init__(self):
            self.factor = tg.Tensor(2.0, requires_grad=True)

        def forward(self, x):
            return self.factor * x

    assert "activation.factor" in tg.Dense(3, 2, Scale()).named_parameters()


@pytest.mark.parametrize(
    ("options", "variance"),
    [
        ({"activation": "tanh"}, 2 / 400),
        ({"activation": "relu"}, 2 / 100),
        ({"activation": "relu", "init": "glorot"}, 2 / 400),
        ({"init": "he"}, 2 / 100),
        ({"init": "normal"}, 1),
        ({"init": lambda rng, shape: rng.choice([-3, 3], shape)}, 9),
    ],
)
def test_initial_weights(options, variance):
    layer = tg.Dense(100, 300, seed=0, **options)
    assert_allclose(np.mean(layer.weight.data**2), variance, rtol=0.03)
    assert abs(layer.weight.data.mean()) < 0.03 * variance**0.5
    assert not layer.bias.data.any()


def test_a_seed_fixes_the_weights_and_each_layer_draws_its_own():
    first, same, other = (tg.MLP([3, 3, 3], seed=seed) for seed in (0, 0, 1))
    assert_array_equal(first.predict_raw(X), same.predict_raw(X))
    assert not np.allclose(first.predict_raw(X), other.predict_raw(X))
    assert not np.allclose(first[0].weight, first[1].weight)


@pytest.mark.parametrize("x", [X, X.tolist(), pd.DataFrame(X), X > 0, tg.Tensor(X, dtype=int)])
def test_data_takes_the_dtype_of_the_weights(x):
    layers = tg.Dense(3, 4, "gelu", dtype="f4"), tg.Dropout(), tg.LayerNorm(4, dtype="f4")
    assert tg.Sequential(layers)(x).dtype == np.float32


def test_dense_takes_one_row_or_any_leading_axes():
    layer = tg.Dense(3, 2, seed=0)
    assert_allclose(layer(X[0]).data, X[0] @ layer.weight.data)
    layer(np.stack([X, X])).sum().backward()
    assert_allclose(layer.weight.grad, np.outer(2 * X.sum(0), [1, 1]))
    assert_array_equal(layer.bias.grad, [10, 10])


def test_layer_norm():
    layer = tg.LayerNorm(3, eps=0.01)
    layer.weight.data, layer.bias.data = [1, 2, 3], [4, 5, 6]
    standard = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 0.01)
    assert_allclose(layer(X).data, standard * [1, 2, 3] + [4, 5, 6])
    assert_allclose(
        tg.grad(lambda x: layer(x).sum())(np.full(3, 1e8)).data, [-10, 0, 10], atol=1e-12
    )


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_masks_are_fair_and_independent(p):
    layer = tg.Dropout(p, seed=0)
    outputs = np.array([layer(np.ones((20, 25))) for _ in range(400)])
    assert set(outputs.flat) == {0, 1 / (1 - p)}
    scores = ((outputs == 0) - p) / np.sqrt(p * (1 - p))
    limit = 4 / np.sqrt(scores.size)  # four standard errors
    assert abs(scores.mean()) < limit
    for axis in range(3):
        assert abs(np.mean(scores * np.roll(scores, 1, axis))) < limit


def test_dropout_uses_the_same_mask_on_the_way_back():
    layer, x = tg.Dropout(seed=0), tg.Tensor(np.ones(50), requires_grad=True)
    y = layer(x)
    layer(x)
    y.sum().backward()
    assert_array_equal(x.grad, y.data)
    assert_array_equal(tg.Dropout(seed=0)(np.ones(50)), y.data)


def test_dropout_rests_in_eval_mode_and_in_predictions():
    model, plain = tg.MLP([3, 16, 2], seed=0, dropout=0.5), tg.MLP([3, 16, 2], seed=0)
    assert_array_equal(model.predict_raw(X), plain(X).data)
    assert not np.allclose(model(X), plain(X))
    assert_array_equal(model.eval()(X).data, plain(X).data)
    assert not np.allclose(model.train()(X), plain(X))


@pytest.mark.parametrize("shape", [(3,), (0, 3), (5, 3), (2500, 3)])
def test_predictions(shape):
    model, x = tg.MLP([3, 4], seed=0), np.random.default_rng(1).normal(size=shape)
    logits = x @ model[0].weight.data
    assert_allclose(model.predict_raw(x), logits, atol=1e-14, strict=True)
    assert_array_equal(model.predict(x), logits.argmax(-1), strict=True)
    assert_allclose(model.predict_proba(x), np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))


def test_a_failed_prediction_names_the_cell_and_restores_the_modes():
    model, x = tg.MLP([3, 2]), np.zeros((2000, 3))
    x[1500, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1500, column 2"):
        model.predict(x)
    assert model.training
    assert model(X).requires_grad


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tg.MLP([4]), "sizes"),
        (lambda: tg.MLP([4, 0]), "at least 1"),
        (lambda: tg.MLP([4, 2.5]), "whole number"),
        (lambda: tg.MLP([4, 4, 2], "rleu"), "Unknown activation 'rleu'.*relu"),
        (lambda: tg.MLP([4, 4, 4, 2], ["relu"]), "2 activations"),
        (lambda: tg.MLP([4, 2], dtype=int), "float32 or float64"),
        (lambda: tg.Dense(4, 2, init="xavier"), "Unknown init"),
        (lambda: tg.Dense(4, 2, init=lambda rng, shape: np.ones(4)), r"shape \(4, 2\)"),
        (lambda: tg.Dense(4, 2)(X), r"4 features.*\(5, 3\)"),
        (lambda: tg.Dense(1, 2)([["1"]]), "real numbers"),
        (lambda: tg.LayerNorm(1)(X), "1 features"),
        (lambda: tg.LayerNorm(3, eps=0), "eps"),
        (lambda: tg.Dropout(1), "below 1"),
        (lambda: tg.Sequential(tg.Dropout), "Unknown layer"),
        (lambda: tg.MLP([1, 2], dtype="f4")(np.array([[10**9 + 1]])), "would round"),
        (lambda: tg.MLP([2, 2], dtype="f4").predict([[10**9 + 1, 0.5]]), "would round"),
        (lambda: tg.MLP([3, 1]).predict(X), "predict_raw"),
        (lambda: tg.MLP([1, 2]).predict([["a"]]), "table of numbers"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

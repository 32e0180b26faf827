"""Every back end gives eager's result, and that of training loops written by hand."""

from functools import partial

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp.staging.compiled import Compiled
from tinygrad_mlp.staging.stage import stage
from tinygrad_mlp.train.step import Step

BACKENDS = ["eager", "numpy", "native"]
summed = partial(tg.softmax_cross_entropy, reduction="sum")


def holding(weights, sizes, activation="tanh"):
    model = tg.MLP(sizes, activation)
    for param, value in zip(model.parameters(), weights, strict=True):
        param.data = value
    return model


@pytest.mark.parametrize("backend", BACKENDS)
def test_network_a_follows_numpy_for_500_epochs(backend):
    x, y = tg.datasets.moons()
    start = reference.initial_weights([2, 3, 2], seed=0)
    model = holding(start, [2, 3, 2])

    def rate(epoch):
        return 0.01 / (1 + epoch / 1000)

    tg.fit(model, x, y, summed, tg.SGD(model.parameters(), rate), 500, None, backend=backend)
    expected = reference.train_a(start, x, reference.one_hot(y, 2), map(rate, range(500)))
    for param, value in zip(model.parameters(), expected, strict=True):
        np.testing.assert_allclose(param.data, value, rtol=0, atol=1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_network_b_follows_numpy_one_row_at_a_time(backend):
    x, y = tg.datasets.iris()
    sizes, activations = [4, 6, 5, 3], ["tanh", "sigmoid"]
    start = reference.initial_weights(sizes, seed=0)
    model = holding(start, sizes, activations)
    optimizer = tg.SGD(model.parameters(), 0.01)
    tg.fit(model, x, y, summed, optimizer, 3, 1, shuffle=False, backend=backend)
    expected = reference.train_b(start, activations, x, reference.one_hot(y, 3), 0.01, 3)
    for param, value in zip(model.parameters(), expected, strict=True):
        np.testing.assert_allclose(param.data, value, rtol=0, atol=1e-10)


def test_network_b_learns_iris():
    x, y = tg.datasets.iris()
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    model = tg.MLP([4, 8, 8, 3], ["tanh", "sigmoid"], seed=0)
    tg.fit(model, x, y, optimizer=tg.SGD(model.parameters(), 0.02), batch_size=1, seed=0)
    assert np.mean(model.predict(x) == y) >= 0.97


def assert_backends_agree(build, x, y, loss, optimizer, tolerance, **options):
    runs = []
    for backend in BACKENDS:
        model = build()
        history = tg.fit(
            model, x, y, loss, optimizer(model.parameters()), seed=1, backend=backend, **options
        )
        assert history.backend == backend
        runs.append([np.array(history.loss), *model.state_dict().values()])
    for run in runs[1:]:
        for value, eager in zip(run, runs[0], strict=True):
            assert value.dtype == eager.dtype
            np.testing.assert_allclose(
                value, eager, atol=tolerance * max(1, abs(eager).max()), rtol=0
            )


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=4),
    st.integers(2, 12),
    st.integers(1, 35),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([0.01, 1, 10]),
    st.integers(0, 2**32),
)
def test_one_step_agrees(sizes, classes, batch, dtype, scale, seed):
    rng = np.random.default_rng(seed)
    x, y = scale * rng.normal(size=(batch, sizes[0])), rng.integers(classes, size=batch)
    build = partial(tg.MLP, [*sizes, classes], seed=seed, dtype=dtype)
    loss, sgd = tg.softmax_cross_entropy, partial(tg.SGD, lr=0.1)
    tolerance = 100 * np.finfo(dtype).eps
    assert_backends_agree(build, x, y, loss, sgd, tolerance, epochs=1, batch_size=None)


RNG = np.random.default_rng(0)
LABELS, VALUES = RNG.integers(3, size=27), RNG.normal(size=(27, 3))
PARTS = [
    ("tanh", tg.softmax_cross_entropy, LABELS, partial(tg.SGD, lr=0.1, momentum=0.9)),
    ("relu", summed, tg.softmax(VALUES), partial(tg.SGD, lr=0.01, weight_decay=0.1, clip_norm=0.5)),
    (
        "gelu",
        partial(tg.softmax_cross_entropy, label_smoothing=0.1, class_weight=[1, 2, 0]),
        LABELS,
        partial(tg.SGD, lr=tg.StepDecay(0.1), momentum=0.5, nesterov=True),
    ),
    ("silu", tg.sigmoid_cross_entropy, VALUES > 0, partial(tg.Adam, weight_decay=0.1)),
    ("sigmoid", tg.mse, VALUES, partial(tg.AdamW, lr=tg.CosineDecay(0.01, 3))),
    ("softplus", tg.mae, VALUES, partial(tg.Adam, clip_value=0.01)),
    ("leaky_relu", partial(tg.huber, delta=0.5), VALUES, partial(tg.SGD, lr=0.1)),
]


def every_layer(activation):
    return tg.Sequential(
        tg.Dense(5, 9, activation, seed=0), tg.LayerNorm(9), tg.Dropout(0.3), tg.Dense(9, 3, seed=1)
    )


@pytest.mark.parametrize(("activation", "loss", "y", "optimizer"), PARTS, ids=[p[0] for p in PARTS])
def test_every_built_in_part_agrees_and_is_wholly_native(activation, loss, y, optimizer):
    x = np.random.default_rng(1).normal(size=(27, 5))
    weights = np.linspace(0, 2, 27) if activation in ("tanh", "sigmoid") else None
    build = partial(every_layer, activation)
    options = {"epochs": 3, "batch_size": 10, "sample_weight": weights}
    assert_backends_agree(build, x, y, loss, optimizer, 1e-11, **options)

    model = build()
    step = Step(model, loss, optimizer(model.parameters()))
    compiled = Compiled(stage(step, [((x[:n],), y[:n]) for n in (10, 7)]), "native", in_bursts=True)
    assert compiled.executable.code.native.is_whole
    assert compiled.executable.code.native.loop is not None


def test_a_network_with_large_products_agrees():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 400)), rng.integers(10, size=300)
    build = partial(tg.MLP, [400, 300, 130, 10], "relu", seed=0)
    sgd = partial(tg.SGD, lr=0.1)
    assert_backends_agree(
        build, x, y, tg.softmax_cross_entropy, sgd, 1e-12, epochs=2, batch_size=128
    )


def test_helper_threads_change_no_bit_of_a_run_or_of_its_errors(monkeypatch):
    backend = pytest.importorskip("tinygrad_mlp.compiler.native.backend")
    from native_targets import forget_compiled_programs

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40_050, 48)), rng.integers(5, size=40_050)
    host, runs = backend.host(), []
    for cores in (1, 3):
        monkeypatch.setattr(backend, "host", lambda cores=cores: host._replace(cores=cores))
        forget_compiled_programs()
        model = tg.MLP([48, 70, 65, 5], seed=0, dropout=0.1)
        history = tg.fit(model, x, y, epochs=3, batch_size=70, seed=0, backend="native")
        runs.append(np.concatenate([history.loss, *model.state_dict().values()], axis=None))
        with pytest.raises(ValueError, match="Label 5"):
            tg.fit(model, x, [*y[:-1], 5], batch_size=70, shuffle=False, backend="native")
    forget_compiled_programs()
    np.testing.assert_array_equal(*runs)


class TiedEmbedding(tg.Module):
    def __init__(self):
        self.table = tg.Tensor(np.random.default_rng(0).normal(size=(6, 4)), requires_grad=True)
        self.mix = tg.Dense(8, 4, np.sin, seed=0)

    def forward(self, x):
        pair = np.concatenate([self.table[x[:, 0]], self.table[x[:, 1]]], axis=1)
        return self.mix(pair) @ self.table.T


def test_a_users_own_model_and_loss_agree():
    rng = np.random.default_rng(0)
    x, y = rng.integers(6, size=(20, 2)), rng.integers(6, size=20)

    def loss(logits, labels):
        return -tg.log_softmax(logits)[np.arange(len(labels)), labels].mean()

    assert_backends_agree(TiedEmbedding, x, y, loss, tg.Adam, 1e-12, epochs=3, batch_size=8)

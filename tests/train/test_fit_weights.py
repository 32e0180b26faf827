"""A weight means one thing in the losses, in `fit`, in validation and in the metrics."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import tinygrad_mlp as tg

every_backend = pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
RNG = np.random.default_rng(0)
LOGITS, WEIGHTS = RNG.normal(size=(12, 3)), RNG.integers(4, size=12) * 1.0
NUMBERS, SOFT = np.arange(12) % 5 % 3, RNG.dirichlet(np.ones(3), 12)
ANSWERS = (RNG.random((12, 3)) < 0.3).astype(int)


def scored(outputs, y, loss, weights=None, **options):
    """The curves of a model that passes its inputs on and never changes."""
    width = np.shape(outputs)[1]
    model = tg.Dense(width, width, init=lambda rng, shape: np.eye(width))
    options = {"batch_size": 5, "validation_data": (outputs, y, weights)} | options
    optimizer = tg.SGD(model.parameters(), 0)
    history = tg.fit(model, outputs, y, loss, optimizer, 1, sample_weight=weights, **options)
    return {name: curve[0] for name, curve in history.curves.items()}


@every_backend
@pytest.mark.parametrize("y", [NUMBERS, NUMBERS[:, None], np.eye(3)[NUMBERS], SOFT])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_class_weights_with_softmax(y, smoothing, backend):
    per_class, given = np.array([1, 9, 2]), y if y.shape == (12, 3) else np.eye(3)[NUMBERS]
    logs = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
    terms = -per_class * ((1 - smoothing) * given + smoothing / 3) * logs
    expected = WEIGHTS @ terms.sum(1) / (WEIGHTS @ given @ per_class)
    loss = partial(tg.softmax_cross_entropy, label_smoothing=smoothing)
    for curves in [
        scored(LOGITS, y, loss, WEIGHTS, class_weight=per_class, backend=backend),
        scored(LOGITS, y, partial(loss, class_weight=per_class), WEIGHTS, backend=backend),
        scored(LOGITS, y, partial(loss, class_weight={1: 9}), WEIGHTS, class_weight={2: 2}),
    ]:
        assert_allclose([curves["loss"], curves["val_loss"]], expected)


def own_sigmoid_loss(logits, y):
    return tg.softplus(logits) - y * logits


@pytest.mark.parametrize("loss", [tg.sigmoid_cross_entropy, own_sigmoid_loss])
@pytest.mark.parametrize("columns", [1, 2, 3])
@pytest.mark.parametrize("class_weight", [{0: 1, 1: 1}, {1: 5}, "balanced"])
def test_class_weights_with_sigmoid_are_those_of_no_and_yes(loss, columns, class_weight):
    z, y = LOGITS[:, :columns], ANSWERS[:, :columns]
    yes = (1 - y.mean()) / y.mean() if class_weight == "balanced" else class_weight[1]
    weights = np.where(y, yes, 1)
    curves = scored(z, y, loss, class_weight=class_weight, metrics="binary_accuracy")
    expected = np.average(np.log1p(np.exp(z)) - y * z, weights=weights)
    assert_allclose([curves["loss"], curves["val_loss"]], expected)
    assert_allclose(curves["binary_accuracy"], np.average((z > 0) == y, weights=weights))


def test_a_batch_of_one_does_not_cancel_the_class_weight_of_a_partial():
    model, loss = tg.Dense(1, 2, seed=0), partial(tg.softmax_cross_entropy, class_weight=[1, 3])
    tg.fit(model, [[0], [0]], [0, 1], loss, tg.SGD(model.parameters(), 0.01), 1000, 1, seed=0)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.75, abs=0.01)


def test_a_summed_loss_takes_the_weights_as_they_are():
    curves = scored(LOGITS, SOFT, partial(tg.mse, reduction="sum"), WEIGHTS, batch_size=None)
    assert_allclose(list(curves.values()), WEIGHTS @ np.square(LOGITS - SOFT).sum(1))


def test_metrics_count_a_weighted_row_as_that_many_rows():
    def own(outputs, y, sample_weight=None):
        return np.average(outputs[:, 0], weights=sample_weight)

    names = ["accuracy", "r2", "mae", "mse", own]
    y, repeats = np.eye(3)[NUMBERS], WEIGHTS.astype(int)
    repeated = scored(LOGITS.repeat(repeats, 0), y.repeat(repeats, 0), tg.mse, metrics=names)
    assert scored(LOGITS, y, tg.mse, WEIGHTS, metrics=names) == pytest.approx(repeated)
    assert repeated["val_r2"] == pytest.approx(metrics.r2_score(y, LOGITS, sample_weight=WEIGHTS))


@pytest.mark.parametrize("y", [NUMBERS, np.eye(3)[NUMBERS]])
def test_balanced_class_weights_give_balanced_accuracy(y):
    curves = scored(
        LOGITS, y, tg.softmax_cross_entropy, class_weight="balanced", metrics="accuracy"
    )
    assert_allclose(curves["accuracy"], metrics.balanced_accuracy_score(NUMBERS, LOGITS.argmax(1)))


def log_loss(p, y):
    return -(y * np.log(p + 1e-7) + (1 - y) * np.log(1 - p + 1e-7)).mean()


def clipped_log_loss(p, y):
    return log_loss(np.clip(p, 0, 1), y)


@pytest.mark.parametrize("metric", ["accuracy", "binary_accuracy"])
@pytest.mark.parametrize(
    ("loss", "no", "expected"),
    [
        *[(loss, 0, 1) for loss in (tg.mse, tg.mae, tg.huber, log_loss, clipped_log_loss)],
        (lambda p, y: ((p - y) ** 2).mean(), 0, 1),
        (tg.mse, -1, 0.5),
        (tg.sigmoid_cross_entropy, 0, 0.5),
        (lambda z, y: tg.sigmoid_cross_entropy(z, y, class_weight=[1, 20]), 0, 0.5),
        (lambda z, y: tg.mse(tg.sigmoid(z), y), 0, 0.5),
        (lambda z, y: np.maximum(0, 1 - (2 * y - 1) * z).mean(), 0, 0.5),
    ],
)
def test_the_loss_says_where_no_turns_to_yes(loss, no, expected, metric):
    outputs, y = [[0.1], [0.4], [0.6], [0.9]], np.array([[no], [no], [1], [1]])
    assert scored(outputs, y, loss, metrics=metric)[metric] == expected


def test_xor_with_a_sigmoid_output_and_mse():
    model = tg.MLP([2, 8, 1], ["tanh", "sigmoid"], seed=0)
    optimizer = tg.Adam(model.parameters(), 0.1)
    history = tg.fit(model, *tg.datasets.xor(), tg.mse, optimizer, metrics=["accuracy"])
    assert history["accuracy"][-1] == 1


@pytest.mark.parametrize(
    ("outputs", "y", "message"),
    [(LOGITS[:, :1], NUMBERS, "1 for yes"), (LOGITS, ANSWERS, "binary_accuracy")],
)
def test_an_accuracy_that_would_mean_nothing_is_refused(outputs, y, message):
    with pytest.raises(ValueError, match=message):
        scored(outputs, y, tg.mse, metrics="accuracy")


def test_chunks_add_up_to_the_whole(monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.train.monitor._CHUNK_ELEMENTS", 15)
    y = 1e8 + SOFT
    outputs = y + 0.1 * LOGITS
    names = {"r2": "r2", "median": lambda outputs, y: np.median(outputs - y)}
    curves = scored(outputs, y, tg.mse, WEIGHTS, metrics=names)
    assert_allclose(curves["val_r2"], metrics.r2_score(y, outputs, sample_weight=WEIGHTS))
    assert_allclose(
        curves["val_loss"], metrics.mean_squared_error(y, outputs, sample_weight=WEIGHTS)
    )
    assert_allclose(curves["val_median"], np.median(outputs - y))
    summed = scored(outputs, y, partial(tg.mse, reduction="sum"))
    assert_allclose(summed["val_loss"], np.square(outputs - y).sum())

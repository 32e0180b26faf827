"""The losses, against formulas written out row by row, and on the inputs that people get wrong."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

LOGITS = np.array([[1.0, -0.5, 0.2], [0.3, 0.8, -1.2], [-2.0, 0.1, 0.4], [0.0, 1.5, 1.0]])
LABELS = np.array([1, 0, 1, 1])
ANSWERS = np.array([[1, 0, 0.25], [0, 0, 1], [1, 1, 0], [0.5, 0, 1]])
ROW_WEIGHTS = np.array([1.0, 0.0, 2.5, 0.5])
ELEMENTWISE = {
    tg.mse: lambda z, t: (z - t) ** 2,
    tg.mae: lambda z, t: abs(z - t),
    tg.huber: lambda z, t: np.where(abs(z - t) < 1, (z - t) ** 2 / 2, abs(z - t) - 0.5),
    tg.sigmoid_cross_entropy: lambda z, t: np.log(1 + np.exp(z)) - t * z,
}
TARGETS = {tg.softmax_cross_entropy: LABELS, **dict.fromkeys(ELEMENTWISE, ANSWERS)}
every_loss = pytest.mark.parametrize("loss", TARGETS)


def value_and_grad(loss, outputs, targets, **options):
    return tg.value_and_grad(loss)(np.array(outputs, float), targets, **options)


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_elementwise_losses_and_their_reductions(loss):
    each = ELEMENTWISE[loss](LOGITS, ANSWERS)
    assert_allclose(loss(LOGITS, ANSWERS, "none"), each)
    assert_allclose(loss(LOGITS, ANSWERS, "sum"), each.sum())
    assert_allclose(loss(LOGITS, ANSWERS), each.mean())
    weighted = loss(LOGITS, ANSWERS, sample_weight=ROW_WEIGHTS)
    assert_allclose(weighted, np.average(each.mean(1), weights=ROW_WEIGHTS))


@pytest.mark.parametrize("class_weight", [[1, 3, 0], {1: 3, 2: 0}])
def test_softmax_cross_entropy_with_every_option(class_weight):
    total = shares = 0
    for row, label, share in zip(LOGITS, LABELS, ROW_WEIGHTS, strict=True):
        shares += share * (1, 3, 0)[label]
        for k, weight in enumerate((1, 3, 0)):
            target = 0.7 * (k == label) + 0.1
            total -= share * weight * target * math.log(math.exp(row[k]) / np.exp(row).sum())
    options = {"class_weight": class_weight, "sample_weight": ROW_WEIGHTS, "label_smoothing": 0.3}
    assert_allclose(tg.softmax_cross_entropy(LOGITS, LABELS, "sum", **options), total)
    assert_allclose(tg.softmax_cross_entropy(LOGITS, LABELS, **options), total / shares)


def test_sigmoid_cross_entropy_is_softmax_cross_entropy_of_two_classes():
    options = {"class_weight": [2, 0.5], "sample_weight": ROW_WEIGHTS, "label_smoothing": 0.2}
    one, grad = value_and_grad(tg.sigmoid_cross_entropy, LOGITS[:, 0], LABELS, **options)
    pairs = np.column_stack([np.zeros(4), LOGITS[:, 0]])
    two, grads = value_and_grad(tg.softmax_cross_entropy, pairs, LABELS, **options)
    assert_allclose(one, two)
    assert_allclose(grad, grads[:, 1])


@every_loss
def test_a_whole_sample_weight_repeats_its_row(loss):
    rows = [0, 2, 2, 2, 3]
    repeated = tg.value_and_grad(lambda z: loss(z[rows], TARGETS[loss][rows]))(LOGITS)
    weighted = value_and_grad(loss, LOGITS, TARGETS[loss], sample_weight=[1, 0, 3, 1])
    for found, expected in zip(weighted, repeated, strict=True):
        assert_allclose(found, expected)


@every_loss
def test_all_weights_zero_give_no_loss_and_no_gradient(loss):
    value, grad = value_and_grad(loss, LOGITS, TARGETS[loss], sample_weight=np.zeros(4))
    assert value == 0
    assert not grad.any()


def _slope(fn, x):
    """The slope at `x` along a fixed direction: by tg.grad, and by a central difference."""
    direction = np.cos(np.arange(x.size)).reshape(x.shape)
    direction -= direction.mean(-1, keepdims=True)  # probabilities go on summing to one
    numeric = (fn(x + 1e-6 * direction) - fn(x - 1e-6 * direction)) / 2e-6
    return np.sum(tg.grad(fn)(x) * direction), numeric


@every_loss
def test_gradients_reach_outputs_targets_and_sample_weights(loss):
    soft = np.exp(-LOGITS) / np.exp(-LOGITS).sum(1, keepdims=True)
    assert_allclose(*_slope(lambda z: loss(z, soft), LOGITS), rtol=1e-7)
    assert_allclose(*_slope(lambda t: loss(LOGITS, t), soft), rtol=1e-7)
    assert_allclose(*_slope(lambda w: loss(LOGITS, soft, sample_weight=w), ROW_WEIGHTS + 1), 1e-7)


def test_a_gradient_reaches_class_weights():
    def loss(weights):
        return tg.softmax_cross_entropy(LOGITS, LABELS, class_weight=weights)

    assert_allclose(*_slope(loss, np.array([1.0, 2.0, 3.0])), rtol=1e-7)


@every_loss
def test_float32_stays_float32_whatever_the_options(loss):
    options = {"sample_weight": ROW_WEIGHTS}
    if loss is tg.huber:
        options["delta"] = np.float64(0.5)
    elif loss in (tg.softmax_cross_entropy, tg.sigmoid_cross_entropy):
        options.update(class_weight={0: 2.0}, label_smoothing=np.float64(0.1))
    assert loss(tg.Tensor(LOGITS, True, np.float32), TARGETS[loss], **options).dtype == np.float32


def test_a_confident_mistake_does_not_overflow():
    value, grad = value_and_grad(tg.softmax_cross_entropy, [[1000, 0]], [1])
    assert (value, grad.tolist()) == (1000, [[1, -1]])
    logits, labels = [1000, -1000, np.inf, -np.inf], [0, 1, 1, 0]
    value, grad = value_and_grad(tg.sigmoid_cross_entropy, logits, labels, reduction="sum")
    assert (value, grad.tolist()) == (2000, [1, -1, 0, 0])


@pytest.mark.parametrize("class_weight", [None, [1, 2, 3]])
@pytest.mark.parametrize("labels", [[1], [[0, 1, 0]]])
def test_a_masked_class(labels, class_weight):
    value, grad = value_and_grad(
        tg.softmax_cross_entropy, [[-np.inf, 0, 0]], labels, class_weight=class_weight
    )
    assert_allclose(value, math.log(2))
    assert_array_equal(grad, [[0, -0.5, 0.5]])


def test_huber_is_smooth_where_its_pieces_meet():
    _, grad = value_and_grad(tg.huber, [-3, -2, 0, 2, 3], np.zeros(5), reduction="sum", delta=2)
    assert_array_equal(grad, [-2, -2, 0, 2, 2])


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        pd.Series(LABELS, index=[9, 8, 7, 6]),
        pd.Series(LABELS, dtype="category"),
        pd.DataFrame(LABELS),
        LABELS.astype(float),
        LABELS.astype(bool),
        LABELS.astype(np.uint8),
        LABELS[:, None],
        tg.Tensor(LABELS),
        np.eye(3, dtype=int)[LABELS],
    ],
)
def test_labels_in_any_form(labels):
    found = value_and_grad(tg.softmax_cross_entropy, LOGITS, labels)
    expected = value_and_grad(tg.softmax_cross_entropy, LOGITS, LABELS)
    assert (found[0], found[1].tolist()) == (expected[0], expected[1].tolist())


@pytest.mark.parametrize("label", [3, -1, 1.5, np.nan, None, "cat"])
def test_a_bad_label_is_named_with_the_range(label):
    labels = [label] * 4 if label == "cat" else [0, 2, label, 1]
    with pytest.raises(ValueError, match=f"Label {label!r} .* 0 to 2"):
        tg.softmax_cross_entropy(LOGITS, labels)
    with pytest.raises(ValueError, match=f"Label {label!r} .* 0 to 2"):
        tg.one_hot(labels, 3)


@pytest.mark.parametrize(
    ("loss", "squash"),
    [(tg.softmax_cross_entropy, tg.softmax), (tg.sigmoid_cross_entropy, tg.sigmoid)],
)
def test_probabilities_in_place_of_logits(loss, squash):
    with pytest.raises(ValueError, match=r"takes logits.*test_losses\.py"):
        loss(squash(tg.Tensor(LOGITS, requires_grad=True)), TARGETS[loss])


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_a_column_and_a_vector_are_paired_and_never_broadcast(loss):
    outputs, targets = LOGITS[:3, 0], ANSWERS[:3, 0]
    assert loss(outputs[:, None], targets) == loss(outputs, targets)
    assert loss(outputs, targets[:, None]) == loss(outputs, targets)
    for shapes in [((3, 3), (3,)), ((3, 1), (1, 3)), ((3, 2), (3, 1)), ((3,), ())]:
        with pytest.raises(ValueError, match="have shape"):
            loss(*map(np.ones, shapes))


@every_loss
def test_no_rows_have_a_sum_but_no_mean(loss):
    assert loss(LOGITS[:0], TARGETS[loss][:0], "sum") == 0
    with pytest.raises(ValueError, match="no rows"):
        loss(LOGITS[:0], TARGETS[loss][:0])


@every_loss
@pytest.mark.parametrize("targets", [np.full((4, 3), "1"), ANSWERS * 1j])
def test_text_and_complex_targets_are_refused(loss, targets):
    with pytest.raises(TypeError, match="real numbers"):
        loss(LOGITS, targets)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (tg.softmax_cross_entropy, {"labels": [0, 1]}, r"labels have shape \(2,\)"),
        (tg.softmax_cross_entropy, {"labels": ANSWERS}, "summing to 1"),
        (tg.softmax_cross_entropy, {"labels": [[2, -1, 0]] * 4}, "not negative"),
        (tg.softmax_cross_entropy, {"class_weight": [1, 2]}, r"shape \(3,\)"),
        (tg.softmax_cross_entropy, {"class_weight": {3: 1}}, r"names \[3\]"),
        (tg.softmax_cross_entropy, {"class_weight": "balanced"}, "weight per class"),
        (tg.softmax_cross_entropy, {"label_smoothing": 2}, "between 0 and 1"),
        (tg.sigmoid_cross_entropy, {"labels": -ANSWERS}, "Label -1"),
        (tg.mse, {"reduction": "average"}, "reduction"),
        (tg.mse, {"sample_weight": [1, 1, 1]}, r"shape \(4,\)"),
        (tg.mae, {"sample_weight": [1, 1, -1, 1]}, "not negative"),
        (tg.mae, {"sample_weight": [1, 1, np.inf, 1]}, "finite"),
        (tg.huber, {"delta": 0}, "delta"),
    ],
)
def test_bad_arguments_are_named(loss, options, message):
    options = dict(options)
    with pytest.raises(ValueError, match=message):
        loss(LOGITS, options.pop("labels", TARGETS[loss]), **options)

"""Several inputs, targets and outputs. The oracle is a plain loop, or the model called directly."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tinygrad_mlp as tg

BACKENDS = ["eager", "numpy", "native", "auto"]
rng = np.random.default_rng(0)
NUMBERS = rng.normal(size=(50, 3))
IDS = 2**40 + rng.integers(0, 4, (50, 2))  # float32 could not tell them apart
LABELS, VALUES = rng.integers(0, 3, 50), rng.normal(size=(50, 2))
FRAMES = pd.DataFrame(NUMBERS, columns=[*"abc"]), pd.DataFrame(IDS, columns=[*"uv"])


class TwoInputs(tg.Module):
    def __init__(self, dtype=np.float64):
        self.dense = tg.Dense(3, 3, seed=0, dtype=dtype)
        self.table = tg.Embedding(4, 3, seed=1, dtype=dtype)

    def forward(self, numbers, ids):
        rows = self.table(ids - 2**40)
        return self.dense(numbers) + rows[:, 0] - 2 * rows[:, 1]


class TwoOutputs(TwoInputs):
    def forward(self, numbers, ids):
        logits = super().forward(numbers, ids)
        return logits, np.tanh(logits[:, :2])


def joint_loss(outputs, y):
    classes = tg.softmax_cross_entropy(outputs[0], y[0], "none")
    return classes + tg.mse(outputs[1], y[1], "none").sum(axis=1)


def mean_loss(outputs, y):
    return joint_loss(outputs, y).mean()


def trained_by_hand(weights):
    model = TwoOutputs()
    optimizer = tg.SGD(model.parameters(), 0.1)
    for rows in [slice(0, 20), slice(20, 40), slice(40, 50)] * 3:
        optimizer.zero_grad()
        losses = joint_loss(model(NUMBERS[rows], IDS[rows]), (LABELS[rows], VALUES[rows]))
        (losses * weights[rows] / weights.mean()).mean().backward()
        optimizer.step()
    return model


def assert_same_weights(model, expected):
    for name, weight in expected.state_dict().items():
        assert_allclose(model.state_dict()[name], weight, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("weights", [None, rng.uniform(size=50)], ids=["plain", "weighted"])
def test_fit_and_validation(backend, weights):
    def accuracy(outputs, y):
        return np.mean(outputs[0].argmax(axis=1) == y[0])

    model, x, y = TwoOutputs(), (NUMBERS, IDS), (LABELS, VALUES)
    loss = mean_loss if weights is None else joint_loss
    history = tg.fit(
        *(model, x, y, loss, tg.SGD(model.parameters(), 0.1), 3, 20, False),
        backend=backend,
        sample_weight=weights,
        validation_data=((NUMBERS[:7], IDS[:7]), (LABELS[:7], VALUES[:7])),
        metrics=[accuracy],
    )
    assert_same_weights(model, trained_by_hand(np.ones(50) if weights is None else weights))
    outputs = model(NUMBERS[:7], IDS[:7])
    assert_allclose(history.val_loss[-1], mean_loss(outputs, (LABELS[:7], VALUES[:7])).item())
    assert history["val_accuracy"][-1] == np.mean(outputs[0].numpy().argmax(1) == LABELS[:7])


@pytest.mark.parametrize("backend", BACKENDS)
def test_compile_step(backend):
    model = TwoOutputs()
    step = tg.compile_step(model, mean_loss, tg.SGD(model.parameters(), 0.1), backend)
    for rows in [slice(0, 20), slice(20, 40), slice(40, 50)] * 3:
        step((NUMBERS[rows].tolist(), FRAMES[1][rows]), (LABELS[rows], VALUES[rows]))
    with pytest.raises(ValueError, match=r"x\[0\] has 50 rows and x\[1\] has 9"):
        step((NUMBERS, IDS[:9]), (LABELS, VALUES))
    with pytest.raises(ValueError, match=r"y\[1\] has NaN at row 0"):
        step((NUMBERS[:20], IDS[:20]), (LABELS[:20], VALUES[:20] * np.nan))
    assert_same_weights(model, trained_by_hand(np.ones(50)))


def test_a_compiled_step_inside_jit():
    model = TwoOutputs()
    step = tg.compile_step(model, mean_loss, tg.SGD(model.parameters(), 0.1))
    outer = tg.jit(lambda numbers, ids, *y: step((numbers, ids), y))
    for rows in [slice(0, 20), slice(20, 40), slice(40, 50)] * 3:
        outer(NUMBERS[rows], IDS[rows], LABELS[rows], VALUES[rows])
    assert_same_weights(model, trained_by_hand(np.ones(50)))


def test_each_input_keeps_a_dtype_of_its_own():
    seen = set()

    class Spy(TwoInputs):
        def forward(self, numbers, ids):
            seen.add((numbers.dtype.name, ids.dtype.name))
            return super().forward(numbers, ids)

    tg.fit(Spy(np.float32), FRAMES, LABELS, epochs=1, validation_fraction=0.2, backend="eager")
    assert seen == {("float32", "int64")}


def test_columns_are_matched_by_name_also_after_saving(tmp_path):
    model = TwoInputs()
    tg.fit(model, FRAMES, LABELS, epochs=1)
    tg.save(model, tmp_path / "model")
    loaded = tg.load(tmp_path / "model", into=TwoInputs())
    expected, whole = model(NUMBERS, IDS).numpy(), pd.concat(FRAMES, axis=1).iloc[:, ::-1]
    assert_allclose(loaded.predict_raw((whole, whole)), expected)
    assert_allclose(loaded(ids=whole, numbers=whole).numpy(), expected)
    history = tg.fit(loaded, FRAMES, LABELS, epochs=1, validation_data=((whole, whole), LABELS))
    assert_allclose(history.val_loss, tg.softmax_cross_entropy(loaded(NUMBERS, IDS), LABELS).item())
    with pytest.raises(ValueError, match=r"x\[1\] lacks 1 .*'v'"):
        loaded.predict((whole, whole.drop(columns="v")))


def test_the_columns_of_each_target_are_matched_by_name():
    model, values = TwoOutputs(), pd.DataFrame(VALUES, columns=["p", "q"])
    swapped = FRAMES, (LABELS, values[["q", "p"]])
    history = tg.fit(model, FRAMES, (LABELS, values), mean_loss, epochs=1, validation_data=swapped)
    assert_allclose(history.val_loss, mean_loss(model(NUMBERS, IDS), (LABELS, VALUES)).item())


def test_predictions_of_a_tuple_over_many_chunks():
    model, x = TwoOutputs(), (np.tile(NUMBERS, (50, 1)), np.tile(IDS, (50, 1)))
    outputs = model.predict_raw(x)
    assert type(outputs) is tuple
    for output, expected in zip(outputs, model(*x), strict=True):
        assert_allclose(output, expected.numpy())


def test_classes_are_chosen_only_if_every_output_was_fitted_to_some():
    def two_choices(outputs, y):
        return sum(map(tg.softmax_cross_entropy, outputs, y))

    model = TwoOutputs()
    tg.fit(model, FRAMES, (LABELS, LABELS % 2), two_choices, epochs=1, validation_fraction=0.2)
    assert_equal(model.predict(FRAMES), [out.numpy().argmax(1) for out in model(NUMBERS, IDS)])
    for y, loss in [
        ((LABELS, VALUES), mean_loss),
        (LABELS, lambda outputs, y: tg.softmax_cross_entropy(outputs[0], y)),
    ]:
        tg.fit(model, FRAMES, y, loss, epochs=1, validation_fraction=0.2)
        with pytest.raises(ValueError, match="predict_raw"):
            model.predict(FRAMES)


def test_an_output_that_is_one_number_for_the_batch():
    class WithPenalty(TwoInputs):
        def forward(self, numbers, ids):
            logits = super().forward(numbers, ids)
            return logits, np.square(logits).mean()

    def loss(outputs, y):
        return tg.softmax_cross_entropy(outputs[0], y) + outputs[1]

    model = WithPenalty()
    history = tg.fit(model, FRAMES, LABELS, loss, epochs=1, validation_data=(FRAMES, LABELS))
    assert_allclose(history.val_loss, loss(model(NUMBERS, IDS), LABELS).item())
    with pytest.raises(ValueError, match="a row for each row"):
        model.predict_raw((np.tile(NUMBERS, (50, 1)), np.tile(IDS, (50, 1))))


@pytest.mark.parametrize("rows", [2, 50])
def test_a_tuple_of_rows_is_still_one_table(rows):
    def trained(x, y):
        model = tg.MLP([3, 2], seed=0)
        tg.fit(model, x, y, tg.mse, epochs=2, seed=0)
        tg.compile_step(model, tg.mse, tg.SGD(model.parameters(), 0.1))(x, y)
        return model.predict_raw(x)

    x, y = NUMBERS[:rows], VALUES[:rows]
    assert_array_equal(trained(tuple(x), tuple(y)), trained(x, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": (NUMBERS, IDS[:9])}, r"x\[0\] has 50 rows and x\[1\] has 9"),
        ({"y": (LABELS, VALUES[:9])}, r"y\[1\] has 9"),
        ({"x": (NUMBERS, IDS, IDS)}, "takes 2 inputs, but x holds 3"),
        ({"x": [NUMBERS, IDS]}, "Pass a tuple"),
        ({"y": (LABELS, LABELS), "loss": tg.mse}, "or your own loss"),
        ({"x": (NUMBERS, IDS * np.nan)}, r"x\[1\] has NaN at row 0"),
        ({"x": (FRAMES[0], FRAMES[1][::-1])}, "same labels in different orders"),
        ({"metrics": ["accuracy"]}, "pass a function"),
        ({"class_weight": "balanced"}, "one output and one y"),
    ],
)
def test_refusals_change_nothing(options, message):
    model, arguments = TwoOutputs(), {"x": (NUMBERS, IDS), "y": (LABELS, VALUES), "loss": mean_loss}
    with pytest.raises(ValueError, match=message):
        tg.fit(model, **arguments | options)
    assert_same_weights(model, TwoOutputs())
    assert model.data_schema == tg.Module.data_schema

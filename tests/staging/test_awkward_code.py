"""Code that could tell a trace from a real call. The oracle is the same code, run as it is."""

import copy
import numbers
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

X, Y = tg.datasets.iris()
V = np.array([1.0, 2.0, 3.0], np.float32)


def solve_with_jitter(a):
    try:
        return np.linalg.solve(a, np.ones(2))
    except np.linalg.LinAlgError:
        return np.linalg.solve(a + np.eye(2), np.ones(2))


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (lambda k: V * ((k > 1) + (k > 2)), [3, 3, 3, 2, 0]),
        (lambda k: V * ((k > 1) * 0.5), [3.0, 3.0, 3.0, 0.0]),
        (lambda k: V * (k * 6364136223846793005 % 1000), [7, 7, 7, 11]),
        (lambda k: V * (2 if np.isscalar(k) else 3), [1.0] * 4),
        (lambda k: V * (2 if isinstance(k, numbers.Number) else 3), [1.0] * 4),
        (lambda k: V * (2 if hasattr(k, "shape") else 3), [1.0] * 4),
        (lambda k: V * {"1": 5}.get(str(k), 0), [1, 1, 1, 2]),
        (solve_with_jitter, [2 * np.eye(2)] * 3 + [np.zeros((2, 2))]),
    ],
)
def test_every_call_gives_what_the_function_gives(fn, arguments):
    jitted = tg.jit(fn)
    for argument in arguments:
        assert_array_equal(jitted(argument), fn(argument), strict=True)


def test_a_division_by_zero_raises_as_in_python():
    f = tg.jit(lambda k: V * (1 / k))
    assert [f(2.0)[0] for _ in range(4)] == [0.5] * 4
    with pytest.raises(ZeroDivisionError):
        f(0.0)


def test_arguments_that_share_memory():
    @tg.jit
    def f(a, b):
        a += 1
        return b * 1

    a = np.zeros(2)
    assert [f(a, a)[0] for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_dict_is_not_taken_for_keywords():
    f = tg.jit(lambda table=None, x=None: x * 2 if table is None else table["x"] * 3)
    assert [f({"x": V})[0] for _ in range(4)] + [f(x=V)[0]] == [3, 3, 3, 3, 2]


def test_look_alike_closures_keep_their_own_results():
    def make(coefficients):
        polynomial = np.polynomial.Polynomial(coefficients)
        return tg.jit(lambda x: x * polynomial(2.0))

    for coefficients, value in [([1, 2], 5), ([5, 7], 19)]:
        f = make(coefficients)
        assert [f(V)[0] for _ in range(4)] == [value] * 4


def test_attributes_of_the_function_and_new_ones_of_a_module_are_watched():
    config = types.ModuleType("config")
    config.__file__ = __file__

    @tg.jit
    def f(x):
        return x * f.scale * getattr(config, "gain", 1.0)

    f.scale = 1.0
    assert [f(V)[0] for _ in range(4)] == [1] * 4
    f.scale = 2.0
    assert [f(V)[0] for _ in range(4)] == [2] * 4
    config.gain = 3.0
    assert f(V)[0] == 6


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, table=pd.DataFrame({"a": [1.0, 2.0]}): x * table.sample(1).to_numpy(),  # noqa: B008
        lambda x: x * (2 if type(x) is np.ndarray else 3),
        lambda x: f"loss {x.sum()}",
    ],
)
def test_what_would_be_frozen_is_refused(fn):
    with pytest.raises(tg.TraceError):
        tg.jit(fn)(V)


def test_views_of_a_captured_array_stay_writable():
    data = np.ones((400_000, 2))
    train = data[:300_000]
    assert tg.jit(lambda x: x * len(data) / len(train))(3.0) == 4
    assert train.flags.writeable


class Trainer:
    def __init__(self):
        self.model = tg.MLP([4, 3], seed=0)
        self.optimizer = tg.SGD(self.model.parameters(), 0.1)
        self.step = tg.jit(self.train)

    def train(self, x, y):
        self.optimizer.zero_grad()
        tg.softmax_cross_entropy(self.model(x), y).backward()
        self.optimizer.step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_trainer_trains_its_own_model(clone):
    original, plain = Trainer(), Trainer()
    twin = clone(original)
    for _ in range(4):
        twin.step(X, Y)
        plain.train(X, Y)
    assert_allclose(twin.model.predict_raw(X), plain.model.predict_raw(X))
    assert_array_equal(original.model.predict_raw(X), Trainer().model.predict_raw(X))


def test_a_jitted_part_of_a_loss_cannot_lose_its_gradient_in_silence():
    model = tg.MLP([4, 3], seed=0)
    data_loss = tg.jit(lambda x: model(x).sum())
    penalty = sum((w**2).sum() for w in model.parameters())
    with pytest.raises(TypeError, match="would get no gradient"):
        data_loss(X) + penalty


class Net(tg.Module):
    def __init__(self, hook):
        self.layer, self.hook = tg.Dense(4, 3, seed=0), hook
        self.first, self.rows = None, 22

    def forward(self, x):
        return self.hook(self, x)


def halves_its_input(model, x):
    x /= 2
    return model.layer(x)


def keeps_its_first_batch(model, x):
    if model.first is None:
        model.first = x
    return model.layer(x)


def remembers_the_last_size(model, x):
    scale, model.rows = model.rows / 32, len(x)
    return model.layer(x) * scale


def saving_op():
    saved = {}

    def normalize(x):
        saved["scale"] = float(np.abs(np.asarray(x)).max())
        return x / saved["scale"]

    op = tg.define_op("normalize", normalize, lambda grad, out, x: grad / saved["scale"])
    return lambda model, x: op(model.layer(x))


large = tg.define_op("large", lambda x: np.flatnonzero(np.asarray(x)[:, 0] > 6))


@pytest.mark.parametrize(
    "hook",
    [
        halves_its_input,
        keeps_its_first_batch,
        remembers_the_last_size,
        saving_op(),
        lambda model, x: model.layer(x) + model.layer(x)[large(x)].sum(axis=0) / 99,
        lambda model, x: model.layer(x) / (1 + len(large(x))),
    ],
)
def test_fit_gives_what_eager_steps_give(hook):
    x, model = X.copy(), Net(hook)
    history = tg.fit(model, x, Y, epochs=150, batch_size=32, seed=0)
    expected = tg.fit(Net(hook), X, Y, epochs=150, batch_size=32, seed=0, backend="eager")
    assert_allclose(history.loss, expected.loss, rtol=1e-8)
    assert_array_equal(x, X)
    assert model.first is None or np.asarray(model.first).shape == (32, 4)


def test_a_named_back_end_refuses_what_one_batch_leaves_for_the_next():
    with pytest.raises(tg.TraceError, match="rows"):
        tg.fit(Net(remembers_the_last_size), X, Y, batch_size=32, backend="numpy")


def test_a_forward_that_changes_its_input_spoils_no_data():
    x, model = X.copy(), Net(halves_its_input)
    tg.fit(model, x, Y, epochs=1, validation_data=(x, Y), backend="eager")
    assert_array_equal(x, X)
    rows = np.ones((1500, 4))
    assert_allclose(model.predict_raw(rows), model.layer(np.full((1500, 4), 0.5)).numpy())

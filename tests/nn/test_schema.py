"""A model remembers the names of its columns, and whether its targets were classes."""

import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.arange(12) % 2
ONE_HOT = np.eye(2)[Y]
NAMES = {
    "text": ["a", "b", "c"],
    "integers": np.array([2, 0, 1]),
    "default": range(3),
    "mixed": [1, "1", 0.5],
    "tuples": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "dates": pd.date_range("2020-01-01", periods=3),
}


def fitted(x=X, y=Y, loss=tg.softmax_cross_entropy, **options):
    model = tg.MLP([3, 4, 2], seed=0)
    tg.fit(model, x, y, loss, epochs=1, seed=0, **options)
    return model


def frame(names="abc"):
    return pd.DataFrame(X, columns=list(names))


def copies(model, folder):
    path = folder / "model"
    tg.save(model, path)
    loaded = [tg.load(path), tg.load(path, into=tg.MLP([3, 4, 2]))]
    return [model, *loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_columns_are_matched_by_name(names, tmp_path):
    x = pd.DataFrame(X, columns=names)
    shuffled = x.iloc[:, [1, 2, 0]]
    for model in copies(fitted(x), tmp_path):
        expected = model.predict_raw(X)
        assert_allclose(model.predict_raw(shuffled), expected)
        assert_allclose(model(shuffled).data, expected)
        assert_allclose(model.predict_raw(shuffled.iloc[5]), expected[5])
        with pytest.raises(ValueError, match=r"lacks 1 of the columns.*to_numpy"):
            model.predict(shuffled.iloc[:, :2])


def test_extra_columns_are_left_out_and_unnamed_ones_go_by_position():
    model = fitted(frame())
    for x in frame().assign(note="text")[["note", "c", "a", "b"]], pd.DataFrame(X):
        assert_allclose(model.predict_proba(x), model.predict_proba(X))


def test_repeated_names_must_stay_in_place():
    model = fitted(frame("aab"))
    assert_allclose(model.predict_raw(frame("aab")), model.predict_raw(X))
    with pytest.raises(ValueError, match=r"\['a'\] stand for several"):
        model.predict(frame("aba"))
    with pytest.raises(ValueError, match=r"\['c'\] stand for several"):
        fitted(frame()).predict(frame()[["a", "b", "c", "c"]])


def test_validation_and_a_later_fit_match_the_columns_of_x_and_y():
    x, y = frame(), pd.DataFrame(ONE_HOT, columns=["cat", "dog"])
    swapped = x[["c", "a", "b"]], y[["dog", "cat"]]
    named, plain = (
        tg.fit(fitted(x, y), *data, epochs=2, seed=0, validation_data=data)
        for data in (swapped, (X, ONE_HOT))
    )
    assert_allclose(named.curves["val_loss"], plain.curves["val_loss"])


def test_a_refused_fit_teaches_the_model_nothing():
    model = tg.MLP([3, 2])
    with pytest.raises(ValueError):
        tg.fit(model, frame(), np.full((12, 5), 0.5), tg.mse)
    assert_array_equal(model.predict(frame("xyz")), model.predict(X))


def test_a_model_that_starts_with_the_same_layers_takes_the_same_columns():
    model = fitted(frame())
    for relative in model[:1], tg.Sequential(model, tg.softmax):
        assert_allclose(relative.predict_raw(frame()[["c", "a", "b"]]), relative.predict_raw(X))


def own_loss(outputs, y):
    return np.mean((outputs - y.reshape(len(y), -1)) ** 2)


@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        (X[:, :2], tg.mse, "real-valued"),
        (np.arange(24).reshape(12, 2), partial(tg.huber, delta=2), "real-valued"),
        (np.arange(24).reshape(12, 2), own_loss, "real-valued"),
        (X[:, 0], own_loss, "real-valued"),
        (X[:, :2] > 0, tg.sigmoid_cross_entropy, "yes-or-no"),
        (X[:, :2] > 0, own_loss, "yes-or-no"),
    ],
)
def test_there_are_no_classes_after_fitting_other_targets(y, loss, message, tmp_path):
    for model in copies(fitted(X, y, loss), tmp_path):
        for predict in model.predict, model.predict_proba:
            with pytest.raises(ValueError, match=f"{message}.*predict_raw"):
                predict(X)
    tg.fit(model, X, Y, epochs=1)
    assert model.predict(X).shape == (12,)


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (ONE_HOT, tg.mse),
        (2 * ONE_HOT - 1, tg.mse),
        (ONE_HOT, tg.sigmoid_cross_entropy),
        (tg.softmax(X[:, :2]), own_loss),
        (Y, own_loss),
    ],
)
def test_classes_stay_classes_under_any_loss(y, loss):
    model = fitted(X, y, loss)
    assert_array_equal(model.predict(X), model.predict_raw(X).argmax(axis=1))


def test_a_class_for_each_place_in_a_sequence():
    model = fitted(X.reshape(4, 3, 3), Y.reshape(4, 3) * [1, 1, 0], lambda z, y: z.var())
    assert model.predict(X.reshape(4, 3, 3)).shape == (4, 3)

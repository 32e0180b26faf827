"""Embedding and BatchNorm in training runs. test_against_pytorch.py has their formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

BACKENDS = ["eager", "numpy", "native"]
IDS = np.random.default_rng(0).integers(5, size=33)


def network(dtype=np.float64):
    first, last = tg.Embedding(5, 4, 0, dtype=dtype), tg.Dense(4, 2, seed=0, dtype=dtype)
    return tg.Sequential(first, tg.BatchNorm(4, dtype=dtype), "tanh", last)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_back_ends_agree_with_a_last_batch_of_one_row(backend, dtype, tolerance):
    eager, compiled = network(dtype), network(dtype)
    for model, name in [(eager, "eager"), (compiled, backend)]:
        optimizer = tg.SGD(model.parameters(), 0.1)
        tg.fit(
            model, IDS, IDS % 2, optimizer=optimizer, epochs=3, batch_size=16, seed=0, backend=name
        )
    assert not np.any(eager[1].running_mean.data == 0)
    for name, expected in eager.state_dict().items():
        assert_allclose(compiled.state_dict()[name], expected, atol=tolerance, strict=True)


def test_a_lone_row_is_bounded_and_leaves_the_averages_alone():
    layer, years = tg.BatchNorm(1), np.arange(1990.0, 2020.0)[:, None]
    layer(years)
    before = layer.state_dict()
    assert 0 < layer(years[:1]).item() < 10**0.5  # it is 608 in evaluation
    assert_array_equal(list(layer.state_dict().values()), list(before.values()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_batches_that_all_have_one_row_are_refused(backend):
    with pytest.raises(ValueError, match="more than one row"):
        tg.fit(network(), IDS, IDS % 2, epochs=1, batch_size=1, backend=backend)


def test_predicting_uses_the_averages_and_does_not_move_them():
    layer = tg.BatchNorm(2, eps=1.0, momentum=1.0)
    layer([[0, 1], [4, 1]])
    assert_array_equal(layer.predict_raw([[8, 3], [2, 1]]), [[2, 2], [0, 0]])
    assert_array_equal(layer.predict_raw([8, 3]), [2, 2])
    assert [layer.running_mean.tolist(), layer.running_var.tolist()] == [[2, 1], [8, 0]]


@pytest.mark.parametrize(
    "ids",
    [
        [1, 0],
        [1.0, 0.0],
        [True, False],
        np.array([1, 0], np.uint8),
        np.array([1, 0], np.float32),
        pd.Series([1, 0], dtype="Int64"),
        pd.Series([1, 0], dtype="category"),
        tg.Tensor([1, 0], requires_grad=True),
    ],
)
def test_ids_as_people_hold_them(ids):
    layer = tg.Embedding(300, 2)
    assert_array_equal(layer(ids).numpy(), layer.weight.data[[1, 0]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_first_batch", [True, False])
@pytest.mark.parametrize("bad", [5, -1, 2**40, 1.5, 1e30])
def test_a_bad_id_is_named_and_changes_nothing(bad, is_first_batch, backend):
    model, ids, y = network(), np.array([0, 1, bad]), np.array([0, 1, 0])
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()), backend)
    if not is_first_batch:
        step(np.arange(3, dtype=ids.dtype), y)
    before = model.state_dict()
    with pytest.raises(ValueError, match="from 0 to 4 as ids, but it was given") as error:
        step(ids, y)
    assert str(bad) in str(error.value)
    for name, value in model.state_dict().items():
        assert_array_equal(value, before[name])


def test_missing_or_text_ids_are_refused():
    with pytest.raises(ValueError, match="given nan"):
        tg.Embedding(5, 2)([1, np.nan])
    with pytest.raises(TypeError, match="real numbers"):
        tg.Embedding(5, 2)(["1"])

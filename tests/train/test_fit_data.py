"""Data is read as it was meant, or refused, and in bounded memory."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tinygrad_mlp as tg

every_backend = pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
X, Y = tg.datasets.iris()
IDS = 10**9 + np.arange(100)


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "shuffled",
    [
        {"y": pd.Series(Y)[::-1]},
        {"sample_weight": pd.Series(1 + Y)[::-1]},
        {"x": X, "sample_weight": pd.Series(1 + Y)[::-1]},
        {"validation_data": (pd.DataFrame(X), pd.Series(Y)[::-1])},
        {"validation_data": (X, pd.Series(Y), pd.Series(1 + Y)[::-1])},
    ],
)
def test_indexes_in_different_orders_are_refused(shuffled):
    with pytest.raises(ValueError, match="same labels in different orders"):
        tg.fit(tg.MLP([4, 3]), **{"x": pd.DataFrame(X), "y": pd.Series(Y)} | shuffled)


def test_indexes_that_agree_or_have_other_labels_pair_by_position():
    def losses(x, y):
        return tg.fit(tg.MLP([4, 3], seed=0), x, y, epochs=2, seed=0).loss

    backwards = range(150)[::-1]
    assert losses(pd.DataFrame(X, backwards), pd.Series(Y, backwards)) == losses(X, Y)
    assert losses(pd.DataFrame(X), pd.Series(Y, range(1, 151))) == losses(X, Y)


@pytest.mark.parametrize("loss", tg.nn.losses.LOSSES)
def test_the_losses_refuse_indexes_in_different_orders(loss):
    outputs, targets = pd.DataFrame(np.eye(3)), pd.DataFrame(np.eye(3))
    with pytest.raises(ValueError, match="different orders"):
        loss(outputs, targets[::-1])
    with pytest.raises(ValueError, match="different orders"):
        loss(np.eye(3), targets, sample_weight=pd.Series([1, 2, 3])[::-1])


def test_validation_columns_are_matched_by_name():
    x, model = pd.DataFrame(X, columns=list("abcd")), tg.MLP([4, 3], seed=0)
    history = tg.fit(model, x, Y, epochs=1, validation_data=(x[list("dcba")], Y))
    assert history.val_loss == pytest.approx([tg.softmax_cross_entropy(model(X), Y).item()])


@pytest.mark.parametrize(
    "ids",
    [
        np.column_stack([IDS, IDS]),
        -np.column_stack([IDS, IDS]).astype(np.int32),
        np.column_stack([IDS, IDS]).astype(np.uint64),
        [[int(k), 0.5] for k in IDS],
        pd.DataFrame({"id": IDS, "size": 0.5}),
        pd.DataFrame({"id": pd.array(IDS, "Int64"), "is_new": True}),
    ],
)
def test_integers_that_the_model_would_round_are_refused(ids):
    def fit(dtype, x, y, **options):
        tg.fit(tg.MLP([2, 2], dtype=dtype), x, y, tg.mse, epochs=1, **options)

    zeros = np.zeros((100, 2))
    for data in [
        {"x": ids, "y": zeros},
        {"x": zeros, "y": ids},
        {"x": zeros, "y": zeros, "validation_data": (ids, zeros)},
        {"x": zeros, "y": zeros, "validation_data": (zeros, ids)},
    ]:
        with pytest.raises(ValueError, match=r"integer -?10000000\d\d, which float32 would round"):
            fit(np.float32, **data)
        fit(np.float64, **data)


@every_backend
@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, 24), (np.float64, 53)])
def test_only_integers_that_change_are_refused(dtype, bits, backend):
    model = tg.Dense(1, 1, init=lambda rng, shape: np.ones(shape), dtype=dtype)
    options = {"optimizer": tg.SGD(model.parameters(), 0), "epochs": 1, "backend": backend}
    exact = np.array([[0], [2**bits - 1], [-(2**bits)], [2**bits + 2], [3 * 2**60]])
    assert tg.fit(model, exact, exact, tg.mse, **options).loss == [0]
    for x, y in [(exact - 1, exact), (exact, exact - 1)]:
        with pytest.raises(ValueError, match=f"integer {-(2**bits) - 1}"):
            tg.fit(model, x, y, tg.mse, shuffle=False, **options)


class Spy(tg.Module):
    """Notes the rows that it trains on. Each row of x holds its own number."""

    def __init__(self, outputs):
        self.layer, self.seen = tg.Dense(1, outputs), set()

    def forward(self, x):
        self.seen.update(x[:, 0].tolist() if self.training else ())
        return self.layer(x)


RARE = np.repeat([0, 1, 2], [10, 9, 1])


@pytest.mark.parametrize(
    ("y", "loss", "outputs"),
    [
        (RARE, tg.softmax_cross_entropy, 3),
        (RARE, lambda z, y: tg.softmax_cross_entropy(z, y), 3),
        (np.eye(3)[RARE], tg.mse, 3),
        (RARE != 2, tg.sigmoid_cross_entropy, 1),
        (np.where(RARE == 2, 1, -1), tg.mse, 1),
        (np.column_stack([RARE > 0, RARE == 2]), tg.sigmoid_cross_entropy, 2),
    ],
)
def test_a_split_leaves_every_class_in_training(y, loss, outputs):
    for seed in range(20):
        spy = Spy(outputs)
        tg.fit(spy, np.arange(20)[:, None], y, loss, epochs=1, validation_fraction=0.25, seed=seed)
        assert (19 in spy.seen, len(spy.seen)) == (True, 15)


def test_a_class_is_left_a_row_that_has_weight():
    for seed in range(20):
        spy, options = Spy(2), {"validation_fraction": 0.5, "sample_weight": [1] * 7 + [0]}
        tg.fit(spy, np.arange(8)[:, None], [0] * 6 + [1, 1], epochs=1, seed=seed, **options)
        assert 6 in spy.seen


def test_a_split_with_no_row_to_spare_is_refused():
    with pytest.raises(ValueError, match="only one of its class"):
        tg.fit(tg.MLP([1, 3]), [[0], [1], [2]], [0, 1, 2], validation_fraction=0.3)


def test_many_classes_are_scored_in_chunks():
    rng = np.random.default_rng(0)
    model, x, y = tg.MLP([2, 10_000]), rng.normal(size=(2000, 2)), rng.integers(10_000, size=2000)
    options = {"validation_data": (x, y), "metrics": "accuracy", "class_weight": {0: 2}}
    whole = len(x) * 10_000 * 8
    assert peak_bytes(lambda: tg.fit(model, x[:8], y[:8], epochs=1, **options)) < whole / 2


@every_backend
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("u1", "C"), (">f8", "C"), ("f8", "F")])
def test_a_memory_map_is_converted_a_few_batches_at_a_time(dtype, order, backend, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.integers(3, size=(20_011, 200)).astype(float), rng.integers(2, size=20_011)
    np.save(tmp_path / "x.npy", x.astype(dtype, order))
    mapped, curves = np.load(tmp_path / "x.npy", mmap_mode="r"), []

    def fit(x):
        model = tg.MLP([200, 2], seed=0)
        history = tg.fit(model, x, y, epochs=2, batch_size=250, seed=0, backend=backend)
        curves.append([*history.loss, *model[0].bias.tolist()])

    fit(x)
    assert peak_bytes(lambda: fit(mapped)) < x.nbytes / 4
    assert_array_equal(*curves)


@every_backend
def test_a_bad_label_beside_a_memory_map_is_named(backend, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.float32))
    x, y = np.load(tmp_path / "x.npy", mmap_mode="r"), np.append(Y[:-1], 7)
    with pytest.raises(ValueError, match="Label 7"):
        tg.fit(tg.MLP([4, 3]), x, y, backend=backend)


@pytest.mark.parametrize("ids", [IDS[:, None].repeat(2, 1), pd.DataFrame({"id": IDS, "size": 0.5})])
def test_a_model_refuses_integers_that_it_would_round(ids):
    model = tg.MLP([2, 2], dtype=np.float32)
    for call in (model, model.predict, model.predict_raw):
        with pytest.raises(ValueError, match="would round"):
            call(ids)

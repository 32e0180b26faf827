import _thread
import subprocess
import sys
import threading
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import extras
from tinygrad_mlp.train.dataset import shuffled

every_backend = pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
X, Y = tg.datasets.iris()


def new_model(**options):
    return tg.MLP([4, 6, 3], seed=0, **options)


def flat(model):
    return np.concatenate(list(model.state_dict().values()), axis=None)


def trained(x=X, y=Y, model=None, **options):
    model = model or new_model()
    tg.fit(model, x, y, **{"epochs": 2, "seed": 0} | options)
    return flat(model)


class Spy(tg.Module):
    """Notes the first column of each batch that it trains on."""

    def __init__(self):
        self.layer, self.batches = tg.Dense(1, 1, seed=0), []

    def forward(self, x):
        if self.training:
            self.batches.append(x[:, 0].tolist())
        return self.layer(x)


def test_each_epoch_takes_every_row_once_in_a_new_order():
    spy, x = Spy(), np.arange(10.0).reshape(10, 1)
    tg.fit(spy, x, x, tg.mse, epochs=2, batch_size=4, seed=0)
    assert [len(batch) for batch in spy.batches] == [4, 4, 2] * 2
    first, second = np.concatenate(spy.batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_shuffling_is_uniform():
    orders = shuffled(np.arange(4), seed=0, first_epoch=0, epochs=24_000)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert abs(counts - 1000).max() < 4 * np.sqrt(1000)


@every_backend
def test_an_epochs_loss_is_the_mean_over_its_rows(backend):
    model = new_model()
    history = tg.fit(
        model, X, Y, optimizer=tg.SGD(model.parameters(), 0), epochs=3, backend=backend
    )
    assert history.loss == pytest.approx([tg.softmax_cross_entropy(model(X), Y).item()] * 3)


def test_a_seed_reproduces_a_run_with_unseeded_dropout():
    def run(seed):
        model = tg.Sequential(tg.Dense(4, 6, seed=0), tg.Dropout(0.5), tg.Dense(6, 3, seed=1))
        return trained(model=model, seed=seed, shuffle=False)

    np.testing.assert_array_equal(run(3), run(3))
    assert not np.array_equal(run(3), run(4))


@every_backend
def test_two_fits_with_one_optimizer_are_one_run(backend):
    def run(*lengths):
        model = new_model(dropout=0.2)
        optimizer = tg.Adam(model.parameters(), tg.StepDecay(0.1, every=2))
        for k, epochs in enumerate(lengths):
            seed = None if k else 5
            tg.fit(model, X, Y, optimizer=optimizer, epochs=epochs, seed=seed, backend=backend)
        return flat(model)

    np.testing.assert_array_equal(run(5), run(1, 0, 4))


@every_backend
def test_data_as_people_hold_it(backend, tmp_path):
    x = np.round(X * 10)
    read_only = x.copy()
    read_only.flags.writeable = False
    np.save(tmp_path / "x.npy", x)
    frame = pd.DataFrame(x, index=range(150)[::-1]).astype({0: int, 1: "Int64"})
    expected = trained(x, backend=backend)
    for other in [
        x.tolist(),
        frame,
        x.astype(np.int16),
        x.astype(">f4"),
        np.asfortranarray(x),
        np.repeat(x, 2, axis=0)[::2],
        read_only,
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        tg.Tensor(x),
    ]:
        np.testing.assert_array_equal(trained(other, backend=backend), expected)
    for labels in [Y.tolist(), pd.Series(Y), Y.astype(float), Y[:, None], tg.one_hot(Y, 3)]:
        np.testing.assert_allclose(trained(x, labels, backend=backend), expected, rtol=1e-12)


@pytest.mark.parametrize(("hold", "copies"), [(np.float32, 0), (np.float64, 1), (pd.DataFrame, 1)])
def test_at_most_one_copy_of_the_data(hold, copies):
    rng = np.random.default_rng(0)
    x, y = hold(rng.normal(size=(20_000, 400))), rng.integers(2, size=20_000)
    model = tg.MLP([400, 2], dtype=np.float32)
    tracemalloc.start()
    tg.fit(model, x, y, epochs=1, batch_size=256, validation_fraction=0.3, backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (copies + 0.4) * x.size * 4


@every_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.append(Y[:-1], 3), "shuffle": False}, "Label 3 .* 0 to 2"),
        ({"y": Y + 0.5}, r"Label \d.5"),
        ({"y": Y.astype(str)}, "np.unique"),
        ({"y": Y[:-1]}, "150 rows and y has 149"),
        ({"x": np.where(np.arange(600).reshape(150, 4) == 402, np.nan, X)}, "row 100, column 2"),
        ({"x": X[:, :3]}, "4 features"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": [[1, 2], [3]], "y": [0, 1]}, "rectangular"),
        ({"validation_data": (X, Y + 1)}, "Label 3"),
        ({"validation_data": (X, Y), "validation_fraction": 0.1}, "not both"),
        ({"validation_fraction": 1.5}, "between 0 and 1"),
        ({"sample_weight": -np.ones(150)}, "negative"),
        ({"sample_weight": np.zeros(150)}, "zero"),
        ({"class_weight": {5: 1.0}}, "0 to 2"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": 1.5}, "epochs"),
        ({"metrics": {"val_loss": "mse"}}, "taken"),
        ({"monitor": "loss"}, "patience"),
        ({"metrics": ["f1"]}, "Unknown metric"),
        ({"patience": 2, "monitor": "val_loss"}, "not among"),
        ({"optimizer": tg.SGD(new_model().parameters(), 0.1)}, "this model's parameters"),
    ],
)
def test_bad_input_changes_nothing(options, message, backend):
    model = new_model()
    with pytest.raises(ValueError, match=message):
        trained(model=model, backend=backend, **options)
    np.testing.assert_array_equal(flat(model), flat(new_model()))


@every_backend
def test_divergence_names_the_epoch_and_leaves_finite_weights(backend):
    x = 8000 + np.arange(20.0).reshape(20, 1)
    w, b, epoch = 0.5, 0.0, 1
    with np.errstate(all="ignore"):
        while np.isfinite(np.mean((error := w * x + b - x) ** 2)):
            w, b, epoch = w - 2 * np.mean(error * x), b - 2 * np.mean(error), epoch + 1
    model = tg.Dense(1, 1, init=lambda rng, shape: np.full(shape, 0.5))
    with pytest.raises(
        tg.DivergenceError, match=f"epoch {epoch}:.*lower learning rate.*scaling"
    ) as e:
        tg.fit(model, x, x, tg.mse, tg.SGD(model.parameters(), 1.0), backend=backend)
    assert len(e.value.history.loss) == epoch - 1
    assert np.isfinite(flat(model)).all()


@every_backend
def test_weights_that_overflow_in_the_very_last_step_are_not_kept(backend):
    model = tg.Dense(1, 1, seed=0, dtype=np.float32)
    with pytest.raises(tg.DivergenceError, match="epoch 1: a weight"):
        tg.fit(model, [[1e18]], [0], tg.mse, tg.SGD(model.parameters(), 1e9), 1, backend=backend)
    assert np.isfinite(flat(model)).all()


@every_backend
def test_ctrl_c_leaves_the_state_of_a_whole_epoch(backend):
    def run(epochs):
        try:
            tg.fit(
                model, X, Y, optimizer=optimizer, epochs=epochs, batch_size=None, backend=backend
            )
        except KeyboardInterrupt:
            return optimizer.epoch

    model = new_model()
    optimizer = tg.SGD(model.parameters(), 0.01)
    run(1)
    threading.Timer(0.2, _thread.interrupt_main).start()
    reached, interrupted = run(10**9), flat(model)
    assert 1 <= reached < 10**9
    model = new_model()
    optimizer = tg.SGD(model.parameters(), 0.01)
    run(reached)
    np.testing.assert_array_equal(flat(model), interrupted)


def test_weights_count_as_repeated_rows_do():
    sgd = {"batch_size": None, "epochs": 5}
    repeats = np.arange(150) % 3
    repeated = trained(X.repeat(repeats, 0), Y.repeat(repeats), **sgd)
    np.testing.assert_allclose(trained(sample_weight=repeats, **sgd), repeated, rtol=1e-9)
    by_class = trained(X.repeat(Y + 1, 0), Y.repeat(Y + 1), **sgd)
    for labels in (Y, tg.one_hot(Y, 3)):
        weighted = trained(X, labels, class_weight={1: 2, 2: 3}, **sgd)
        np.testing.assert_allclose(weighted, by_class, rtol=1e-9)
    balanced = trained(X.repeat(Y + 1, 0), Y.repeat(Y + 1), class_weight="balanced", **sgd)
    np.testing.assert_allclose(balanced, trained(**sgd), rtol=1e-9)


def test_a_batch_of_one_does_not_cancel_its_weight():
    model = tg.Dense(1, 1, seed=0)
    optimizer = tg.SGD(model.parameters(), 0.002)
    tg.fit(model, [[0], [0]], [0, 1], tg.mse, optimizer, 1000, 1, seed=0, sample_weight=[1, 3])
    assert model.bias.item() == pytest.approx(0.75, abs=0.01)


def test_a_users_loss_can_be_weighted_if_it_gives_rows():
    targets, weights = tg.one_hot(Y, 3), 1 + Y
    own = trained(X, targets, loss=lambda out, y: (out - y) ** 2, sample_weight=weights)
    np.testing.assert_allclose(own, trained(X, targets, loss=tg.mse, sample_weight=weights))
    with pytest.raises(ValueError, match="a value for each row"):
        trained(X, targets, loss=lambda out, y: tg.mse(out, y), sample_weight=weights)


def test_validation_and_metrics_are_scored_without_dropout():
    model = new_model(dropout=0.5)

    def spread(outputs, y):
        return outputs.std()

    options = {"validation_data": (X[1::2], Y[1::2]), "metrics": ["accuracy", spread]}
    history = tg.fit(model, X[::2], Y[::2], epochs=4, **options)
    outputs = model.eval()(X[1::2]).numpy()
    assert {len(curve) for curve in history.curves.values()} == {4}
    assert history.val_loss[-1] == pytest.approx(tg.softmax_cross_entropy(outputs, Y[1::2]))
    assert history["val_spread"][-1] == pytest.approx(outputs.std())
    assert history["val_accuracy"][-1] == np.mean(outputs.argmax(axis=1) == Y[1::2])
    assert history["accuracy"][-1] == np.mean(model.predict(X[::2]) == Y[::2])


def test_regression_metrics_match_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    model = tg.MLP([2, 2], seed=0)
    history = tg.fit(model, X[:, :2], X[:, 2:], tg.mse, epochs=1, metrics=["r2", "mae"])
    pair = X[:, 2:], model.predict_raw(X[:, :2])
    assert history["r2"] == pytest.approx([metrics.r2_score(*pair)])
    assert history["mae"] == pytest.approx([metrics.mean_absolute_error(*pair)])


def test_held_out_rows_are_stratified_and_never_trained_on():
    spy, x = Spy(), np.arange(100.0).reshape(100, 1)
    tg.fit(spy, x, x[:, 0] >= 90, tg.sigmoid_cross_entropy, epochs=3, validation_fraction=0.2)
    seen = np.unique(np.concatenate(spy.batches))
    assert (len(seen), np.sum(seen >= 90)) == (80, 8)


def test_the_seed_chooses_the_held_out_rows_of_a_regression():
    def trained_on(seed):
        spy, x = Spy(), np.arange(20.0).reshape(20, 1)
        tg.fit(spy, x, x, tg.mse, epochs=1, validation_fraction=0.2, seed=seed)
        return spy.batches

    assert trained_on(0) == trained_on(0) != trained_on(1)


def test_a_weight_that_was_nan_from_the_start_is_named_as_the_cause():
    model = new_model()
    model[0].weight.data[0] = np.nan
    with pytest.raises(tg.DivergenceError, match="from the start"):
        trained(model=model)


@every_backend
def test_early_stopping_restores_the_best_weights(backend):
    model, wrong, seen = new_model(), (X, np.where(np.arange(150) % 2, Y, (Y + 1) % 3)), []
    history = tg.fit(
        model, X, Y, optimizer=tg.Adam(model.parameters(), 0.02), seed=0, backend=backend,
        validation_data=wrong, patience=4, callback=lambda history: seen.append(flat(model)),
    )  # fmt: skip
    assert history.stopped_early
    assert history.best_epoch == np.argmin(history.val_loss) == len(history.loss) - 5
    np.testing.assert_array_equal(flat(model), seen[history.best_epoch])


@pytest.mark.parametrize("monitor", ["accuracy", "-correct"])
def test_early_stopping_knows_when_higher_is_better(monitor):
    metrics = {"accuracy": "accuracy", "correct": lambda out, y: np.sum(out.argmax(1) == y)}
    history = tg.fit(new_model(), X, Y, seed=0, metrics=metrics, monitor=monitor, patience=30)
    assert history.best_epoch == np.argmax(history["accuracy"]) > 0


@every_backend
def test_a_callback_can_change_the_run_and_stop_it(backend):
    model, seen = new_model(), []

    def callback(history):
        seen.append(model[0].weight.numpy())
        if len(history.loss) == 2:
            model[0].requires_grad_(False)
        return len(history.loss) == 4

    history = tg.fit(model, X, Y, callback=callback, backend=backend)
    assert (len(history.loss), history.stopped_early) == (4, True)
    assert [np.array_equal(weight, seen[-1]) for weight in seen] == [False, True, True, True]


def test_a_model_left_in_eval_mode_trains_with_dropout_and_returns_to_it():
    model = new_model(dropout=0.5).eval()
    np.testing.assert_array_equal(trained(model=model), trained(model=new_model(dropout=0.5)))
    assert not model[1].training


def test_auto_compiles_only_what_repays_it_and_is_known_to_be_pure(monkeypatch):
    def backend(epochs, **options):
        options |= {"epochs": epochs, "callback": lambda history: True}
        return tg.fit(new_model(), X, Y, **options).backend

    assert [backend(1), backend(10), backend(100)] == ["eager", "numpy", "native"]
    assert backend(10_000, loss=partial(tg.softmax_cross_entropy, reduction="sum")) == "native"
    assert backend(10_000, loss=lambda out, y: tg.softmax_cross_entropy(out, y)) == "native"
    assert backend(10_000, loss=lambda out, y: print() or tg.mse(out, out * 0)) == "eager"
    monkeypatch.setattr(extras, "installed", lambda module: False)
    with pytest.raises(ImportError, match=r'pip install "\.\[fast\]"'):
        backend(1, backend="native")


def test_auto_compiles_sooner_for_a_costly_activation():
    x, y = np.ones((320, 8)), np.zeros((320, 16))

    def backend(activation):
        model = tg.MLP([8, 120, 16], activation, seed=0)
        optimizer = tg.SGD(model.parameters(), 1e-3)
        options = {"epochs": 5, "batch_size": 32, "callback": lambda history: True}
        return tg.fit(model, x, y, tg.mse, optimizer, **options).backend

    assert [backend("relu"), backend("gelu")] == ["numpy", "native"]


def test_auto_waits_to_compile_a_run_that_may_stop_early():
    backends = []
    options = {"patience": 2, "callback": lambda history: backends.append(history.backend)}
    model = new_model()
    optimizer = tg.SGD(model.parameters(), 1e-5)
    tg.fit(model, X, Y, optimizer=optimizer, epochs=200, batch_size=50, shuffle=False, **options)
    assert list(dict.fromkeys(backends)) == ["numpy", "native"]


def test_two_threads_can_fit_at_once():
    results = {}

    def run(key):
        results[key] = trained(epochs=200, batch_size=7, backend="native")

    threads = [threading.Thread(target=run, args=(key,)) for key in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    run("alone")
    np.testing.assert_array_equal([results["a"], results["b"]], [results["alone"]] * 2)


def test_a_bar_shows_only_when_asked_or_watched(capsys):
    trained()
    assert capsys.readouterr().err == ""
    trained(progress=True, epochs=9, callback=lambda history: len(history.loss) == 2)
    assert "epoch 2/9" in capsys.readouterr().err


def test_importing_loads_nothing_but_numpy():
    script = (
        "import sys, numpy.random; before = set(sys.modules); import tinygrad_mlp;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert set(loaded.split()) - {"numpy"} == {"tinygrad_mlp"}

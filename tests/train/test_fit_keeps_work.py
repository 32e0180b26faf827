"""However a run ends, the model holds the best of what was trained."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_mlp as tg

every_backend = pytest.mark.parametrize("backend", ["eager", "numpy", "native"])


def line():
    """w = 1. On x = 1 and y = 0, a step of SGD with mse multiplies w by 1 - 2 * lr."""
    return tg.Dense(1, 1, bias=False, init=lambda rng, shape: np.ones(shape))


def fit(model, lr, **options):
    optimizer = lr if isinstance(lr, tg.Optimizer) else tg.SGD(model.parameters(), lr)
    return tg.fit(model, [[1.0]], [0.0], tg.mse, optimizer, **options)


@every_backend
@pytest.mark.parametrize("error", [tg.DivergenceError, KeyboardInterrupt, OSError])
def test_patience_restores_the_best_weights_after_any_error(error, backend):
    def callback(history):
        if len(history.loss) == 4 and error is not tg.DivergenceError:
            raise error

    model, options = line(), {"validation_data": ([[1.0]], [0.0]), "callback": callback}
    with pytest.raises(error):
        fit(
            model,
            lambda epoch: 0.25 if epoch < 2 else 1e10,
            patience=99,
            backend=backend,
            **options,
        )
    assert model.weight.item() == 0.25


@every_backend
@pytest.mark.parametrize("rates", [[2] * 5, [0.25, 0.25, 2, 2, 2], [0.25] * 5])
def test_with_full_batches_the_restored_model_scores_what_the_history_says(rates, backend):
    model = line()
    optimizer = tg.SGD(model.parameters(), rates.__getitem__)
    history = fit(model, optimizer, epochs=5, patience=2, backend=backend)
    assert model.weight.item() ** 2 == history.loss[history.best_epoch] == min(history.loss)
    assert optimizer.epoch == history.best_epoch


def test_a_run_of_one_epoch_keeps_its_step():
    model = line()
    fit(model, 0.25, epochs=1, patience=3)
    assert model.weight.item() == 0.5


def test_a_renamed_accuracy_is_still_better_when_higher():
    options = {"metrics": {"hits": "accuracy"}, "monitor": "hits", "patience": 30, "seed": 0}
    history = tg.fit(tg.MLP([4, 6, 3], seed=0), *tg.datasets.iris(), **options)
    assert history.best_epoch == np.argmax(history["hits"]) > 0


@every_backend
@pytest.mark.parametrize("error", [MemoryError, ValueError])
def test_a_finished_epoch_is_kept_whatever_scoring_raises(error, backend):
    def metric(outputs, y):
        raise error

    model = line()
    with pytest.raises(error):
        fit(model, 0.25, metrics=[metric], backend=backend)
    assert model.weight.item() == 0.5


@every_backend
def test_weights_that_a_callback_set_survive_divergence(backend):
    def callback(history):
        model.weight.data = [[1e200]]

    model = line()
    with pytest.raises(tg.DivergenceError):
        fit(model, 0.25, callback=callback, backend=backend)
    assert model.weight.item() == 1e200


def test_a_refused_run_leaves_no_trace():
    model = tg.Sequential(tg.Dropout(0.5), tg.Dense(1, 2))
    optimizer, counter = tg.Adam(model.parameters()), model[0].counter.numpy()
    with pytest.raises(ValueError, match="have shape"):
        tg.fit(model, [[1.0]], [0.5], tg.mse, optimizer, seed=0)
    assert_array_equal(model[0].counter.numpy(), counter)
    assert (model[0].seeded, optimizer.shuffle_seed, model.predict([[1]]).size) == (False, None, 1)


@every_backend
def test_a_schedule_may_end_with_the_run(backend, tmp_path):
    rates = [0.25, 0.125]
    model, other = line(), line()
    optimizer, resumed = (tg.SGD(m.parameters(), lambda e: rates[e]) for m in (model, other))
    assert fit(model, optimizer, epochs=2, backend=backend).loss == [1, 0.25]
    assert (model.weight.item(), optimizer.epoch) == (0.375, 2)

    tg.save(model, tmp_path / "model", optimizer)
    tg.load(tmp_path / "model", other, resumed)
    with pytest.raises(IndexError):
        fit(other, resumed, epochs=1, backend=backend)
    rates.append(0.25)
    with pytest.raises(IndexError):
        fit(other, resumed, epochs=2, backend=backend)
    assert (other.weight.item(), resumed.epoch) == (0.1875, 3)


@every_backend
def test_a_schedule_may_end_with_your_own_loop(backend):
    model = line()
    optimizer = tg.SGD(model.parameters(), lambda epoch: [0.25, 0.125][epoch])
    step = tg.compile_step(model, tg.mse, optimizer, backend)
    for _ in range(2):
        step([[1.0]], [0.0])
        optimizer.epoch += 1
    with pytest.raises(IndexError):
        step([[1.0]], [0.0])
    assert model.weight.item() == 0.375


def test_ctrl_c_hands_over_the_history():
    def interrupt(history):
        if len(history.loss) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interrupted:
        tg.fit(tg.MLP([2, 2]), *tg.datasets.xor(), callback=interrupt)
    assert len(interrupted.value.history.loss) == 3

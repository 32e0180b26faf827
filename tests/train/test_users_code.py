"""Training code that stores things, counts things, and reaches for things outside itself."""

import copy
import gc
import subprocess
import sys
import threading
import tracemalloc
import types
from functools import partial

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.compiler import executable, trace

X, Y = tg.datasets.iris()


class Net(tg.Module):
    def __init__(self, hook):
        self.layer, self.hook = tg.Dense(4, 3, seed=0), hook
        self.mean, self.calls, self.kept = np.zeros(3), 0, []

    def forward(self, x):
        return self.hook(self, self.layer(x))


def test_no_tracer_is_left_in_a_model_that_keeps_its_activations():
    def keep(model, z):
        model.last, model.rows = z, len(z)
        model.kept.append(z)
        return z

    model = Net(keep)
    tg.fit(model, X, Y, epochs=1, backend="numpy")
    twin = copy.deepcopy(model)
    assert (twin.kept, hasattr(twin, "last")) == ([], False)


def test_a_running_mean_is_refused_and_survives():
    def centre(model, z):
        model.mean = 0.9 * model.mean + 0.1 * z.detach().mean(axis=0)
        return z - model.mean

    model = Net(centre)
    with pytest.raises(tg.TraceError, match='backend="eager"'):
        tg.fit(model, X, Y, epochs=1, backend="numpy")
    assert model.mean.tolist() == [0, 0, 0]
    tg.fit(model, X, Y, epochs=1)


def test_a_counter_is_refused_even_before_it_matters():
    def warm_up(model, z):
        model.calls += 1
        return z * (1.0 if model.calls > 10 else 0.1)

    with pytest.raises(tg.TraceError, match=r"Each run changes `model\.calls`"):
        tg.fit(Net(warm_up), X, Y, epochs=1, backend="numpy")


def test_a_series_the_keys_of_a_dict_and_a_module_are_watched():
    series, by_class = pd.Series([1.0, 2.0, 3.0]), {0: 5.0}
    config = types.ModuleType("config")
    config.scale = 1.0
    weighted = partial(tg.softmax_cross_entropy, reduction="sum")
    for loss, change in [
        (partial(weighted, class_weight=series), lambda: series.__setitem__(0, 0.0)),
        (partial(weighted, class_weight=by_class), lambda: by_class.update({1: by_class.pop(0)})),
        (lambda z, y: weighted(z, y) * config.scale, lambda: setattr(config, "scale", 2.0)),
    ]:
        model = tg.MLP([4, 3], seed=0)
        step = tg.compile_step(model, loss, tg.SGD(model.parameters(), 0), "numpy")
        before = step(X, Y)
        change()
        assert before != step(X, Y) == pytest.approx(loss(model(X), Y).item())


def test_class_weights_in_a_series_go_by_its_index():
    logits, labels = np.array([[0.0, 1.0], [2.0, 0.0]]), [0, 1]
    series = pd.Series([3.0, 1.0], index=[1, 0])
    loss = partial(tg.softmax_cross_entropy, logits, labels)
    assert loss(class_weight=series) == loss(class_weight=[1, 3])


layer = tg.Dense(1, 1, dtype=np.float32)  # it shares its name with an attribute of Net


@pytest.mark.parametrize("backend", ["eager", "numpy"])
def test_the_data_takes_the_models_dtype_and_no_other(backend):
    model, x = Net(lambda model, z: z), X + 1e8
    optimizer = tg.SGD(model.parameters(), 0)
    assert (
        tg.fit(model, x, model.predict_raw(x), tg.mse, optimizer, 1, backend=backend).loss[0] < 1e-9
    )


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_an_array_that_the_loss_mentions_is_not_copied(backend):
    data = np.zeros(2_000_000)
    tracemalloc.start()
    tg.fit(tg.MLP([4, 4]), X, X, lambda z, y: tg.mse(z, y) / len(data), epochs=2, backend=backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 4


def test_a_weight_that_was_scaled_as_a_tensor_is_refused():
    model = Net(lambda model, z: z * model.gain)
    model.gain = 0.01 * tg.Tensor(np.ones(3), requires_grad=True)
    with pytest.raises(ValueError, match=r"test_users_code.py.*cannot be trained"):
        tg.fit(model, X, Y)


def test_a_model_can_be_used_while_it_is_traced(monkeypatch):
    model, note, seen = tg.MLP([4, 13, 3], seed=0), trace.Tracing.note, []  # in no cache

    def noting_and_predicting(*args):
        thread = threading.Thread(target=lambda: seen.append(model.predict(X[:1])))
        thread.start()
        thread.join()
        seen.append(None)
        return note(*args)

    monkeypatch.setattr(trace.Tracing, "note", noting_and_predicting)
    tg.fit(model, X, Y, epochs=1, backend="numpy")
    assert len(seen) == 2 * sum(entry is None for entry in seen) > 0


def test_an_interrupt_between_numpy_calls_leaves_the_last_whole_step():
    model = tg.MLP([4, 5, 3], seed=0)
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()), "numpy")
    step(X, Y)
    before = model.state_dict()

    def interrupt_at_the_end(frame, event, argument):
        if event == "return":
            raise KeyboardInterrupt
        return interrupt_at_the_end

    earlier = sys.gettrace()
    sys.settrace(
        lambda f, *_: interrupt_at_the_end if "<compiled" in f.f_code.co_filename else None
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            step(X, Y)
    finally:
        sys.settrace(earlier)
    np.testing.assert_equal(model.state_dict(), before)


def test_auto_does_not_compile_what_a_callback_keeps_changing():
    model, backends = tg.MLP([4, 8, 3], dropout=0.5), []

    def anneal(history):
        backends.append(history.backend)
        model[1].p *= 0.99
        return len(backends) == 6

    tg.fit(model, X, Y, epochs=200, callback=anneal)
    assert backends[2:] == ["eager"] * 4


def test_the_cache_keeps_nothing_the_size_of_a_batch():
    x = np.ones((20_000, 4))
    executable._compile.cache_clear()
    tracemalloc.start()
    tg.fit(
        tg.MLP([4, 50, 4], dropout=0.1), x, x, tg.mse, epochs=1, batch_size=None, backend="numpy"
    )
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < x.nbytes


def test_a_thread_can_train_after_the_main_thread_has_ended():
    script = """
import threading, numpy as np, tinygrad_mlp as tg
from tinygrad_mlp.compiler.native import backend
target = backend.host()._replace(cores=2)
backend.host = lambda: target
def train():
    threading.main_thread().join()
    x = np.ones((256, 128))
    options = {"epochs": 2, "batch_size": 128, "backend": "native"}
    print(tg.fit(tg.MLP([128, 128]), x, x, tg.mse, **options).backend)
threading.Thread(target=train).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "native\n"

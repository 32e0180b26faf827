"""Another thread may look at a model while it trains."""

import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import tinygrad_mlp as tg

X, Y = tg.datasets.moons(256)
READS = {
    "data": lambda model: [weight.data.sum() for weight in model.parameters()],
    "state_dict": lambda model: model.state_dict(),
    "predict": lambda model: model.predict(X[:4]),
}


@contextmanager
def reader(read, model):
    done, errors = threading.Event(), []

    def keep_reading():
        try:
            while not done.wait(1e-4):
                read(model)
        except Exception as error:
            errors.append(error)

    thread, interval = threading.Thread(target=keep_reading), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors


def by_fit(model, backend):
    tg.fit(model, X, Y, epochs=400 if backend == "native" else 12, seed=0, backend=backend)


def by_steps(model, backend):
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()), backend)
    for _ in range(100):
        step(X, Y)


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
@pytest.mark.parametrize("train", [by_fit, by_steps])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_reader_changes_nothing(read, train, backend):
    alone, watched = (tg.MLP([2, 32, 32, 2], dropout=0.1, seed=0) for _ in range(2))
    train(alone, backend)
    with reader(read, watched):
        train(watched, backend)
    for name, weight in alone.state_dict().items():
        np.testing.assert_array_equal(watched.state_dict()[name], weight)

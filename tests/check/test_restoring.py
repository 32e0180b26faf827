"""Whatever the user's functions change during a check is put back, however the check ends."""

import itertools
import logging
import pickle
import random
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg

X, W = np.random.default_rng(0).normal(size=(2, 3, 3))
GLOBALS = {"mean": np.zeros(3)}


@dataclass(slots=True)
class Slotted:
    mean: object = 0.0


def in_a_dict():
    state = {"mean": np.zeros(3), "old": 1}

    def note(h):
        state.pop("old", None)
        state.update(mean=0.9 * state["mean"] + 0.1 * h.mean(0), last=h)

    return note, lambda: state


def in_attributes():
    plain, slotted = SimpleNamespace(mean=0.0), Slotted()

    def note(h):
        plain.mean = plain.last = slotted.mean = 0.9 * plain.mean + 0.1 * h.mean(0)

    return note, lambda: (plain, slotted)


def in_a_class():
    class Base:
        calls = 0

        @classmethod
        def count(cls):
            Base.calls += 1

    class Layer(Base):
        def __call__(self, h):
            self.count()
            self.cache = h

    layer = Layer()
    return layer, lambda: (Base.calls, vars(layer))


def in_globals():
    def note(h):
        global LAST
        LAST = GLOBALS["mean"] = h.mean(0)

    return note, lambda: (GLOBALS, "LAST" in globals())


def in_a_module():
    module = ModuleType("students_net")
    exec("def note(h):\n    global mean\n    mean = mean + h\nmean = 0", vars(module))
    return lambda h: module.note(h), lambda: module.mean


def in_a_closure():
    mean = 0.0

    def note(h):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * h.mean()

    return note, lambda: mean


def in_containers():
    history, recent, seen = [1], deque([2], maxlen=2), {3}
    append = history.append

    def note(h, cache=[]):  # noqa: B006
        append(h), recent.append(h), seen.add(len(cache)), cache.append(h)

    return note, lambda: (history, recent, seen, note.__defaults__)


def in_place():
    mean = np.zeros(3)

    def note(h):
        mean[:] = 0.9 * mean + 0.1 * (h.numpy() if isinstance(h, tg.Tensor) else h).mean(0)

    return note, lambda: mean


def in_streams():
    streams = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def note(h):
        for stream in (*streams, np.random, random):
            stream.random()

    return note, lambda: (streams, np.random.get_state(), random.getstate())


def in_a_model():
    model = tg.MLP([3, 4, 2], dropout=0.5, seed=0)

    def note(h):
        model(X).sum().backward()
        model[0].weight.data += 1

    return note, lambda: model


PLACES = [in_a_dict, in_attributes, in_a_class, in_globals, in_a_module, in_a_closure]
PLACES += [in_containers, in_place, in_streams, in_a_model]


def slope(w):
    return X.T @ np.cos(X @ w)


CHECKS = {
    "verify": lambda loss: tg.verify(loss, slope, W),
    "verify_update": lambda loss: tg.verify_update(loss, lambda w: w - 0.1 * slope(w), W),
    "gradcheck": lambda loss: tg.gradcheck(loss, W),
}


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("place", PLACES)
def test_state_is_as_it_was(place, check, error):
    (note, look), calls = place(), itertools.count()

    def loss(w):
        note(X @ w)
        if error and next(calls) >= 7:
            raise error
        return np.sum(np.sin(X @ w))

    before = pickle.dumps(look())
    with pytest.raises(error) if error else nullcontext():
        assert CHECKS[check](loss)
    assert pickle.dumps(look()) == before


def test_objects_among_the_arguments():
    mean = np.zeros(3)
    state, frame = SimpleNamespace(mean=mean), pd.DataFrame({"scale": [1.0]})

    def loss(w, state, frame):
        state.mean = 0.9 * state.mean + 0.1 * (X @ w).mean(0)
        frame["scale"] *= 2
        return np.sum(np.sin(X @ w))

    report = tg.verify(loss, lambda w, *_: slope(w), W, state, frame)
    assert (report.ok, report.method) == (True, "autodiff")
    assert state.mean is mean and frame["scale"][0] == 1


def test_a_refused_gradcheck_leaves_dropout_where_it_was_in_its_stream():
    model, twin = (tg.MLP([3, 8, 2], dropout=0.5, seed=0) for _ in range(2))
    with pytest.raises(ValueError, match="random"):
        tg.gradcheck(model, X)
    np.testing.assert_array_equal(model(X).numpy(), twin(X).numpy())


def test_gradcheck_leaves_a_running_mean_in_its_buffer():
    class Centred(tg.Dense):
        def forward(self, x):
            h = super().forward(x)
            self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
            return h - h.mean(0)

    model = Centred(3, 3, seed=0)
    model.mean = buffer = tg.Buffer(np.ones(3))
    assert tg.gradcheck(model, X)
    assert model.mean is buffer and buffer.tolist() == [1, 1, 1]


def test_other_libraries_objects_are_left_alone(tmp_path):
    handler = logging.FileHandler(tmp_path / "log", delay=True)

    def loss(w):
        handler.emit(logging.makeLogRecord({"msg": "called"}))
        return np.sum(np.sin(X @ w))

    assert tg.verify(loss, slope, W)
    assert handler.stream is not None  # which it opened during the check, and must get to close
    handler.close()

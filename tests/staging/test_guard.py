"""However a setting is held and changed, compiled code follows it; or else it is not compiled."""

import argparse
import collections
import dataclasses
import enum
import functools
import itertools
import logging
import os
import pathlib
import random
import time
import types
import typing

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tg

X, Y = tg.datasets.iris()
X, Y = X[::10], Y[::10]
HOLDERS = {}


def holder(make):
    """`make()` gives a function that reads a number, and one that changes it."""
    return HOLDERS.setdefault(make.__name__, make)


def attribute_of(thing):
    thing.scale = 1.5
    return lambda: thing.scale, functools.partial(setattr, thing, "scale")


def entry_of(container, key):
    container[key] = 1.5
    return lambda: container[key], functools.partial(container.__setitem__, key)


@dataclasses.dataclass
class Config:
    scale: float = 1.5
    log: object = dataclasses.field(default_factory=itertools.count)  # which nothing reads


class Slotted:
    __slots__ = ("scale",)


class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


HOLDERS |= {
    "dataclass": lambda: attribute_of(Config()),
    "slots": lambda: attribute_of(Slotted()),
    "argparse": lambda: attribute_of(argparse.Namespace()),
    "namespace": lambda: attribute_of(types.SimpleNamespace()),
    "module": lambda: attribute_of(types.ModuleType("settings")),
    "class": lambda: attribute_of(type("Settings", (), {})),
    "function": lambda: attribute_of(lambda: None),
    "dict with attributes": lambda: attribute_of(Attributes()),
    "layer": lambda: attribute_of(tg.Dense(1, 1)),
    "dict": lambda: entry_of({"folder": pathlib.Path("runs")}, "scale"),
    "defaultdict": lambda: entry_of(collections.defaultdict(float), 3),
    "user dict": lambda: entry_of(collections.UserDict(), "scale"),
    "list": lambda: entry_of([0, 0], 1),
    "deque": lambda: entry_of(collections.deque([0]), 0),
    "array": lambda: entry_of(np.zeros(3), 2),
    "strided array": lambda: entry_of(np.zeros((4, 4))[::2, 1], 1),
    "large array": lambda: entry_of(np.zeros(300_000), -1),
    "series": lambda: entry_of(pd.Series({"scale": 0.0}), "scale"),
}
SCALE = 1.5


@holder
def global_variable():
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


@holder
def closure():
    scale = 1.5

    def change(value):
        nonlocal scale
        scale = value

    return lambda: sum(scale for _ in range(1)), change


@holder
def default_argument():
    def read(scale=1.5):
        return scale

    return read, lambda value: setattr(read, "__defaults__", (value,))


@holder
def keyword_of_a_partial():
    read = functools.partial(lambda scale: scale, scale=1.5)
    return read, lambda value: read.keywords.update(scale=value)


@holder
def property_of_a_base_class():
    class Base:
        @property
        def scale(self):
            return self._half * 2

    thing = type("Derived", (Base,), {"_half": 0.75})()
    return lambda: thing.scale, lambda value: setattr(thing, "_half", value / 2)


@holder
def class_attribute_hidden_by_a_subclass():
    base = type("Base", (), {"scale": 1.5})
    thing = type("Derived", (base,), {})()
    return lambda: thing.scale, functools.partial(setattr, type(thing), "scale")


@holder
def replaced_method():
    thing = type("Thing", (), {"scale": lambda self: 1.5})()
    return lambda: thing.scale(), lambda v: setattr(type(thing), "scale", lambda self: v)


@holder
def replaced_class():
    thing = type("One", (), {"scale": 1.5})()
    return lambda: thing.scale, lambda v: setattr(thing, "__class__", type("Two", (), {"scale": v}))


@holder
def name_made_up_on_the_spot():
    thing, k = types.SimpleNamespace(scale1=1.5), 1
    return lambda: getattr(thing, f"scale{k}"), functools.partial(setattr, thing, "scale1")


@holder
def attribute_that_may_be_absent():
    thing = Slotted()
    return lambda: getattr(thing, "scale", 1.5), functools.partial(setattr, thing, "scale")


@holder
def enum_member():
    thing = types.SimpleNamespace(level=enum.Enum("Level", {"A": 1.5}).A)
    return lambda: thing.level.value, lambda v: setattr(thing, "level", enum.Enum("L", {"A": v}).A)


@holder
def member_of_a_set():
    values = {1.5}
    return lambda: max(values), lambda value: values.clear() or values.add(value)


@holder
def tensor():
    scale = tg.Tensor(1.5)
    return lambda: scale, functools.partial(setattr, scale, "data")


def plain(read):
    return lambda z, y: read() * tg.softmax_cross_entropy(z, y)


def wrapped(read):
    return functools.wraps(tg.softmax_cross_entropy)(plain(read))


class Named(typing.NamedTuple):
    read: object

    def __call__(self, z, y):
        return self.read() * tg.softmax_cross_entropy(z, y)


class AsModule(tg.Module):
    def __init__(self, read):
        self.read, self.rng = read, np.random.default_rng()

    def forward(self, z, y):
        return self.read() * tg.softmax_cross_entropy(z, y)


def in_an_op(read):
    scaled = tg.define_op("scaled", lambda x: x * read(), lambda grad, out, x: grad * read())
    return lambda z, y: scaled(tg.softmax_cross_entropy(z, y))


LOSSES = [plain, wrapped, Named, AsModule, lambda read: AsModule(read).forward, in_an_op]


def assert_follows(name, as_loss, values, backend="numpy"):
    read, change = HOLDERS[name]()
    model = tg.MLP([4, 3], seed=0)
    loss = as_loss(read)
    step = tg.compile_step(model, loss, tg.SGD(model.parameters(), 0), backend)
    for value in [None, *values]:
        if value is not None:
            change(value)
        expected = loss(model(X), Y).item()
        assert step(X, Y) == pytest.approx(expected, rel=1e-12)
        assert step.backend == backend


@pytest.mark.parametrize("name", HOLDERS)
def test_a_setting_is_followed_however_it_is_held(name):
    assert_follows(name, plain, [2.5, 0.25])


@given(
    st.sampled_from(list(HOLDERS)),
    st.sampled_from(LOSSES),
    st.lists(st.sampled_from([None, 0.0, 1.0, 1.5, -2.0, 3, 1e-3]), max_size=4),
)
def test_any_holder_in_any_loss_follows_any_changes(name, as_loss, values):
    assert_follows(name, as_loss, values)


GENERATOR, COUNTER, LOG = np.random.default_rng(0), itertools.count(1), logging.getLogger("net")
HERE = pathlib.Path()


def importing():
    import math

    return math.pi


UNKNOWN = {
    "GENERATOR": lambda: GENERATOR.random(),
    "np.random.rand": lambda: np.random.rand(),
    "random.random": lambda: random.random(),
    "COUNTER": lambda: next(COUNTER),
    "time.time": lambda: time.time() * 0 + 1,
    "os.getpid": lambda: os.getpid(),
    "open": lambda: open is None or 1.0,
    "Path.exists": lambda: HERE.exists(),
    "import": importing,
    "functools.cache": lambda: functools.cache(float)(),
    "tg.datasets.moons": lambda: tg.datasets.moons()[0][0, 0],
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_inspected_runs_eagerly_or_is_refused_by_its_line(name):
    loss = plain(UNKNOWN[name])
    history = tg.fit(tg.MLP([4, 3]), X, Y, loss, epochs=200, batch_size=4)
    assert history.backend == "eager"
    assert f"`{name}`" in history.reason and "test_guard.py, line" in history.reason
    with pytest.raises(tg.TraceError, match=r"(?s)test_guard.py, line.*assume_pure"):
        tg.fit(tg.MLP([4, 3]), X, Y, loss, epochs=1, backend="numpy")
    with pytest.raises(tg.TraceError, match="assume_pure"):
        tg.jit(lambda x: x * UNKNOWN[name]())(X)


def test_what_is_vouched_for_is_compiled_and_still_watched():
    settings, calls = types.SimpleNamespace(scale=2.0), []

    @tg.assume_pure
    def read():
        calls.append(os.getpid())
        return settings.scale

    scaled = tg.jit(lambda x: x * read())
    assert [scaled(np.ones(())) for _ in range(50)] == [2] * 50 and len(calls) < 6
    settings.scale = 3.0
    assert scaled(np.ones(())) == 3


class Chatty(tg.Module):
    def __init__(self, hook):
        self.layer, self.hook, self.seen = tg.Dense(4, 3, seed=0), hook, []

    def forward(self, x):
        z = self.layer(x)
        self.hook(self, z)
        return z


@pytest.mark.parametrize(
    "hook",
    [
        lambda model, z: print("step"),
        lambda model, z: LOG.info("step"),
        lambda model, z: model.seen.append(z),
        lambda model, z: setattr(model, "last", z),
    ],
)
def test_side_effects_keep_auto_eager_and_happen_once_a_step(hook, capsys, caplog):
    model = Chatty(hook)
    with caplog.at_level("INFO"):
        history = tg.fit(model, X, Y, epochs=100, batch_size=5, seed=0)
    assert history.backend == "eager" and "test_guard.py" in history.reason
    effects = capsys.readouterr().out.count("step") + len(caplog.records) + len(model.seen)
    assert effects == 300 or model.last.numpy().shape == (5, 3)
    assert tg.fit(Chatty(hook), X, Y, epochs=1, backend="numpy").backend == "numpy"


def test_an_array_that_a_step_changes_is_changed_once_a_step():
    for size in (2, 300_000):
        counts = np.zeros(size)
        history = tg.fit(Chatty(lambda *_, n=counts: n.__iadd__(1)), X, Y, epochs=50, batch_size=5)
        assert (history.backend, counts[0], counts.flags.writeable) == ("eager", 150, True)


def test_what_only_other_methods_use_costs_nothing():
    class Net(tg.Module):
        def __init__(self):
            self.rng, self.log = np.random.default_rng(0), LOG
            self.layers = [tg.Dense(4, 3, seed=self.rng)]

        def forward(self, x):
            for layer in self.layers:
                x = layer(x) if isinstance(layer, Net | tg.Dense) else x
            return np.log(np.exp(x))

        def report(self):
            print(self.rng.random(), time.time())

    history = tg.fit(Net(), X, Y, epochs=500, batch_size=5)
    assert (history.backend, history.reason) == ("native", None)


def test_a_model_that_builds_itself_on_its_first_call_is_compiled_afterwards():
    class Lazy(tg.Module):
        def __init__(self):
            self.layer, self.centre = tg.Dense(4, 3, seed=0), None

        def forward(self, x):
            if self.centre is None:
                self.centre = x.mean(axis=0)
            return self.layer(x - self.centre)

    runs = [tg.fit(Lazy(), X, Y, epochs=500, batch_size=5, seed=0, backend=b) for b in BOTH]
    assert runs[0].backend == "native"
    np.testing.assert_allclose(runs[0].loss, runs[1].loss, rtol=1e-9)


BOTH = ("auto", "eager")


def test_a_penalty_on_all_parameters_sees_a_weight_that_is_added_later():
    model = Chatty(lambda model, z: None)

    def loss(z, y):
        return tg.softmax_cross_entropy(z, y) + sum((w**2).sum() for w in model.parameters())

    step = tg.compile_step(model, loss, tg.SGD(model.parameters(), 0), "numpy")
    before = step(X, Y)
    model.seen.append(tg.Tensor(2.0, requires_grad=True))
    assert step(X, Y) == pytest.approx(before + 4)
    model.other = tg.Tensor(3.0, requires_grad=True)
    assert step(X, Y) == pytest.approx(before + 13)


def test_a_loss_that_reads_the_epoch_sees_each_one():
    def run(backend):
        model = tg.MLP([4, 3], seed=0)
        optimizer = tg.SGD(model.parameters(), 0.01)
        loss = plain(lambda: 1 / (2 + optimizer.epoch))
        return tg.fit(model, X, Y, loss, optimizer, 12, 1, seed=0, backend=backend).loss

    for backend in ("auto", "numpy"):
        np.testing.assert_allclose(run(backend), run("eager"), rtol=1e-10)


def test_the_progress_bar_says_why_a_run_is_eager(capsys):
    tg.fit(tg.MLP([4, 3]), X, Y, plain(UNKNOWN["GENERATOR"]), epochs=50, progress=True)
    assert "Running on 'eager'. `GENERATOR` is a Generator" in capsys.readouterr().err

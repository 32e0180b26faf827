"""Graphs are freed at once, and cost what they hold. benchmarks/scaling.py measures the times."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def traced_bytes(run):
    """The memory that `run` leaves behind, and the most that it holds at once."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def chain(x, length):
    for _ in range(length):
        x = x + 1
    return x


class ElementCounter(Interpreter):
    """Counts the rules applied and the array elements made: a measure of work without a clock."""

    work = 0

    def forward(self, op, values, settings):
        return self._counted(super().forward(op, values, settings))

    def backward(self, *args):
        return self._counted(super().backward(*args))

    def _counted(self, result):
        self.work += getattr(result, "size", 1)
        return result


def work_of(run, size):
    counter = ElementCounter()
    with setting(interpreter, counter):
        run(size)
    return counter.work


def test_depth_is_limited_by_memory_alone():
    limit, x = sys.getrecursionlimit(), leaf(0.0)
    y = chain(x, 100_000)
    y.backward()
    assert (y.item(), x.grad) == (100_000, 1)
    start = weakref.ref(x)
    del x, y
    assert start() is None
    assert sys.getrecursionlimit() == limit


def test_a_deep_graph_has_a_second_derivative():
    assert tg.grad(tg.grad(lambda x: chain(x, 5000) ** 2))(0.0) == 2


@pytest.mark.parametrize(
    "use", [lambda fn, x: fn(x).backward(), lambda fn, x: tg.hessian(fn)(x).sum().backward()]
)
def test_a_graph_is_freed_without_the_cycle_collector(use):
    x, arrays = leaf([1.0, 2.0]), []

    def fn(x):
        y = np.exp(np.tanh(x))
        arrays.append(weakref.ref(y.value))
        return y[0] * y.sum()

    use(fn, x)
    assert [array() for array in arrays] == [None]


def test_memory_is_linear_in_the_number_of_nodes():
    small, medium, large = (
        traced_bytes(lambda n=n: chain(leaf(0.0), n).backward())[1] for n in (3000, 6000, 9000)
    )
    assert large - medium == pytest.approx(medium - small, rel=0.05)


@pytest.mark.parametrize("kind", ["weight", "edited weight", "edited frozen weight", "ndarray"])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w.reshape(100, -1)])
def test_a_weight_used_many_times_is_not_copied_each_time(view, kind):
    w = np.eye(100) if kind == "ndarray" else tg.Tensor(np.eye(100), "frozen" not in kind)
    if "edited" in kind:
        w.data[0, 0] = 2

    def recur():
        h = leaf(np.ones(100))
        for _ in range(200):
            h = h @ view(w)
        h.sum().backward()

    assert traced_bytes(recur)[1] < 20 * np.eye(100).nbytes


def _row_loop(x):
    return sum((row * row).sum() for row in x)


def _running_totals(x):
    totals = [x[0]]
    for row in x[1:]:
        totals.append(totals[-1] + row)
    return totals


LOOPS = {
    "rows": lambda n: _row_loop(leaf(np.ones((n, 4)))).backward(),
    "rows, twice": lambda n: tg.grad(lambda x: tg.grad(_row_loop)(x).sum())(np.ones((n, 4))),
    "stacked rows": lambda n: np.stack(list(leaf(np.ones((n, 4))))).sum().backward(),
    "many outputs": lambda n: tg.jvp(_running_totals, [np.ones(n)], [np.ones(n)]),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_over_rows_is_not_quadratic(loop):
    assert work_of(loop, 400) < 4.2 * work_of(loop, 100)


def test_memory_is_flat_over_training_steps():
    model = tg.MLP([4, 8, 3], dropout=0.1, seed=0)
    optimizer = tg.Adam(model.parameters())
    rng = np.random.default_rng(0)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            tg.softmax_cross_entropy(model(rng.normal(size=(40, 4))), np.zeros(40)).backward()
            optimizer.step()

    train(300)  # fills the interpreter's free lists
    few, many = (traced_bytes(lambda n=n: train(n))[0] for n in (100, 600))
    assert many - few < 500 * 16  # less than the smallest object for each extra step


def test_the_gradient_of_a_bias_over_a_long_batch_is_accurate_and_keeps_no_memory():
    bias = tg.Tensor(np.zeros(1, np.float32), requires_grad=True)
    tracemalloc.start()
    (np.zeros((10**6, 1), np.float32) + bias).mean().backward()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000
    assert bias.grad[0] == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize(("dtype", "uses", "within"), [("f4", 30_000, 1e-5), ("f2", 4096, 2e-2)])
def test_the_shares_of_a_weight_that_is_used_very_often_add_up_accurately(dtype, uses, within):
    w, tenth = tg.Tensor(1.0, requires_grad=True, dtype=dtype), np.dtype(dtype).type(0.1)
    np.stack([w * tenth for _ in range(uses)]).backward(np.ones(uses))
    assert float(w.grad) == pytest.approx(uses * float(tenth), rel=within)

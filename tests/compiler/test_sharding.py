"""Batches cut into shards, and tasks dealt out to workers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_targets import RUNNABLE, forget_compiled_programs

import tinygrad_mlp as tg
from tinygrad_mlp.compiler import executable
from tinygrad_mlp.compiler.native import assembly, backend, planning, rounds
from tinygrad_mlp.compiler.native.trials import Trials
from tinygrad_mlp.compiler.trace import trace

RAMP = np.arange(13.0)[:, None]
# Functions of a batch `x` of 13 rows by 6, and of weights `w`, 6 by 6.
ROWS_APART = {
    "a gradient": lambda x, w: x.T @ np.tanh(x @ w),
    "extremes": lambda x, w: (x @ w).max(0) - (x * w[0]).min(),
    "a count": lambda x, w: np.count_nonzero(x > w[1]) + (x > 9).any() + (x < 9).all(),
    "a constant for each row": lambda x, w: (x * RAMP).sum(0) + RAMP.T @ x,
    "rows that come to lie in columns": lambda x, w: (w @ x.T * RAMP.T).sum(1),
    "three axes": lambda x, w: (x.reshape(13, 2, 3) * w[:2, :3]).max(1).sum(0),
    "a total that goes back to the rows": lambda x, w: np.square(x @ w - (x @ w).mean(0)).sum(0),
    "a total beside the rows' own": lambda x, w: (x / np.abs(x).sum(1, keepdims=True)).sum() * w,
    "steps in time": lambda x, w: tg.grad(lambda x: (x[:, 1] * x[:, 4]).sum())(x * w[0]).sum(0),
    "joined and totalled": lambda x, w: np.concatenate([x, x @ w], 1).cumsum(1).sum(0),
    "a matrix for each row": lambda x, w: ((m := x.reshape(13, 2, 3)) @ np.tanh(m.mT)).max(0),
    "a lookup for each row": lambda x, w: tg.grad(lambda w: (w[x.argmin(1)] * x).sum())(w) @ w[1],
    "a vector for each row": lambda x, w: (x @ w[0]) @ x,
}
ROWS_TOGETHER = {
    "every row with every other": lambda x, w: (np.tanh(x @ w) @ np.tanh(x).T).sum(),
    "neighbouring rows": lambda x, w: ((x @ w)[1:] * x[:-1]).sum(0) + x.sum(),
    "reversed rows": lambda x, w: (np.tanh(x)[::-1] * x).sum(),
    "rows run together": lambda x, w: (np.tanh(x).reshape(6, 13) @ x).sum(),
    "a running total": lambda x, w: (x @ w).cumsum(0).sum(0),
    "rows joined to rows": lambda x, w: (np.concatenate([x, x @ w]) ** 2).sum(0),
    "a result for each row": lambda x, w: x @ w - x.sum(0),
}


@pytest.fixture(autouse=True)
def nothing_compiled_is_kept():
    forget_compiled_programs()
    yield
    forget_compiled_programs()


@pytest.fixture
def shards(monkeypatch):
    """The shards of all that gets compiled."""
    seen, plan = set(), planning.Planner.plan

    def noting_shards(self, program, *args):
        seen.update(step.shard for step in program.steps if step.shard is not None)
        return plan(self, program, *args)

    monkeypatch.setattr(planning.Planner, "plan", noting_shards)
    return seen


@pytest.mark.parametrize("count", [2, 3, 6])
@pytest.mark.parametrize("name", [*ROWS_APART, *ROWS_TOGETHER])
def test_shards_give_numpys_result(name, count, shards, monkeypatch):
    monkeypatch.setattr(planning, "_shard_count", lambda *_: count)
    fn, rng = (ROWS_APART | ROWS_TOGETHER)[name], np.random.default_rng(0)
    x, w = rng.normal(size=(13, 6)), rng.normal(size=(6, 6))
    program = trace(lambda w, x: [w, fn(x, w)], [np.ones_like(w), np.ones_like(x)])
    compiled = executable.Executable(executable.compile_programs([program], 1, "native"))
    assert len(shards) == (count if name in ROWS_APART else 0)
    (place,), run, (result,) = compiled.routines[0]
    for x[-1, 0] in (1.5, np.nan):
        compiled.state[0][...], place[...] = w, x
        assert not run()
        np.testing.assert_allclose(result, fn(x, w), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("rows", "count", "is_even"), [(8, 2, True), (16, 8, True), (8, 3, False)])
def test_rows_that_run_together_are_cut_only_into_equal_parts(
    rows, count, is_even, shards, monkeypatch
):
    def fn(w, x):
        return [w, (np.tanh(x @ w) * x[:, :1]).max(1).sum(0)]

    monkeypatch.setattr(planning, "_shard_count", lambda *_: count)
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(6, 6)), rng.normal(size=(rows, 5, 6))
    compiled = executable.Executable(executable.compile_programs([trace(fn, [w, x])], 1, "native"))
    (place,), run, (result,) = compiled.routines[0]
    compiled.state[0][...], place[...] = w, x
    assert not run()
    assert len(shards) == count * is_even
    np.testing.assert_allclose(result, fn(w, x)[1], rtol=1e-12)


def trained(sizes, batch, options, backend="native"):
    activation, optimizer, dropout, loss = options
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3 * batch + 5, sizes[0])), rng.integers(sizes[-1], size=3 * batch + 5)
    y = y if loss is tg.softmax_cross_entropy else tg.one_hot(y, sizes[-1])
    model = tg.Sequential(
        tg.MLP(sizes, activation, seed=0, dropout=dropout), tg.LayerNorm(sizes[-1])
    )
    history = tg.fit(
        *(model, x, y, loss, optimizer(model.parameters())),
        epochs=2,
        batch_size=batch,
        seed=0,
        backend=backend,
        sample_weight=rng.uniform(size=len(x)),
    )
    return np.concatenate([history.loss, *(weight.data.ravel() for weight in model.parameters())])


training_options = st.tuples(
    st.sampled_from(["tanh", "relu", "gelu"]),
    st.sampled_from([tg.Adam, lambda weights: tg.SGD(weights, 0.01, 0.9, clip_norm=1)]),
    st.sampled_from([0, 0.2]),
    st.sampled_from([tg.softmax_cross_entropy, tg.mse]),
)


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from([3, 8, 17]), min_size=3, max_size=4),
    st.sampled_from([8, 17, 34]),
    training_options,
    st.sampled_from([1, 2, 4]),
)
def test_the_workers_of_a_round_can_go_in_any_order(sizes, batch, options, count):
    run = assembly.Assembly._run

    def one_by_one(order):
        def in_order(self, dealt, shared):
            dealt.calls = {order * worker: calls for worker, calls in dealt.calls.items()}
            run(self, dealt, shared=False)

        forget_compiled_programs()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "host", lambda: RUNNABLE[0]._replace(cores=3))
            patch.setattr(planning, "_shard_count", lambda *_: count)
            patch.setattr(assembly, "_WORTH_A_TEAM", 0)
            patch.setattr(rounds, "_WORTH_HANDING_OVER", 0)
            patch.setattr(assembly.Assembly, "_run", in_order)
            return trained(sizes, batch, options)

    forward = one_by_one(1)
    np.testing.assert_array_equal(one_by_one(-1), forward)
    np.testing.assert_allclose(forward, trained(sizes, batch, options, "eager"), 1e-7, 1e-9)


@pytest.mark.parametrize(("batch", "count"), [(63, 2), (256, 4), (1024, 8)])
def test_sharded_training_is_the_same_on_any_number_of_cores(batch, count, monkeypatch):
    sizes, options = [40, 70, 70, 9], ("gelu", tg.Adam, 0.2, tg.softmax_cross_entropy)
    counts, results, shard = [], [], planning.shard
    monkeypatch.setattr(planning, "shard", lambda *args: counts.append(args[2]) or shard(*args))
    # Off x86, the largest of these products would go to BLAS, and nothing would be sharded.
    monkeypatch.setattr(planning, "largest_product", lambda target: 1 << 26)
    for cores in (1, 3, 8):
        monkeypatch.setattr(backend, "host", lambda n=cores: RUNNABLE[0]._replace(cores=n))
        forget_compiled_programs()
        results.append(trained(sizes, batch, options))
    assert counts == [count] * 3
    np.testing.assert_array_equal(results[1:], results[:1] * 2)
    np.testing.assert_allclose(results[0], trained(sizes, batch, options, "eager"), 1e-7, 1e-9)


@pytest.mark.parametrize("row", [0, 63])
def test_a_bad_label_in_either_shard_changes_nothing(row, shards, monkeypatch):
    monkeypatch.setattr(planning, "_shard_count", lambda *_: 2)
    model = tg.MLP([64, 64, 10], seed=0)
    optimizer = tg.Adam(model.parameters())
    step = tg.compile_step(model, tg.softmax_cross_entropy, optimizer, "native")
    x, y = np.ones((64, 64)), np.zeros(64, int)
    step(x, y)
    assert shards == {0, 1}
    tensors = [*model.parameters(), *optimizer.state.values()]
    before, y[row] = [tensor.numpy() for tensor in tensors], 10
    with pytest.raises(ValueError, match="Label 10"):
        step(x, y)
    for tensor, value in zip(tensors, before, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), value)


@pytest.mark.parametrize("per_call", [1, 70, 100_000])
def test_trials_follow_whichever_way_is_faster_at_the_time(per_call):
    trials = Trials(work_per_step=1_000_000)
    for with_help in (0.6, 1.7, 0.8):  # the time of a step, if one alone takes 1
        ways = []
        while len(ways) < 100_000:
            steps, is_helped = trials.next_stretch(min(per_call, 100_000 - len(ways)))
            trials.note(steps, steps * (with_help if is_helped else 1))
            ways += [is_helped] * steps
        assert np.mean(np.equal(ways[20_000:], with_help < 1)) > 0.95


def test_a_limit_on_the_cores_does_not_decide_which_products_go_to_blas():
    limits = {planning.largest_product(RUNNABLE[0]._replace(cores=n)) for n in (1, 7, 8)}
    assert len(limits) == 1


FORK_WHILE_COMPILING = """
import os, signal, threading
from tinygrad_mlp.compiler.native import target

target._llvm_in_use.acquire()  # as another thread does, until its compile ends
threading.Timer(0.2, target._llvm_in_use.release).start()
if os.fork() == 0:
    signal.alarm(20)
    target.compile_ir("define void @nothing() { ret void }", target.host())
    os._exit(0)
raise SystemExit(os.wait()[1] != 0)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_child_forked_during_a_compile_can_compile():
    assert subprocess.run([sys.executable, "-c", FORK_WHILE_COMPILING], check=False).returncode == 0

"""An op that has no kernel runs as NumPy, and costs the rest of the step nothing."""

import numpy as np
import pytest
from native_targets import AVX512, RUNNABLE

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import Executable, compile_function, compile_programs
from tinygrad_mlp.compiler.native import library
from tinygrad_mlp.compiler.native.assembly import Assembly
from tinygrad_mlp.compiler.trace import trace

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(300, 200)), RNG.normal(size=(200, 200)) / 20
BATCHES = [X[:128], X[128:256], X[256:]]


def descent(rarity):
    def step(count, w, x):
        error = np.tanh(x @ w) - rarity(np.sort(x, axis=1))
        w = w - x.T @ error / 1000
        return [count + 1, w, rarity(w).sum()]  # NumPy has a part after the update, too

    return step


def looped(step, cores):
    programs = [trace(step, [np.zeros(()), W, x]) for x in BATCHES[1:]]
    target = RUNNABLE[0]._replace(cores=cores)
    executable = Executable(compile_programs(programs, 2, "native", target, in_bursts=True))
    executable.state[1][...] = W
    order, loop = np.arange(len(X))[None], executable.code.native.loop
    return executable.state, lambda results: loop(executable.arena, [X], order, 0, results)


@pytest.mark.parametrize("cores", [1, 3])
def test_the_loop_over_batches_goes_on_through_numpys_steps(cores):
    step = descent(lambda x: x)
    state, loop = looped(step, cores)
    results = np.zeros(3)
    assert loop(results) == 3
    count, w = 0, W
    for x, result in zip(BATCHES, results, strict=True):
        count, w, expected = step(count, w, x)
        assert result == pytest.approx(expected, rel=1e-11)
    np.testing.assert_allclose(state[1], w, atol=1e-14)


def test_only_that_op_is_left_to_numpy_and_the_cores_still_share_the_rest():
    program = trace(descent(lambda x: x), [np.zeros(()), W, BATCHES[0]])
    assembly = Assembly([program], 2, AVX512._replace(cores=2), in_bursts=True)
    left = {task.steps[0].kind for task in assembly.plans[0].tasks if task.can_stop}
    assert left == {"argsort", "assertion"}
    assert assembly.calls.board is not None


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("calls_that_work", [2, 3])
def test_what_it_raises_comes_out_and_leaves_the_state_of_a_whole_step(error, calls_that_work):
    allowed = [99]

    def fragile(x):
        x = np.asarray(x)  # so that it cannot be traced through
        allowed[0] -= 1
        if allowed[0] < 0:
            raise error("from the op")
        return x

    (count, w), loop = looped(descent(tg.define_op("fragile", fragile, None)), cores=2)
    allowed[0] = calls_that_work
    with pytest.raises(error, match="from the op"):
        loop(np.zeros(3))
    assert count == 1
    np.testing.assert_allclose(w, descent(lambda x: x)(0, W, BATCHES[0])[1], atol=1e-14)
    allowed[0] = 99
    assert loop(np.zeros(3)) == 3


def test_llvm_which_cannot_be_interrupted_gets_a_long_program_in_small_portions(monkeypatch):
    def chain(x):
        for k in range(400):
            x = np.tanh(x + k / 400)
        return [x]

    lines, compile_ir = [], library.compile_ir
    monkeypatch.setattr(
        library, "compile_ir", lambda ir, to: lines.append(ir.count("\n")) or compile_ir(ir, to)
    )
    np.testing.assert_allclose(compile_function(chain, [X], "native")(X), chain(X), rtol=1e-12)
    assert max(lines) < 5000 < sum(lines)

"""Programs on which a tracer, a simplifier or a memory planner is tempted to go wrong."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import (
    Executable,
    _compile,
    compile_function,
    compile_programs,
)
from tinygrad_mlp.compiler.simplify import simplify
from tinygrad_mlp.compiler.trace import trace

both_backends = pytest.mark.parametrize("backend", ["numpy", "native"])
X = np.arange(-4.0, 5.0).reshape(3, 3)

TRAPS = {
    "a mask is not replayed": lambda x: [tg.grad(lambda x: tg.relu(x).sum())(x)],
    "an input is an output": lambda x: [x, x, x.T],
    "a constant is an output": lambda x: [np.ones(2), x * 0],
    "equal numbers of unequal types": lambda x: [(x > 0) * 1, (x > 0) * 1.0, (x > 0) * True],
    "zeros of either sign": lambda x: [1 / (abs(x) * 0.0), 1 / (abs(x) * -0.0)],
    "times one broadcasts": lambda x: [x[0] * np.ones((2, 3)), x.astype("f") * np.ones(1)],
    "an operand is also read transposed": lambda x: [(y := np.exp(x)) + y.T],
    "an operand is also read broadcast": lambda x: [(y := np.exp(x)) - y[0]],
    "a reduction feeds its own loop": lambda x: [(y := x * 2) / y.sum(0) / y.max(1, keepdims=True)],
    "a reshape that has to copy": lambda x: [(x + 1).T.reshape(9), (x + 1)[:, :2].reshape(6)],
    "small integers wrap": lambda x: [(x > 0).astype(np.uint8) * 200 + 100],
    "a number beyond the dtype": lambda x: [(x > 0).astype(np.uint8) < 1000],
    "indices from values": lambda x: [np.take(x[0], x.argmax(1)), np.cumsum(x * x, 1) + 1],
    "a sum widens its integers": lambda x: [
        ((x > -9).astype(np.int8) * 99).sum((1,), keepdims=True)
    ],
    "nothing at all": lambda x: [x[:0] @ x, x[:0].sum(0), x[:, :0] @ x[:0]],
    "a ufunc that we do not know": lambda x: [np.spacing(x * 2) + 1],
}


@both_backends
@pytest.mark.parametrize("fn", TRAPS.values(), ids=TRAPS)
def test_compiled_equals_eager_on_other_values(fn, backend):
    compiled = compile_function(fn, [X], backend)
    for seed in range(2):
        x = np.random.default_rng(seed).normal(size=(3, 3))
        with np.errstate(divide="ignore"):
            for result, expected in zip(compiled(x), fn(x), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-12, strict=True)


@both_backends
@pytest.mark.parametrize(
    "x", [X, np.tile(X, (9, 9)).astype(np.float16), X.astype(">f8"), X[:0, :0]]
)
def test_state_is_updated_all_at_once(x, backend):
    def shuffle(a, b, c):
        return [b, (a.T + c).astype(a.dtype), (c * 2 + a).astype(a.dtype)]

    executable = Executable(compile_programs([trace(shuffle, [x] * 3)], 3, backend))
    state = [x, x**2, x + 1]
    for place, value in zip(executable.state, state, strict=True):
        place[...] = value
    for _ in range(3):
        executable.routines[0].run()
        state = shuffle(*state)
    np.testing.assert_array_equal(executable.state, state)


@both_backends
def test_an_op_that_cannot_be_traced_through_runs_as_it_is(backend):
    in_order = tg.define_op("x); import os  # ", lambda x: np.array(sorted(x.tolist())), None)
    compiled = compile_function(lambda x: [in_order(x * 2) + 1], [X[0]], backend)
    assert compiled(np.array([3.0, 1.0, 2.0]))[0].tolist() == [3, 5, 7]


def test_an_op_whose_shape_changes_is_an_error():
    positive = tg.define_op("positive", lambda x: np.asarray(x)[np.asarray(x) > 0], None)
    compiled = compile_function(lambda x: [positive(x)], [np.ones(3)], "numpy")
    with pytest.raises(ValueError, match="fixed shapes"):
        compiled(np.array([1.0, -1.0, -1.0]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [x if x.sum() > 0 else -x],
        lambda x: [x * x.max().item()],
        lambda x: [x[x > 0]],
        lambda x: [np.asarray(x)],
        lambda x: [np.arange(9.0)[x.argmax()]],
    ],
)
def test_dependence_on_values_is_refused_with_the_line(fn):
    line = f"test_compiler_traps.py, line {fn.__code__.co_firstlineno}"
    with pytest.raises(tg.TraceError, match=line):
        trace(fn, [X])


def test_repeated_and_dead_work_is_removed():
    def wasteful(x):
        np.log(x)
        return [np.exp(x.T.T * 1) + np.exp(x.copy())]

    assert [step.kind for step in simplify(trace(wasteful, [X])).steps] == ["exp", "add"]


def test_the_cache_goes_by_structure_and_is_bounded():
    def code(factor):
        return compile_programs([trace(lambda x: [x * factor], [X])], 0, "numpy")

    first = code(np.array([1.5]))
    assert code(np.array([1.5])) is first
    assert code(np.array([2.5])) is not first
    for factor in range(_compile.cache_info().maxsize):
        code(factor)
    assert code(np.array([1.5])) is not first

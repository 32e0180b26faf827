"""Native kernels against NumPy, over awkward shapes, with guard zones around every array."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native_targets import ARM, AVX512, RUNNABLE

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import Executable, compile_function, compile_programs
from tinygrad_mlp.compiler.native.assembly import Assembly
from tinygrad_mlp.compiler.native.library import RUNTIME, module_of
from tinygrad_mlp.compiler.native.target import parse
from tinygrad_mlp.compiler.trace import trace
from tinygrad_mlp.staging.stage import stage
from tinygrad_mlp.train.step import Step

awkward = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 23, 31, 32, 33, 47, 63, 65, 97])
floats = st.sampled_from([np.float32, np.float64])
targets = st.sampled_from(RUNNABLE)
GUARD = 0xA5


def run_guarded(fn, arrays, target):
    """Run natively, and check that no byte outside the planned arrays was written."""
    program = trace(fn, arrays)
    executable = Executable(compile_programs([program], 0, "native", target))
    (plan,), arena = Assembly([program], 0, target).plans, executable.arena
    guards = np.ones(len(arena), bool)
    for block in plan.reserved:
        guards[block.start : block.stop] = False
    assert guards.sum() >= 64 * len(arrays)
    arena[guards] = GUARD
    inputs, run, outputs = executable.routines[0]
    for place, array in zip(inputs, arrays, strict=True):
        place[...] = array
    assert not run()
    assert (arena[guards] == GUARD).all()
    return outputs


def assert_like_numpy(fn, shapes, dtype, target):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    results = run_guarded(fn, arrays, target)
    for result, expected in zip(results, fn(*arrays), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        scale = max(1, np.abs(expected.astype(float)).max())
        np.testing.assert_allclose(result, expected, rtol=0, atol=50 * np.finfo(dtype).eps * scale)
    return results


@settings(max_examples=40)
@given(awkward, awkward, awkward, floats, targets)
def test_products_of_matrices_lying_either_way(m, k, n, dtype, target):
    def products(a, b, at, bt):
        return [a @ b, at.T @ b, a @ bt.T, at.T @ bt.T, (a[::-1, ::2] @ b[::2]).T]

    assert_like_numpy(products, [(m, k), (k, n), (k, m), (n, k)], dtype, target)


@settings(max_examples=40)
@given(awkward, awkward, floats, targets)
def test_broadcasts_reductions_and_transposes(rows, columns, dtype, target):
    def mixed(x, row, column, across):
        y = np.where(x > row, x * column, across.T - row)
        reductions = [y.sum(0), y.max(1), (y * x).min(), y.sum(1), (y > 0).any(0), (y > 0).sum()]
        return [y, y.T, np.exp(y[::-1, ::3] / 8), *reductions]

    shapes = [(rows, columns), (columns,), (rows, 1), (columns, rows)]
    assert_like_numpy(mixed, shapes, dtype, target)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)
def test_overlapping_vectors_count_each_element_once_even_in_place(target):
    lengths = [*range(1, 20), 33, 41, 47, 49, 57, 97, 103, 193]

    def doubled_and_summed(*arrays):
        # The product is a temporary, so the loop after it writes over it.
        updated = [np.ones((3, 2), np.float32) @ x * 2 + 1 for x in arrays]
        return [*updated, *(y.sum(1) for y in updated)]

    arrays = [np.arange(2 * n, dtype=np.float32).reshape(2, n) for n in lengths]
    results = run_guarded(doubled_and_summed, arrays, target)
    for result, expected in zip(results, doubled_and_summed(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@settings(max_examples=25)
@given(st.tuples(*[st.sampled_from([1, 2, 5, 9])] * 3), st.permutations(range(3)), st.data())
def test_reductions_over_any_axes_of_any_view(shape, order, data):
    axes = tuple(data.draw(st.sets(st.integers(0, 2), min_size=1)))

    def reduce(x):
        view = x.transpose(order)
        return [view.sum(axes), (view * 2).max(axes, keepdims=True), view.reshape(-1) + 1]

    assert_like_numpy(reduce, [shape], np.float32, RUNNABLE[0])


@settings(max_examples=25)
@given(st.lists(awkward, min_size=2, max_size=4), awkward, floats, targets)
def test_network_gradients(sizes, batch, dtype, target):
    def loss(weights, x):
        for w, b in zip(weights[::2], weights[1::2], strict=True):
            x = np.tanh(x @ w / 4 + b)
        return tg.logsumexp(x, axis=1).mean()

    pairs = zip(sizes[:-1], sizes[1:], strict=True)  # noqa: RUF007
    shapes = [shape for pair in pairs for shape in (pair, pair[1:])]
    gradients = lambda x, *weights: tg.grad(loss)(list(weights), x)  # noqa: E731
    assert_like_numpy(gradients, [(batch, sizes[0]), *shapes], dtype, target)


@pytest.mark.parametrize("shape", [(300, 70, 129), (130, 530, 67), (515, 260, 33), (64, 1100, 300)])
@pytest.mark.parametrize(("dtype", "target"), [(np.float32, 0), (np.float64, 0), (np.float32, -1)])
def test_large_products_and_sums_on_any_number_of_cores(shape, dtype, target):
    m, k, n = shape

    def layer(a, b, d):
        z = np.maximum(a @ b, 0) * d
        return [z, z.sum(0), a.T @ z, z @ b.T]

    shapes, teams = [(m, k), (k, n), (m, n)], [RUNNABLE[target]._replace(cores=n) for n in (1, 3)]
    alone, shared = (assert_like_numpy(layer, shapes, dtype, team) for team in teams)
    for one, other in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_and_infinity_as_numpy_has_them(dtype, backend):
    special = np.array([np.nan, np.inf, -np.inf, 0, 1, -2], dtype)
    x, y = np.meshgrid(special, special)

    def everything(x, y):
        binary = [np.maximum, np.minimum, np.divide, np.multiply, np.subtract, np.less, np.equal]
        binary += [np.not_equal, np.greater_equal, np.logical_and, np.logical_xor]
        unary = [np.sign, np.sqrt, np.abs, np.isfinite, np.isinf, np.isnan, np.logical_not, tg.relu]
        reduced = [x.max(1), y.min(0), y.max(1), x.sum(0), x[:, 1:].max(1), x.all(0), x.any(0)]
        products = [x @ y, y @ x, x[:, 3:4] @ x[:1], x[0, 3:4] @ y[:1], y @ x[0]]
        binary.append(lambda x, y: np.where(x > 0, y, 0))
        reduced += [f(x, c) for f in (np.maximum, np.minimum) for c in (0, 1, -np.inf, np.nan)]
        return [f(x, y) for f in binary] + [f(x) for f in unary] + reduced + products

    results = compile_function(everything, [np.ones_like(x)] * 2, backend)(x, y)
    with np.errstate(all="ignore"):
        for k, (result, expected) in enumerate(zip(results, everything(x, y), strict=True)):
            np.testing.assert_array_equal(result, expected, f"output {k}", strict=True)


def ir_of(program, state, target):
    return module_of([RUNTIME, *Assembly([program], state, target, True).kernels.values()])


def everything_built_in(loss, optimizer, activation):
    model = tg.Sequential(
        tg.Dense(5, 9, activation, seed=0), tg.LayerNorm(9), tg.Dropout(0.2), tg.Dense(9, 3, seed=1)
    )
    step = Step(model, loss, optimizer(model.parameters()))
    guard, (trace,) = stage(step, [((np.ones((11, 5)),), np.full((11, 3), 1 / 3))])
    return trace.program, len(guard.tensors)


@pytest.mark.parametrize("target", [ARM, AVX512], ids=lambda target: target.cpu)
def test_compiles_for_other_processors(target):
    program, state = everything_built_in(tg.softmax_cross_entropy, tg.Adam, "gelu")
    module = parse(ir_of(program, state, target))
    assembly = target.machine().emit_assembly(module)
    assert ("fmla" if target is ARM else "zmm") in assembly


def test_indexing_and_calls_to_the_c_library_compile_for_arm():
    def loss(table, ids):
        return np.cumsum(np.sin(table[ids]) % 3 + table[ids] ** 1.7, 0).sum()

    program = trace(lambda *args: [tg.grad(loss)(*args)], [np.ones((9, 8), "f"), np.arange(5)])
    assert "powf" in ARM.machine().emit_assembly(parse(ir_of(program, 0, ARM)))


@pytest.mark.skipif("+avx512f" not in RUNNABLE[0].features.split(","), reason="needs AVX-512")
def test_code_for_a_host_with_avx512_uses_its_widest_registers():
    program, state = everything_built_in(tg.softmax_cross_entropy, tg.Adam, "gelu")
    module = parse(ir_of(program, state, RUNNABLE[0]))
    assert re.search(r"vfmadd\w+\s.*%zmm", RUNNABLE[0].machine().emit_assembly(module))


def test_the_batch_loop_refuses_what_could_overrun_its_buffers():
    model = tg.MLP([3, 2], seed=0)
    step = Step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.1))
    x, y = np.ones((8, 3)), np.zeros(8, np.int64)
    guard, (trace,) = stage(step, [((x[:4],), y[:4])])
    executable = Executable(
        compile_programs([trace.program], len(guard.tensors), "native", in_bursts=True)
    )
    order = np.arange(8).reshape(1, 8)

    def loop(tables=(x, y), order=order, first=0, results=2, dtype=float):
        return executable.code.native.loop(
            executable.arena, tables, order, first, np.zeros(results, dtype)
        )

    assert loop() == 2
    for bad in [
        {"order": order + 1},
        {"order": order - 1},
        {"order": order[:, :7]},
        {"order": order.astype(np.int32)},
        {"tables": (x[:, :2].copy(), y)},
        {"tables": (np.asfortranarray(x), y)},
        {"tables": (x.astype(np.float32), y)},
        {"tables": (x, y[:7])},
        {"first": 1},
        {"first": -1},
        {"results": 3},
        {"dtype": np.float32},
    ]:
        with pytest.raises(ValueError, match="compiled for"):
            loop(**bad)

"""What native code does by way of other steps or small kernels, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from native_targets import RUNNABLE
from test_native_kernels import assert_like_numpy, awkward, floats, run_guarded, targets

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import Executable, compile_programs
from tinygrad_mlp.compiler.native.assembly import Assembly
from tinygrad_mlp.compiler.trace import trace
from tinygrad_mlp.ops.indexing import Slot, index

HOST = RUNNABLE[0]
small = st.sampled_from([1, 2, 3, 5, 17])


def assert_wholly_native(fn, given):
    assert not Assembly([trace(fn, given)], 0, HOST).pauses


def assert_same_as_numpy(fn, given, target=HOST, rtol=0):
    with np.errstate(all="ignore"):
        expected = fn(*given)
    for k, pair in enumerate(zip(run_guarded(fn, given, target), expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=rtol, err_msg=f"output {k}", strict=True)
    assert_wholly_native(fn, given)


@st.composite
def keys(draw, shape):
    """A key with index arrays among numbers, slices, new axes and an Ellipsis."""
    picks = draw(st.sampled_from([(), (4,), (2, 3)]))
    parts = []
    for length in shape:
        numbers = st.integers(-length, length - 1)
        array = arrays.arrays(st.sampled_from(["i1", "i4", "i8"]), picks, elements=numbers)
        slices = st.sampled_from([slice(None), slice(None, None, -2), slice(-2, None)])
        parts.append(draw(array | array | numbers | slices))
    start = draw(st.integers(0, len(parts)))
    parts[start : draw(st.integers(start, start + 1))] = draw(st.sampled_from([[...], [None, ...]]))
    return parts


@settings(max_examples=60)
@given(st.lists(small, min_size=1, max_size=4), floats, st.data())
def test_indexing_and_its_gradient(shape, dtype, data):
    parts, others = data.draw(keys(shape)), data.draw(keys(shape))
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    indices = [part for part in parts if isinstance(part, np.ndarray)]

    def picked(x, *indices):
        given = iter(indices)
        key = tuple(next(given) if isinstance(part, np.ndarray) else part for part in parts)
        loss = lambda x: (x[key] ** 2).sum() + (x[key] * 3).sum() + (x[*others] ** 2).sum()  # noqa: E731
        return [x[key], tg.grad(loss)(x)]

    assert_same_as_numpy(picked, [x, *indices])


def test_masks_and_tables_that_are_constants():
    x = np.arange(24.0).reshape(2, 3, 4)
    mask = x[0] % 3 == 0

    def picked(y, ids):
        gradient = tg.grad(lambda y: (y[:, mask] ** 2).sum())(y)
        return [
            y[:, mask],
            gradient,
            index(x, ids, key=(..., Slot.ARRAY)),
            (y > 5)[:, ids],
            np.tile(ids, 3),
        ]

    assert_same_as_numpy(picked, [x + 1, np.array([2, 0], np.uint8)])


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("column", [0, 1])
def test_a_bad_index_fails_before_any_state_is_written(bad, column):
    def step(counter, table, ids):
        gradient = tg.grad(lambda table: (table[ids[:, 0], ids[:, 1]] ** 2).sum())(table)
        return [counter + 1, table - gradient]

    table, ids = np.arange(75.0).reshape(5, 5, 3), np.array([[0, -5], [4, -1], [0, 0]])
    executable = Executable(
        compile_programs([trace(step, [np.zeros(()), table, ids])], 2, "native")
    )
    (place,), run, _ = executable.routines[0]
    executable.state[1][...], place[...] = table, ids
    place[1, column] = bad
    assert run()
    assert executable.state[0] == 0
    np.testing.assert_array_equal(executable.state[1], table)
    place[...] = ids
    assert not run()
    np.testing.assert_array_equal(executable.state[1], step(0, table, ids)[1])


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("cores", [1, 3])
def test_a_row_that_is_added_to_very_often_stays_accurate(count, cores):
    ids = np.tile([0, count - 1, 0, 1], 50_000)
    table, shares = np.zeros((count, 3), "f"), np.full((len(ids), 3), 0.1, "f")

    def gradient(table, ids, shares):
        return [tg.grad(lambda table: (table[ids] * shares).sum())(table)]

    (total,) = run_guarded(gradient, [table, ids, shares], HOST._replace(cores=cores))
    np.testing.assert_allclose(total, np.bincount(ids)[:, None] * [0.1, 0.1, 0.1], rtol=1e-6)


@pytest.mark.parametrize("is_read_later", [False, True])
def test_gradient_descent_on_a_large_table_touches_only_the_rows_in_use(is_read_later):
    def step(table, ids, shares):
        moved = table - 0.5 * tg.grad(lambda table: (table[ids] * shares).sum())(table)
        return [moved, (moved @ table[:3].T).sum() if is_read_later else ids]

    table, ids = np.ones((9000, 19), "f"), np.tile([7, -1, 7, 7], 250)
    shares = np.full((1000, 19), 2.0**-26, "f")  # each of which would be lost beside 1
    program = trace(step, [table, ids, shares])
    executable = Executable(compile_programs([program], 1, "native"))
    (ids_place, shares_place), run, _ = executable.routines[0]
    executable.state[0][...], ids_place[...], shares_place[...] = table, ids, shares
    assert not run()
    table[7], table[-1] = 1 - 750 * 2.0**-27, 1 - 250 * 2.0**-27
    np.testing.assert_array_equal(executable.state[0], table)
    if not is_read_later:
        tasks = Assembly([program], 1, HOST).plans[0].tasks
        assert [s.kind for t in tasks for s in t.steps if s.size == table.size] == ["add_to_rows"]


@settings(max_examples=20)
@given(awkward, small, small, floats, targets)
def test_joining_and_splitting(rows, steps, width, dtype, target):
    def loss(x):
        moments = [np.tanh(x[:, t]) * t for t in range(steps)] + [x[::-1, -1], x[:, 0]]
        return (np.stack(moments, 1) ** 2).sum() + np.array_split(x, 2)[0].sum()

    def joined(x, y):
        mixed = np.concatenate([y > 0, x[:, 0].T.astype("f"), y], 1)
        return [np.concatenate([x[:, 0], y.T, y.T[::-1]]), mixed, tg.grad(loss)(x)]

    shapes = [(rows, steps, width), (width, rows)]
    assert_like_numpy(joined, shapes, dtype, target)
    assert_wholly_native(joined, [np.ones(shape, dtype) for shape in shapes])


@settings(max_examples=25)
@given(small, small, awkward, small, floats, targets)
def test_stacks_of_matrices(count, m, k, n, dtype, target):
    def products(a, b, bt, w):
        shared = tg.grad(lambda w: np.tanh(a @ w / k).sum())(w)
        stacks = [a @ b, a @ bt.mT, bt @ a.mT, (a[:, None] @ b[:2]).sum((0, 1)), w.T @ a.mT]
        return [*stacks, a @ w, a @ w[:, 0], w[:, 0] @ b, a[:1] @ b[:1], a.mT + 1, shared]

    shapes = [(count, m, k), (count, k, n), (count, n, k), (k, n)]
    assert_like_numpy(products, shapes, dtype, target)
    assert_wholly_native(products, [np.ones(shape, dtype) for shape in shapes])


def test_large_stacks_are_the_same_on_any_number_of_cores():
    def attention(q, k):
        return [tg.softmax(q @ k.mT / 8) @ k]

    teams = [HOST._replace(cores=n) for n in (1, 3)]
    results = [assert_like_numpy(attention, [(7, 2, 70, 40)] * 2, np.float32, t) for t in teams]
    np.testing.assert_array_equal(*results)


@settings(max_examples=25)
@given(st.lists(small | st.just(16), max_size=3), st.sampled_from("?bIfd"), st.data())
def test_positions_and_running_totals(shape, dtype, data):
    x = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
    if dtype in "fd":
        x.flat[5::7] = np.nan
    axis = data.draw(st.sampled_from([None, *range(-len(shape), len(shape))]))

    def along(x):
        positions = [np.argmax(x, axis), np.argmin(x.T, axis, keepdims=True)]
        return [*positions, np.cumsum(x, axis), np.cumsum(x.T, axis)]

    assert_same_as_numpy(along, [np.asarray(x)])


def test_a_long_running_total_stays_accurate():
    (total,) = run_guarded(lambda x: [np.cumsum(x)], [np.full(10**6, 0.1, "f")], HOST)
    np.testing.assert_allclose(total, np.arange(1, 10**6 + 1) / 10, rtol=1e-6)


@pytest.mark.parametrize("dtype", "bBiIlL")
def test_integer_arithmetic_at_its_edges(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.max, 0, 1, 2, 7, limits.bits - 1, limits.bits, 100]
    edges = np.array(edges + ([-1, -2, -7] if limits.min else []), dtype)

    def everything(x, y):
        return [x // y, x % y, x >> y, x >> 3, x % 7, abs(x), np.sign(x), x**2, x**3]

    for result, expected in zip(
        run_guarded(everything, grid := np.meshgrid(edges, edges), HOST),
        np.errstate(all="ignore")(everything)(*grid),
        strict=True,
    ):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert_wholly_native(everything, grid)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arithmetic_at_its_edges(dtype, target):
    edges = np.array([0, 0.1, 0.5, 1, 2, 2.5, 3, 1e7, 1e30, np.inf, np.nan], dtype)

    def everything(x, y):
        powers = [x**n for n in (y, 2, 3, -1, -2, 1.5, 7)] + [abs(x) ** 0.5, 2**x]
        powers += [np.hypot(x, y), np.heaviside(x, y), np.arctan2(x, y), np.arcsin(x), np.cbrt(x)]
        return [x // y, x % y, np.floor(x), np.ceil(x), np.rint(x), np.logaddexp(x, y), *powers]

    grid = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    assert_same_as_numpy(everything, grid, target, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", "bBhiIlL")
def test_casts_to_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([0, -0.9, 0.9, 1.5, 99.99, low, 0.4 * low, 0.99 * high])
    assert_same_as_numpy(lambda x, y: [x.astype(dtype), y.astype(dtype)], [x, x.astype("f")])


def test_what_no_integer_holds_is_no_valid_index():
    x = np.array([np.nan, np.inf, -np.inf, 1e30])
    (ids,) = run_guarded(lambda x: [x.astype(np.int64)], [x], HOST)
    assert (ids == -(2**63)).all()

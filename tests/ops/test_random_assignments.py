"""Random programs of views and assignments, against plain NumPy and finite differences."""

import numpy as np
import pytest
from finite_differences import assert_matches, slope
from hypothesis import given, settings
from hypothesis import strategies as st
from op_table import CASES

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import compile_function

KEYS = [
    0,
    -1,
    ...,
    np.s_[1:],
    np.s_[::-2],
    np.s_[..., :2],
    np.s_[..., 0],
    np.s_[:, None],
    [1, 0, 1],
]
NEW_ARRAYS = {
    "index": lambda a, b, key: a[key],
    "transpose": lambda a, b, key: a.T,
    "copy": lambda a, b, key: a.copy(),
    "flatten": lambda a, b, key: a.flatten(),
    "zeros": lambda a, b, key: np.zeros_like(a),
    "compute": lambda a, b, key: np.sin(a) * b.mean(),
    "largest": lambda a, b, key: a[a.reshape(len(a), -1).sum(axis=1).argmax()],
}
RESHAPES = {"ravel": lambda a, b, key: a.ravel(), "column": lambda a, b, key: a.reshape(-1, 1)}


def assign(a, b, key):
    a[key] = np.cos(b[key] if a.shape == b.shape else b.mean())


def shift(a, b, key):
    a[1:] = a[:-1]


def add_to_part(a, b, key):
    a[key] += b.mean()


def scale(a, b, key):
    a *= b.max()


def clamp(a, b, key):
    a[a > 0.321] = b.min()


def leak(a, b, key):
    a[a < -0.123] *= 0.5


ASSIGNMENTS = {fn.__name__: fn for fn in (assign, shift, add_to_part, scale, clamp, leak)}
ACTIONS = NEW_ARRAYS | RESHAPES | ASSIGNMENTS


def programs(names):
    place = st.integers(-3, 3)
    step = st.tuples(st.sampled_from(sorted(names)), place, place, st.sampled_from(KEYS))
    return st.lists(step, min_size=2, max_size=12)


def run(program, x):
    arrays = [x * 1]
    for name, first, second, key in program:
        a, b = arrays[first % len(arrays)], arrays[second % len(arrays)]
        new = ACTIONS[name](a, b, key if len(a) > 1 else ...)
        if new is not None and new.ndim and new.size:
            arrays.append(new)
    return np.concatenate([a.ravel() for a in arrays])


def check(program):
    x, other, direction = np.random.default_rng(0).normal(size=(3, 3, 4))

    def fn(x):
        return run(program, x)

    def loss(x):
        out = fn(x)
        return np.sum(np.sin(out + np.arange(len(out))))

    assert_matches(tg.vjp(fn, x)[0], fn(x))
    assert_matches(np.sum(tg.grad(loss)(x) * direction), slope(loss, [x], [direction]))
    compiled = compile_function(lambda x: [fn(x), tg.grad(loss)(x)], [other], "numpy")
    assert_matches(compiled(x)[0], fn(x))
    assert_matches(compiled(x)[1], tg.grad(loss)(x))
    assert_matches(tg.vmap(fn)(np.stack([other, x]))[1], fn(x))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(programs(NEW_ARRAYS | ASSIGNMENTS))
def test_without_reshapes_the_result_is_numpys(program):
    check(program)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(programs(ACTIONS))
def test_with_reshapes_it_is_numpys_or_an_error(program):
    try:
        check(program)
    except tg.NotRecordableError as error:
        assert "reshape" in str(error)


@pytest.mark.parametrize("target", ["argument", "result"])
def test_every_function_shares_memory_as_numpys_does_or_there_is_an_error(target):
    def after_assignment(fn, arrays):
        out = fn(*arrays)
        for changed in arrays if target == "argument" else [out]:
            if np.ndim(changed):
                changed[...] = 1
        return [np.array(x) for x in ([out] if target == "argument" else arrays)]

    differing = []
    for case in CASES:
        if case.oracle or not all(case.shapes):
            continue
        try:
            expected = after_assignment(case.fn, case.inputs())
        except ValueError:  # read-only
            continue
        try:
            actual = after_assignment(case.fn, [*map(tg.Tensor, case.inputs())])
        except tg.NotRecordableError as error:
            assert "reshape" in str(error), case.id
            continue
        pairs = zip(actual, expected, strict=True)
        differing += [case.id for a, b in pairs if not np.allclose(a, b, equal_nan=True)]
    assert differing == []

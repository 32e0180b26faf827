"""What must hold for every row of the op table."""

import re
from pathlib import Path

import numpy as np
import pytest
from finite_differences import (
    assert_matches,
    check_first_derivatives,
    check_second_derivatives,
    gradients,
    hessian_times,
    random_like,
    scalar_loss,
    slope,
)
from op_table import CASES, TABLE

import tinygrad_mlp as tg
from tinygrad_mlp.engine.dispatch import IMPLEMENTATIONS, SCIPY_UFUNCS
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.ownership import is_scalar
from tinygrad_mlp.ops.define import OPS

ROUNDING = {np.float64: 1e-13, np.float32: 1e-5}
FLOAT_CASES = [case for case in CASES if case.expected(*case.inputs()).dtype.kind == "f"]
FUNCTIONS = {*(function.__name__ for function in IMPLEMENTATIONS), *SCIPY_UFUNCS}
RULES = [(name, k) for name, op in OPS.items() for k, rule in enumerate(op.rules) if rule]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def leaves(arrays):
    return [tg.Tensor(array, requires_grad=True) for array in arrays]


def assert_same(actual, expected, dtype):
    actual = actual.numpy() if isinstance(actual, tg.Tensor) else np.asarray(actual)
    tolerance = ROUNDING[dtype]
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def test_every_op_and_numpy_function_has_a_row():
    assert {*OPS, *FUNCTIONS} == set(TABLE)


def test_the_manual_lists_every_numpy_function():
    page = (Path(__file__).parents[2] / "docs" / "numpy.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(?:linalg\.)?(\w+)`", page))
    assert FUNCTIONS - listed == {"getitem", "setitem"}


@over([case for case in CASES if isinstance(case.fn(*case.inputs()), np.generic)])
def test_where_numpy_gives_a_scalar_we_give_no_view(case):
    assert is_scalar(case.fn(*leaves(case.inputs())))


def test_each_op_is_run_by_its_own_row():
    class Watcher(Interpreter):
        def forward(self, op, values, settings):
            ran.add(op.name)
            return super().forward(op, values, settings)

    for name in OPS:
        ran = set()
        with setting(interpreter, Watcher()):
            for case in TABLE[name]:
                case.fn(*leaves(case.inputs()))
        assert name in ran


@over(CASES)
def test_values_shapes_and_dtypes_are_numpys(case):
    for dtype in ROUNDING:
        arrays = case.inputs(dtype=dtype)
        expected = case.expected(*arrays)
        assert_same(case.fn(*arrays), expected, dtype)
        assert_same(case.fn(*leaves(arrays)), expected, dtype)
        assert_same(case.fn(*map(tg.Tensor, arrays)), expected, dtype)


@over(FLOAT_CASES)
def test_derivatives_match_finite_differences(case):
    arrays = case.inputs()
    check_first_derivatives(case.fn, case.expected, arrays)
    check_second_derivatives(case.fn, case.expected, arrays)
    directions = random_like(arrays, seed=1)
    assert_matches(tg.jvp(case.fn, arrays, directions)[1], slope(case.expected, arrays, directions))


@over(FLOAT_CASES)
def test_float32_derivatives_stay_float32(case):
    def derivatives(dtype):
        arrays = [array.astype(dtype) for array in case.inputs(dtype=np.float32)]
        loss = scalar_loss(case.fn, case.expected(*arrays))
        second = hessian_times(loss, random_like(arrays, seed=1))
        return gradients(loss)(*arrays) + second(*arrays)

    for single, double in zip(derivatives(np.float32), derivatives(np.float64), strict=True):
        assert single.dtype == np.float32
        np.testing.assert_allclose(single, double, atol=1e-4 * np.abs(double).max(initial=1))


@over(FLOAT_CASES)
def test_inputs_are_unchanged_and_later_writes_do_not_reach_backward(case):
    arrays = case.inputs()
    loss = scalar_loss(case.fn, case.expected(*arrays))
    expected = gradients(loss)(*arrays)
    tensors = leaves(arrays)
    buffers = [tensor.data for tensor in tensors]
    out, total = case.fn(*tensors), loss(*tensors)
    if not getattr(total, "requires_grad", False):
        assert not any(grad.any() for grad in expected)
        return
    total.backward()
    for buffer, array, original in zip(buffers, arrays, case.inputs(), strict=True):
        assert buffer.tobytes() == array.tobytes() == original.tobytes()
        buffer[...] = np.nan
    total.backward()
    for tensor, grad in zip(tensors, expected, strict=True):
        assert_same(
            np.zeros(grad.shape) if tensor.grad is None else tensor.grad, 2 * grad, np.float64
        )
    if out is not tensors[0]:  # np.atleast_1d(x) is x itself, as in NumPy
        assert_same(out, case.expected(*arrays), np.float64)


@pytest.mark.parametrize(("name", "position"), RULES)
def test_a_wrong_sign_in_any_rule_is_caught(name, position, monkeypatch):
    right = OPS[name].pull_back

    def wrong(k, grad, *rest):
        return right(k, -grad if k == position else grad, *rest)  # rules are linear in grad

    monkeypatch.setattr(OPS[name], "pull_back", wrong)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for case in TABLE[name]:
            check_first_derivatives(case.fn, case.expected, case.inputs())

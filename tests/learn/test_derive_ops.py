"""Derived source is run for every op, on other values than it was derived from."""

import re

import numpy as np
import pytest
from op_table import CASES

import tinygrad_mlp as tg
from tinygrad_mlp.learn import DeriveError


def weighted_sum(case, dtype):
    """The case as a loss in which every element of the result counts differently."""
    shape = np.shape(case.fn(*map(tg.Tensor, case.inputs(0, dtype))))
    weights = np.random.default_rng(7).uniform(0.5, 1.5, shape).astype(dtype)
    return lambda *arrays: np.sum(case.fn(*arrays) * weights)


# Every case in float64, and the first case of each row in float32 too.
RUNS = [
    pytest.param(case, dtype, id=f"{case.id}-{dtype}")
    for case in CASES
    for dtype in (["float64", "float32"] if case.id.endswith("-0") else ["float64"])
    if case.traceable
]


@pytest.mark.parametrize(("case", "dtype"), RUNS)
def test_derived_source_equals_eager(case, dtype):
    loss, argnums = weighted_sum(case, dtype), tuple(range(len(case.shapes)))
    backprop = tg.derive(loss, *case.inputs(0, dtype), argnums=argnums)
    module = {}
    exec(backprop.source, module)

    arrays = case.inputs(1, dtype)
    with np.errstate(all="ignore"):
        value, grads = module[backprop.name](*arrays)
        expected_value, expected_grads = tg.value_and_grad(loss, argnums)(*arrays)
    rounding = 100 * np.finfo(dtype).eps
    for got, expected in zip([value, *grads], [expected_value, *expected_grads], strict=True):
        np.testing.assert_allclose(got, expected, rounding, rounding, strict=True)
    for k, grad in enumerate(grads):
        assert not any(np.shares_memory(grad, other) for other in [*arrays, *grads[:k]])
        assert grad.ndim == 0 or grad.flags.writeable
    np.testing.assert_equal(arrays, case.inputs(1, dtype))


@pytest.mark.parametrize("case", [c for c in CASES if not c.traceable], ids=lambda case: case.id)
def test_what_depends_on_values_is_right_or_refused(case):
    def loss(*arrays):
        return np.sum(case.fn(*arrays) * 1.5)

    for arrays in (case.inputs(0), case.inputs(1)):
        try:
            got = tg.derive(loss, *case.inputs(0))(*arrays)
        except (DeriveError, ValueError) as error:
            assert re.search(r"(test_derive_ops|basics|arrays)\.py, line", str(error))
        else:
            np.testing.assert_equal(got, tg.value_and_grad(loss)(*arrays))

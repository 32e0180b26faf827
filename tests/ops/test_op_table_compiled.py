"""Every row of the op table gives eager's values and derivatives when compiled."""

from dataclasses import replace

import numpy as np
import pytest
from op_table import TABLE

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import compile_function
from tinygrad_mlp.compiler.trace import trace

ROUNDING = {np.float64: 1e-12, np.float32: 2e-5}
ROWS = {name: [case for case in cases if case.traceable] for name, cases in TABLE.items()}


def value_and_gradients(case, arrays):
    value, pull_back = tg.vjp(case.fn, *arrays)
    if value.dtype.kind != "f":
        return [value]
    return [value, *pull_back(np.cos(value))]


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("name", [name for name, cases in ROWS.items() if cases])
def test_compiled_equals_eager_on_new_inputs(name, backend):
    calls = [(case, dtype) for case in ROWS[name] for dtype in ROUNDING]

    def inputs(seed):
        return [array for case, dtype in calls for array in case.inputs(seed, dtype)]

    def results(*arrays):
        remaining = iter(arrays)
        for case, dtype in calls:
            for result in value_and_gradients(case, [next(remaining) for _ in case.shapes]):
                yield case, dtype, result

    # One program for the whole row, since starting a native compile costs more than a case does.
    compiled = compile_function(lambda *xs: [r for *_, r in results(*xs)], inputs(0), backend)
    for seed in (1, 2):
        arrays = inputs(seed)
        for actual, (case, dtype, eager) in zip(compiled(*arrays), results(*arrays), strict=True):
            tolerance = ROUNDING[dtype]
            np.testing.assert_allclose(
                actual, eager, tolerance, tolerance, err_msg=case.id, strict=True
            )


@pytest.mark.parametrize("name", [name for name, cases in ROWS.items() if cases])
def test_a_traced_program_can_be_differentiated_like_its_function(name):
    """So no primitive may lack the rule that the op around it has."""
    for case in ROWS[name]:
        program = trace(lambda *xs, fn=case.fn: [fn(*map(tg.Tensor, xs))], case.inputs(0))
        (output,) = program.outputs
        replayed = replace(
            case, fn=lambda *xs, p=program, out=output: p.evaluate(*xs).get(out, out.constant)
        )
        arrays = case.inputs(1)
        with np.errstate(divide="ignore"):  # the norm of nothing is the square root of 0
            results = [value_and_gradients(one, arrays) for one in (replayed, case)]
        for actual, eager in zip(*results, strict=True):
            np.testing.assert_allclose(actual, eager, 1e-11, 1e-11, err_msg=case.id)

"""Every row of the op table, mapped, equals a loop over the examples."""

import numpy as np
import pytest
from op_table import TABLE

import tinygrad_mlp as tg

ROWS = {name: [case for case in cases if case.traceable] for name, cases in TABLE.items()}
SIZE = 5  # unlike any axis of an example, so that a mix-up shows


def ways_to_map(case):
    count = len(case.shapes)
    alone = [tuple(0 if k == n else None for k in range(count)) for n in range(count)]
    return {(0,) * count, *alone}


def assert_close(actual, expected, case):
    np.testing.assert_allclose(actual, expected, 1e-10, 1e-10, err_msg=case.id, strict=True)


def check(case, axes):
    seeds = [[n if axis == 0 else 0 for axis in axes] for n in range(SIZE)]
    rows = [[case.inputs(seed)[k] for k, seed in enumerate(row)] for row in seeds]
    batch = [np.stack(xs) if axis == 0 else xs[0] for *xs, axis in zip(*rows, axes, strict=True)]
    # An ndarray would not hand `x.dot(y)` or `x[indices]` over to us.
    batch = [x if axis == 0 else tg.Tensor(x) for x, axis in zip(batch, axes, strict=True)]
    mapped = tg.vmap(case.fn, axes)
    expected = np.stack([case.expected(*row) for row in rows])
    assert_close(mapped(*batch), expected, case)
    if expected.dtype.kind != "f":
        return

    def gradients(seed, *row):
        return tg.vjp(case.fn, *row)[1](seed)

    cotangents = np.cos(np.nan_to_num(expected))
    looped = [gradients(seed, *row) for seed, row in zip(cotangents, rows, strict=True)]
    inside = tg.vmap(gradients, (0, *axes))(cotangents, *batch)
    outside = tg.vjp(mapped, *batch)[1](cotangents)
    for k, axis in enumerate(axes):
        each = np.stack([grads[k] for grads in looped])
        assert_close(inside[k], each, case)
        assert_close(outside[k], each if axis == 0 else each.sum(axis=0), case)


@pytest.mark.parametrize("name", [name for name, cases in ROWS.items() if cases])
def test_values_and_gradients_inside_and_outside_vmap(name):
    for case in ROWS[name]:
        for axes in ways_to_map(case):
            check(case, axes)

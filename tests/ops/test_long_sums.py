"""Sums of many float32 or float16 terms. Equal terms are the worst case: their errors add up."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_mlp.engine.sums import sum_over


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "shape", "axes", "tolerance"),
    [
        (np.float32, (1_000_000, 2), (0,), 1e-6),
        (np.float32, (2, 1_000_000), (1,), 1e-6),
        (np.float32, (500, 2, 500, 2), (2, 0), 1e-6),
        (np.float32, (8192, 2), (0,), 1e-6),
        (np.float32, (1024, 2), (0,), 3e-5),
        (np.float32, (3, 2), (), 0),
        (np.float16, (500, 2), (0,), 1e-3),
        (np.float16, (2, 50_000), (1,), 1e-3),
    ],
)
def test_sum_over_is_accurate_in_any_layout(dtype, shape, axes, tolerance, order, keepdims):
    terms = np.full(shape, 0.1, dtype, order)
    exact = terms.astype(np.float64).sum(axes, keepdims=keepdims)
    assert_allclose(sum_over(terms, axes, keepdims), exact.astype(dtype), tolerance, strict=True)

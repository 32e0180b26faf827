"""Numba and the native back end share one LLVM, with its process-wide options."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

TAKE_TURNS = """
import sys
import numpy as np
import tinygrad_mlp as tg

def with_numba(n):
    import numba

    assert numba.njit(lambda x: (x * x).sum())(np.arange(n)) == (n - 1) * n * (2 * n - 1) // 6

def with_ours(n):
    x = np.linspace(-1, 1, n)[:, None]
    native, eager = (
        tg.fit(tg.MLP([1, 8, 1], seed=0), x, x * x, tg.mse, epochs=5, seed=0, backend=backend)
        for backend in ("native", "eager")
    )
    np.testing.assert_allclose(native.loss, eager.loss, rtol=1e-9)

for n, name in enumerate(sys.argv[1:] * 2, start=10):
    globals()[name](n)
"""


@pytest.mark.skipif(find_spec("numba") is None, reason="needs Numba")
@pytest.mark.parametrize("order", [("with_numba", "with_ours"), ("with_ours", "with_numba")])
def test_each_compiles_before_and_after_the_other(order):
    subprocess.run([sys.executable, "-c", TAKE_TURNS, *order], check=True)

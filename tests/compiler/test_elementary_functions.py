"""Elementary functions against NumPy in extended precision, on every target that runs here."""

import numpy as np
import pytest
from native_targets import RUNNABLE

from tinygrad_mlp.compiler.executable import compile_function

FUNCTIONS = [np.exp, np.expm1, np.log, np.log1p, np.log2, np.log10, np.tanh]
FUNCTIONS += [np.sinh, np.cosh, np.sin, np.cos, np.tan, np.arctan]
MOST_ULPS = 3


def whole_range(dtype):
    """Random bit patterns cover every magnitude; the rest crowd where the functions change."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(40_000 * limits.dtype.itemsize), dtype)
    edge = np.log(limits.max)
    spans = [(-1, 1), (0.5, 2), (-25, 25), (-1.2 * edge, 1.2 * edge), (edge - 1, edge + 1)]
    crowded = [rng.uniform(low, high, 20_000) for low, high in spans]
    crowded += [rng.uniform(-2e6, 2e6, 20_000), np.arange(0, 1.4e6, 7) * (np.pi / 2)]
    special = [0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    special = np.array(special, dtype)
    return np.concatenate(
        [patterns[np.isfinite(patterns)], *crowded, special, -special], dtype=dtype
    )


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_within_a_few_units_in_the_last_place(dtype, target):
    x = whole_range(dtype)
    results = compile_function(lambda x: [f(x) for f in FUNCTIONS], [x], "native", target)(x)
    for function, result in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            ulps = abs(result - exact)[finite] / np.spacing(np.nextafter(abs(rounded[finite]), 0))
        np.testing.assert_array_equal(result[~finite], rounded[~finite], function.__name__)
        most = 5 if function is np.tan else MOST_ULPS  # it is a quotient of two of the others
        assert ulps.max() <= most, (function.__name__, x[finite][ulps.argmax()])


@pytest.mark.parametrize("odd", [np.tanh, np.sinh, np.sin, np.tan, np.arctan])
def test_odd_functions_keep_the_sign_of_zero(odd):
    x = np.array([0.0, -0.0])
    (result,) = compile_function(lambda x: [odd(x)], [x], "native")(x)
    assert np.signbit(result).tolist() == [False, True]

"""The op table through ONNX Runtime."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_table import TABLE
from scipy import special

import tinygrad_mlp as tg

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

ROUNDING = {np.float64: 1e-12, np.float32: 2e-5}
# What docs/onnx.md lists as refused. Any other row must be exported.
REFUSED = re.compile(
    "Cannot export (an index that is a lone True or False|the op (solve|inv|pinv|det|slogdet|qr|"
    "cholesky|eigh|svd|gamma|gammaln|beta|betaln|psi|zeta|erfcx|erfc?inv|ndtri|log_ndtr)) "
)
CASES = [case for cases in TABLE.values() for case in cases if case.traceable]


def exported(fn, arrays, tmp_path):
    """`fn` as ONNX Runtime computes it. An input must have an axis, so each is given one more."""
    path, example = tmp_path / "op.onnx", tuple(array[None] for array in arrays)
    tg.export_onnx(lambda *xs: fn(*(x[0, ...] for x in xs)), path, example, fixed_shapes=True)
    onnx.checker.check_model(path, full_check=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(path, options)
    return lambda *xs: session.run(None, {f"input_{k}": x[None] for k, x in enumerate(xs)})[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_onnx_runtime_agrees_on_new_inputs(case, tmp_path):
    for dtype, tolerance in ROUNDING.items():
        arrays = case.inputs(1, dtype)
        try:
            found = exported(case.fn, case.inputs(0, dtype), tmp_path)(*arrays)
        except tg.TraceError as error:
            assert REFUSED.match(str(error)), error
            continue
        assert_allclose(found, case.expected(*arrays), tolerance, tolerance, strict=True)


SIZES = [0, 1e-30, 1e-9, 0.3, 1, np.pi / 2, 2.5, 3, 30, 89, np.inf]
EXTREMES = np.array([*SIZES, *np.negative(SIZES), np.nan])
UNARY = [np.expm1, np.log1p, np.sinh, np.cosh, np.tanh, np.arctan, np.sign, np.rint]
UNARY += [np.arcsin, np.arccos, np.arcsinh, np.arccosh, np.arctanh, np.cbrt, np.exp2, np.trunc]
UNARY += [special.erf, special.erfc, special.ndtr]
UNARY += [np.isnan, np.isinf, np.isfinite, tg.relu, tg.sigmoid, tg.softplus, tg.silu, tg.gelu]
BINARY = [np.maximum, np.minimum, np.remainder, np.floor_divide, np.logaddexp, np.not_equal]
BINARY += [np.hypot, np.arctan2, np.heaviside]
REDUCTIONS = [
    np.sort,
    np.cumprod,
    np.max,
    np.min,
    np.argmax,
    np.argmin,
    np.any,
    np.all,
    tg.logsumexp,
]


def pairs(values):
    return np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)


def applied(fn):
    if fn in REDUCTIONS:
        return lambda x: fn(x, axis=1)
    return lambda x: fn(x[:, 0], x[:, 1]) if getattr(fn, "nin", 1) == 2 else fn(x)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("fn", UNARY + BINARY + REDUCTIONS, ids=lambda fn: fn.__name__)
def test_tiny_huge_and_missing_numbers(fn, dtype, tmp_path):
    x, fn = pairs(EXTREMES).astype(dtype), applied(fn)
    with np.errstate(all="ignore"):
        found = exported(fn, [np.ones_like(x)], tmp_path)(x)
        assert_allclose(found, fn(x), ROUNDING[dtype], 1e-36, strict=True)


@pytest.mark.parametrize("fn", [np.sin, np.cos])
def test_float64_waves_at_their_zeros_and_peaks(fn, tmp_path):
    x = np.array([0, 5e-324, np.pi / 2, np.pi, -1.5 * np.pi, 1e6])
    assert_allclose(exported(fn, [x], tmp_path)(x), fn(x), 0, 1e-15)


ON_INTEGERS = [np.add, np.multiply, np.maximum, np.minimum, np.remainder, np.floor_divide, np.less]
ON_INTEGERS += [np.bitwise_xor, np.invert, np.absolute, np.sign, np.max, np.min, np.argmin]
ON_INTEGERS += [lambda x: x >> 3, lambda x: x**3, lambda x: x.astype(np.int64).sum(1)]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64])
@pytest.mark.parametrize("fn", ON_INTEGERS, ids=lambda fn: fn.__name__)
def test_integers_wrap_and_round_as_numpys_do(fn, dtype, tmp_path):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, -1, 2, 7, -7, 2**31, 2**32 + 5, limits.min, limits.max])
    x, fn = pairs(values.astype(dtype)), applied(fn)
    with np.errstate(all="ignore"):
        found = exported(fn, [np.ones_like(x)], tmp_path)(x)
        np.testing.assert_array_equal(found, fn(x), strict=True)

"""The ufuncs of scipy.special. They are known by name, so SciPy is imported only by the user."""

import math
from collections.abc import Callable
from importlib import import_module

import numpy as np

from tinygrad_mlp.engine.core import Op, Rule
from tinygrad_mlp.engine.dispatch import SCIPY_UFUNCS, Value, as_value
from tinygrad_mlp.ops.activations import sigmoid_op, softplus_op
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.normal import normal_density

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _scipy_op(name: str, *rules: Rule | None) -> Op:
    """An op that SciPy computes. Only a call of one of its ufuncs leads here."""
    return op(
        name,
        lambda *args: getattr(import_module("scipy.special"), name)(*args),
        *rules,
        elementwise=True,
        primitive=True,
        spelling=f"scipy.special.{name}",
    )


def _log_ndtr_rule(grad: Value, out: Value, x: Value) -> Value:
    """The density over the area. Far to the left both underflow, so erfcx gives their ratio."""
    is_left = x < 0
    left = math.sqrt(2 / math.pi) / erfcx(np.where(is_left, -x, 0) / math.sqrt(2))
    return grad * np.where(is_left, left, normal_density(x) * np.exp(np.where(is_left, 0, -out)))


erf = _scipy_op("erf", lambda grad, out, x: grad * _ERF_SLOPE * np.exp(-x * x))
erfc = _scipy_op("erfc", lambda grad, out, x: -grad * _ERF_SLOPE * np.exp(-x * x))
erfcx = _scipy_op("erfcx", lambda grad, out, x: grad * (2 * x * out - _ERF_SLOPE))
erfinv = _scipy_op("erfinv", lambda grad, out, x: grad * np.exp(out * out) / _ERF_SLOPE)
erfcinv = _scipy_op("erfcinv", lambda grad, out, x: -grad * np.exp(out * out) / _ERF_SLOPE)
ndtr = _scipy_op("ndtr", lambda grad, out, x: grad * normal_density(x))
ndtri = _scipy_op("ndtri", lambda grad, out, x: grad / normal_density(out))
log_ndtr = _scipy_op("log_ndtr", _log_ndtr_rule)

gamma = _scipy_op("gamma", lambda grad, out, x: grad * out * psi(x))
gammaln = _scipy_op("gammaln", lambda grad, out, x: grad * psi(x))
betaln = _scipy_op(
    "betaln",
    lambda grad, out, a, b: grad * (psi(a) - psi(a + b)),
    lambda grad, out, a, b: grad * (psi(b) - psi(a + b)),
)
beta = _scipy_op(
    "beta",
    lambda grad, out, a, b: grad * out * (psi(a) - psi(a + b)),
    lambda grad, out, a, b: grad * out * (psi(b) - psi(a + b)),
)
# Digamma. Its derivatives of every order are multiples of zeta(s, x), the sum of (x + k)**-s.
psi: Op = _scipy_op("psi", lambda grad, out, x: grad * zeta(2.0, x))
zeta: Op = _scipy_op("zeta", None, lambda grad, out, s, x: -s * grad * zeta(s + 1, x))


# The rest are written in NumPy's functions, so that they can become native code.


def _logit(p: Value) -> Value:
    is_central = abs(p - 0.5) < 0.25  # where the odds are so near 1 that their log loses digits
    with np.errstate(divide="ignore"):
        excess = np.where(is_central, 2 * p - 1, 0) / np.where(is_central, 1 - p, 1)
        return np.where(is_central, np.log1p(excess), np.log(p / (1 - p)))


def _times_log(name: str, log: np.ufunc, shift: int) -> Op:
    """`x * log(y)`, but 0 where `x` is, for a `log` that is infinite at `y = -shift`."""

    def forward(x: Value, y: Value) -> Value:
        with np.errstate(divide="ignore"):
            return x * log(np.where((x == 0) & ((y <= -shift) | (y == np.inf)), 1, y))

    return op(
        name,
        forward,
        lambda grad, out, x, y: grad * log(y),
        lambda grad, out, x, y: grad * x / np.where((x == 0) & (y == -shift), 1, y + shift),
        elementwise=True,
        spelling=f"scipy.special.{name}",
    )


logit = op(
    "logit",
    _logit,
    lambda grad, out, p: grad / (p * (1 - p)),
    elementwise=True,
    spelling="scipy.special.logit",
)
xlogy, xlog1py = _times_log("xlogy", np.log, 0), _times_log("xlog1py", np.log1p, 1)


def _on_floats(name: str, function: Callable[..., Value]) -> None:
    """Give `function` its arguments in the dtype that SciPy would compute in."""

    def implementation(*args: Value) -> Value:
        given = [arg if type(arg) in (int, float) else as_value(arg) for arg in args]
        dtypes = [getattr(arg, "dtype", type(arg)) for arg in given]
        dtype = getattr(import_module("scipy.special"), name).resolve_dtypes((*dtypes, None))[-1]
        floats = map(as_value, given)
        return function(*(x if x.dtype == dtype else x.astype(dtype) for x in floats))

    SCIPY_UFUNCS[name] = implementation


for _op in (erf, erfc, erfcx, erfinv, erfcinv, ndtr, ndtri, log_ndtr):
    SCIPY_UFUNCS[_op.name] = _op
for _op in (gamma, gammaln, beta, betaln, psi):
    SCIPY_UFUNCS[_op.name] = _op
for _op in (logit, xlogy, xlog1py):
    _on_floats(_op.name, _op)
_on_floats("expit", sigmoid_op)
_on_floats("log_expit", lambda x: -softplus_op(-x))

"""The rarer elementary functions, and SciPy's ufuncs."""

import numpy as np
from scipy import special

from op_table.cases import POSITIVE, SMALL, binary, case, unary
from tinygrad_mlp.ops.special import erfcx, zeta

CHANCES = (0.05, 0.95)


def _rows(cases, *functions, **options):
    return {fn.__name__: cases(fn, **options) for fn in functions}


def _of_two_arrays(fn, **options):
    """Old versions of SciPy take a Python number for a float64."""
    return binary(fn, **options)[:4]


ROWS = {
    **_rows(unary, np.exp2, np.arcsinh, np.trunc, np.conjugate, np.real),
    **_rows(unary, np.deg2rad, np.radians, np.rad2deg, np.degrees),
    **_rows(unary, np.arcsin, np.arccos, np.arctanh, special.erfinv, domain=SMALL),
    **_rows(binary, np.hypot, np.arctan2, np.logaddexp2),
    "cbrt": [*unary(np.cbrt, domain=POSITIVE), case(np.cbrt, (3,), domain=(-3, -1))],
    "arccosh": unary(np.arccosh, domain=(1.2, 3)),
    "sinc": [*unary(np.sinc), case(np.sinc, (9,), domain=(-0.2, 0.2))],
    "heaviside": [
        *binary(np.heaviside),
        case(lambda x: np.heaviside(np.int8([-1, 0, 1]), x), (3,)),
    ],
    **_rows(unary, special.expit, special.log_expit, special.erf, special.erfc, special.ndtr),
    **_rows(unary, special.logit, special.ndtri, special.erfcinv, domain=CHANCES),
    **_rows(unary, special.gamma, special.gammaln, domain=POSITIVE),
    **_rows(_of_two_arrays, special.xlogy, special.xlog1py, special.betaln, domain=POSITIVE),
    "beta": _of_two_arrays(special.beta, domain=POSITIVE),
    "log_ndtr": [
        *unary(special.log_ndtr),
        case(lambda x: special.log_ndtr(x) / 50, (3,), domain=(-41, -39)),
    ],
    "erfcx": unary(erfcx, oracle=special.erfcx, domain=SMALL),
    "psi": [*unary(special.digamma, domain=POSITIVE), case(special.psi, (3,), domain=(-1.7, -1.3))],
    "zeta": unary(lambda x: zeta(2.0, x), oracle=lambda x: special.zeta(2.0, x), domain=POSITIVE),
}

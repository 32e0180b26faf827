"""Grids, polynomials, numerical calculus and covariance, as their formulas."""

from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.engine.conversions import as_operand
from tinygrad_mlp.engine.dispatch import Value, as_float, as_value, implements
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.views import scalar_if_0d


@implements(np.linspace)
def _linspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Value:
    floats = np.result_type(as_operand(start), as_operand(stop), 1.0)
    start, stop = as_float(start, floats), as_float(stop, floats)
    span, gaps = stop - start, index(num) - bool(endpoint)
    fractions = np.linspace(0, 1, num, endpoint, dtype=floats).reshape(num, *[1] * span.ndim)
    points = np.moveaxis(np.where(fractions == 1, stop, start + fractions * span), 0, axis)
    if dtype is not None:
        points = (np.floor(points) if np.issubdtype(dtype, np.integer) else points).astype(dtype)
    return (points, span / gaps if gaps > 0 else np.nan) if retstep else points


@implements(np.meshgrid)
def _meshgrid(
    *xi: Value, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f'The indexing of meshgrid is "xy" or "ij", not {indexing!r}.')
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        as_value(x).reshape([-1 if k == axis else 1 for k in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grid.copy() for grid in (grids if sparse else np.broadcast_arrays(*grids)))


@implements(np.polyval)
def _polyval(p: Value, x: Value) -> Value:
    x = as_value(x)
    total = np.zeros(x.shape, x.dtype)
    for coefficient in as_value(p):  # Horner's rule
        total = total * x + coefficient
    return total


@implements(np.vander)
def _vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:  # noqa: N803
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, not shape {x.shape}.")
    exponents = np.arange(len(x) if N is None else N)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


@implements(np.trapezoid)
def _trapezoid(y: Value, x: Value = None, dx: Value = 1.0, axis: int = -1) -> Value:
    y = np.moveaxis(as_value(y), axis, -1)
    if x is not None:
        x = as_value(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


def _slopes_along(f: Value, spacing: Value, axis: int) -> Value:
    if f.shape[axis] < 2:
        raise ValueError("gradient needs at least two elements along each axis.")
    rises = np.diff(np.moveaxis(f, axis, -1))
    if np.ndim(spacing) == 0:
        slopes = rises / spacing
        inner = (slopes[..., :-1] + slopes[..., 1:]) / 2
    elif np.shape(spacing) == (f.shape[axis],):
        runs = np.diff(as_float(spacing))
        slopes, before, after = rises / runs, runs[:-1], runs[1:]
        inner = (after * slopes[..., :-1] + before * slopes[..., 1:]) / (before + after)
    else:
        raise ValueError("A spacing of gradient is a number, or a coordinate for each element.")
    joined = np.concatenate([slopes[..., :1], inner, slopes[..., -1:]], -1)
    return np.moveaxis(joined, -1, axis).astype(f.dtype)


@implements(np.gradient)
def _gradient(f: Value, *varargs: Value, axis: Any = None) -> Value:
    f = as_float(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise ValueError(f"gradient needs one spacing, or one for each of {len(axes)} axes.")
    slopes = tuple(_slopes_along(f, *pair) for pair in zip(spacings, axes, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _variables(table: Value, rowvar: bool, dtype: Any) -> Value:
    """A row for each variable, and a column for each observation."""
    table = as_float(table, np.dtype(dtype or np.float64))
    if table.ndim > 2:
        raise ValueError(f"A covariance needs a vector or a matrix, not shape {table.shape}.")
    return np.atleast_2d(table if rowvar else table.T)


@implements(np.cov)
def _cov(
    m: Value,
    y: Value = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Value = None,
    aweights: Value = None,
    *,
    dtype: Any = None,
) -> Value:
    rows = _variables(m, rowvar, dtype)
    if y is not None:
        rows = np.concatenate([rows, _variables(y, rowvar, dtype)])
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        deviations = rows - rows.mean(1, keepdims=True)
        return (deviations @ deviations.T / max(rows.shape[1] - ddof, 0)).squeeze()

    counts, trust = (1 if w is None else as_float(w, rows.dtype) for w in (fweights, aweights))
    weights: Value = counts * trust
    if not assertion(np.all((counts >= 0) & (trust >= 0))):
        raise ValueError("The weights of a covariance must not be negative.")
    deviations = rows - np.average(rows, 1, weights, keepdims=True)
    freedom = weights.sum() - ddof * (weights * trust).sum() / weights.sum()
    return (deviations * weights @ deviations.T / np.maximum(freedom, 0)).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Value, y: Value = None, rowvar: bool = True, *, dtype: Any = None) -> Value:
    covariance = np.atleast_2d(_cov(x, y, rowvar, dtype=dtype))
    spread = np.sqrt(np.diagonal(covariance))
    ratio = covariance / spread[:, None] / spread
    ratio = np.where(abs(ratio) > 1, np.sign(ratio), ratio)  # rounding may overshoot
    return scalar_if_0d(ratio.squeeze())

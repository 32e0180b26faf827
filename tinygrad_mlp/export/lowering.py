"""Ops that ONNX lacks, or that ONNX Runtime has only in float32, in terms of those that they have.

A recipe gets tracers, already in the dtypes that NumPy would compute in. Where it calls the very
op that it is a recipe for, it means ONNX's plainer version.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.trace import TraceError, Tracer
from tinygrad_mlp.engine.dispatch import Value, as_float
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.ops.indexing import Key, Slot, fill, index, scatter_add
from tinygrad_mlp.ops.normal import normal_cdf
from tinygrad_mlp.ops.shapes import along


def no_counterpart(what: str, site: Site | None) -> TraceError:
    place = f" at {site}:\n    {site.text}\n" if site else ". "
    return TraceError(
        f"Cannot export {what}{place}ONNX has no counterpart. Write it with other NumPy "
        "functions, or compute it outside the model."
    )


def operand_dtypes(step: Var) -> list[np.dtype[Any]]:
    """The dtypes to which NumPy converts a step's arguments before it computes."""
    assert step.op is not None
    if step.kind == "where":
        return [np.dtype(bool), step.dtype, step.dtype]
    given: list[Any] = [arg.dtype if isinstance(arg, Var) else _weak(arg) for arg in step.args]
    if isinstance(step.op.forward, np.ufunc):
        return [*step.op.forward.resolve_dtypes((*given, None))[:-1]]
    return given


def _weak(number: Any) -> Any:
    return np.dtype(bool) if isinstance(number, bool) else int if isinstance(number, int) else float


def _log1p(x: Value) -> Value:
    rounded = 1 + x  # the quotient below makes up for this rounding
    return np.where((rounded == 1) | (x == np.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Value) -> Value:
    return np.where(abs(x) < 1, np.tanh(x / 2) * (np.exp(x) + 1), np.exp(x) - 1)


def _cosh(x: Value) -> Value:
    root = np.exp(abs(x) / 2)  # exp(x) would overflow before cosh(x) does
    return root / 2 * root + 0.5 / root / root


def _cos(x: Value) -> Value:
    return 1 - 2 * np.square(np.sin(x / 2)) if x.dtype == np.float64 else np.cos(x)


def _arctan(x: Value) -> Value:
    if x.dtype != np.float64:
        return np.arctan(x)
    x = np.clip(x, -1e30, 1e30)
    rough = np.arctan(x.astype(np.float32)).astype(np.float64)
    sin, cos = np.sin(rough), np.cos(rough)
    return rough + (x * cos - sin) / (cos + x * sin)  # the error is so small as to be its tangent


def _arctan2(y: Value, x: Value) -> Value:
    def is_negative(z: Value) -> Value:
        return (z < 0) | (1 / z < 0)  # -0.0 is too

    size = np.arctan(np.where(abs(x) == abs(y), (x != 0).astype(x.dtype), abs(y / x)))
    size = np.where(is_negative(x), math.pi - size, size)
    return np.where(is_negative(y), -size, size)


def _hypot(x: Value, y: Value) -> Value:
    large, small = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    length = large * np.sqrt(1 + np.square(np.where(large == 0, 0, small / large)))
    return np.where(np.isinf(x) | np.isinf(y), np.inf, length)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    return np.sign(x) * np.where(size > 1e9, np.log(size) + math.log(2), near)


def _erf(x: Value) -> Value:
    x = as_float(x)
    square = x * x
    series = 2 / math.sqrt(math.pi) * x * (1 - square * (1 / 3 - square * (1 / 10 - square / 42)))
    return np.where(abs(x) < 0.02, series, 2 * normal_cdf(math.sqrt(2) * x) - 1)


def _logaddexp(x: Value, y: Value) -> Value:
    return np.maximum(x, y) + np.log1p(np.exp(-abs(np.where(x == y, 0, x - y))))


def _power(x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return x**y
    if y.symbol.constant is None or y.ndim or y.example > 64:  # ONNX Runtime would round
        raise no_counterpart("a power of integers, unless it is small and fixed,", Site.here())
    return math.prod([x] * int(y.example), start=x * 0 + 1)


def _right_shift(x: Value, y: Value) -> Value:
    if y.symbol.constant is None or np.any((y.example < 0) | (y.example > 62)):
        raise no_counterpart("a right_shift, unless it is by 0 to 62 fixed places,", Site.here())
    return (x.astype(np.int64) // 2 ** y.example.astype(np.int64)).astype(x.dtype)


def _remainder(x: Value, y: Value) -> Value:
    """ONNX's has the sign of `x` for floats, where NumPy's has that of `y`."""
    if x.dtype.kind != "f":
        return x % _safe_divisor(y)
    rest = x % y
    return np.where(_has_other_sign(rest, y), rest + y, rest)


def _floor_divide(x: Value, y: Value) -> Value:
    """ONNX has one only for integers, and it rounds toward zero."""
    if x.dtype.kind != "f":
        quotient = x // _safe_divisor(y)
        is_above = _has_other_sign(x - quotient * _safe_divisor(y), y)
        return np.where(_safe_divisor(y) == y, quotient - is_above, x * y)
    by_infinity = np.rint(x / y) - _has_other_sign(x, y)
    return np.where(y == 0, x / y, np.where(np.isinf(y), by_infinity, np.rint((x - x % y) / y)))


def _safe_divisor(y: Value) -> Value:
    """A processor traps on dividing integers by 0, and may by -1."""
    return np.where((y == 0) | (y == -1), 1, y)


def _has_other_sign(rest: Value, y: Value) -> Value:
    return (rest != 0) & ((rest < 0) != (y < 0))


def _sum(x: Value, **settings: Any) -> Value:
    """ONNX Runtime adds integers as floats, so wide ones are added half by half."""
    if x.dtype != np.int64:
        return x.sum(**settings)
    return (x >> 32).sum(**settings) * 2**32 + (x & (2**32 - 1)).sum(**settings)


def _argsort(x: Value, axis: int, kind: Any) -> Value:
    """ONNX's is stable, but has no place for NaN. A second pass moves those to the end."""
    if x.dtype.kind != "f":
        return np.argsort(x, axis, stable=True)
    order = np.argsort(np.where(np.isnan(x), np.inf, x), axis, stable=True)
    is_last = np.take_along_axis(np.isnan(x), order, axis)
    return np.take_along_axis(order, np.argsort(is_last, axis, stable=True), axis)


def _cumprod(x: Value, axis: int) -> Value:
    factors = [x[along(axis, slice(k, k + 1))] for k in range(x.shape[axis])]
    if x.dtype.kind != "f":
        factors = [factor.astype(np.int64) for factor in factors]
    return np.concatenate([*accumulate(factors, np.multiply)], axis) if factors else x


def _convolve(a: Value, v: Value, mode: str) -> Value:
    a, v = (a, v) if a.shape[-1] >= v.shape[-1] else (v, a)
    width = v.shape[-1]
    if mode == "full":
        margin = np.zeros((*a.shape[:-1], width - 1), a.dtype)
        a = np.concatenate([margin, a, margin], -1)
    windows = np.arange(a.shape[-1] - width + 1)[:, None] + np.arange(width)[::-1]
    return (a[..., windows] @ v[..., None])[..., 0]


def _extreme(reduce: Callable[..., Value]) -> Callable[..., Value]:
    """ONNX's max and min may pass over a NaN."""

    def recipe(x: Value, **settings: Any) -> Value:
        found = reduce(x, **settings)
        if x.dtype.kind != "f":
            return found
        return np.where(np.any(np.isnan(x), **settings), np.nan, found)

    return recipe


def _position(find: Callable[..., Value]) -> Callable[..., Value]:
    """ONNX's argmax and argmin need an axis, and do not stop at the first NaN."""

    def recipe(x: Value, axis: int | None, keepdims: bool) -> Value:
        if axis is None or not x.ndim:
            return recipe(x.ravel(), 0, False).reshape((1,) * x.ndim if keepdims else ())
        found = find(x, axis, keepdims=keepdims)
        if x.dtype.kind != "f":
            return found
        first_nan = find(np.isnan(x) == (find is np.argmax), axis, keepdims=keepdims)
        return np.where(np.any(np.isnan(x), axis, keepdims=keepdims), first_nan, found)

    return recipe


def _index(x: Value, *arrays: Value, key: Key) -> Value:
    """NumPy's indexing, as slices and then a lookup along one axis or along the leading ones."""
    parts = [piece for part in fill(key, iter(arrays)) for piece in _without_masks(part)]
    places = [k for k, part in enumerate(parts) if _picks(part)]
    are_adjacent = all(map(_picks, parts[min(places, default=0) : max(places, default=-1) + 1]))
    unnamed = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    end = next((k for k, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[end : end + 1] = [slice(None)] * unnamed

    slices = [part if type(part) is slice else slice(None) for part in parts if part is not None]
    if any(part != slice(None) for part in slices):
        x = index(x, key=tuple(slices))
    if new_axes := [k for k, part in enumerate(parts) if part is None]:
        x = np.expand_dims(x, new_axes)
    picks = {k: np.int64(p) if type(p) is int else p for k, p in enumerate(parts) if _picks(p)}
    if not picks:
        return x
    if len(picks) == 1:
        return index(x, *picks.values(), key=along(min(picks), Slot.ARRAY))
    shape = np.broadcast_shapes(*(pick.shape for pick in picks.values()))
    stretched = [np.broadcast_to(pick, shape) for pick in picks.values()]
    x = np.moveaxis(x, [*picks], range(len(picks)))
    x = index(x, *stretched, key=(Slot.ARRAY,) * len(picks))
    start = min(picks) if are_adjacent else 0  # where NumPy puts the picks' own axes
    return np.moveaxis(x, range(len(shape)), range(start, start + len(shape)))


def _picks(part: Any) -> bool:
    return part is not None and part is not Ellipsis and type(part) is not slice


def _without_masks(part: Any) -> Sequence[Any]:
    """A mask is the positions at which it is true. The tracer has seen to it that it is fixed."""
    if type(part) is not bool and getattr(part, "dtype", None) != np.dtype(bool):
        return [part]
    if np.ndim(part) == 0:
        raise no_counterpart("an index that is a lone True or False", Site.here())
    return np.nonzero(part.example)


def _scatter_add(
    *inputs: Value, keys: Sequence[Key], edges: Sequence[int], shape: tuple[int, ...]
) -> Value:
    """Any scatter, as one into a flat array."""
    size = math.prod(shape)
    numbers: Value = np.arange(size).reshape(shape)
    numbers = Tracer(inputs[0].tracing, Var.of(numbers), numbers)  # it may grow with the batch
    places = [index(numbers, *inputs[edges[k] : edges[k + 1]], key=at) for k, at in enumerate(keys)]
    values = [np.broadcast_to(part, at.shape) for part, at in zip(inputs, places, strict=False)]
    flat = [np.concatenate(arrays, axis=None) for arrays in (values, places)]
    return scatter_add(*flat, keys=((Slot.ARRAY,),), edges=(1, 2), shape=(size,)).reshape(shape)


RECIPES: dict[str, Callable[..., Value]] = {
    "square": lambda x: x * x,
    "power": _power,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "right_shift": _right_shift,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    # ONNX Runtime 1.22 gets these three wrong for integers that need all 32 bits or more.
    "maximum": lambda x, y: np.maximum(x, y) if x.dtype.kind == "f" else np.where(x > y, x, y),
    "minimum": lambda x, y: np.minimum(x, y) if x.dtype.kind == "f" else np.where(x < y, x, y),
    "sign": lambda x: np.sign(x) if x.dtype.kind == "f" else (x > 0).astype(x.dtype) - (x < 0),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": _hypot,
    "exp2": lambda x: 2**x,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "logaddexp2": lambda x, y: _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    "cos": _cos,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arctan": _arctan,
    "arctan2": _arctan2,
    "arcsin": lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arcsinh": _arcsinh,
    "arccosh": lambda x: 2 * np.arcsinh(np.sqrt((x - 1) / 2)),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "erf": _erf,
    "erfc": lambda x: 2 * normal_cdf(-math.sqrt(2) * x),
    "ndtr": lambda x: normal_cdf(as_float(x)),
    "cosh": _cosh,
    "sinh": lambda x: np.tanh(x) * np.cosh(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "invert": lambda x: np.logical_not(x) if x.dtype == bool else ~x,
    "sum": _sum,
    "cumprod": _cumprod,
    "argsort": _argsort,
    "convolve": _convolve,
    "max": _extreme(np.max),
    "min": _extreme(np.min),
    "argmax": _position(np.argmax),
    "argmin": _position(np.argmin),
    "count_nonzero": lambda x, **settings: x.astype(bool).sum(**settings),
    "any": lambda x, **settings: np.count_nonzero(x, **settings) > 0,
    "all": lambda x, **settings: np.count_nonzero(np.logical_not(x), **settings) == 0,
    "index": _index,
    "scatter_add": _scatter_add,
}

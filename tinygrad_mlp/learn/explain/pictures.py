"""Arrays as something to look at: measured, and shrunk to fit a page."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array

_MOST_NUMBERS = 6  # along each side of an array that is shown as numbers
_MOST_CELLS = 24  # along each side of a heat map
_SHADES = 20


def rms(array: Array) -> float:
    """The root mean square: the size of a typical element, however many there are."""
    sizes = np.abs(array.astype(float))
    peak = float(sizes.max(initial=0))
    # Scaled first, since the square of a vanishing gradient would vanish altogether.
    return peak * float(np.mean((sizes / peak) ** 2)) ** 0.5 if 0 < peak < np.inf else peak


def number(value: Any) -> str:
    return f"{float(value) + 0:.4g}"  # adding 0 turns -0 into 0


def brief(array: Array) -> str:
    """The values in a few characters."""
    if array.ndim == 0:
        return number(array)
    if array.size <= 2:
        return f"[{', '.join(map(number, array.flat))}]"
    return f"rms {number(rms(array))}"


def picture(array: Array) -> dict[str, Any]:
    """What the page draws for `array`: shaded cells, with either their numbers or statistics."""
    drawn: dict[str, Any] = {
        "shape": str(array.shape),
        "brief": brief(array),
        "size": f"{rms(array):.2g}",
    }
    if array.size == 0:
        return drawn
    table = array.astype(float).reshape(-1, array.shape[-1] if array.ndim else 1)
    finite = table[np.isfinite(table)]
    if max(table.shape) <= _MOST_NUMBERS:
        drawn["numbers"] = [list(map(number, row)) for row in table]
    else:
        drawn["statistics"] = _statistics(finite, table.size)
    cells = _pooled(table)
    with np.errstate(all="ignore"):
        shades = np.rint(cells / (np.abs(finite).max(initial=0) or 1) * _SHADES)
    drawn["shades"] = [
        [int(s) if math.isfinite(s) else None for s in row] for row in shades.tolist()
    ]
    drawn["pooled"] = cells.shape != table.shape
    return drawn


def _statistics(finite: Array, size: int) -> list[tuple[str, str]]:
    facts = [("not finite", str(size - finite.size))] if finite.size < size else []
    if finite.size:
        mean = (finite / finite.size).sum()  # divided first, so that the sum cannot overflow
        measures = {"min": finite.min(), "max": finite.max(), "mean": mean, "rms": rms(finite)}
        facts += [(name, number(value)) for name, value in measures.items()]
    return facts


def _pooled(table: Array) -> Array:
    """Each block as its most extreme element, so that no outlier or NaN is averaged away."""
    for axis, length in enumerate(table.shape):
        starts = np.arange(0, length, -(-length // _MOST_CELLS))
        high = np.maximum.reduceat(table, starts, axis)
        low = np.minimum.reduceat(table, starts, axis)
        table = np.where(high >= -low, high, low)
    return table

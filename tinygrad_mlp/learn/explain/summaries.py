"""Arrays in a few characters."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array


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

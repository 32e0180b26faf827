"""Data as people hold it, turned into arrays or refused with the reason."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, unmasked
from tinygrad_mlp.engine.tensor import Tensor

_SCAN_ELEMENTS = 1 << 20


def as_numbers(data: Any, name: str) -> Array:
    """`data` as a numeric array with one row per sample. An array is not copied."""
    try:
        array = np.asarray(data._value if isinstance(data, Tensor) else unmasked(data))
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(_not_numbers(name, str(error))) from None
    if array.dtype.kind not in "biuf":
        raise ValueError(_not_numbers(name, f"it holds values such as {array.ravel()[:1]}"))
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row per sample, but it is a single number.")
    return array


def _not_numbers(name: str, detail: str) -> str:
    return (
        f"{name} must be a dense, rectangular table of numbers ({detail}). Fill in missing "
        "values, and encode text, for instance with np.unique(column, return_inverse=True)."
    )


def require_finite(array: Array, name: str, first_row: int = 0) -> None:
    """Raise, naming the row and column, at the first NaN or infinity."""
    if array.dtype.kind != "f" or array.size == 0:
        return
    rows = max(1, _SCAN_ELEMENTS * len(array) // array.size)
    for start in range(0, len(array), rows):
        finite = np.isfinite(array[start : start + rows])
        if np.count_nonzero(finite) != finite.size:
            row, *columns = np.argwhere(~finite)[0]
            value = array[(start + row, *columns)]
            place = "".join(f", column {column}" for column in columns)
            raise ValueError(
                f"{name} has {'NaN' if np.isnan(value) else value} at row {first_row + start + row}"
                f"{place} (as {array.dtype}). Drop that row, or fill in a finite value."
            )

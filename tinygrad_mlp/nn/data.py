"""Data as people hold it, turned into arrays or refused with the reason."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, NumpyLike, Value, as_float, unmasked
from tinygrad_mlp.ops.logic import assertion

Table: TypeAlias = Any  # an array, or a sparse matrix of SciPy's in CSR format
TUPLE_RULE = " A tuple is several tables only for a forward that takes several, or your own loss."
_BLOCK_ELEMENTS = 1 << 17


def blocks(table: Any) -> Iterator[slice]:
    """Slices that cover the rows of `table`, each small enough to copy."""
    rows = max(1, _BLOCK_ELEMENTS * len(table) // max(table.size, 1))
    return (slice(start, start + rows) for start in range(0, len(table), rows))


def is_sparse(data: Any) -> bool:
    return hasattr(type(data), "tocsr")


def as_table(data: Any, name: str) -> Table:
    """Like `as_numbers`, but a sparse matrix stays sparse."""
    if not is_sparse(data):
        return as_numbers(data, name)
    if data.ndim != 2:
        return as_numbers(data.toarray(), name)
    table = data.tocsr()
    as_numbers(table.data, name)
    return table


def dense_rows(table: Table, rows: Array | slice, dtype: DTypeLike | None = None) -> Array:
    """Some rows of `table` as a contiguous array."""
    if type(table) is np.ndarray or not is_sparse(table):
        return np.ascontiguousarray(table[rows], dtype)
    return np.asarray(table[rows].astype(dtype or table.dtype).toarray())


def row_size(table: Table) -> int:
    return math.prod(table.shape[1:])


def as_numbers(data: Any, name: str) -> Array:
    """`data` as a numeric array with one row per sample. An array is not copied."""
    try:
        array = np.asarray(data.value if isinstance(data, Tensor) else unmasked(data))
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(_not_numbers(data, name, str(error))) from None
    if array.dtype.kind not in "biuf":
        raise ValueError(_not_numbers(data, name, f"it holds values such as {array.ravel()[:1]}"))
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row per sample, but it is a single number.")
    return array


def _not_numbers(data: Any, name: str, detail: str) -> str:
    return (
        f"{name} must be a dense, rectangular table of numbers ({detail}). Fill in missing "
        "values, and encode text, for instance with np.unique(column, return_inverse=True)."
    ) + TUPLE_RULE * isinstance(data, tuple)


def all_finite(array: Value) -> bool:
    """As an assertion, which compiled code repeats. `require_finite` says what is wrong."""
    is_float = array.dtype.kind == "f"
    return not is_float or bool(assertion(np.count_nonzero(np.isfinite(array)) == array.size))


def require_finite(table: Table, name: str, first_row: int = 0) -> None:
    """Raise, naming the row and column, at the first NaN or infinity."""
    if is_sparse(table):
        for position in np.flatnonzero(~np.isfinite(table.data))[:1]:
            row = int(np.searchsorted(table.indptr, position, "right")) - 1
            require_finite(table[row : row + 1].toarray(), name, first_row + row)
        return
    for block in blocks(table) if table.dtype.kind == "f" else ():
        finite = np.isfinite(table[block])
        if np.count_nonzero(finite) != finite.size:
            row, *columns = np.argwhere(~finite)[0]
            value = table[block][(row, *columns)]
            place = "".join(f", column {column}" for column in columns)
            raise ValueError(
                f"{name} has {'NaN' if np.isnan(value) else value} at row "
                f"{first_row + block.start + row}{place} (as {table.dtype}). Drop that row, or "
                "fill in a finite value."
            )


def require_same_rows(tables: dict[str, Table], hint: str = "") -> None:
    (first, count), *others = [(name, table.shape[0]) for name, table in tables.items()]
    for name, rows in others:
        if rows != count:
            raise ValueError(
                f"{first} has {count} rows and {name} has {rows}. They must match, row for row."
                + hint
            )


def as_exact_floats(data: Any, dtype: np.dtype[Any], name: str) -> Value:
    """`data` as an array or Tensor of `dtype`, unless that would round one of its integers."""
    floats = as_float(data, dtype)
    if floats is not data:
        require_exact(data, dtype, name)
    return floats


def require_exact(data: Any, dtype: DTypeLike, name: str) -> None:
    """Raise if `dtype` would round one of the integers in `data`, merging ids that differ."""
    if hasattr(data, "select_dtypes"):  # as one array, a frame's integers might become floats
        data = data.select_dtypes(exclude="floating")
    elif is_sparse(data):
        data = data.tocoo().data
    values = data if isinstance(data, NumpyLike) else np.asarray(data)
    bits = np.finfo(dtype).nmant + 1
    suspects: Iterable[Any] = ()
    if values.dtype.kind in "iu":
        if not _fits(values, bits):
            suspects = (number.item() for number in values.ravel())
    elif values.dtype.kind == "O" or not hasattr(data, "dtype"):  # integers may be among floats
        is_large = abs(values.astype(np.float64)) >= 2**bits
        if is_large.any():
            cells = data.astype(object) if hasattr(data, "iloc") else data
            suspects = np.asarray(cells, object)[is_large]
    for number in suspects:
        if isinstance(number, int | np.integer) and float(np.array(number, dtype)) != int(number):
            raise ValueError(
                f"{name} has the integer {number}, which {np.dtype(dtype)} would round. Number ids "
                "from 0 with np.unique(column, return_inverse=True), and subtract an offset from "
                f"times. If rounding does no harm, convert with .astype(np.{np.dtype(dtype)})."
            )


def _fits(integers: Value, bits: int) -> bool:
    """Whether each spans at most `bits` binary digits, from its highest 1 to its lowest."""
    if 8 * integers.dtype.itemsize <= bits or integers.size == 0:
        return True
    if type(integers) is np.ndarray and -(2**bits) <= integers.min() <= integers.max() <= 2**bits:
        return True
    size = integers if integers.dtype.kind == "u" else np.maximum(integers, -integers)
    lowest_one = size & -size
    return bool(assertion(np.all((integers == 0) | (size >> bits < lowest_one))))


def require_aligned(**tables: Any) -> None:
    """Rows are paired by position. Raise where their pandas labels would pair them otherwise."""
    indexes = [(name, table.index) for name, table in tables.items() if hasattr(table, "iloc")]
    for (name, index), (other_name, other) in combinations(indexes, 2):
        if len(index) == len(other) and not index.equals(other) and set(index) == set(other):
            raise ValueError(
                f"The indexes of {name} and {other_name} hold the same labels in different orders, "
                f"so it is unclear which rows belong together. Pass {other_name}.loc[{name}.index] "
                f"to pair them by label, or {other_name}.to_numpy() to pair them by position."
            )

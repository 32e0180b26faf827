"""The rows that `fit` works on: checked, split and shuffled."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.data import (
    TUPLE_RULE,
    Table,
    as_numbers,
    as_table,
    blocks,
    dense_rows,
    is_sparse,
    require_aligned,
    require_exact,
    require_finite,
    require_same_rows,
)
from tinygrad_mlp.nn.tuples import lone_or_tuple, named


@dataclass(frozen=True)
class Rows:
    """Some rows of x, y and perhaps weights. Subsets share the tables, and copy nothing."""

    x: tuple[Table, ...]  # a table for each input
    y: tuple[Array, ...]
    weights: Array | None
    chosen: Array
    input_dtypes: tuple[np.dtype[Any], ...]  # what the model is given; a table may hold another

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        return (*self.x, *self.y) if self.weights is None else (*self.x, *self.y, self.weights)

    @cached_property
    def is_ready(self) -> bool:
        """Whether compiled code can read the tables as they are."""
        return tuple(table.dtype for table in self.x) == self.input_dtypes and all(
            not is_sparse(table) and table.flags.c_contiguous and table.dtype.isnative
            for table in self.tables
        )

    def inputs(self, rows: Array | slice) -> tuple[Array, ...]:
        return (*map(dense_rows, self.x, repeat(rows), self.input_dtypes),)

    def targets(self, rows: Array | slice) -> list[Any]:
        """These rows of y, and of the weights if there are any: what a loss takes."""
        y = lone_or_tuple([dense_rows(y, rows, y.dtype.newbyteorder("=")) for y in self.y])
        return [y] if self.weights is None else [y, self.weights[rows]]

    def batch(self, rows: Array | slice) -> tuple[Any, ...]:
        """The arguments of a Step. Their leaves are in the order of `tables`."""
        return (self.inputs(rows), *self.targets(rows))

    def as_batch(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """The same, from some rows of each of `tables`."""
        x, y = len(self.x), len(self.x) + len(self.y)
        return (tuple(arrays[:x]), lone_or_tuple(arrays[x:y]), *arrays[y:])


def load_rows(
    inputs: Sequence[Any],
    targets: Sequence[Any],
    weights: Any,
    dtype: Any,
    all_float: bool,
    prefix: str = "",
) -> Rows:
    """Integer inputs stay integers unless `all_float`: a user's own model may index with them."""
    x, y = named(f"{prefix}x", inputs), named(f"{prefix}y", targets)
    require_aligned(**x, **y, sample_weight=weights)
    dtypes = {name: dtype if all_float or _holds_floats(x[name], name) else None for name in x}
    x = {name: _input_table(data, name, dtypes[name]) for name, data in x.items()}
    y = {name: _table(data, name, None) for name, data in y.items()}
    tables = x | y
    if weights is not None:
        name = f"{prefix}sample_weight"
        weights = tables[name] = _table(weights, name, None).astype(np.float64)
        if weights.ndim != 1 or (weights < 0).any():
            raise ValueError("sample_weight must have one number per row, and none negative.")
    if (count := next(iter(x.values())).shape[0]) == 0:
        raise ValueError(f"{prefix}x has no rows. Pass at least one.")
    has_tuple = any(isinstance(data, tuple) for data in (*inputs, *targets))
    require_same_rows(tables, TUPLE_RULE if has_tuple else "")
    given = tuple(dtypes[name] or table.dtype.newbyteorder("=") for name, table in x.items())
    return Rows((*x.values(),), (*y.values(),), weights, np.arange(count, dtype=np.int64), given)


def _holds_floats(x: Any, name: str) -> bool:
    sample = getattr(x, "iloc", x)[:1] if getattr(x, "shape", ()) and not is_sparse(x) else x
    return bool(as_table(sample, name).dtype.kind == "f")


def _input_table(data: Any, name: str, dtype: np.dtype[Any] | None) -> Table:
    """A sparse matrix stays one. Like a memory map, it is converted a few batches at a time."""
    if not is_sparse(data):
        return _table(data, name, dtype)
    table = as_table(data, name)
    if dtype is not None:
        require_exact(table, dtype, name)
        with np.errstate(over="ignore"):
            table = table.astype(dtype, copy=False)
    require_finite(table, name)
    return table


def _table(data: Any, name: str, dtype: np.dtype[Any] | None) -> Array:
    """`data` as a contiguous array of `dtype`, copied only if need be. A memory map never is."""
    # A frame is read in blocks, since pandas would first make a whole copy in its own layout.
    source = data if dtype is not None and hasattr(data, "iloc") else as_numbers(data, name)
    wanted = dtype or source.dtype.newbyteorder("=")
    is_array = isinstance(source, np.ndarray)
    if dtype is not None and is_array and not hasattr(data, "dtype"):
        require_exact(data, dtype, name)  # a list's integers may be floats in `source`
    stays = is_array and (
        _is_mapped(source) or (source.dtype == wanted and source.flags.c_contiguous)
    )
    table = source if stays else np.empty(source.shape, wanted)
    for block in blocks(source):
        given = getattr(source, "iloc", source)[block]
        with np.errstate(over="ignore"):
            converted = as_numbers(given, name).astype(wanted, copy=False)
        require_finite(converted, name, block.start)
        if dtype is not None:
            require_exact(given, dtype, name)
        if not stays:
            table[block] = converted
    return table


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def split(rows: Rows, fraction: float, seed: int, has_classes: bool) -> tuple[Rows, Rows]:
    """Training and validation rows. Each class of the first target is split in proportion."""
    count = len(rows.chosen)
    if not 0 < fraction < 1 or count < 2:
        raise ValueError(
            f"validation_fraction must be between 0 and 1, and needs two rows or more; got "
            f"{fraction} and {count} rows."
        )
    held_out = held_out_count(count, fraction)
    rng = np.random.default_rng([seed, 1])
    order = rng.permutation(count)
    # One row from each equal stretch of the rows sorted by target is spread like the targets.
    targets = rows.y[0].reshape(count, -1)
    keys = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
    by_target = order[np.argsort(keys[order], kind="stable")]
    is_held = np.zeros(count, bool)
    edges = np.arange(held_out + 1) * count // held_out
    is_held[by_target[rng.integers(edges[:-1], edges[1:])]] = True
    if has_classes:  # take back a row of any class that training lacks, and give up another
        is_idle = np.zeros(count, bool) if rows.weights is None else rows.weights == 0
        order = order[np.lexsort((is_held[order], is_idle[order]))]
        spare = np.delete(order, _first_of_each_class(targets, order))
        is_held = np.isin(rows.chosen, spare[np.argsort(~is_held[spare], kind="stable")][:held_out])
    if not is_held.any():
        raise ValueError(
            "No row can be held out, since each is the only one of its class. Pass "
            "validation_data in place of validation_fraction."
        )
    return replace(rows, chosen=rows.chosen[~is_held]), replace(rows, chosen=rows.chosen[is_held])


def held_out_count(rows: int, fraction: float) -> int:
    return min(max(round(fraction * rows), 1), rows - 1)


def _first_of_each_class(targets: Array, order: Array) -> Array:
    """The positions in `order` at which each class first occurs."""
    if targets.max() > 1:  # class numbers
        return np.asarray(np.unique(targets[order], return_index=True)[1] // targets.shape[1])
    is_yes = (targets > 0.5)[order]
    return np.append(is_yes.argmax(axis=0), is_yes.argmin(axis=0))


def shuffled(chosen: Array, seed: int, first_epoch: int, epochs: int) -> Array:
    """The order of the rows in each of some epochs.

    An epoch's order depends only on the seed and the epoch's number, so a run can resume anywhere.
    Each row's position rides in the low bits of a random key, and sorting the keys shuffles them.
    """
    count = len(chosen)
    keys = np.random.PCG64(seed).advance(first_epoch * count).random_raw((epochs, count))
    bits = count.bit_length()
    keys <<= bits
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort(axis=1)
    keys &= (1 << bits) - 1
    positions: Array = keys.view(np.int64)
    return positions if chosen[-1] == count - 1 else chosen[positions]

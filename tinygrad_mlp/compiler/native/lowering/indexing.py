"""Indexing by arrays, as taking rows of a table or adding to them.

The indexed axes are moved to the front and run together, so that one number names a row. The
indices are checked by an assertion, which runs before any state is written.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.keys import WHOLE, is_basic, spelled_out, whole_axes
from tinygrad_mlp.compiler.program import Var, fingerprint
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.sums import accumulator
from tinygrad_mlp.ops import indexing
from tinygrad_mlp.ops.indexing import Key, Slot
from tinygrad_mlp.ops.logic import assertion


class _RowOp(Op):
    """A step that only lowered programs have, and so needs no derivative."""

    is_built_in = is_primitive = True


def _add_rows(values: Array, rows: Array, count: int) -> Array:
    total = np.zeros((count, values.shape[1]), accumulator(values.dtype, len(rows)))
    np.add.at(total, rows.clip(0, count - 1), values)
    return total.astype(values.dtype, copy=False)


def _add_to_rows(values: Array, rows: Array, table: Array) -> Array:
    return table + _add_rows(values, rows, len(table))


take_rows = _RowOp("take_rows", lambda table, rows: table.take(rows, 0, mode="clip"), [None] * 2)
add_rows = _RowOp("add_rows", _add_rows, [None] * 2)
add_to_rows = _RowOp("add_to_rows", _add_to_rows, [None] * 3)
_SPARSE = 8  # times as many rows in a table as are added to it


def is_understood(keys: Sequence[Key], arrays: Sequence[Var]) -> bool:
    """Indexing by a lone True or False is left to NumPy."""
    is_lone = [array.dtype == bool and array.ndim == 0 for array in arrays]
    return not any(is_lone) and not any(isinstance(part, bool) for key in keys for part in key)


class _Lookup:
    """`x[key]` for an `x` of this shape: a basic key, and then rows of a table."""

    def __init__(self, shape: tuple[int, ...], key: Key, arrays: Sequence[Value]) -> None:
        # Beside an array, a number indexes as an array does, and a mask as several do.
        parts: list[Any] = []
        indices: list[Value] = []
        remaining = iter(arrays)
        for part in key:
            if part is Slot.ARRAY or isinstance(part, int):
                array = next(remaining) if part is Slot.ARRAY else np.array(part)
                more = array.nonzero() if array.dtype == bool else [array]
                indices += more
                parts += [Slot.ARRAY] * len(more)
            else:
                parts.append(part)
        slots = [k for k, part in enumerate(parts) if part is Slot.ARRAY]
        full = spelled_out(tuple(parts), len(shape))
        self.basic = tuple(WHOLE if part is Slot.ARRAY else part for part in full)
        self.is_whole = len(whole_axes(self.basic, len(shape))) == len(self.basic)
        self.axes = [k for k, part in enumerate(full) if part is Slot.ARRAY]

        viewed = np.broadcast_to(0, shape)[self.basic].shape
        self.lengths = [viewed[axis] for axis in self.axes]
        self.rest = [length for axis, length in enumerate(viewed) if axis not in self.axes]
        self.rows = _checked(indices[0], self.lengths[0])
        for index, length in zip(indices[1:], self.lengths[1:], strict=True):
            self.rows = self.rows * length + _checked(index, length)
        # The indices' own axes take the place of neighbouring slots, and otherwise come first.
        first = self.axes[0] if slots[-1] - slots[0] < len(slots) else 0
        self.index_axes = range(first, first + self.rows.ndim)


def _checked(index: Value, length: int) -> Value:
    index = index.astype(np.int64)
    index = np.where(index < 0, index + length, index)
    assertion(np.all(index.astype(np.uint64) < length))  # what is still negative becomes huge
    return index


def gather(x: Value, *arrays: Value, key: Key) -> Value:
    lookup = _Lookup(x.shape, key, arrays)
    table = np.moveaxis(x[lookup.basic], lookup.axes, range(len(lookup.axes)))
    taken = take_rows(table.reshape(math.prod(lookup.lengths), -1), lookup.rows.reshape(-1))
    taken = taken.reshape((*lookup.rows.shape, *lookup.rest))
    return np.moveaxis(taken, range(lookup.rows.ndim), lookup.index_axes)


def scatter_add(
    *inputs: Value, keys: Sequence[Key], edges: Sequence[int], shape: tuple[int, ...]
) -> Value:
    """Keys that differ only in their arrays fill one table, however many there are."""
    dtype = inputs[0].dtype
    slices, tables = [], dict[Any, list[tuple[_Lookup, Value]]]()
    for k, key in enumerate(keys):
        if is_basic(key):
            slices.append((key, inputs[k]))
        else:
            lookup = _Lookup(shape, key, inputs[edges[k] : edges[k + 1]])
            form = fingerprint((lookup.basic, lookup.axes))
            tables.setdefault(form, []).append((lookup, inputs[k].astype(dtype)))
    totals = []
    for group in tables.values():
        lookup, total = group[0][0], _filled(group)
        if lookup.is_whole:
            totals.append(total)
        else:
            slices.append((lookup.basic, total))
    if slices:
        wide, count = accumulator(dtype, len(slices)), len(slices)
        settings = {"keys": tuple(key for key, _ in slices), "edges": (count,) * (count + 1)}
        parts = (values.astype(wide) for _, values in slices)
        totals.append(indexing.scatter_add(*parts, **settings, shape=shape).astype(dtype))
    return reduce(add, totals)


def sparse_update(step: Var) -> tuple[Var, ...] | None:
    """For `table - rate * add_rows(values, rows)` on a few of its rows: the four of those."""
    table, change = step.args
    if change.kind != "multiply" or not table.shape == change.shape == step.shape:
        return None
    rate, gradient = sorted(change.args, key=lambda var: var.size)
    if rate.size > 1 or gradient.kind != "add_rows" or gradient.shape != step.shape:
        return None
    values, rows = gradient.args
    return (table, rate, values, rows) if rows.size * _SPARSE <= step.shape[0] else None


def descended(table: Value, rate: Value, values: Value, rows: Value) -> Value:
    return add_to_rows(-rate * values, rows, table)


def _filled(group: list[tuple[_Lookup, Value]]) -> Value:
    """The total of these values, as `x[basic]` would be laid out."""
    rows, values = [], []
    for lookup, part in group:
        rest, first = lookup.rest, lookup.index_axes.start
        part = np.broadcast_to(part, (*rest[:first], *lookup.rows.shape, *rest[first:]))
        part = np.moveaxis(part, lookup.index_axes, range(lookup.rows.ndim))
        values.append(part.reshape(lookup.rows.size, -1))
        rows.append(lookup.rows.reshape(-1))
    table = add_rows(np.concatenate(values), np.concatenate(rows), count=math.prod(lookup.lengths))
    table = table.reshape((*lookup.lengths, *lookup.rest))
    return np.moveaxis(table, range(len(lookup.axes)), lookup.axes)

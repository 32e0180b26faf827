"""Kernels that go a row at a time: taking rows by number, adding to them, and running totals.

None of them trusts a row's number. A bad one fails its assertion; here it only has to do no harm.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad_mlp.compiler.memory import Place
from tinygrad_mlp.compiler.native.cover import Cover
from tinygrad_mlp.compiler.native.ir import Function, Index, Vector
from tinygrad_mlp.compiler.native.runtime import Call
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.engine.sums import accumulator


class _Rows(Function):
    """A kernel on matrices whose rows are as long as those of `out`."""

    def __init__(self, out: Place, target: Target) -> None:
        super().__init__()
        self._cover = Cover.of(out.shape[1], target.vector_bytes // max(4, out.dtype.itemsize), 2)

    def row(self, pointer: str, matrix: Place, number: Index) -> str:
        return self.leap(pointer, number, matrix.byte_strides[0])

    def number_at(self, pointer: str, rows: Place, i: Index) -> str:
        return self.let(f"load i64, ptr {self.row(pointer, rows, i)}")

    def assign(self, to: str, out: Place, *terms: tuple[str, Place]) -> None:
        """Make the row at `to` the sum of some rows, of which it may be one."""
        cover = self._cover
        with self.loop(cover.groups) as group:
            start = self.index(0, group, cover.span)
            columns = [self.let(f"add i64 {start}, {w.offset(self, group)}") for w in cover.windows]
            sums = [self._sum(terms, column, out) for column in columns]
            for column, total in zip(columns, sums, strict=True):  # only now, as they may overlap
                total.store(self.advance(to, column, out.dtype.itemsize))

    def _sum(self, terms: tuple[tuple[str, Place], ...], column: str, out: Place) -> Vector:
        lanes, vectors = self._cover.lanes, []
        for pointer, (_, _, (_, stride), dtype) in terms:
            at = self.advance(pointer, column, stride * dtype.itemsize)
            vectors.append(self.load(at, dtype, lanes, stride).astype(out.dtype))
        return sum(vectors[1:], vectors[0]) if vectors else self.constant(0, out.dtype, lanes)


def take_rows(table: Place, rows: Place, out: Place, target: Target) -> Call:
    f = _Rows(out, target)
    last = f.number(table.shape[0] - 1)
    with f.loop(out.shape[0]) as i:
        number = f.number_at("%p1", rows, i)
        number = f.let(
            f"select i1 {f.let(f'icmp ult i64 {number}, {last}')}, i64 {number}, i64 {last}"
        )
        f.assign(f.row("%p2", out, i), out, (f.row("%p0", table, number), table))
    return Call(f.kernel(3), [table.address, rows.address, out.address])


def add_rows(
    values: Place, rows: Place, out: Place, first: int, to_zeros: bool, target: Target
) -> Call:
    """Add to `out`, which is the part of a table from row `first` on.

    Small terms must not be lost beside a large one. So long sums, and those that will be added to
    something, are first made in spare memory. Only the rows in use are ever touched.
    """
    f = _Rows(out, target)
    spare = out._replace(dtype=accumulator(out.dtype, values.shape[0]))

    @contextmanager
    def each_row() -> Iterator[tuple[Index, str]]:
        with f.loop(values.shape[0]) as i:
            number = f.let(f"sub i64 {f.number_at('%p1', rows, i)}, {f.number(first)}")
            with f.only_if(f.let(f"icmp ult i64 {number}, {f.number(out.shape[0])}")):
                yield i, number

    def add_up(into: str) -> None:
        with each_row() as (i, number):
            total = f.row(into, spare, number)
            f.assign(total, spare, (total, spare), (f.row("%p0", values, i), values))

    addresses = [values.address, rows.address, out.address]
    if to_zeros and spare.dtype == out.dtype:
        add_up("%p2")
        return Call(f.kernel(3), addresses)
    with each_row() as (_, number):
        f.assign(f.row("%p3", spare, number), spare)
    add_up("%p3")
    with each_row() as (_, number):
        row, total = f.row("%p2", out, number), f.row("%p3", spare, number)
        f.assign(row, out, (row, out), (total, spare))
        f.assign(total, spare)  # in case this row comes up again
    return Call(f.kernel(4), addresses, math.prod(out.shape) * spare.dtype.itemsize)


def cumsum(source: Place, out: Place, axis: int, target: Target) -> Call:
    """Neighbouring totals run side by side in a vector, where they fill whole ones."""
    f, dtype, shape, lanes = Function(), out.dtype, list(out.shape), 1
    length, shape[axis] = shape[axis], 1
    if out.strides[-1] == 1:
        lanes = min(shape[-1] & -shape[-1], target.vector_bytes // 8)  # a power of two
    shape[-1] //= lanes
    steps = source.byte_strides, out.byte_strides
    across = [[*step[:-1], step[-1] * lanes] for step in steps]
    with f.nest(shape, across) as (read, write):
        total = [f.constant(-0.0, accumulator(dtype, length), lanes)]
        with f.loop(length, total) as k:
            term = f.load(f.leap(read, k, steps[0][axis]), dtype, lanes, source.strides[-1])
            total[0] += term.astype(total[0].dtype)
            total[0].astype(dtype).store(f.leap(write, k, steps[1][axis]))
    return Call(f.kernel(2), [source.address, out.address])

"""The matrix product, a tile of the result at a time.

A tile stays in registers while the inner dimension passes through it: each number of `a` is
spread across a vector, multiplied by a run of a row of `b`, and added in. Tiles move down a strip
of columns, so that strip of `b` stays in the nearest cache. Operands too large for that cache are
first copied, a block at a time, into the order in which the tiles will read them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tinygrad_mlp.compiler.memory import Place
from tinygrad_mlp.compiler.native.ir import Function, Index, Vector
from tinygrad_mlp.compiler.native.target import Target

_IN_FLIGHT = 8  # independent sums that it takes to keep the multipliers busy
_BLOCK_DEPTH = 256  # how much of the inner dimension is taken at once
_NEAREST_CACHE = 16 << 10  # the bytes of it that one operand can count on
_WIDEST = 4  # vectors across a tile


class _Cursor(NamedTuple):
    """A position in a matrix, and the bytes from there to the next row and the next column."""

    pointer: str
    down: int
    right: int


class MatmulKernel:
    """`function` takes (a, b, out, scratch). `b` and `out` have adjacent elements along rows."""

    def __init__(self, a: Place, b: Place, out: Place, target: Target) -> None:
        self.function = f = Function()
        self._target, self._dtype, size = target, out.dtype, out.dtype.itemsize
        (self._rows, depth), columns = a.shape, out.shape[1]
        self._strips = _strips(self._rows, columns, target.vector_bytes // size, target)
        blocks = -(-depth // _BLOCK_DEPTH)
        self._block = block = -(-depth // blocks)

        widest = sum(self._strips[0][2])
        self._packs_b = block * b.strides[0] * size > _NEAREST_CACHE and self._rows >= 24
        self._a_by_columns = a.strides[0] == 1
        if self._a_by_columns:
            is_scattered = block * a.strides[1] * size > _NEAREST_CACHE
        else:  # rows that are a multiple of a large power of two apart share few cache sets
            is_scattered = a.strides[1] == 1 and a.strides[0] * size % 2048 == 0
        self._packs_a = is_scattered and columns >= 6 * widest
        self._packed_a = f.advance("%p3", block * widest, size)
        self.scratch_bytes = block * size * (widest + self._rows * self._packs_a)

        a_at, b_at, out_at = (
            _Cursor(f"%p{k}", place.strides[0] * size, place.strides[1] * size)
            for k, place in enumerate((a, b, out))
        )
        with f.loop(blocks) as number:
            self._depth: Index = block
            self._is_first = None if blocks == 1 else f.let(f"icmp eq i64 {number}, 0")
            if depth % block:
                is_last = f.let(f"icmp eq i64 {number}, {blocks - 1}")
                self._depth = f.let(f"select i1 {is_last}, i64 {depth % block}, i64 {block}")
            start = f.index(0, number, block)
            self._multiply_block(self._at(a_at, 0, start), self._at(b_at, start, 0), out_at)

    def _at(self, cursor: _Cursor, row: Index, column: Index) -> _Cursor:
        advance = self.function.advance
        pointer = advance(advance(cursor.pointer, row, cursor.down), column, cursor.right)
        return cursor._replace(pointer=pointer)

    def _each_band(self) -> Iterator[tuple[Index, int]]:
        """Loop over bands of rows, giving each one's first row and height."""
        for top, count, height in _bands(self._rows, len(self._strips[0][2]), self._target):
            with self.function.loop(count) as number:
                yield self.function.index(top, number, height), height

    def _band_of(self, a: _Cursor, top: Index, height: int) -> _Cursor:
        if not self._packs_a:
            return self._at(a, top, 0)
        size = self._dtype.itemsize
        pointer = self.function.advance(self._packed_a, top, self._block * size)
        if self._a_by_columns:
            return _Cursor(pointer, size, height * size)
        return _Cursor(pointer, self._block * size, size)

    def _pack_a(self, a: _Cursor) -> None:
        f = self.function
        for top, height in self._each_band():
            source, band = self._at(a, top, 0), self._band_of(a, top, height)
            with f.loop(self._depth if self._a_by_columns else height) as k:
                if self._a_by_columns:
                    column = f.load(self._at(source, 0, k).pointer, self._dtype, height)
                    column.store(self._at(band, 0, k).pointer)
                else:
                    length = f.index(0, self._depth, self._dtype.itemsize)
                    f.copy(self._at(source, k, 0).pointer, self._at(band, k, 0).pointer, length)

    def _multiply_block(self, a: _Cursor, b: _Cursor, out: _Cursor) -> None:
        f, size = self.function, self._dtype.itemsize
        if self._packs_a:
            self._pack_a(a)
        for first, count, lanes in self._strips:
            with f.loop(count) as number:
                left = f.index(first, number, sum(lanes))
                strip = self._at(b, 0, left)
                if self._packs_b:
                    source, strip = strip, _Cursor("%p3", sum(lanes) * size, size)
                    with f.loop(self._depth) as k:
                        self._store_row(strip, k, self._load_row(source, k, lanes))
                        f.prefetch(self._at(source, k, 2 * sum(lanes) - 1).pointer)
                for top, height in self._each_band():
                    band = self._band_of(a, top, height)
                    self._tile(band, strip, self._at(out, top, left), height, lanes)

    def _load_row(self, matrix: _Cursor, row: Index, lanes: list[int]) -> list[Vector]:
        start = self._at(matrix, row, 0)
        pointers = [self._at(start, 0, j * lanes[0]).pointer for j in range(len(lanes))]
        return [self.function.load(p, self._dtype, n) for p, n in zip(pointers, lanes, strict=True)]

    def _store_row(self, matrix: _Cursor, row: Index, vectors: list[Vector]) -> None:
        start = self._at(matrix, row, 0)
        for j, vector in enumerate(vectors):
            vector.store(self._at(start, 0, j * vectors[0].lanes).pointer)

    def _tile(self, a: _Cursor, b: _Cursor, out: _Cursor, height: int, lanes: list[int]) -> None:
        f, across = self.function, len(lanes)
        sums = [f.constant(0, self._dtype, n) for n in lanes * height]
        for i in range(height) if self._packs_b else ():
            for column in (0, sum(lanes) - 1):
                f.prefetch(self._at(out, i, column).pointer)
        with f.loop(self._depth, sums) as k:
            numbers, runs = self._at(a, 0, k), self._load_row(b, k, lanes)
            for i in range(height):
                number = f.load(self._at(numbers, i, 0).pointer, self._dtype, 1)
                for cell, run in enumerate(runs, i * across):
                    sums[cell] = number.pick([0] * run.lanes).times_plus(run, sums[cell])
        for i in range(height):
            row = sums[i * across : (i + 1) * across]
            if self._is_first is not None:  # later blocks add to what the earlier ones left
                pairs = zip(row, self._load_row(out, i, lanes), strict=True)
                row = [
                    new.let(f"select i1 {self._is_first}, {new}, {new + old}") for new, old in pairs
                ]
            self._store_row(out, i, row)


def _strips(
    rows: int, columns: int, lanes: int, target: Target
) -> list[tuple[int, int, list[int]]]:
    """(first column, count, lanes of each vector) of the strips that cover `columns`."""
    vectors = -(-columns // lanes)

    def cost(across: int) -> float:
        """Half cycles per step of the inner dimension, at two loads and two sums a cycle."""
        return sum(
            strips * bands * (max(height * wide, height + wide, _IN_FLIGHT) + 0.5)
            for strips, wide in ((vectors // across, across), (1, vectors % across))
            for _, bands, height in _bands(rows, across, target)
            if wide
        )

    across = min(range(1, min(vectors, _WIDEST) + 1), key=cost)
    whole, leftover = divmod(columns, across * lanes)
    last = [lanes] * (leftover // lanes) + [leftover % lanes] * (leftover % lanes > 0)
    strips = [(0, whole, [lanes] * across), (columns - leftover, min(leftover, 1), last)]
    return [strip for strip in strips if strip[1]]


def _bands(rows: int, across: int, target: Target) -> list[tuple[int, int, int]]:
    """(first row, count, height) of nearly equal bands, as tall as the registers allow."""
    tallest = min((target.registers - across - 1) // across, _IN_FLIGHT)
    bands = -(-rows // tallest)
    height, taller = divmod(rows, bands)
    both = [(0, taller, height + 1), (taller * (height + 1), bands - taller, height)]
    return [band for band in both if band[1]]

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
from tinygrad_mlp.compiler.native.runtime import Kernel
from tinygrad_mlp.compiler.native.target import Target

_IN_FLIGHT = 8  # independent sums that it takes to keep the multipliers busy
_BLOCK_DEPTH = 256  # how much of the inner dimension is taken at once
_NEAREST_CACHE = 16 << 10  # the bytes of it that one operand can count on
_COLUMNS_AT_ONCE = 8  # runs of memory that a processor can follow and fetch ahead
_WIDEST = 4  # vectors across a tile


class _Cursor(NamedTuple):
    """A position in a matrix, and the bytes from there to the next row and the next column."""

    pointer: str
    down: int
    right: int


class _Run(NamedTuple):
    """Some rows of a matrix from `corner` on, and the columns at which their vectors start."""

    corner: _Cursor
    starts: list[Index]


class _Shares(NamedTuple):
    """`many` equal parts of something, one after another from `start`."""

    start: int
    many: int
    size: int


def matmul_kernel(a: Place, b: Place, out: Place, target: Target) -> tuple[Kernel, int]:
    """A kernel of (a, b, out, scratch), and the bytes of scratch that it needs.

    `b` and `out` have adjacent elements along rows. All three may be stacks, of one shape.
    """
    product = _Product(a, b, out, target)
    return product.function.kernel(4), product.scratch_bytes


class _Product:
    def __init__(self, a: Place, b: Place, out: Place, target: Target) -> None:
        self.function = f = Function()
        stack, strides = out.shape[:-2], [place.byte_strides for place in (a, b, out)]
        a, b, out = a.matrix(), b.matrix(), out.matrix()
        self._target, self._dtype, size = target, out.dtype, out.dtype.itemsize
        (self._rows, depth), columns = a.shape, out.shape[1]
        self._columns, self._lanes = columns, min(columns, target.vector_bytes // size)
        self._strips = _strips(self._rows, columns, self._lanes, target)
        blocks = -(-depth // _BLOCK_DEPTH)
        self._block = block = -(-depth // blocks)
        self._last_block = depth - block * (blocks - 1)

        widest = self._strips[0].size * self._lanes
        self._packs_b = block * b.strides[0] * size > _NEAREST_CACHE and self._rows >= 24
        self._a_by_columns = a.strides[0] == 1
        if self._a_by_columns:
            is_scattered = block * a.strides[1] * size > _NEAREST_CACHE
        else:  # rows that are a multiple of a large power of two apart share few cache sets
            is_scattered = a.strides[1] == 1 and a.strides[0] * size % 2048 == 0
        self._packs_a = is_scattered and columns >= 6 * widest
        self._packed_a = f.advance("%p3", block * widest * self._packs_a, size)
        self.scratch_bytes = block * size * (widest + self._rows * self._packs_a)

        with f.nest(stack, strides) as pointers, f.loop(blocks) as number:
            pairs = zip(pointers, strides, strict=True)
            a_at, b_at, out_at = (_Cursor(pointer, *steps[-2:]) for pointer, steps in pairs)
            self._depth = f.choose(number, blocks - 1, self._last_block, block)
            self._is_first = None if blocks == 1 else f.let(f"icmp eq i64 {number}, 0")
            start = f.index(0, number, block)
            self._multiply_block(self._at(a_at, 0, start), self._at(b_at, start, 0), out_at)

    def _at(self, cursor: _Cursor, row: Index, column: Index) -> _Cursor:
        leap = self.function.leap
        pointer = leap(leap(cursor.pointer, row, cursor.down), column, cursor.right)
        return cursor._replace(pointer=pointer)

    def _each_band(self) -> Iterator[tuple[Index, int]]:
        """Loop over bands of rows, giving each one's first row and height."""
        for top, count, height in _bands(self._rows, self._strips[0].size, self._target):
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

    def _pack_rows(self, a: _Cursor) -> None:
        f = self.function
        length = f.index(0, self._depth, self._dtype.itemsize)
        for top, height in self._each_band():
            source, band = self._at(a, top, 0), self._band_of(a, top, height)
            with f.loop(height) as i:
                f.copy(self._at(source, i, 0).pointer, self._at(band, i, 0).pointer, length)

    def _pack_columns(self, a: _Cursor) -> None:
        """A few columns at a time, from top to bottom, so that memory is read in its own order."""
        f, few = self.function, min(_COLUMNS_AT_ONCE, self._last_block)
        with f.loop(-(-self._block // few)) as number:
            # Copying a column twice does no harm, so the last few are moved back to fit.
            left = f.smaller(f.index(0, number, few), f.index(-few, self._depth, 1))
            for top, height in self._each_band():
                source = self._at(a, top, left)
                band = self._at(self._band_of(a, top, height), 0, left)
                with f.loop(few) as k:
                    column = f.load(self._at(source, 0, k).pointer, self._dtype, height)
                    column.store(self._at(band, 0, k).pointer)

    def _multiply_block(self, a: _Cursor, b: _Cursor, out: _Cursor) -> None:
        f, size = self.function, self._dtype.itemsize
        if self._packs_a:
            (self._pack_columns if self._a_by_columns else self._pack_rows)(a)
        for vector, count, across in self._strips:
            first, width = vector * self._lanes, across * self._lanes
            adjacent: list[Index] = [*range(0, width, self._lanes)]
            overhang = max(0, first + count * width - self._columns)
            with f.loop(count) as number:
                left = f.index(first, number, width)
                # The very last vector is moved back to end where the rows do.
                last = f.choose(
                    number, count - 1, width - self._lanes - overhang, width - self._lanes
                )
                starts = [*adjacent[:-1], last]
                strip = _Run(self._at(b, 0, left), starts)
                if self._packs_b:
                    source, strip = strip, _Run(_Cursor("%p3", width * size, size), adjacent)
                    with f.loop(self._depth) as k:
                        self._store_row(strip, k, self._load_row(source, k))
                        f.prefetch(self._at(source.corner, k, 2 * width - 1).pointer)
                for top, height in self._each_band():
                    tile = _Run(self._at(out, top, left), starts)
                    self._tile(self._band_of(a, top, height), strip, tile, height)

    def _vectors_of(self, run: _Run, row: Index) -> list[str]:
        start = self._at(run.corner, row, 0)
        return [self._at(start, 0, column).pointer for column in run.starts]

    def _load_row(self, run: _Run, row: Index) -> list[Vector]:
        return [self.function.load(p, self._dtype, self._lanes) for p in self._vectors_of(run, row)]

    def _store_row(self, run: _Run, row: Index, vectors: list[Vector]) -> None:
        for vector, pointer in zip(vectors, self._vectors_of(run, row), strict=True):
            vector.store(pointer)

    def _tile(self, a: _Cursor, b: _Run, out: _Run, height: int) -> None:
        f, across = self.function, len(out.starts)
        sums = [f.constant(0, self._dtype, self._lanes)] * (height * across)
        for i in range(height) if self._packs_b else ():
            for column in (0, across * self._lanes - 1):
                f.prefetch(self._at(out.corner, i, column).pointer)
        with f.loop(self._depth, sums) as k:
            numbers, runs = self._at(a, 0, k), self._load_row(b, k)
            for i in range(height):
                number = f.load(self._at(numbers, i, 0).pointer, self._dtype, self._lanes, stride=0)
                for cell, run in enumerate(runs, i * across):
                    sums[cell] = number.times_plus(run, sums[cell])
        for i in range(height):
            row = sums[i * across : (i + 1) * across]
            if self._is_first is not None:  # later blocks add to what the earlier ones left
                pairs = zip(row, self._load_row(out, i), strict=True)
                row = [
                    new.let(f"select i1 {self._is_first}, {new}, {new + old}") for new, old in pairs
                ]
            self._store_row(out, i, row)


def _strips(rows: int, columns: int, lanes: int, target: Target) -> list[_Shares]:
    """Nearly equal strips that cover `columns`, counted in vectors."""
    vectors = -(-columns // lanes)
    # A last vector that overlaps the one before must share its tile, or sums are added twice.
    fewest = 2 if columns % lanes else 1
    ways = [_shares(vectors, widest) for widest in range(1, _WIDEST + 1)]

    def cost(strips: list[_Shares]) -> float:
        """Half cycles per step of the inner dimension, at two loads and two sums a cycle."""
        return sum(
            count * bands * (max(height * across, height + across, _IN_FLIGHT) + 0.5)
            for _, count, across in strips
            for _, bands, height in _bands(rows, strips[0].size, target)
        )

    return min((strips for strips in ways if strips[-1].size >= fewest), key=cost)


def _bands(rows: int, across: int, target: Target) -> list[_Shares]:
    """Nearly equal bands of rows, as tall as the registers allow."""
    return _shares(rows, min((target.registers - across - 1) // across, _IN_FLIGHT))


def _shares(total: int, most: int) -> list[_Shares]:
    """The fewest nearly equal parts of `total` that are at most `most`; the larger ones first."""
    parts = -(-total // most)
    size, larger = divmod(total, parts)
    both = [_Shares(0, larger, size + 1), _Shares(larger * (size + 1), parts - larger, size)]
    return [share for share in both if share.many]

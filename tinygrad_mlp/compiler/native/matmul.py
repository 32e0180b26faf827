"""The matrix product, a tile of the result at a time.

A tile stays in registers while the whole inner dimension passes through it: each number of `a`
is spread across a vector, multiplied by a run of a row of `b`, and added in.
"""

from tinygrad_mlp.compiler.memory import Place
from tinygrad_mlp.compiler.native.ir import Function
from tinygrad_mlp.compiler.native.target import Target

_IN_FLIGHT = 8  # independent sums that it takes to keep the multipliers busy


def matmul_kernel(a: Place, b: Place, out: Place, target: Target) -> Function:
    """A function of (a, b, out). `b` and `out` have adjacent elements along their rows."""
    function, size = Function(), out.dtype.itemsize
    rows, columns = out.shape
    for left, across, lanes in _strips(rows, columns, target.vector_bytes // size, target):
        width = sum(lanes)
        with function.loop(across) as j:
            b_at, strip = (
                function.advance(function.advance(p, left, size), j, width * size)
                for p in ("%p1", "%p2")
            )
            for top, down, height in _bands(rows, _tallest(len(lanes), target)):
                with function.loop(down) as i:
                    a_at, out_at = (
                        function.advance(function.advance(p, top, step), i, height * step)
                        for p, step in (
                            ("%p0", a.strides[0] * size),
                            (strip, out.strides[0] * size),
                        )
                    )
                    _tile(function, (a, a_at), (b, b_at), (out, out_at), height, lanes)
    return function


def _tallest(vectors: int, target: Target) -> int:
    """The most rows whose sums fit in registers beside a run of `b` and a number of `a`."""
    return min((target.registers - vectors - 1) // vectors, 8)


def _strips(
    rows: int, columns: int, lanes: int, target: Target
) -> list[tuple[int, int, list[int]]]:
    """(start, count, lanes of each vector) of the strips of columns that tiles move down."""
    vectors = -(-columns // lanes)

    def cost(across: int) -> float:
        """Cycles per step of the inner dimension, given two loads and two sums in each."""
        total = 0.0
        for count, wide in ((vectors // across, across), (1, vectors % across)):
            for _, down, tall in _bands(rows, _tallest(wide, target)) if wide else ():
                total += count * down * (max(tall * wide, tall + wide, _IN_FLIGHT) + 0.5)
        return total

    across = min(range(1, min(vectors, 6) + 1), key=cost)
    whole, leftover = divmod(columns, across * lanes)
    last = [lanes] * (leftover // lanes) + [leftover % lanes] * (leftover % lanes > 0)
    strips = [(0, whole, [lanes] * across), (columns - leftover, min(leftover, 1), last)]
    return [strip for strip in strips if strip[1]]


def _bands(rows: int, tallest: int) -> list[tuple[int, int, int]]:
    """(start, count, height) of bands that cover `rows` and are as nearly equal as can be."""
    bands = -(-rows // tallest)
    height, taller = divmod(rows, bands)
    both = [(0, taller, height + 1), (taller * (height + 1), bands - taller, height)]
    return [band for band in both if band[1]]


def _tile(
    function: Function,
    left: tuple[Place, str],
    right: tuple[Place, str],
    result: tuple[Place, str],
    height: int,
    lanes: list[int],
) -> None:
    (a, a_at), (b, b_at), (out, out_at) = left, right, result
    dtype, size, depth = out.dtype, out.dtype.itemsize, a.shape[1]
    cells = [(i, j) for i in range(height) for j in range(len(lanes))]
    sums = [function.constant(0, dtype, lanes[j]) for _, j in cells]
    with function.loop(depth, sums) as k:
        a_column = function.advance(a_at, k, a.strides[1] * size)
        b_row = function.advance(b_at, k, b.strides[0] * size)
        runs = [
            function.load(function.advance(b_row, j, lanes[0] * size), dtype, n)
            for j, n in enumerate(lanes)
        ]
        for cell, (i, j) in enumerate(cells):
            number = function.advance(a_column, i, a.strides[0] * size)
            sums[cell] = function.load(number, dtype, lanes[j], 0).times_plus(runs[j], sums[cell])
    for total, (i, j) in zip(sums, cells, strict=True):
        total.store(function.advance(out_at, i * out.strides[0] + j * lanes[0], size))

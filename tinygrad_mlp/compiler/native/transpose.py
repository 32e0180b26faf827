"""Copy a matrix across the grain: what lay in columns comes to lie in rows."""

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.memory import LINE, Place
from tinygrad_mlp.compiler.native.ir import Function, Vector
from tinygrad_mlp.compiler.native.runtime import Kernel
from tinygrad_mlp.compiler.native.target import Target

_CACHED_BYTES = 1 << 15
_CHUNK_BYTES = 16  # processors shuffle fastest within chunks of this size


def crosses(source: tuple[int, ...], out: tuple[int, ...]) -> bool:
    """Whether the matrices of two stacks have their adjacent elements along different axes."""
    source, out = source[-2:], out[-2:]
    return len(out) == 2 and 0 not in source + out and 1 in out and source[1 - out.index(1)] == 1


def transpose_kernel(source: Place, out: Place, target: Target) -> Kernel:
    """A kernel of (source, out). `source` has adjacent elements along the slow axis of `out`."""
    function = Function()
    with function.nest(out.shape[:-2], [source.byte_strides, out.byte_strides]) as pointers:
        _transpose(function, pointers, source.matrix(), out.matrix(), target)
    return function.kernel(2)


def _transpose(
    function: Function, at: list[str], source: Place, out: Place, target: Target
) -> None:
    if out.strides[1] != 1:
        source, out = source.transposed(), out.transposed()
    dtype = out.dtype
    size, (rows, columns) = dtype.itemsize, out.shape
    source_step, out_step = source.strides[1] * size, out.strides[0] * size
    side = _CHUNK_BYTES // size
    widths = [target.vector_bytes // size, side]
    if rows * columns * size > _CACHED_BYTES:  # finish each cache line while we have it
        widths.insert(0, LINE // size)

    for left, across, width in _pieces(columns, widths):
        with function.loop(across) as j:
            column = function.index(left, j, width)
            read = function.leap(at[0], column, source_step)
            write = function.advance(at[1], column, size)
            for top, down, height in _pieces(rows, [side]):
                with function.loop(down) as i:
                    row = function.index(top, i, height)
                    block = function.advance(read, row, size)
                    to = function.leap(write, row, out_step)
                    if height == side and width % side == 0:
                        lines = _turned(function, block, source_step, dtype, width)
                    else:
                        starts = [function.advance(block, k, size) for k in range(height)]
                        lines = [function.load(p, dtype, width, source.strides[1]) for p in starts]
                    for k, line in enumerate(lines):
                        line.store(function.leap(to, k, out_step))


def _pieces(length: int, sizes: list[int]) -> list[tuple[int, int, int]]:
    """(start, count, size) of blocks that cover `length`: each of `sizes`, then what is left."""
    pieces, start = [], 0
    for size in [*sizes, length % sizes[-1] or 1]:
        if count := (length - start) // size:
            pieces.append((start, count, size))
            start += count * size
    return pieces


def _turned(
    function: Function, block: str, step: int, dtype: np.dtype[Any], width: int
) -> list[Vector]:
    """Load `width` short runs, `step` bytes apart, and transpose each square of them."""
    side = _CHUNK_BYTES // dtype.itemsize
    lines = []
    for first in range(side):
        chunks = [
            function.load(function.advance(block, run, step), dtype, side)
            for run in range(first, width, side)
        ]
        while len(chunks) > 1:
            pairs = zip(chunks[::2], chunks[1::2], strict=True)
            chunks = [a.pick(range(2 * a.lanes), b) for a, b in pairs]
        lines.append(chunks[0])

    # Like riffling cards: interleave the first half of the lines with the second, log2(side) times.
    half = side // 2
    low = [
        c + k + other for c in range(0, width, side) for k in range(half) for other in (0, width)
    ]
    high = [lane + half for lane in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [a.pick(mask, b) for a, b in pairs for mask in (low, high)]
    return lines

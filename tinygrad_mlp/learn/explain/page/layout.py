"""Where each vertex goes on the page: a grid in which no edge passes through a box.

A vertex sits one row above its highest consumer. Its edges to lower consumers run down a lane
beside the grid, as the skip connections of a residual network are usually drawn.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tinygrad_mlp.compiler.program import Var


class Place(NamedTuple):
    row: int
    column: int
    lane: int | None  # -1, -2, ... to the left of the grid, and 1, 2, ... to its right


def lay_out(vertices: Sequence[Var]) -> dict[Var, Place]:
    """`vertices` has inputs before their consumers, and the root last."""
    height = dict.fromkeys(vertices, 0)  # the longest path to the root
    for vertex in reversed(vertices):
        for source in vertex.sources:
            height[source] = max(height[source], height[vertex] + 1)
    top = max(height.values())
    rows = {vertex: top - height[vertex] for vertex in vertices}
    columns = _columns(vertices, rows)
    lanes = _lanes(vertices, rows, columns)
    return {v: Place(rows[v], columns[v], lanes.get(v)) for v in vertices}


def _columns(vertices: Sequence[Var], rows: dict[Var, int]) -> dict[Var, int]:
    """Each row is in the order of its consumers. The longest chain is first: a straight spine."""
    chain: dict[Var, int] = {}  # the longest path from a leaf
    for vertex in vertices:
        chain[vertex] = 1 + max(map(chain.__getitem__, vertex.sources), default=0)
    columns: dict[Var, int] = {}
    row = [vertices[-1]]
    while row:
        columns.update(zip(row, count()))
        sources = (
            source
            for vertex in row
            for source in sorted(vertex.sources, key=chain.__getitem__, reverse=True)
            if rows[source] == rows[vertex] - 1
        )
        row = list(dict.fromkeys(sources))
    return columns


def _lanes(
    vertices: Sequence[Var], rows: dict[Var, int], columns: dict[Var, int]
) -> dict[Var, int]:
    """The innermost lane, on the nearer side, that is free down to the lowest consumer."""
    lowest = dict(rows)
    for vertex in vertices:
        for source in vertex.sources:
            lowest[source] = max(lowest[source], rows[vertex])
    lanes: dict[Var, int] = {}
    busy_until: defaultdict[int, int] = defaultdict(int)
    for vertex in sorted(vertices, key=rows.__getitem__):
        if lowest[vertex] > rows[vertex] + 1:
            outward = 1 if columns[vertex] else -1
            lane = next(k for k in count(outward, outward) if busy_until[k] <= rows[vertex])
            lanes[vertex], busy_until[lane] = lane, lowest[vertex]
    return lanes

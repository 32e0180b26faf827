"""Where each vertex goes on the page: a grid in which no edge passes through a box.

A vertex sits one row above its highest consumer. It keeps its column clear down to its lowest
consumer, so its edges can run straight down that column and turn off between two rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tinygrad_mlp.learn.recording import Vertex


class Place(NamedTuple):
    row: int
    column: int


def lay_out(vertices: Sequence[Vertex]) -> dict[Vertex, Place]:
    """`vertices` has inputs before their consumers, and the root last."""
    ancestry: dict[Vertex, int] = {}  # the longest path from a leaf
    for vertex in vertices:
        ancestry[vertex] = 1 + max(map(ancestry.__getitem__, vertex.inputs.values()), default=0)
    height = dict.fromkeys(vertices, 0)  # the longest path to the root
    rows: defaultdict[int, list[Vertex]] = defaultdict(list)
    for vertex in reversed(vertices):
        rows[height[vertex]].append(vertex)
        for source in vertex.inputs.values():
            height[source] = max(height[source], height[vertex] + 1)

    columns, taken = {vertices[-1]: 0}, {0}
    for level in range(len(rows)):
        taken -= {columns[vertex] for vertex in rows[level]}
        edges = [(source, vertex) for vertex in rows[level] for source in vertex.inputs.values()]
        # The longest chain chooses first, which makes it a straight spine.
        for source, vertex in sorted(edges, key=lambda edge: -ancestry[edge[0]]):
            if source not in columns:
                columns[source] = _nearest_free(columns[vertex], taken)
                taken.add(columns[source])
    return {vertex: Place(len(rows) - 1 - height[vertex], columns[vertex]) for vertex in vertices}


def _nearest_free(wish: int, taken: set[int]) -> int:
    nearby = (column for distance in count() for column in (wish - distance, wish + distance))
    return next(column for column in nearby if column >= 0 and column not in taken)

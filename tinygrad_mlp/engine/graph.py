"""Questions about a recorded graph, and a way to record the walk over it."""

from collections.abc import Container, Iterable
from operator import attrgetter

from tinygrad_mlp.engine.core import Node, Origin, wrap


def sources(origin: Origin) -> list[Origin]:
    """Where `origin` sends its gradient."""
    return [origin.inputs[k] for k in origin.wanted] if isinstance(origin, Node) else []


def ancestors(roots: Iterable[Origin], since: int = 0) -> list[Origin]:
    """`roots` and all that their gradients reach, oldest first, not looking behind `since`."""
    found = set(roots)
    unvisited = list(found)
    for origin in unvisited:
        if origin.serial >= since:
            for source in sources(origin):
                if source not in found:
                    found.add(source)
                    unvisited.append(source)
    return sorted(unvisited, key=attrgetter("serial"))


def restricted(node: Node, only: Container[Origin]) -> Node:
    """A copy of `node` that sends shares to `only` those origins."""
    wanted = [position for position in node.wanted if node.inputs[position] in only]
    return _copy(node, wanted, node.values, node.out)


def connected(node: Node, only: Container[Origin] | None = None) -> Node:
    """A copy of `node` that holds Tensors in place of arrays, each at its place in the graph.

    What its rules do to them is recorded, and so the gradient can be differentiated again.
    """
    values = list(node.values)
    for position in node.wanted:
        values[position] = wrap(values[position], node.inputs[position])
    wanted = node.wanted if only is None else restricted(node, only).wanted
    return _copy(node, wanted, values, wrap(node.out, node))


def _copy(node: Node, wanted: Iterable[int], values: list[object], out: object) -> Node:
    return Node(
        node.serial, node.op, node.inputs, [*wanted], values, node.settings, out, node.caller
    )

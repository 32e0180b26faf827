"""A graph laid open, and one real backward walk over it, watched rule by rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Tensor, unbroadcast, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.learn.names import Namer, assignments, one_line, reachable

MOST_EDGES = 2000  # arrays passed to ops; a Dense layer with its activation takes five


class GraphTooLargeError(ValueError):
    """The graph has more steps than anyone could follow."""


@dataclass(eq=False, repr=False)
class Vertex:
    """An array in the graph: a weight, a constant, or the result of an op."""

    origin: Any  # a Tensor's origin, or the array that ops were given
    value: Array
    node: Node | None = None
    inputs: dict[int, Vertex] = field(default_factory=dict)  # by position; numbers are left out
    name: str = ""
    grad: Array | None = None
    shares: list[Share] = field(default_factory=list)  # what its consumers sent, in order


@dataclass(eq=False, repr=False)
class Share:
    """What one rule sent from `consumer` back to its input at `position`."""

    consumer: Vertex
    position: int
    returned: Array  # by the rule
    amount: Array  # with broadcasting undone
    total: Array  # of this and the earlier shares for the same input
    order: int  # among those shares, from 1

    @property
    def source(self) -> Vertex:
        return self.consumer.inputs[self.position]

    @property
    def summed_axes(self) -> list[int]:
        """The axes of `returned` that were summed to undo broadcasting."""
        added = self.returned.ndim - self.amount.ndim
        lengths = zip(self.returned.shape, (None,) * added + self.amount.shape, strict=True)
        return [axis for axis, (before, after) in enumerate(lengths) if before != after]


class Recording(Interpreter):
    """The `vertices` behind `root`, inputs before consumers, and all `shares` in their order."""

    def __init__(self, root: Tensor, variables: Mapping[str, Any]) -> None:
        self.by_identity: dict[int, Vertex] = {}
        self.vertices: list[Vertex] = []
        self.shares: list[Share] = []
        self._by_node: dict[Node, Vertex] = {}
        for node in _results_behind(root):
            self._add_result(node)
        self._vertex(root.origin, root.value)
        self._name(variables)

        self._outer = interpreter.get() or Interpreter()
        with setting(interpreter, self):
            for leaf, grad in walk({root.origin: np.ones(root.shape, root.dtype)}).items():
                self.by_identity[id(leaf)].grad = np.asarray(grad)

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        self._by_node[node].grad = np.asarray(grad)
        result = self._outer.backward(node, position, grad)
        returned = value_of(dense(result))
        amount = np.asarray(unbroadcast(returned, node.values[position]))
        consumer = self._by_node[node]
        earlier = consumer.inputs[position].shares
        total = np.asarray(earlier[-1].total + amount) if earlier else amount
        share = Share(consumer, position, np.asarray(returned), amount, total, len(earlier) + 1)
        earlier.append(share)
        self.shares.append(share)
        return result

    def _add_result(self, node: Node) -> None:
        inputs = {
            position: self._vertex(given, value)
            for position, (given, value) in enumerate(zip(node.inputs, node.values, strict=True))
            if isinstance(given, Leaf | Node) or isinstance(value, np.ndarray)
        }
        vertex = self._by_node[node] = self._vertex(node, node.out)
        vertex.node, vertex.inputs = node, inputs

    def _vertex(self, origin: Any, value: Value) -> Vertex:
        if id(origin) not in self.by_identity:
            self.vertices.append(Vertex(origin, np.array(value)))
            self.by_identity[id(origin)] = self.vertices[-1]
        return self.by_identity[id(origin)]

    def _name(self, variables: Mapping[str, Any]) -> None:
        """Prefer a Tensor's own name, then the variable it was assigned to, then any it is in."""
        held_in = {
            id(value.origin if isinstance(value, Tensor) else value): name
            for name, value in reversed(list(reachable(variables)))
        }
        assigned = cache(assignments)
        # One call can run many ops, as `model(x)` does. Only the last result is the variable's.
        nodes = [vertex.node for vertex in self.vertices if vertex.node]
        passed_on = {a for a, b in pairwise(nodes) if a.caller == b.caller}
        namer = Namer()
        for vertex in self.vertices:
            name = vertex.origin.name if isinstance(vertex.origin, Leaf | Node) else None
            if not name and vertex.node and vertex.node not in passed_on:
                name = assigned(vertex.node.caller[0]).get(vertex.node.caller[1])
            if name := name or held_in.get(id(vertex.origin)):
                vertex.name = namer.fresh(one_line(str(name)))
        counts: Counter[str] = Counter()
        for vertex in self.vertices:
            if vertex.node:  # counted even if named, so that `add3` is in the third layer
                kind = vertex.node.op.name
                counts[kind] += 1
                vertex.name = vertex.name or namer.fresh(one_line(f"{kind}{counts[kind]}"))
            for position, source in vertex.inputs.items():
                if vertex.node and not source.name:
                    source.name = namer.fresh(_role(vertex.node, position))
        self.vertices[-1].name = self.vertices[-1].name or "loss"


def _role(node: Node, position: int) -> str:
    """A name for a nameless leaf: what the op calls it, if that says more than `x` does."""
    if position in node.wanted:
        return "weight"
    code = getattr(node.op.forward, "__code__", None)
    parameter = "".join(
        code.co_varnames[: code.co_argcount][position : position + 1] if code else ""
    )
    return parameter if len(parameter) > 1 else "constant"


def _results_behind(root: Tensor) -> list[Node]:
    """The results of ops that `root` depends on, oldest first."""
    nodes = [origin for origin in ancestors([root.origin]) if isinstance(origin, Node)]
    if sum(not isinstance(given, int | float) for n in nodes for given in n.inputs) > MOST_EDGES:
        raise GraphTooLargeError(
            f"This graph has more than {MOST_EDGES:,} edges (arrays passed to ops), which is "
            "too many to step through. Explain fewer layers or time steps, or cut the graph "
            "with .detach()."
        )
    return nodes

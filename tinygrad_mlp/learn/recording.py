"""A graph laid open, and one real backward walk over it, watched rule by rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tinygrad_mlp.engine.backward import conform, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import Node
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.tensor import Tensor
from tinygrad_mlp.learn.arrays import dense, plain
from tinygrad_mlp.learn.names import Namer, assignments, one_line, reachable

MOST_EDGES = 2000  # arrays passed to ops; a Dense layer with its activation takes five


class GraphTooLargeError(ValueError):
    """The graph has more steps than anyone could follow."""


@dataclass(eq=False, repr=False)
class Vertex:
    """An array in the graph: a weight, a constant, or the result of an op."""

    origin: Any  # the Tensor or array, as ops were given it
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
        for tensor in _results_behind(root):
            self._add_result(tensor)
        self._vertex(root, root._value)
        self._name(variables)

        self._outer = interpreter.get() or Interpreter()
        with setting(interpreter, self):
            for tensor, grad in walk({root: np.ones(root.shape, root.dtype)}):
                self.by_identity[id(tensor)].grad = np.asarray(grad)

    def backward(
        self, node: Node, position: int, grad: Value, out: Value, values: Sequence[Value]
    ) -> Value:
        result = self._outer.backward(node, position, grad, out, values)
        returned = plain(dense(result))
        amount = np.asarray(conform(returned, node, position))
        consumer = self._by_node[node]
        earlier = consumer.inputs[position].shares
        total = np.asarray(earlier[-1].total + amount) if earlier else amount
        share = Share(consumer, position, np.asarray(returned), amount, total, len(earlier) + 1)
        earlier.append(share)
        self.shares.append(share)
        return result

    def _add_result(self, tensor: Tensor) -> None:
        node = tensor._node
        assert node is not None
        inputs = {
            position: self._vertex(given, value)
            for position, (given, value) in enumerate(zip(node.inputs, node.values, strict=True))
            if isinstance(given, Tensor) or isinstance(value, np.ndarray)
        }
        vertex = self._by_node[node] = self._vertex(tensor, node.out)
        vertex.node, vertex.inputs = node, inputs

    def _vertex(self, origin: Any, value: Value) -> Vertex:
        if id(origin) not in self.by_identity:
            self.vertices.append(Vertex(origin, np.array(value)))
            self.by_identity[id(origin)] = self.vertices[-1]
        return self.by_identity[id(origin)]

    def _name(self, variables: Mapping[str, Any]) -> None:
        """Prefer a Tensor's own name, then the variable it was assigned to, then any it is in."""
        held_in = {id(value): name for name, value in reversed(list(reachable(variables)))}
        assigned = cache(assignments)
        # One call can run many ops, as `model(x)` does. Only the last result is the variable's.
        nodes = [vertex.node for vertex in self.vertices if vertex.node]
        passed_on = {a for a, b in pairwise(nodes) if (a.code, a.offset) == (b.code, b.offset)}
        namer = Namer()
        for vertex in self.vertices:
            name = vertex.origin.name if isinstance(vertex.origin, Tensor) else None
            if not name and vertex.node and vertex.node not in passed_on:
                name = assigned(vertex.node.code).get(vertex.node.offset)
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


def _results_behind(root: Tensor) -> list[Tensor]:
    """The results of ops that `root` depends on, oldest first."""
    results: set[Tensor] = set()
    unvisited, edges = [root], 0
    while unvisited:
        tensor = unvisited.pop()
        if tensor._node is None or tensor in results:
            continue
        results.add(tensor)
        edges += sum(not isinstance(given, int | float) for given in tensor._node.inputs)
        if edges > MOST_EDGES:
            raise GraphTooLargeError(
                f"This graph has more than {MOST_EDGES:,} edges (arrays passed to ops), which is "
                "too many to step through. Explain fewer layers or time steps, or cut the graph "
                "with .detach()."
            )
        unvisited += [tensor._node.inputs[position] for position in tensor._node.wanted]
    return sorted(results, key=lambda tensor: tensor._serial)

"""A graph laid out as a Program, and one real backward walk over it, watched rule by rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Origin, Tensor, unbroadcast, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.patches import dense

MOST_EDGES = 2000  # arrays passed to ops; a Dense layer with its activation takes five


class GraphTooLargeError(ValueError):
    """The graph has more steps than anyone could follow."""


@dataclass(eq=False, repr=False)
class Share:
    """What one rule sent from `consumer` back to `source`, its argument at `position`."""

    consumer: Var
    position: int
    source: Var
    returned_shape: tuple[int, ...]  # by the rule
    amount: Array  # with broadcasting undone
    total: Array  # of this and the earlier shares for the same argument
    order: int  # among those shares, from 1

    @property
    def summed_axes(self) -> list[int]:
        """The axes of what the rule returned that were summed to undo broadcasting."""
        added = len(self.returned_shape) - self.amount.ndim
        lengths = zip(self.returned_shape, (None,) * added + self.amount.shape, strict=True)
        return [axis for axis, (before, after) in enumerate(lengths) if before != after]


class Recording(Interpreter):
    """The `program` behind `root`, with weights and data as inputs, and what passed through it.

    An array that was changed between two uses is two inputs. If it gets a gradient, the first
    collects all of it, and is the one source of the second.
    """

    def __init__(self, root: Tensor) -> None:
        origins = ancestors([root.origin])
        nodes = [origin for origin in origins if isinstance(origin, Node)]
        if sum(not isinstance(x, int | float) for n in nodes for x in n.inputs) > MOST_EDGES:
            raise GraphTooLargeError(
                f"This graph has more than {MOST_EDGES:,} edges (arrays passed to ops), which is "
                "too many to step through. Explain fewer layers or time steps, or cut the graph "
                "with .detach()."
            )
        self.values: dict[Var, Array] = {}  # of every Var, arguments before their steps
        self.given: dict[Var, Any] = {}  # its origin, or the array as the op was given it
        self.var_of: dict[Origin, Var] = {}  # for whatever gets a gradient
        self._origins = set(origins)
        self._versions: dict[Hashable, Var] = {}
        for node in nodes:
            args = tuple(map(self._argument, node.inputs, _values_at_the_time(node)))
            step = Var(node.out.shape, node.out.dtype, node.op, args, node.settings, site=node.site)
            self._add(step, node, node.out)
        if not nodes:
            self._argument(root.origin, root.value)
        self.root = self.var_of[root.origin]
        inputs = [var for var in self.values if var.op is None]
        self.program = Program(inputs, [self.var_of[node] for node in nodes], [self.root])

        self.grads: dict[Var, Array] = {self.root: np.ones(root.shape, root.dtype)}
        self.shares: list[Share] = []  # in the order of the walk
        self.shares_of: dict[Var, list[Share]] = defaultdict(list)
        self._outer = interpreter.get()
        with setting(interpreter, self):
            walk({root.origin: self.grads[self.root]})

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        checked = self._outer and self._outer.backward(node, position, grad)  # by detect_anomaly
        result = super().backward(node, position, grad)
        consumer, source = self.var_of[node], self.var_of[node.inputs[position]]
        returned = np.asarray(value_of(dense(result)))
        amount = np.asarray(unbroadcast(returned, node.values[position]))
        earlier = self.shares_of[source]
        total = self.grads[source] = np.asarray(self.grads[source] + amount if earlier else amount)
        order = len(earlier) + 1
        earlier.append(Share(consumer, position, source, returned.shape, amount, total, order))
        self.shares.append(earlier[-1])
        return checked if self._outer else result

    def _argument(self, given: Any, value: Value) -> Any:
        """The Var for what an op was given. A number stays a number."""
        is_tensor = isinstance(given, Leaf | Node)
        if not is_tensor and not isinstance(value, np.ndarray):
            return value
        if known := self._versions.get(_version(given, value)):
            return known
        earlier = (self.var_of[given],) if is_tensor and given in self.var_of else ()
        return self._add(Var(value.shape, value.dtype, args=earlier), given, value)

    def _add(self, var: Var, given: Any, value: Value) -> Var:
        self.values[var], self.given[var] = np.array(value), given
        self._versions[_version(given, value)] = var
        if isinstance(given, Leaf | Node) and given in self._origins:
            self.var_of.setdefault(given, var)
        return var


def _version(given: Any, value: Value) -> Hashable:
    return id(given), fingerprint(np.asarray(value))


def _values_at_the_time(node: Node) -> list[Value]:
    """Indexing takes no snapshot of its array. But its result tells what it found there."""
    if not node.op.picks_elements:
        return node.values
    array, *indices = node.values
    if np.array_equal(node.op.compute(node.values, node.settings), node.out, equal_nan=True):
        return node.values
    positions = np.arange(array.size).reshape(array.shape)
    array = np.array(array)
    array.flat[np.ravel(node.op.compute([positions, *indices], node.settings))] = np.ravel(node.out)
    return [array, *indices]

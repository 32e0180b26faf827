"""A graph laid out as a Program, and one real backward walk over it, watched rule by rule."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.printer.names import Namer, one_line
from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Tensor, unbroadcast, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.learn.variables import assignments, named_within

MOST_EDGES = 2000  # arrays passed to ops; a Dense layer with its activation takes five


class GraphTooLargeError(ValueError):
    """The graph has more steps than anyone could follow."""


@dataclass(eq=False, repr=False)
class Share:
    """What one rule sent from `consumer` back to its argument at `position`."""

    consumer: Var
    position: int
    returned: Array  # by the rule
    amount: Array  # with broadcasting undone
    total: Array  # of this and the earlier shares for the same argument
    order: int  # among those shares, from 1

    @property
    def source(self) -> Var:
        return self.consumer.args[self.position]  # type: ignore[no-any-return]

    @property
    def summed_axes(self) -> list[int]:
        """The axes of `returned` that were summed to undo broadcasting."""
        added = self.returned.ndim - self.amount.ndim
        lengths = zip(self.returned.shape, (None,) * added + self.amount.shape, strict=True)
        return [axis for axis, (before, after) in enumerate(lengths) if before != after]


class Recording(Interpreter):
    """The `program` behind `root`, with weights and data as inputs, and what passed through it."""

    def __init__(self, root: Tensor, variables: Mapping[str, Any]) -> None:
        origins = ancestors([root.origin])
        nodes = [origin for origin in origins if isinstance(origin, Node)]
        if sum(not isinstance(x, int | float) for n in nodes for x in n.inputs) > MOST_EDGES:
            raise GraphTooLargeError(
                f"This graph has more than {MOST_EDGES:,} edges (arrays passed to ops), which is "
                "too many to step through. Explain fewer layers or time steps, or cut the graph "
                "with .detach()."
            )
        self.values: dict[Var, Array] = {}  # of every Var, arguments before their steps
        self.var_of: dict[Hashable, Var] = {}  # by origin, for whatever gets a gradient
        self._origins = set(origins)
        self._given: dict[Var, Any] = {}  # the origin, or the array as the op was given it
        for node in nodes:
            args = tuple(map(self._argument, node.inputs, node.values))
            step = Var(node.out.shape, node.out.dtype, node.op, args, node.settings, site=node.site)
            self.var_of[node], self.values[step], self._given[step] = step, np.array(node.out), node
        self.root: Var = self._argument(root.origin, root.value)
        inputs = [var for var in self.values if var.op is None]
        self.program = Program(inputs, [self.var_of[node] for node in nodes], [self.root])
        self.names = self._names(nodes, variables)

        self.grads: dict[Var, Array] = {self.root: np.ones(root.shape, root.dtype)}
        self.shares: list[Share] = []  # in the order of the walk
        self.shares_of: dict[Var, list[Share]] = defaultdict(list)
        self._outer = interpreter.get()
        with setting(interpreter, self):
            walk({root.origin: self.grads[self.root]})

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        checked = self._outer and self._outer.backward(node, position, grad)  # by detect_anomaly
        result = super().backward(node, position, grad)
        consumer, returned = self.var_of[node], np.asarray(value_of(dense(result)))
        source, amount = consumer.args[position], unbroadcast(returned, node.values[position])
        earlier = self.shares_of[source]
        total = self.grads[source] = np.asarray(self.grads[source] + amount if earlier else amount)
        earlier.append(Share(consumer, position, returned, amount, total, len(earlier) + 1))
        self.shares.append(earlier[-1])
        return checked if self._outer else result

    def layers(self) -> list[Var]:
        """The weight matrices from first to last, or if there are not several, all the weights."""
        weights = [var for var in self.program.inputs if var in self.grads]
        matrices = [weight for weight in weights if weight.ndim > 1]
        return matrices if len(matrices) > 1 else weights

    def _argument(self, given: Any, value: Value) -> Any:
        """The Var for what an op was given. A number stays a number."""
        is_tensor = isinstance(given, Leaf | Node)
        if not is_tensor and not isinstance(value, np.ndarray):
            return value
        # An array that was refilled between two uses is two constants.
        key = given if is_tensor and given in self._origins else (id(given), fingerprint(value))
        if key not in self.var_of:
            var = self.var_of[key] = Var(value.shape, value.dtype)
            self.values[var], self._given[var] = np.array(value), given
        return self.var_of[key]

    def _names(self, nodes: list[Node], variables: Mapping[str, Any]) -> dict[Var, str]:
        """Prefer a Tensor's own name, then the variable it was assigned to, then any it is in."""
        held_in = {
            id(thing.origin if isinstance(thing, Tensor) else thing): name
            for name, thing in reversed(list(named_within(variables)))
        }
        assigned = cache(assignments)
        # One call can run many ops, as `model(x)` does. Only the last result is the variable's.
        passed_on = {a for a, b in pairwise(nodes) if a.caller == b.caller}
        namer, names, counts = Namer(), {}, Counter[str]()
        for var, given in self._given.items():
            name = given.name if isinstance(given, Leaf | Node) else None
            if not name and var.op and given not in passed_on:
                code, offset = given.caller
                name = assigned(code).get(offset)
            if name := name or held_in.get(id(given)):
                names[var] = namer.fresh(one_line(str(name)))
        for node, step in zip(nodes, self.program.steps, strict=True):
            kind = one_line(node.op.name)
            counts[kind] += 1  # even if it is named, so that `add3` is in the third layer
            names[step] = names.get(step) or namer.fresh(f"{kind}{counts[kind]}")
            for position, arg in enumerate(step.args):
                if isinstance(arg, Var) and arg not in names:
                    names[arg] = namer.fresh(_role(node, position))
        return {self.root: "loss"} | names


def _role(node: Node, position: int) -> str:
    """A name for a nameless leaf: what the op calls it, if that says more than `x` does."""
    if position in node.wanted:
        return "weight"
    code = getattr(node.op.forward, "__code__", None)
    parameter = code.co_varnames[position] if code and position < code.co_argcount else ""
    return parameter if len(parameter) > 1 else "constant"

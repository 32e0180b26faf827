"""What to call each array of a recording, and its gradient."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Mapping
from itertools import groupby, pairwise
from typing import Any

from tinygrad_mlp.compiler.printer.names import Namer, one_line
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.core import Leaf, Node, Tensor
from tinygrad_mlp.learn.explain.recording import Recording
from tinygrad_mlp.learn.variables import assignments, named_within
from tinygrad_mlp.nn.random import Dropout

_PATH = re.compile(r"([^.\[]+)(\.\w+|\[[^\]]*\])*")  # as in `model.layers.0` or `params['w']`


class Names:
    """`labels` has each Var's name, and `gradients` that of its gradient. No two are the same."""

    def __init__(self, recording: Recording, variables: Mapping[str, Any]) -> None:
        self._recording, self._namer = recording, Namer(["np"])
        self.labels: dict[Var, str] = {}
        self._name_as_the_user_does(variables)
        self._name_the_rest()
        self.gradients = {
            var: self._namer.fresh(f"d_{self.labels[var]}") for var in recording.grads
        }
        self.taken = self._namer.taken

    def _give(self, var: Var, wish: str) -> None:
        if var not in self.labels:
            self.labels[var] = self._namer.fresh(one_line(wish))

    def _name_as_the_user_does(self, variables: Mapping[str, Any]) -> None:
        """Prefer a Tensor's own name, then the variable it was assigned to, then any it is in."""
        held_in = {
            id(thing.origin if isinstance(thing, Tensor) else thing): name
            for name, thing in reversed(list(named_within(variables)))
        }
        nodes = [self._recording.given[step] for step in self._recording.program.steps]
        # One call can run many ops, as `model(x)` does. Only the last result is the variable's.
        passed_on = {a for a, b in pairwise(nodes) if a.caller[:2] == b.caller[:2]}
        for var, given in self._recording.given.items():
            name = given.name if isinstance(given, Leaf | Node) else None
            if not name and var.op and given not in passed_on:
                name = assignments(given.caller[0]).get(given.caller[1])
            if name := name or held_in.get(id(given)):
                self._give(var, str(name))

    def _name_the_rest(self) -> None:
        """By its variable in a built-in layer, such as `variance`; or else by its op."""
        steps, counts = self._recording.program.steps, Counter[str]()
        for caller, run in groupby(steps, lambda step: self._recording.given[step].caller):
            name = caller[2] and assignments(caller[2]).get(caller[3])
            if name and len(name) > 1:  # `z_7` would say less than `add4`
                self._give([*run][-1], name)
        for step in steps:
            node = self._recording.given[step]
            counts[node.op.name] += 1  # even if it is named, so that `add3` is in the third layer
            self._give(step, f"{node.op.name}{counts[node.op.name]}")
            for position, arg in enumerate(step.args):
                if isinstance(arg, Var) and arg not in self.labels:
                    self._give(arg, self._role(node, position, arg))
        self._give(self._recording.root, "loss")

    def _role(self, node: Node, position: int, var: Var) -> str:
        """A name for a nameless input, from what it holds or from what the op calls it."""
        if var.sources:
            return self.labels[var.sources[0]]
        if var in self._recording.grads:
            return "weight"
        if var.dtype.kind in "iu" and node.op.name in ("index", "scatter_add"):
            return "indices"
        if var.dtype == bool or node.caller[2] is Dropout.forward.__code__:
            return "mask"
        code = getattr(node.op.forward, "__code__", None)
        parameter = code.co_varnames[position] if code and position < code.co_argcount else ""
        return parameter if len(parameter) > 1 else "data" if var.shape else "constant"


def as_symbol(name: str) -> str:
    """`name` as it can stand in a formula: "a+b" in backticks, or `s * a+b` would be false."""
    path = _PATH.fullmatch(name)
    is_plain = path and path[1].isidentifier() and not keyword.iskeyword(name)
    return name if is_plain else f"`{name.replace('`', '``')}`"

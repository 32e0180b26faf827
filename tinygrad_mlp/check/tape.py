"""A computation as a list of steps that can be studied, rewritten and run again.

The engine's own graph will not do for this. It leaves out whatever carries no gradient, such as
the `z > 0` of a hand-written ReLU, and it is gone if the loss ends in `float(...)` or `.item()`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.check.differences import Point
from tinygrad_mlp.engine.core import Op, Tensor, wrap
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.ownership import snapshot
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.ops.elementwise import copy


@dataclass(eq=False, repr=False)
class Step:
    """One op. Each input is an earlier Step or a constant; a parameter has no inputs."""

    out: Array
    site: Site
    op: Op = copy
    inputs: Sequence[Any] = ()
    settings: Settings = field(default_factory=dict)

    @property
    def sources(self) -> list[Step]:
        return [given for given in self.inputs if isinstance(given, Step)]

    @property
    def constants(self) -> list[Value]:
        return [given for given in self.inputs if not isinstance(given, Step)]


class Tape(Interpreter):
    """Notes every op that depends on the arrays of `point`."""

    def __init__(self, point: Point) -> None:
        self.parameters = [Step(array.copy(), Site.here()) for array in point]
        self._by_identity = {id(step.out): step for step in self.parameters}

    @property
    def steps(self) -> list[Step]:
        return list(self._by_identity.values())

    def run(self, function: Callable[[list[Tensor]], Any], strict: bool = True) -> Step | None:
        """Call `function` on the parameters as Tensors, and find the step that it returns.

        If `strict`, the Tensors raise when they are about to lose their gradient.
        """
        tensors = [wrap(step.out) for step in self.parameters]
        for tensor in tensors:
            tensor.requires_grad = strict
        with setting(interpreter, self):
            result = function(tensors)
        return self._by_identity.get(id(result.value)) if isinstance(result, Tensor) else None

    def loose_ends(self) -> list[Step]:
        """The floats that no later step uses."""
        users = consumers(self.steps)
        return [s for s in self.steps if s.sources and not users[s] and s.out.dtype.kind == "f"]

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        out = super().forward(op, values, settings)
        makers = [self._by_identity.get(id(value)) for value in values]
        if any(makers):
            out = np.array(out)  # the engine would copy a view, and we would lose track of it
            inputs = [maker or snapshot(x) for maker, x in zip(makers, values, strict=True)]
            self._by_identity[id(out)] = Step(out, Site.here(), op, inputs, settings)
        return out


def evaluate(steps: Iterable[Step], known: Mapping[Step, Value]) -> dict[Step, Value]:
    """The value of every step, given new values (arrays or Tensors) for some of them."""
    values = dict(known)
    for step in steps:
        if step not in values:
            inputs = [values[x] if isinstance(x, Step) else x for x in step.inputs]
            values[step] = step.op(*inputs, **step.settings)
    return values


def leading_to(root: Step, steps: Sequence[Step]) -> list[Step]:
    """Those of `steps` that `root` depends on, itself included."""
    needed = {root}
    for step in reversed(steps):
        if step in needed:
            needed.update(step.sources)
    return [step for step in steps if step in needed]


def consumers(steps: Iterable[Step]) -> dict[Step, list[Step]]:
    """The steps that use each step, in order."""
    users = defaultdict(list)
    for step in steps:
        for source in step.sources:
            users[source].append(step)
    return users

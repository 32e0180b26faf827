"""A straight-line program of array primitives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.engine.sites import Site


@dataclass(slots=True, eq=False, repr=False)
class Var:
    """An array in a program: an input, a constant, or the result of one step."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    op: Op | None = None
    args: tuple[Any, ...] = ()  # Vars and Python numbers; the checker leaves its data here too
    settings: Settings = field(default_factory=dict)
    constant: Array | None = None
    shard: int | None = None  # the part of the batch that this step works on, if not all of it
    site: Site | None = None  # the user's line, where a tool has noted it
    # The name of the built-in op that makes this Var; or "input", "constant" or "foreign".
    kind: str = field(init=False)
    sources: list[Var] = field(init=False)  # the arguments that are Vars

    def __post_init__(self) -> None:
        if self.op is None:
            self.kind = "input" if self.constant is None else "constant"
        else:
            self.kind = self.op.name if self.op.is_built_in else "foreign"
        self.sources = [arg for arg in self.args if isinstance(arg, Var)]

    @classmethod
    def of(cls, value: Any) -> Var:
        """A constant."""
        array = np.array(value)
        return cls(array.shape, array.dtype, constant=array)

    @property
    def is_elementwise(self) -> bool:
        return self.op is not None and self.op.is_elementwise

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_args(self, args: Iterable[Any]) -> Var:
        shape, dtype, settings = self.shape, self.dtype, self.settings
        return Var(shape, dtype, self.op, tuple(args), settings, None, self.shard, self.site)

    def redefine(self, op: Op, args: tuple[Any, ...], settings: Settings) -> None:
        """Compute the same value in another way, for all the steps that use it."""
        self.op, self.args, self.settings = op, args, settings
        self.__post_init__()

    def __repr__(self) -> str:
        return f"<{self.kind} {self.dtype}{list(self.shape)}>"


@dataclass(slots=True, eq=False)
class Program:
    """Each step uses only inputs, constants and earlier steps. A "assertion" step is a check."""

    inputs: list[Var]
    steps: list[Var]
    outputs: list[Var]

    def pruned(self) -> Program:
        """Without the steps that no output and no check needs."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if step in needed or step.kind in ("assertion", "foreign"):  # its shape is checked
                needed.add(step)
                needed.update(step.sources)
        return Program(self.inputs, [step for step in self.steps if step in needed], self.outputs)

    def consumers(self) -> dict[Var, list[Var]]:
        """The steps that use each Var, in order and once per use. An unused Var has []."""
        consumers = defaultdict(list)
        for step in self.steps:
            for source in step.sources:
                consumers[source].append(step)
        return consumers

    def evaluate(self, *inputs: Value) -> dict[Var, Value]:
        """The value of every input and step. Given Tensors, the ops record a graph as usual."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            assert step.op is not None
            args = [values.get(x, x.constant) if isinstance(x, Var) else x for x in step.args]
            values[step] = step.op(*args, **step.settings)
        return values

    def structure(self) -> tuple[tuple[Hashable, ...], ...]:
        """A value that is equal for two programs only if they compute the same thing."""
        numbers = {var: number for number, var in enumerate(self.inputs + self.steps)}

        def reference(arg: Any) -> Hashable:
            if not isinstance(arg, Var):
                return fingerprint(arg)
            return numbers[arg] if arg.constant is None else fingerprint(arg.constant)

        return (
            tuple((var.shape, var.dtype) for var in self.inputs),
            tuple((s.op, *map(reference, s.args), fingerprint(s.settings)) for s in self.steps),
            tuple(map(reference, self.outputs)),
        )


def fingerprint(value: Any) -> Hashable:
    """A hashable stand-in for a constant or a setting. It tells 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(value, int | float | slice):
        return repr(value)
    if isinstance(value, dict):
        return tuple([(key, fingerprint(entry)) for key, entry in value.items()])
    if isinstance(value, list | tuple):
        return (type(value), *map(fingerprint, value))
    if isinstance(value, np.ndarray | np.generic):
        content = value.tobytes()
        return value.shape, value.dtype, content if len(content) < 256 else sha256(content).digest()
    return value if isinstance(value, Hashable) else (id(value), repr(value))

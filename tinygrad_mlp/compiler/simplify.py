"""Remove repeated, useless and dead work. Results do not change, NaN and infinity included."""

from collections.abc import Hashable
from operator import is_
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.ops.define import OPS


class Rewriter:
    """Rebuilds a program a step at a time, keeping one of each set of equal steps."""

    def __init__(self) -> None:
        self.steps: list[Var] = []
        self.replacement: dict[Var, Var] = {}  # what became of each Var of the old program
        self.shard: int | None = None  # for the steps being added
        self._known: dict[Hashable, Var] = {}

    def run(self, program: Program) -> Program:
        outputs = self.add(program)
        return Program(program.inputs, self.steps, outputs).pruned()

    def add(self, program: Program) -> list[Var]:
        """Rewrite a program's steps, and return what became of its outputs."""
        for step in program.steps:
            self.replacement[step] = self.rewrite(step.with_args(map(self._current, step.args)))
        return [*map(self._current, program.outputs)]

    def rewrite(self, step: Var) -> Var:
        """The Var to use in place of `step`, whose arguments are already rewritten."""
        return self.keep(step)

    def keep(self, step: Var) -> Var:
        args = [arg if isinstance(arg, Var) else fingerprint(arg) for arg in step.args]
        key = (step.op, *args, fingerprint(step.settings) if step.settings else ())
        if key not in self._known:
            step.shard = self.shard
            self._known[key] = step
            self.steps.append(step)
        return self._known[key]

    def constant(self, value: Any) -> Var:
        var = Var.of(value)
        return self._known.setdefault(fingerprint(var.constant), var)

    def apply(self, kind: str, like: Var, *args: Any, **settings: Any) -> Var:
        """A new step with the shape and dtype of `like`, itself rewritten."""
        return self.rewrite(Var(like.shape, like.dtype, OPS[kind], args, settings))

    def reshaped(self, var: Var, shape: tuple[int, ...]) -> Var:
        return self.apply("reshape", Var(shape, var.dtype), var, shape=shape)

    def cast(self, var: Var, dtype: np.dtype[Any]) -> Var:
        return self.apply("astype", Var(var.shape, dtype), var, dtype=dtype)

    def _current(self, arg: Any) -> Any:
        if not isinstance(arg, Var):
            return arg
        if arg.constant is not None and arg not in self.replacement:
            self.replacement[arg] = self.constant(arg.constant)
        return self.replacement.get(arg, arg)


class Simplifier(Rewriter):
    def rewrite(self, step: Var) -> Var:
        if step.kind != "assertion" and all(arg.constant is not None for arg in step.sources):
            return self._folded(step)
        if step.is_elementwise:
            step = self._without_broadcasts(step)
        elif step.kind == "reshape" == step.args[0].kind:
            step = step.with_args(step.args[0].args)
        same = _unchanged_argument(step)
        if same is not None and (same.shape, same.dtype) == (step.shape, step.dtype):
            return same
        return self.keep(step)

    def _folded(self, step: Var) -> Var:
        assert step.op is not None
        values = [arg.constant if isinstance(arg, Var) else arg for arg in step.args]
        with np.errstate(all="ignore"):
            return self.constant(step.op.forward(*values, **step.settings))

    def _without_broadcasts(self, step: Var) -> Var:
        """An elementwise step broadcasts by itself, so its arguments need not be stretched."""
        args = list(step.args)
        for position, arg in enumerate(args):
            if isinstance(arg, Var) and (small := self._unstretched(arg)) is not None:
                trial = [*args[:position], small, *args[position + 1 :]]
                shapes = [var.shape for var in trial if isinstance(var, Var)]
                if np.broadcast_shapes(*shapes) == step.shape:
                    args = trial
        return with_changed(step, args)

    def _unstretched(self, var: Var) -> Var | None:
        if var.kind == "broadcast_to":
            return var.sources[0]
        if var.constant is not None and var.ndim and var.size:
            first = var.constant.flat[0]
            if var.constant.tobytes() == first.tobytes() * var.size:
                return self.constant(first)
        return None


def simplify(program: Program) -> Program:
    return Simplifier().run(program)


def with_changed(step: Var, args: list[Any]) -> Var:
    """`step.with_args(args)`, but `step` itself if they are its own."""
    return step if all(map(is_, args, step.args)) else step.with_args(args)


def scalar_of(arg: Any) -> Any:
    """The number that `arg` is known to be, or None."""
    if not isinstance(arg, Var):
        return arg
    return arg.constant.item() if arg.constant is not None and arg.size == 1 else None


def _unchanged_argument(step: Var) -> Var | None:
    """The Var that `step` merely passes on, provided that its shape and dtype stay the same."""
    first, last = step.args[0], step.args[-1]
    same = None
    match step.kind:
        case "copy" | "astype" | "reshape" | "broadcast_to" | "sum" | "max" | "min":
            same = first
        case "multiply" if scalar_of(first) == 1:
            same = last
        case "multiply" | "divide" | "power" if scalar_of(last) == 1:
            same = first
        case "concatenate" if len(step.args) == 1:
            same = first
        case "negative" if first.kind == "negative":
            same = first.args[0]
        case "transpose":
            axes = step.settings["axes"]
            if first.kind == "transpose":
                first, axes = first.args[0], [first.settings["axes"][axis] for axis in axes]
            same = first if list(axes) == sorted(axes) else None
    return same if isinstance(same, Var) else None

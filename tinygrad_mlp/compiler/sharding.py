"""Cut the batch into shards that different cores can take from start to finish.

Rows meet only where something adds up over them, as a weight's gradient does. So each shard gets
its own copy of the steps before that point and its own partial sum, and the sums are added last.
The cores then trade nothing but those sums and the weights.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from tinygrad_mlp.compiler.batch_axis import Cuts, cuts_along
from tinygrad_mlp.compiler.canonical import COMBINERS
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.simplify import Rewriter


def total_size(program: Program, axes: dict[Var, int]) -> int:
    """How many elements each shard's partial sums come to."""
    return sum(step.size for step in program.steps if _cuts_of_total(step, axes))


def shard(program: Program, axes: dict[Var, int], count: int, rewriter: Rewriter) -> Program | None:
    """The same program in `count` shards, unless some step needs all its rows at once."""
    # Backward from the results, find what is needed whole and what in parts; then build just that.
    totals = {step: cuts for step in program.steps if (cuts := _cuts_of_total(step, axes))}
    wanted: dict[Var, set[int]] = defaultdict(set)  # along which axes each Var is needed in parts
    whole = set(program.outputs)
    for step in reversed(program.steps):
        ways = [cuts_along(step, axis, count) for axis in wanted[step]]
        if step in whole or step.kind == "assertion" or None in ways:
            if step in axes:
                return None
            whole.add(step)
            ways.append(totals.get(step, [None] * len(step.args)))
        for cuts in filter(None, ways):
            for arg, cut in zip(step.args, cuts, strict=True):
                if cut is None:
                    whole.add(arg)
                else:
                    wanted[arg].add(cut)

    builder = _Builder(rewriter, count)
    for step in program.steps:
        if step in whole:
            builder.add_whole(step, totals.get(step))
        for axis in sorted(wanted[step]):
            builder.add_parts(step, axis)
    outputs = [builder.wholes.get(var, var) for var in program.outputs]
    return Program(program.inputs, rewriter.steps, outputs).pruned()


class _Builder:
    """Adds steps to the new program, and remembers what became of each Var of the old one."""

    def __init__(self, rewriter: Rewriter, count: int) -> None:
        self.wholes: dict[Var, Var] = {}
        self._parts: dict[tuple[Var, int], list[Var]] = {}
        self._rewriter, self._count = rewriter, count

    def add_whole(self, step: Var, cuts_of_total: Cuts | None) -> None:
        if cuts_of_total is None:
            args = (self.wholes.get(arg, arg) for arg in step.args)
            self.wholes[step] = self._rewriter.rewrite(step.with_args(args))
            return
        total, *others = self._in_shards(step, cuts_of_total, [step.shape] * self._count)
        for other in others:
            total = self._rewriter.apply(COMBINERS.get(step.kind, "add"), step, total, other)
        self.wholes[step] = total

    def add_parts(self, step: Var, axis: int) -> None:
        if cuts := cuts_along(step, axis, self._count):
            shapes = [shape for _, shape in self._slices(step, axis)]
            self._parts[step, axis] = self._in_shards(step, cuts, shapes)

    def _in_shards(self, step: Var, cuts: Cuts, shapes: list[tuple[int, ...]]) -> list[Var]:
        results = []
        operands = [self._parts_of(*pair) for pair in zip(step.args, cuts, strict=True)]
        for number, (shape, *args) in enumerate(zip(shapes, *operands, strict=True)):
            settings = step.settings | ({"shape": shape} if "shape" in step.settings else {})
            self._rewriter.shard = number
            results.append(
                self._rewriter.rewrite(Var(shape, step.dtype, step.op, tuple(args), settings))
            )
        self._rewriter.shard = None
        return results

    def _parts_of(self, var: Var, axis: int | None) -> list[Var]:
        whole = self.wholes.get(var, var)
        if axis is None:
            return [whole] * self._count
        return self._parts.get((var, axis)) or [
            self._rewriter.apply("index", Var(shape, var.dtype), whole, key=key)
            for key, shape in self._slices(var, axis)
        ]

    def _slices(self, var: Var, axis: int) -> list[tuple[Any, tuple[int, ...]]]:
        """The index and the shape of each part."""
        before, length, after = var.shape[:axis], var.shape[axis], var.shape[axis + 1 :]
        ends = [-(-length * k // self._count) for k in range(self._count + 1)]
        return [
            ((*[slice(None)] * axis, slice(start, stop)), (*before, stop - start, *after))
            for start, stop in pairwise(ends)
        ]


def _cuts_of_total(step: Var, axes: dict[Var, int]) -> Cuts | None:
    """How to cut the arguments of a step that adds up over the batch; None for any other."""
    first, last = axes.get(step.args[0]), axes.get(step.args[-1])
    if step.kind == "matmul" and step.ndim == 2 and (first == 1 or last == 0):
        return [1, 0]
    if step.kind == "add_rows" and 0 in (first, last):
        return [0, 0]
    return [first] if step.kind in COMBINERS and first in step.settings["axis"] else None

"""The working behind one array: a small Program, its lines, and the arrays that they name.

No formula is looked up in a table. A rule's formula is the rule itself, traced and printed.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tinygrad_mlp.compiler.printer import tidied
from tinygrad_mlp.compiler.printer.listing import Listing
from tinygrad_mlp.compiler.printer.names import Namer, one_line
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.mode import interpreter, setting
from tinygrad_mlp.learn.explain.tracing import ReadersTracing

_LONGEST_LINE = 400
_MOST_STEPS_INSIDE = 16  # of an op that is worth opening up


@dataclass(eq=False, repr=False)
class Quantity:
    """An array with a name: a value, a gradient, or a part of a formula."""

    name: str
    value: Array
    is_gradient: bool = False


@dataclass(eq=False, repr=False)
class Working:
    lines: list[str]
    result: Quantity
    reads: list[Quantity]
    parts: dict[Var, Quantity]  # the steps that have a line of their own
    program: Program | None = None  # whose inputs are `reads`; None if the code cannot be traced

    def values(self) -> dict[Var, Value]:
        """Of every Var of the program."""
        assert self.program is not None
        with np.errstate(all="ignore"), setting(interpreter, None):
            return self.program.evaluate(*(quantity.value for quantity in self.reads))


class Writer:
    """Writes Workings. The names that it makes up are none of those `taken`."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken

    def of_step(self, step: Var, quantities: Mapping[Var, Quantity], result: Quantity) -> Working:
        """One op, just as it was called."""
        inputs = {source: quantities[source] for source in step.sources}
        return self._written(Program([*inputs], [step], [step]), inputs, result, {})

    def of_code(
        self,
        code: Callable[..., Value],
        step: Var,
        reads: Sequence[Quantity],
        result: Quantity,
        adds_to: str | None = None,
    ) -> Working | None:
        """`code` belongs to `step`'s op, and makes `result` from `reads`. None if untraceable."""
        tracing = ReadersTracing(step)
        try:
            traced = tracing.run(lambda *arrays: [code(*arrays)], [q.value for q in reads])
        except Exception:  # a user's code may do anything with its arrays
            return None
        program, captured, replacement = tidied(traced)
        namer = Namer(quantity.name for quantity in reads)
        constants = [
            Quantity(self._fresh(namer, "indices" if array.dtype.kind == "i" else "data"), array)
            for array in captured
        ]
        inputs = dict(zip(program.inputs, [*reads, *constants], strict=True))
        wishes = {replacement[v]: name for v, name in tracing.variables.items() if v in replacement}
        return self._written(program, inputs, result, wishes, adds_to)

    def insides(self, working: Working) -> dict[Var, Working]:
        """For each line that calls an op made of simpler ones, as softmax is, that op's working."""
        if working.program is None:
            return {}
        known = dict(zip(working.program.inputs, working.reads, strict=True)) | working.parts
        lines = working.parts | {working.program.outputs[0]: working.result}
        insides = {}
        for step, result in lines.items():
            is_composite = step in working.program.steps and step.op and not step.op.is_primitive
            if is_composite and all(source in known for source in step.sources):
                inside = self._inside(step, {v: known[v] for v in step.sources}, result)
                if inside and inside.program and len(inside.program.steps) <= _MOST_STEPS_INSIDE:
                    insides[step] = inside
        return insides

    def _inside(self, step: Var, reads: dict[Var, Quantity], result: Quantity) -> Working | None:
        def forward(*tracers: Value) -> Value:
            assert step.op is not None
            values = arguments(step, dict(zip(reads, tracers, strict=True)))
            return step.op.compute(values, step.settings)

        return self.of_code(forward, step, list(reads.values()), result)

    def _written(
        self,
        program: Program,
        inputs: Mapping[Var, Quantity],
        result: Quantity,
        wishes: Mapping[Var, str],
        adds_to: str | None = None,
    ) -> Working:
        (output,) = program.outputs
        steps = [step for step in program.steps if step.kind != "assertion"]
        program = Program(program.inputs, steps, [output]).pruned()
        reads = {var: inputs[var] for var in _in_reading_order(output, inputs)}
        names = {var: quantity.name for var, quantity in reads.items()}
        namer = Namer([result.name, *names.values()])

        def name_for(var: Var) -> str:
            return result.name if var is output else self._fresh(namer, wishes.get(var, "part"))

        listing = Listing(program, names, _needing_a_line(program) - {output}, name_for)
        lines = listing.ending_in(output, adds_to or result.name, "+=" if adds_to else "=")
        program = Program([*reads], program.steps, [output])
        working = Working(list(map(shortened, lines)), result, [*reads.values()], {}, program)
        if parts := [var for var in program.steps if var in listing.names and var is not output]:
            values = working.values()
            working.parts = {v: Quantity(listing.names[v], np.asarray(values[v])) for v in parts}
        return working

    def _fresh(self, namer: Namer, wish: str) -> str:
        while (name := namer.fresh(wish)) in self._taken:
            pass
        return name


def arguments(step: Var, values: Mapping[Var, Value]) -> list[Value]:
    """`step`'s arguments, given the `values` of its Vars."""
    return [values.get(x, x.constant) if isinstance(x, Var) else x for x in step.args]


def shortened(line: str) -> str:
    return one_line(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}...")


def is_reduction(step: Var) -> bool:
    """Whether NumPy's function of that name makes each result from the elements along some axes."""
    is_plain = step.op is not None and step.op.is_primitive and "keepdims" in step.settings
    return is_plain or step.kind in ("prod", "cumsum", "cumprod")


def _in_reading_order(output: Var, inputs: Container[Var]) -> list[Var]:
    """Those of the `inputs` that `output` is made of, from left to right."""
    seen, unseen = dict[Var, None](), [output]
    while unseen:
        if (var := unseen.pop()) not in seen:
            seen[var] = None
            unseen += [] if var in inputs else var.sources[::-1]
    return [var for var in seen if var in inputs]


def _needing_a_line(program: Program) -> set[Var]:
    """Ops such as softmax, and their arguments; and what would put one sum inside another."""
    named, has_a_sum = set[Var](), set[Var]()
    for step in program.steps:
        assert step.op is not None
        with_sums = {source for source in step.sources if source in has_a_sum - named}
        if step.kind == "matmul" or is_reduction(step):
            named |= with_sums
            has_a_sum.add(step)
        elif step.op.rules and not step.op.is_primitive and not step.is_elementwise:
            named |= {step, *step.sources}
        elif with_sums:
            has_a_sum.add(step)
    return named

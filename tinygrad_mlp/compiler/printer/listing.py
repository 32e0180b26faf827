"""A program as lines of Python. A step gets a variable only if it has earned one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from tinygrad_mlp.compiler.printer.expressions import (
    Code,
    Precedence,
    express,
    literal,
    subscript,
    zeros,
)
from tinygrad_mlp.compiler.program import Program, Var

_LONGEST_EXPRESSION = 84


class Line(NamedTuple):
    step: Var
    text: str  # for an assertion, the condition under which the check fails


class Listing:
    """`named` steps get a line, as do steps used twice and parts of overlong expressions.

    `inputs` has the names of the program's inputs, and `name_for` is asked for the others.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[Var, str],
        named: Container[Var],
        name_for: Callable[[Var], str],
    ) -> None:
        self.lines: list[Line] = []
        self.names = dict(inputs)
        self._name_for = name_for
        self._inlined: dict[Var, Code] = {}
        uses = Counter([*(v for step in program.steps for v in step.sources), *program.outputs])
        for step in program.steps:
            if step.kind == "assertion":
                self._check(step)
            elif step.kind == "scatter_add":
                self._scatter(step)
            else:
                self._inlined[step] = self._short_expression(step)
                if step in named or uses[step] > 1:
                    self._assign(step)

    def code(self, var: Var) -> Code:
        """How to refer to `var`: by its name, or by spelling it out."""
        if var.constant is not None:
            return Code(literal(var.constant))
        return self._inlined.get(var) or Code(self.names[var])

    def ending_in(self, result: Var, target: str, operator: str = "=") -> list[str]:
        """The lines without their checks, up to one that gives `result` to `target`."""
        lines = [line.text for line in self.lines if line.step.kind != "assertion"]
        if self.names.get(result) != target:
            lines.append(f"{target} {operator} {self.code(result).text}")
        return lines

    def _short_expression(self, step: Var) -> Code:
        while len((code := express(step, self.code)).text) > _LONGEST_EXPRESSION:
            parts = [source for source in step.sources if source in self._inlined]
            if not parts:
                break
            self._assign(max(parts, key=lambda part: len(self._inlined[part].text)))
        return code

    def _assign(self, step: Var) -> None:
        self.names[step] = self._name_for(step)
        self.lines.append(Line(step, f"{self.names[step]} = {self._inlined.pop(step).text}"))

    def _check(self, step: Var) -> None:
        condition = step.args[0]
        if condition.kind == "logical_not" and condition in self._inlined:
            self.lines.append(Line(step, self.code(condition.args[0]).text))
        else:
            self.lines.append(Line(step, f"not {self.code(condition).at_least(Precedence.SUM)}"))

    def _scatter(self, step: Var) -> None:
        """Adding into an array is the one step that takes statements."""
        name = self.names[step] = self._name_for(step)
        self.lines.append(Line(step, f"{name} = {zeros(step)}"))
        args, edges = [self.code(arg).text for arg in step.args], step.settings["edges"]
        for k, key in enumerate(step.settings["keys"]):
            arrays = args[edges[k] : edges[k + 1]]
            place = subscript(key, arrays)
            if arrays:  # an index may repeat, and += would count it once
                place = place if len(key) == 1 else f"np.s_[{place}]"
                self.lines.append(Line(step, f"np.add.at({name}, {place}, {args[k]})"))
            else:
                self.lines.append(Line(step, f"{name}[{place}] += {args[k]}"))

"""A recording as a story: every op forward, the seed, and every rule backward.

No formula is looked up in a table. A rule's formula is the rule itself, traced and printed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinygrad_mlp.compiler.printer import Formula, formula
from tinygrad_mlp.compiler.printer.expressions import Code, express
from tinygrad_mlp.compiler.printer.names import one_line
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.trace import Tracer, Tracing
from tinygrad_mlp.engine.core import Op, unbroadcast
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.explain.recording import Recording, Share

_LONGEST_LINE = 240
_MOST_TRACED_INPUTS = 16


class WalkStep(NamedTuple):
    """One line of the table, and one view of the page."""

    phase: str  # "forward" or "backward"
    var: Var  # whose op or rule runs
    formula: Formula
    result: Array  # the value, or the gradient so far
    site: Site | None = None
    share: Share | None = None


def steps_of(recording: Recording) -> Iterator[WalkStep]:
    names, root = recording.names, recording.root
    for var in recording.program.steps:
        line = f"{names[var]} = {express(var, lambda source: Code(names[source])).text}"
        yield WalkStep("forward", var, _cut([line], var.sources), recording.values[var], var.site)
    yield WalkStep("backward", root, Formula([f"d_{names[root]} = 1"], []), recording.grads[root])
    for share in recording.shares:
        var, rule = share.consumer, _rule_formula(recording, share)
        yield WalkStep("backward", var, rule, share.total, var.site, share)


class _WholeOps(Tracing):
    """Notes `softmax` as softmax, where the compiler would trace through it."""

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if any(isinstance(value, Tracer) for value in values):
            return self.note(op, values, settings)
        return super().forward(op, values, settings)


def _rule_formula(recording: Recording, share: Share) -> Formula:
    """As in `d_z = d_hidden * (1 - hidden**2)`, or with `+=` if it is not the first share."""
    step, position, names = share.consumer, share.position, recording.names
    target, operator = f"d_{names[share.source]}", "=" if share.order == 1 else "+="
    # Tracing every argument for every rule would be n * n work in a concatenation of n arrays.
    few = len(step.sources) <= _MOST_TRACED_INPUTS
    shown = [step, *dict.fromkeys(step.sources if few else [share.source])]

    def rule(grad: Value, *tracers: Value) -> list[Value]:
        assert step.op is not None
        known = recording.values | dict(zip(shown, tracers, strict=True))
        values = [known[arg] if isinstance(arg, Var) else arg for arg in step.args]
        returned = step.op.pull_back(position, grad, known[step], values, step.settings)
        return [unbroadcast(dense(returned), values[position])]

    try:
        examples = [recording.grads[step], *(recording.values[var] for var in shown)]
        program = _WholeOps().run(rule, examples)
    except Exception:  # a user's rule may do anything with its arrays
        call = f"(the rule for input {position + 1}, which works on plain arrays only)"
        return _cut([f"{target} {operator} {call}"], shown[1:])
    lines, reads = formula(
        program, [f"d_{names[step]}", *(names[v] for v in shown)], target, operator
    )
    return _cut(
        lines, [var for var, x in zip(shown, program.inputs[1:], strict=True) if x in reads]
    )


def _cut(lines: list[str], reads: list[Var]) -> Formula:
    short = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines]
    return Formula(list(map(one_line, short)), list(dict.fromkeys(reads)))

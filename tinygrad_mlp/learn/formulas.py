"""The steps of a recorded graph as formulas. A rule's formula is the rule itself, traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.trace import Tracer, Tracing
from tinygrad_mlp.engine.core import Op, unbroadcast
from tinygrad_mlp.engine.dispatch import Settings, Value
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.learn.expressions import Code, express
from tinygrad_mlp.learn.listing import Listing
from tinygrad_mlp.learn.names import Namer, one_line
from tinygrad_mlp.learn.recording import Share, Vertex
from tinygrad_mlp.learn.sizes import Generalization
from tinygrad_mlp.learn.tidy import Tidier

_LONGEST_LINE = 240
_MOST_TRACED_INPUTS = 16


class Formula(NamedTuple):
    lines: list[str]
    reads: list[Vertex]  # the forward values that it uses


def forward_formula(vertex: Vertex) -> Formula:
    """As in `hidden = np.tanh(z)`."""
    node = vertex.node
    assert node is not None
    args, names = list(node.values), {}
    for position, source in vertex.inputs.items():
        args[position] = Var(source.value.shape, source.value.dtype)
        names[args[position]] = source.name
    step = Var(vertex.value.shape, vertex.value.dtype, node.op, tuple(args), node.settings)
    text = express(step, lambda var: Code(names[var])).text
    return _formula([f"{vertex.name} = {text}"], list(vertex.inputs.values()))


def backward_formula(share: Share) -> Formula:
    """As in `d_z = d_hidden * (1 - hidden**2)`, or with `+=` if it is not the first share."""
    consumer, target = share.consumer, f"d_{share.source.name}"
    assignment = f"{target} {'=' if share.order == 1 else '+='} "
    # Tracing every input for every rule would be n * n work in a concatenation of n arrays.
    few = len(consumer.inputs) <= _MOST_TRACED_INPUTS
    positions = list(consumer.inputs) if few else [share.position]
    vertices = [consumer, *(consumer.inputs[position] for position in positions)]
    try:
        general = Generalization({0: _traced_rule(share, positions)})
    except Exception:  # a user's rule may do anything with its arrays
        call = f"(the rule for input {share.position + 1}, which works on plain arrays only)"
        return _formula([assignment + call], vertices[1:])

    program = Tidier().run(general.program)
    labels = [f"d_{consumer.name}", *(vertex.name for vertex in vertices)]
    namer = Namer([target, *labels])
    labels += [namer.fresh("constant") for _ in general.captured]
    (result,) = program.outputs
    listing = Listing(
        program,
        dict(zip(program.inputs, labels, strict=True)),
        named=(),
        name_for=lambda var: target if var is result and share.order == 1 else namer.fresh("part"),
    )
    lines = [line.text for line in listing.lines if line.step.kind != "assertion"]
    if listing.names.get(result) != target:
        lines.append(assignment + listing.code(result).text)
    used = {result, *(source for step in program.steps for source in step.sources)}
    pairs = zip(program.inputs[1:], vertices, strict=False)
    return _formula(lines, [vertex for var, vertex in pairs if var in used])


class _WholeOps(Tracing):
    """Notes `softmax` as softmax, where the compiler would trace through it."""

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if any(isinstance(value, Tracer) for value in values):
            return self.note(op, values, settings)
        return super().forward(op, values, settings)


def _traced_rule(share: Share, positions: list[int]) -> Program:
    """The program from the gradient, the output and the inputs at `positions` to the share."""
    node = share.consumer.node
    assert node is not None

    def rule(grad: Value, out: Value, *traced: Value) -> list[Value]:
        values = list(node.values)
        for position, tracer in zip(positions, traced, strict=True):
            values[position] = tracer
        returned = node.op.pull_back(share.position, grad, out, values, node.settings)
        return [unbroadcast(dense(returned), node.values[share.position])]

    examples = [share.consumer.grad, node.out, *(node.values[k] for k in positions)]
    return _WholeOps().run(rule, list(map(np.asarray, examples)))


def _formula(lines: list[str], reads: list[Vertex]) -> Formula:
    short = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines]
    return Formula(list(map(one_line, short)), list(dict.fromkeys(reads)))

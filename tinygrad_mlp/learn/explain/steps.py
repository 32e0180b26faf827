"""A recording as a story: every op forward, the seed, and every rule backward."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad_mlp.compiler.printer.names import Namer
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.core import unbroadcast
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.explain.naming import Names, as_symbol
from tinygrad_mlp.learn.explain.recording import Recording, Share
from tinygrad_mlp.learn.explain.working import Quantity, Working, Writer, arguments, shortened
from tinygrad_mlp.ops.define import OPS

_MOST_TRACED_INPUTS = 16


class WalkStep(NamedTuple):
    """One line of the table, and one view of the page."""

    phase: str  # "forward" or "backward"
    var: Var  # whose op or rule runs
    working: Working
    site: Site | None = None
    share: Share | None = None
    addition: Working | None = None  # of the share to the earlier ones

    @property
    def result(self) -> Quantity:
        """The value, or the gradient so far."""
        return (self.addition or self.working).result


class Story:
    """The `steps`, and the Quantity for each Var's value and for its gradient."""

    def __init__(self, recording: Recording, names: Names) -> None:
        self.recording, self.names, self.writer = recording, names, Writer(names.taken)
        self._share_name = Namer(names.taken).fresh("share")
        self.values = {
            var: Quantity(as_symbol(names.labels[var]), value)
            for var, value in recording.values.items()
        }
        root = recording.root
        seed = Quantity(as_symbol(names.gradients[root]), recording.grads[root], is_gradient=True)
        self.gradients = {root: seed}  # so far, until the story is told
        self.steps = [
            *map(self._forward, recording.program.steps),
            WalkStep("backward", root, Working([f"{seed.name} = 1"], seed, [], {})),
            *map(self._backward, recording.shares),
        ]

    def _forward(self, var: Var) -> WalkStep:
        working = self.writer.of_step(var, self.values, self.values[var])
        return WalkStep("forward", var, working, var.site)

    def _backward(self, share: Share) -> WalkStep:
        """As in `d_z = d_hidden * (1 - hidden**2)`, or with `+=` if it is not the first share."""
        var, earlier = share.consumer, self.gradients.get(share.source)
        total = Quantity(as_symbol(self.names.gradients[share.source]), share.total, True)
        self.gradients[share.source] = total
        if earlier is None:
            return WalkStep("backward", var, self._rule(share, total, None), var.site, share)
        amount = Quantity(self._share_name, share.amount, is_gradient=True)
        working = self._rule(share, amount, total.name)
        terms = {Var(q.value.shape, q.value.dtype): q for q in (earlier, amount)}
        add = Var(total.value.shape, total.value.dtype, OPS["add"], tuple(terms))
        addition = self.writer.of_step(add, terms, total)
        return WalkStep("backward", var, working, var.site, share, addition)

    def _rule(self, share: Share, result: Quantity, adds_to: str | None) -> Working:
        step, position = share.consumer, share.position
        # Tracing every argument for every rule would be n * n work in a concatenation of n arrays.
        few = len(step.sources) <= _MOST_TRACED_INPUTS
        shown = [step, *dict.fromkeys(step.sources if few else [step.args[position]])]

        def rule(grad: Value, *tracers: Value) -> Value:
            assert step.op is not None
            known = self.recording.values | dict(zip(shown, tracers, strict=True))
            values = arguments(step, known)
            returned = step.op.pull_back(position, grad, known[step], values, step.settings)
            return unbroadcast(dense(returned), values[position])

        reads = [self.gradients[step], *(self.values[var] for var in shown)]
        if working := self.writer.of_code(rule, step, reads, result, adds_to):
            return working
        target = f"{adds_to} +=" if adds_to else f"{result.name} ="
        line = f"{target} (the rule for input {position + 1}, which works on plain arrays only)"
        return Working([shortened(line)], result, reads, {})

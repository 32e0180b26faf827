"""Recording the user's NumPy loss as a Program, or else finding the line that prevents it.

The engine's own graph will not do for this. It leaves out whatever carries no gradient, such as
the `z > 0` of a hand-written ReLU, and it is gone if the loss ends in `float(...)` or `.item()`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.differences import Point
from tinygrad_mlp.check.common.reference import is_float
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Op, Tensor, wrap
from tinygrad_mlp.engine.dispatch import Array, NotRecordableError, Settings, Value
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.ownership import snapshot
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import map_leaves
from tinygrad_mlp.ops.elementwise import multiply
from tinygrad_mlp.ops.essentials import add


class Tape(Interpreter):
    """Calls `function` on `point` as Tensors, and notes every op that depends on them.

    If `strict`, the Tensors raise when they are about to lose their gradient. The program has an
    output only if the function returned a Tensor of ours.
    """

    def __init__(self, function: Callable[[list[Tensor]], Any], point: Point, strict: bool) -> None:
        self.values: dict[Var, Array] = {Var(x.shape, x.dtype): np.array(x) for x in point}
        self.program = Program([*self.values], [], [])
        self.error: Exception | None = None
        self._by_identity = {id(value): var for var, value in self.values.items()}
        tensors = [*map(wrap, self.values.values())]
        for tensor in tensors:
            tensor.requires_grad = strict
        try:
            with setting(interpreter, self):
                result = function(tensors)
        except Exception as error:  # it runs on arrays, so whatever this is, Tensors caused it
            self.error = error
        else:
            if isinstance(result, Tensor) and id(result.value) in self._by_identity:
                self.program.outputs = [self._by_identity[id(result.value)]]

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        out = super().forward(op, values, settings)
        makers = [self._by_identity.get(id(value)) for value in values]
        if any(makers):
            out = np.array(out)  # the engine would copy a view, and we would lose track of it
            args = tuple(maker or snapshot(x) for maker, x in zip(makers, values, strict=True))
            step = Var(out.shape, out.dtype, op, args, settings, site=Site.here())
            self.program.steps.append(step)
            self._by_identity[id(out)], self.values[step] = step, out
        return out

    def loose_ends(self) -> list[Var]:
        """The floats that neither the output nor any later step uses."""
        used = {*self.program.consumers(), *self.program.outputs}
        return [step for step in self.program.steps if step not in used and step.dtype.kind == "f"]

    def guess_output(self, loss: float) -> None:
        """A step whose value is `loss`: a recorded one, or a multiple of the loose numbers' sum."""
        for var, value in reversed(self.values.items()):
            if var.size == 1 and np.isclose(value, loss, rtol=1e-12, atol=0):
                self.program.outputs = [var]
                return
        if numbers := [self.values[step] for step in self.loose_ends() if step.size == 1]:
            total = reduce(lambda a, b: self.forward(add, [a, b], {}), numbers)
            self.forward(multiply, [total, loss / total], {})
            self.program.outputs = self.program.steps[-1:]

    def obstacle(self) -> str:
        """Where autodiff loses sight of the loss, for when the recording is of no use."""
        if error := self.error:
            site: Site | None = Site.of(error)
            cause = error.__cause__ or error.__context__  # NumPy wraps some of our errors
            reason = str(cause if isinstance(cause, NotRecordableError) else error)
            # The engine also offers ways to drop the gradient, which would not help here.
            reason = reason.partition(" If only")[0].partition("; if no gradient")[0].rstrip(".")
        else:
            site = next((step.site for step in self.loose_ends()), None)
            reason = "A value leaves NumPy, as it does with .item() or .tolist()"
        if site is None:
            return f"{reason}; or an op of your own has a wrong rule, which tg.gradcheck will find."
        return (
            f"The recording stops at {site}{f' (`{site.text}`)' * bool(site.text)}. That is not a "
            f"mistake in your code, only something that Tensors cannot follow. {reason}."
        )


def record(subject: Subject, point: Point) -> Tape:
    """Record the loss at `point`, as far as it will go. Its output is a guess until tested."""

    def attempt(wrap_data: bool, strict: bool = True) -> Tape:
        def loss(weights: list[Tensor]) -> Any:
            params, *args = subject.arguments(weights)
            if wrap_data:
                args = map_leaves(lambda leaf: Tensor(leaf) if is_float(leaf) else leaf, args)
            return subject.loss_from([params, *args])

        try:
            return Tape(loss, point, strict)
        finally:
            subject.backup.restore()  # or later calls would meet Tensors that it stored

    tape, wrap_data = attempt(wrap_data=False), False
    # `x.dot(w)` is beyond us while x is an ndarray, but not if the data is a Tensor too.
    if tape.error and len((wrapped := attempt(wrap_data=True)).values) > len(tape.values):
        tape, wrap_data = wrapped, True
    # Many a loss ends in `float(total) / n` or the like. Let that pass, and join up the ends.
    if error := tape.error:
        tape = attempt(wrap_data, strict=False)
        tape.error = error
    if not tape.program.outputs:
        tape.guess_output(subject.loss(point))
    return tape

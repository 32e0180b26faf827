"""Getting the user's NumPy loss onto a tape, or else finding the line that prevents it."""

import os
import traceback
from dataclasses import dataclass

import numpy as np

from tinygrad_mlp.check.differences import Point
from tinygrad_mlp.check.subject import Subject, is_float
from tinygrad_mlp.check.tape import Step, Tape
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import map_leaves, rebuild
from tinygrad_mlp.ops.elementwise import multiply
from tinygrad_mlp.ops.essentials import add

_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
)


@dataclass
class Recording:
    """A tape, and the step that seems to be the loss. That is a guess until it has been tested."""

    tape: Tape
    root: Step | None
    error: Exception | None = None

    @property
    def obstacle(self) -> str:
        """What to tell the user if the recording turns out to be of no use."""
        if self.error:
            return _explained(self.error)
        if strays := [step for step in self.tape.loose_ends() if step is not self.root]:
            return (
                f"The value computed at {_quoted(strays[0].site)} leaves NumPy, as it does with "
                ".item() or .tolist(). Keep it an array."
            )
        return (
            "Either a value leaves NumPy, as it does with .item() or .tolist(), or an op of your "
            "own has a wrong rule, which tg.gradcheck will find."
        )


def record(subject: Subject, point: Point) -> Recording:
    """Record the loss at `point`, as far as it will go."""
    best, wrap_data = _attempt(subject, point, wrap_data=False), False
    if best.error:
        # `x.dot(w)` is beyond us while x is an ndarray, but not if the data is a Tensor too.
        wrapped = _attempt(subject, point, wrap_data=True)
        if len(wrapped.tape.steps) > len(best.tape.steps):
            best, wrap_data = wrapped, True
    if best.root:
        return best
    # Many a loss ends in `float(total) / n` or the like. Let that pass, and join up the ends.
    tape = _attempt(subject, point, wrap_data, strict=False).tape if best.error else best.tape
    return Recording(tape, _rejoin(tape, subject.loss(point)), best.error)


def _attempt(subject: Subject, point: Point, wrap_data: bool, strict: bool = True) -> Recording:
    tape = Tape(point)
    params, *args = subject.arguments(point)
    if wrap_data:
        args = map_leaves(lambda leaf: Tensor(leaf) if is_float(leaf) else leaf, args)
    try:
        root = tape.run(lambda tensors: subject.loss_fn(rebuild(params, tensors), *args), strict)
    except Exception as error:  # it runs on arrays, so whatever this is, Tensors caused it
        return Recording(tape, None, error)
    return Recording(tape, root)


def _rejoin(tape: Tape, loss: float) -> Step | None:
    """A step whose value is `loss`: one on the tape, or a multiple of the loose numbers' sum."""
    for step in reversed(tape.steps):
        if step.out.size == 1 and np.isclose(step.out, loss, rtol=1e-12, atol=0):
            return step
    numbers = [step for step in tape.loose_ends() if step.out.size == 1]
    if not numbers:
        return None
    total = numbers[0].out
    for step in numbers[1:]:
        total = tape.forward(add, [total, step.out], {})
    tape.forward(multiply, [total, loss / total], {})
    return tape.steps[-1]


def _explained(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames[::-1] if not f.filename.startswith(_NOT_THE_USERS)), frames[-1])
    cause = error.__cause__ or error.__context__  # NumPy wraps some of ours in errors of its own
    reason = str(cause if isinstance(cause, NotRecordableError) else error)
    # The engine also offers ways to drop the gradient, which would not help here.
    reason = reason.partition(" If only")[0].partition("; if no gradient")[0].rstrip(".")
    return f"The line to change is {_quoted(Site(frame.filename, frame.lineno or 0))}. {reason}."


def _quoted(site: Site) -> str:
    return f"{site} (`{site.text}`)" if site.text else str(site)

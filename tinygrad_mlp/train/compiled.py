"""A training step as compiled code, and the Tensors that live in its memory."""

from collections.abc import Sequence
from threading import RLock
from typing import Any

from tinygrad_mlp.compiler.executable import Executable
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.train.step import Step
from tinygrad_mlp.train.tracing import trace_step


class CompiledStep:
    """A Step compiled for some batch shapes.

    The Tensors that it updates come to live in its memory, so a run of steps copies nothing.
    Anyone else who reads or replaces them gets a copy, which `take_tensors` then notices.
    """

    def __init__(
        self, step: Step, batches: Sequence[Sequence[Array]], backend: str, in_bursts: bool
    ) -> None:
        programs = [trace_step(step, batch) for batch in batches]
        self.executable = Executable(programs, len(step.tensors), backend, in_bursts=in_bursts)
        self.routines = self.executable.routines
        self.lock = RLock()  # to hold from `take_tensors` to the end of a run
        self._tensors = step.tensors
        self._expected: list[Any] = [None] * len(step.tensors)

    def take_tensors(self) -> None:
        """Bring in each Tensor that is not as the last step left it."""
        for k, tensor in enumerate(self._tensors):
            if tensor.value is not self._expected[k]:
                place = self.executable.state[k]
                place[...] = tensor.value
                if self.executable.updated[k]:
                    tensor.hold(place, writer=self.lock)
                    self._expected[k] = place
                else:  # an array that someone can write to has to be read every time
                    self._expected[k] = tensor.value if tensor.writer is None else None

    def release_tensors(self) -> None:
        """Give each Tensor an array of its own again, so that our memory can be freed."""
        for tensor, place in zip(self._tensors, self.executable.state, strict=True):
            if tensor.value is place:
                tensor.hold(place.copy())

"""Which back end takes the next epochs of a `fit`, and why."""

from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.engine.trees import map_leaves
from tinygrad_mlp.staging import costs
from tinygrad_mlp.staging.compiled import Compiled
from tinygrad_mlp.staging.stage import stage
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.step import Step

_TOO_SHORT = "The run is too short to repay compiling."
_NEVER = 1 << 62


class Choice:
    """`compiled` is None for eager steps. "auto" goes native on all but tiny runs."""

    def __init__(self, step: Step, rows: Rows, batch_size: int, backend: str) -> None:
        self.compiled: Compiled | None = None
        self.reason = None if backend in ("auto", "native") else f"backend={backend!r} was named."
        self._step, self._backend, self._batch_size = step, backend, batch_size
        sizes = (batch_size, len(rows.chosen) % batch_size)
        self._batches = [tuple(rows.batch(slice(size))) for size in sizes if size]
        # Eagerly a batch is a fresh copy, so `x -= 1` in a model changes nothing of the caller's.
        self._on_own_batch = lambda *batch: step(*map_leaves(private_copy, batch))
        self._due = 0  # the number of steps taken at which to choose again
        self._staged_at = self._pause = 0
        self._was_native = False

    @property
    def backend(self) -> str:
        return self.compiled.backend if self.compiled else "eager"

    def review(self, taken: int, expected: int) -> None:
        """Choose for a run that has `taken` some steps, and is `expected` to take so many more."""
        if self.compiled and self.compiled.guard.changed():  # by a callback, say
            self._step.find_tensors()
            self.compiled, self.reason = None, "Something that the step reads keeps changing."
            has_lasted = taken - self._staged_at >= costs.WORTH_TRACING
            self._due = taken + self._pause * (not has_lasted)
            self._pause = 0 if has_lasted else 2 * self._pause + costs.WORTH_TRACING
        if interpreter.get() is not None:
            self.reason = "A tool such as detect_anomaly must see every op."
        elif self._backend in ("numpy", "native") and not self.compiled:
            staged = stage(self._on_own_batch, self._batches, effects_may_stop=True)
            self.compiled = Compiled(staged, self._backend, in_bursts=True)
        elif self._backend == "auto" and taken >= self._due and self.backend != "native":
            self._due, self._staged_at = taken + expected, taken
            self._choose(taken, expected)

    def give_up(self, reason: str) -> None:
        self.compiled, self.reason, self._due = None, reason, _NEVER

    def _choose(self, taken: int, steps: int) -> None:
        weights = sum(weight.size for weight in self._step.optimizer.params)
        products = costs.seconds_to_multiply(3 * steps * self._batch_size * weights)
        if steps < costs.WORTH_TRACING and products < costs.WORTH_NATIVE / 2:
            self.reason = self.reason or _TOO_SHORT
            return
        try:
            staged = stage(self._on_own_batch, self._batches)
        except Exception as error:  # if the fault is the data's, the eager step will say so
            # The first steps may build layers or fill caches, so try again in a while.
            self.reason, self._due = str(error), 4 * taken + 1
            return
        seconds = steps * costs.seconds_on_numpy(staged.traces[0].program)
        if self._was_native or seconds >= costs.WORTH_NATIVE:
            self.compiled = Compiled(staged, "auto", in_bursts=True)
            self.reason, self._was_native = self.compiled.reason, True
            self._due = _NEVER
        else:
            self.compiled = self.compiled or Compiled(staged, "numpy", in_bursts=True)
            self.reason = _TOO_SHORT

"""The training loop. It takes steps in bursts: long enough that Python's share of the time
vanishes, and short enough that Ctrl-C is answered at once."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.train.checkpoint import Checkpoint
from tinygrad_mlp.train.choice import Chooser
from tinygrad_mlp.train.dataset import Rows, shuffled
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.progress import Progress
from tinygrad_mlp.train.runner import Runner
from tinygrad_mlp.train.step import Step

_BURST_SECONDS = 0.25
_BURST_ROWS = 1 << 17  # the most row numbers to shuffle ahead


class DivergenceError(FloatingPointError, ValueError):
    """The loss or a weight became NaN or infinite. `history` has the epochs before that."""

    history: History


@dataclass
class Loop:
    """`checkpoint` is always the latest state that is known to be whole and finite."""

    step: Step
    rows: Rows
    batch_size: int
    shuffle_seed: int | None
    history: History
    progress: Progress

    def __post_init__(self) -> None:
        self._optimizer = self.step.optimizer
        count = len(self.rows.chosen)
        self._sizes = np.diff([*range(0, count, self.batch_size), count])
        self._burst = 1  # steps
        self._planned_epochs = 0
        self._runner: Runner | None = None
        self.take_checkpoint()
        self._non_finite = self.checkpoint.count_non_finite()  # a user's mask may hold infinities

    def take_checkpoint(self) -> None:
        self.checkpoint = Checkpoint(self.step.tensors, self._optimizer)

    def epochs(self, total: int, likely: int, one_at_a_time: bool) -> Iterator[Checkpoint]:
        """Train. Whenever some epochs have been added to the history, yield the state before them.

        A run that may stop early is expected to last `likely` epochs, or twice what it has so far.
        """
        steady_since = 0
        while (remaining := total - len(self.history.loss)) > 0:
            self._optimizer.require_rate()
            if self.step.watch.changed():  # by a callback, say; and it may well be again
                self.step = self.step.renewed()
                self.take_checkpoint()
                done = len(self.history.loss)
                likely, steady_since = done - steady_since if done else likely, done
            expected = max(likely, len(self.history.loss) - steady_since)
            runner = self._current_runner(min(remaining, expected))
            count = 1
            if self.step.watch.is_pure and not (self._optimizer.schedule or one_at_a_time):
                most = min(self._burst // len(self._sizes), _BURST_ROWS // len(self.rows.chosen))
                count = min(max(most, 1), remaining)
            before = self.checkpoint
            self._train(runner, count)
            yield before
            self.progress.update(self.history)

    def close(self) -> None:
        self.progress.close(self.history)
        if self._runner is not None:
            self._runner.close()

    def _current_runner(self, expected_epochs: int) -> Runner:
        runner, backend = self._runner, self.step.backend
        is_current = runner is not None and runner.step is self.step
        if interpreter.get() is not None:  # a tool such as detect_anomaly must see every op
            backend = "eager"
        elif backend == "auto" and is_current and expected_epochs < 2 * self._planned_epochs:
            backend = self.history.backend
        elif backend == "auto":
            batch = self.rows.batch(slice(self._sizes[0]))
            steps, is_uneven = expected_epochs * len(self._sizes), self._sizes[-1] < self._sizes[0]
            backend = Chooser(self.step).backend(steps, batch, is_uneven)
            self._planned_epochs = expected_epochs
        if runner is None or not is_current or backend != self.history.backend:
            runner = self._runner = Runner(self.step, self.rows, self.batch_size, backend)
            self.history.backend = backend
        return runner

    def _train(self, runner: Runner, epochs: int) -> None:
        chosen, first_epoch = self.rows.chosen, self._optimizer.epoch
        if self.shuffle_seed is None or len(self._sizes) == 1:
            order = np.broadcast_to(chosen, (epochs, len(chosen)))
        else:
            order = shuffled(chosen, self.shuffle_seed, first_epoch, epochs)
        losses = np.empty(epochs * len(self._sizes))
        done = 0
        while done < len(losses):
            count = min(self._burst, len(losses) - done)
            try:
                taken = self._timed(runner, order, done, count)
                losses[done : done + len(taken)] = taken
                done += len(taken)
                if not math.isfinite(taken[-1]):
                    raise self._diverged("the loss", losses[: done - 1])
                if done == len(losses):
                    self._optimizer.epoch = first_epoch + epochs
                reached = Checkpoint(self.step.tensors, self._optimizer)
                if reached.count_non_finite() > self._non_finite:
                    raise self._diverged("a weight or the optimizer's state", losses[: done - 1])
            except BaseException:
                self.checkpoint.restore()
                raise
            self.checkpoint = reached
            if done < len(losses):
                self.progress.update(self.history, done / len(self._sizes))
        self._record(losses)

    def _record(self, losses: Array) -> None:
        """Add the mean of each whole epoch among these steps' losses to the history."""
        whole = losses[: len(losses) - len(losses) % len(self._sizes)].reshape(-1, len(self._sizes))
        self.history.loss.extend((whole * (self._sizes / self._sizes.sum())).sum(axis=1).tolist())

    def _timed(self, runner: Runner, order: Array, first: int, count: int) -> Array:
        start = time.perf_counter()
        losses = runner.run(order, first, count)
        fitting = int(count * _BURST_SECONDS / (time.perf_counter() - start + 1e-9))
        self._burst = max(1, min(8 * self._burst, fitting))
        return losses

    def _diverged(self, what: str, earlier_losses: Array) -> DivergenceError:
        self._record(earlier_losses)
        advice = (
            f"Try a lower learning rate than {self._optimizer.lr:g}, scaling the inputs and "
            "targets to about -1 to 1, or the optimizer's clip_norm. The model has finite weights "
            "from before that."
        )
        if self._non_finite:
            advice = "The model or the optimizer held NaN or infinity from the start. Replace it."
        epoch = len(self.history.loss) + 1
        error = DivergenceError(
            f"Training diverged in epoch {epoch}: {what} became NaN or infinite. {advice}"
        )
        error.history = self.history
        return error

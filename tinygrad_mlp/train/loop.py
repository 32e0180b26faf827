"""The training loop. It takes steps in bursts: long enough that Python's share of the time
vanishes, and short enough that Ctrl-C is answered at once."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tinygrad_mlp.compiler.numpy_source import ShapeChangedError
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.train.checkpoint import Checkpoint, TrainingState
from tinygrad_mlp.train.choice import Choice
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
    backend: str
    rows: Rows
    batch_size: int
    shuffle_seed: int | None
    history: History
    progress: Progress

    def __post_init__(self) -> None:
        self._optimizer = self.step.optimizer
        count = len(self.rows.chosen)
        self._sizes = np.diff([*range(0, count, self.batch_size), count])
        self._shares = self._sizes / count
        self._burst = 1  # steps
        self._order, self._ordered_epochs = self.rows.chosen[None], range(0)
        self._choice = Choice(self.step, self.rows, self.batch_size, self.backend)
        self._runner = Runner(self.step, self.rows, self.batch_size, None)
        self._find_state()
        self._non_finite = self.checkpoint.count_non_finite()  # a user's mask may hold infinities

    def take_checkpoint(self) -> None:
        """After a callback, which may have set weights, or added some."""
        if self._choice.compiled:  # its guard notices new ones
            self.checkpoint = self._state.checkpoint()
        else:
            self.step.find_tensors()
            self._find_state()

    def _find_state(self) -> None:
        guarded = self._choice.compiled.guard.tensors if self._choice.compiled else ()
        self._state = TrainingState([*self.step.tensors, *guarded], self._optimizer)
        self.checkpoint = self._state.checkpoint()

    def epochs(self, total: int, likely: int, one_at_a_time: bool) -> Iterator[Checkpoint]:
        """Train. Whenever some epochs have been added to the history, yield the state before them.

        A run that may stop early is expected to last `likely` epochs, or twice what it has so far.
        """
        choice, per_epoch = self._choice, len(self._sizes)
        while (remaining := total - (done := len(self.history.loss))) > 0:
            self._optimizer.require_rate()
            choice.review(done * per_epoch, min(remaining, max(likely, done)) * per_epoch)
            self.history.backend, self.history.reason = choice.backend, choice.reason
            if (runner := self._runner).compiled is not choice.compiled:
                runner = self._runner = Runner(
                    self.step, self.rows, self.batch_size, choice.compiled
                )
                self._find_state()
                self._non_finite = self.checkpoint.count_non_finite()
            count = 1
            is_watched = one_at_a_time or self._optimizer.schedule
            if not is_watched and choice.compiled and "_epoch" not in choice.compiled.guard.names:
                most = min(self._burst // per_epoch, _BURST_ROWS // len(self.rows.chosen))
                count = min(max(most, 1), remaining)
            before = self.checkpoint
            try:
                self._train(runner, count)
            except ShapeChangedError as error:
                if self.backend != "auto":
                    raise
                before.restore()
                choice.give_up(str(error))
                continue
            yield before
            self.progress.update(self.history)

    def close(self) -> None:
        self.progress.close(self.history)
        self._runner.close()

    def _train(self, runner: Runner, epochs: int) -> None:
        first_epoch = self._optimizer.epoch
        if not self._ordered_epochs.start <= first_epoch <= self._ordered_epochs.stop - epochs:
            self._shuffle(first_epoch, epochs)
        skipped = (first_epoch - self._ordered_epochs.start) * len(self._sizes)
        losses = np.empty(epochs * len(self._sizes))
        done = 0
        while done < len(losses):
            count = min(self._burst, len(losses) - done)
            try:
                taken = self._timed(runner, skipped + done, count)
                losses[done : done + len(taken)] = taken
                done += len(taken)
                if not math.isfinite(taken[-1]):
                    raise self._diverged("the loss", losses[: done - 1])
                if done == len(losses):
                    self._optimizer.epoch = first_epoch + epochs
                reached = self._state.checkpoint()
                if reached.count_non_finite() > self._non_finite:
                    raise self._diverged("a weight or the optimizer's state", losses[: done - 1])
            except BaseException:
                self.checkpoint.restore()
                raise
            self.checkpoint = reached
            if done < len(losses):
                self.progress.update(self.history, done / len(self._sizes))
        self._record(losses)

    def _shuffle(self, first_epoch: int, epochs: int) -> None:
        """Order the rows of these epochs, and of as many again as the run has had, if they fit."""
        chosen = self.rows.chosen
        epochs = max(epochs, min(len(self.history.loss), _BURST_ROWS // len(chosen)))
        if self.shuffle_seed is None or len(self._sizes) == 1:
            self._order = np.broadcast_to(chosen, (epochs, len(chosen)))
        else:
            self._order = shuffled(chosen, self.shuffle_seed, first_epoch, epochs)
        self._ordered_epochs = range(first_epoch, first_epoch + epochs)

    def _record(self, losses: Array) -> None:
        """Add the mean of each whole epoch among these steps' losses to the history."""
        whole = losses[: len(losses) - len(losses) % len(self._sizes)].reshape(-1, len(self._sizes))
        self.history.loss.extend((whole * self._shares).sum(axis=1).tolist())

    def _timed(self, runner: Runner, first: int, count: int) -> Array:
        start = time.perf_counter()
        losses = runner.run(self._order, first, count)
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

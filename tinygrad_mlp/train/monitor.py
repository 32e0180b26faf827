"""What happens between epochs: validation, metrics and early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import wrap
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.nn.losses import LOSSES
from tinygrad_mlp.train.checkpoint import Checkpoint
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.metrics import HIGHER_IS_BETTER, named_metrics, new_metric
from tinygrad_mlp.train.step import Loss
from tinygrad_mlp.train.task import Task
from tinygrad_mlp.train.weights import Weighting

_CHUNK_ELEMENTS = 1 << 20  # of inputs, or of outputs


@dataclass
class Scorer:
    """Scores the model after an epoch, in chunks, so that memory does not grow with the rows."""

    task: Task
    loss: Loss
    weighting: Weighting
    metrics: Any
    training: Rows
    validation: Rows | None

    def __post_init__(self) -> None:
        self.metrics = named_metrics(self.metrics)
        names = ["loss", *self.metrics]
        self.names = names + [f"val_{name}" for name in names if self.validation]

    def scores(self) -> dict[str, float]:
        """The next point of each curve but the training loss."""
        return self._scores(self.metrics, True, self._outputs)

    def check(self) -> None:
        """Refuse data that cannot be scored before any training, with zeros for the outputs."""

        def zeros(rows: Rows, chunk: Array) -> Array:
            first = self._outputs(rows, chunk[:2])
            return np.zeros((len(chunk), *first.shape[1:]), first.dtype)

        ours = {name: metric for name, metric in self.metrics.items() if not callable(metric)}
        self._scores(ours, self.task.function in LOSSES, zeros)

    def _scores(
        self, metrics: dict[str, Any], with_loss: bool, predict: Callable[[Rows, Array], Array]
    ) -> dict[str, float]:
        scores = self._score(self.training, metrics, False, predict) if metrics else {}
        if self.validation:
            validated = self._score(self.validation, metrics, with_loss, predict)
            scores |= {f"val_{name}": score for name, score in validated.items()}
        return scores

    def _score(
        self,
        rows: Rows,
        metrics: dict[str, Any],
        with_loss: bool,
        predict: Callable[[Rows, Array], Array],
    ) -> dict[str, float]:
        tallies = {name: new_metric(metric, self.task) for name, metric in metrics.items()}
        loss = 0.0
        with no_grad(), np.errstate(all="ignore"):
            for chunk in _chunks(rows.chosen, self.task.first_output.size):
                outputs, (targets, *weights) = predict(rows, chunk), rows.targets(chunk)
                if with_loss:
                    share = 1 if self.weighting.is_summed else len(chunk) / len(rows.chosen)
                    loss += share * self.loss(wrap(outputs), targets, *weights).item()
                counts = self.weighting.counts(targets, *weights) if weights and tallies else None
                for tally in tallies.values():
                    tally.add(outputs, targets, counts)
            results = {name: tally.result() for name, tally in tallies.items()}
        return {"loss": loss, **results} if with_loss else results

    def _outputs(self, rows: Rows, chunk: Array) -> Array:
        pieces = _chunks(chunk, rows.tables[0][0].size)
        outputs = [self.task.model.predict_raw(rows.inputs(piece)) for piece in pieces]
        return np.concatenate(outputs, axis=None if outputs[0].ndim == 0 else 0)


def _chunks(chosen: Array, width: int) -> list[Array]:
    size = max(1, _CHUNK_ELEMENTS // max(width, 1))
    return [chosen[start : start + size] for start in range(0, len(chosen), size)]


class EarlyStopping:
    """Keeps the best epoch so far, and says when too many have passed without progress."""

    def __init__(self, scorer: Scorer, monitor: Any, patience: int, min_delta: float) -> None:
        monitor = monitor or ("val_loss" if scorer.validation else "loss")
        # A leading minus asks for the highest value of a metric that we know nothing about.
        self.curve = monitor.removeprefix("-")
        if self.curve not in scorer.names:
            raise ValueError(f"monitor={monitor!r} is not among this run's curves: {scorer.names}.")
        if not min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta}.")
        name = self.curve.removeprefix("val_")
        metric = scorer.metrics.get(name)
        is_score = (metric if isinstance(metric, str) else name) in HIGHER_IS_BETTER
        self._sign = -1 if is_score or monitor != self.curve else 1
        self.patience, self._min_delta = patience, min_delta
        self._lowest, self._waited = math.inf, 0
        self.best: Checkpoint | None = None

    def should_stop(self, history: History, scored: Checkpoint) -> bool:
        """`scored` holds the weights that the curve's last point was measured with."""
        badness = self._sign * history[self.curve][-1]
        self._waited = 0 if badness < self._lowest - self._min_delta else self._waited + 1
        if badness < self._lowest:
            self._lowest, self.best, history.best_epoch = badness, scored, len(history.loss) - 1
        return self._waited >= self.patience

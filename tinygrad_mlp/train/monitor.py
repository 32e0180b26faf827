"""What happens between epochs: validation, metrics, early stopping and the user's callback."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import wrap
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.train.checkpoint import Checkpoint
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.metrics import HIGHER_IS_BETTER, Metric
from tinygrad_mlp.train.step import Loss

_CHUNK_ROWS = 4096


@dataclass
class Scorer:
    """Adds an epoch's validation loss and metrics to the curves."""

    model: Module
    loss: Loss
    metrics: dict[str, Metric]
    training: Rows
    validation: Rows | None

    @property
    def names(self) -> list[str]:
        names = ["loss", *self.metrics]
        return names + [f"val_{name}" for name in names if self.validation]

    def score(self, history: History) -> None:
        if self.metrics:
            self._add_metrics(history, "", *self._outputs(self.training))
        if self.validation:
            outputs, targets = self._outputs(self.validation)
            weights = [table[self.validation.chosen] for table in self.validation.tables[2:]]
            with no_grad(), np.errstate(all="ignore"):
                history["val_loss"].append(self.loss(wrap(outputs), targets, *weights).item())
            self._add_metrics(history, "val_", outputs, targets)

    def _outputs(self, rows: Rows) -> tuple[Array, Array]:
        (x, y, *_), chosen = rows
        chunks = (
            chosen[start : start + _CHUNK_ROWS] for start in range(0, len(chosen), _CHUNK_ROWS)
        )
        with np.errstate(all="ignore"):
            outputs = np.concatenate([self.model.predict_raw(x[chunk]) for chunk in chunks])
        return outputs, y[chosen]

    def _add_metrics(self, history: History, prefix: str, outputs: Array, targets: Array) -> None:
        for name, metric in self.metrics.items():
            history[prefix + name].append(float(metric(outputs, targets)))


class EarlyStopping:
    """Keeps the best epoch so far, and says when too many have passed without progress."""

    def __init__(self, names: list[str], monitor: Any, patience: int, min_delta: float) -> None:
        monitor = monitor or ("val_loss" if "val_loss" in names else "loss")
        # A leading minus asks for the highest value of a metric that we know nothing about.
        self._name = monitor.removeprefix("-")
        if self._name not in names:
            raise ValueError(f"monitor={monitor!r} is not among this run's curves: {names}.")
        if not min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta}.")
        rises = monitor != self._name or self._name.removeprefix("val_") in HIGHER_IS_BETTER
        self._sign = -1 if rises else 1
        self.patience, self._min_delta = patience, min_delta
        self._lowest, self._waited = math.inf, 0
        self.best: Checkpoint | None = None

    def should_stop(self, history: History, now: Checkpoint) -> bool:
        badness = self._sign * history[self._name][-1]
        self._waited = 0 if badness < self._lowest - self._min_delta else self._waited + 1
        if badness < self._lowest:
            self._lowest, self.best, history.best_epoch = badness, now, len(history.loss) - 1
        return self._waited >= self.patience


Callback = Callable[[History], Any]

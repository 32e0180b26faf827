"""What happens between epochs: validation, metrics and early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import wrap
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import predicting, recording
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.engine.trees import Tree, map_leaves
from tinygrad_mlp.nn.data import row_size
from tinygrad_mlp.nn.losses import LOSSES
from tinygrad_mlp.nn.tuples import lone_or_tuple
from tinygrad_mlp.staging.jit import Jitted
from tinygrad_mlp.train.checkpoint import Checkpoint
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.metrics import HIGHER_IS_BETTER, concatenated, named_metrics, new_metric
from tinygrad_mlp.train.step import Loss
from tinygrad_mlp.train.task import Task
from tinygrad_mlp.train.weights import Weighting

# From some rows to their outputs; and their loss, if the targets and weights are given.
Evaluate = Callable[[Rows, Array, list[Array]], tuple[Tree, Any]]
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
        model, loss = self.task.model, self.loss

        def evaluate(inputs: tuple[Array, ...], *given: Any) -> tuple[Tree, Any]:
            inputs, given = map_leaves(private_copy, (inputs, given))  # the user's code may write
            outputs = map_leaves(value_of, model(*inputs))
            outputs = outputs.reshape(1) if getattr(outputs, "ndim", 1) == 0 else outputs
            return outputs, loss(map_leaves(wrap, outputs), *given) if given else None

        self._jitted = Jitted(evaluate, "auto")
        self.names = names + [f"val_{name}" for name in names if self.validation]

    def scores(self, expected: int) -> dict[str, float]:
        """The next point of each curve but the training loss, of about `expected` in all."""
        if len(self.names) == 1:
            return {}
        return self._scores(self.metrics, True, partial(self._evaluated, expected))

    def check(self) -> None:
        """Refuse data that cannot be scored before any training, with zeros for the outputs."""

        def with_zeros(rows: Rows, chunk: Array, given: list[Array]) -> tuple[Tree, Any]:
            first = self.task.model.predict_raw(lone_or_tuple(rows.inputs(chunk[:2])))
            outputs = map_leaves(lambda a: np.zeros((len(chunk), *a.shape[1:]), a.dtype), first)
            return outputs, self.loss(map_leaves(wrap, outputs), *given) if given else None

        ours = {name: metric for name, metric in self.metrics.items() if not callable(metric)}
        self._scores(ours, self.task.function in LOSSES, with_zeros)

    @np.errstate(all="ignore")
    def _scores(
        self, metrics: dict[str, Any], with_loss: bool, evaluate: Evaluate
    ) -> dict[str, float]:
        tokens = recording.set(False), predicting.set(True)
        try:
            scores = self._score(self.training, metrics, False, evaluate) if metrics else {}
            if self.validation:
                validated = self._score(self.validation, metrics, with_loss, evaluate)
                scores |= {f"val_{name}": score for name, score in validated.items()}
            return scores
        finally:
            recording.reset(tokens[0])
            predicting.reset(tokens[1])

    def _score(
        self,
        rows: Rows,
        metrics: dict[str, Any],
        with_loss: bool,
        evaluate: Evaluate,
    ) -> dict[str, float]:
        tallies = {name: new_metric(metric, self.task) for name, metric in metrics.items()}
        loss = 0.0
        for chunk in _chunks(rows.chosen, self.task.output_size):
            targets, *weights = given = rows.targets(chunk)
            outputs, chunk_loss = evaluate(rows, chunk, given if with_loss else [])
            if with_loss:
                share = 1 if self.weighting.is_summed else len(chunk) / len(rows.chosen)
                loss += share * chunk_loss.item()
            counts = self.weighting.counts(targets, *weights) if weights and tallies else None
            for tally in tallies.values():
                tally.add(outputs, targets, counts)
        results = {"loss": loss} if with_loss else {}
        for name, tally in tallies.items():
            results[name] = tally.result()
        return results

    def _evaluated(
        self, expected: int, rows: Rows, chunk: Array, given: list[Array]
    ) -> tuple[Tree, Any]:
        pieces, call = _chunks(chunk, self._input_size), self._jitted.call
        if len(pieces) == 1:
            return call((rows.inputs(chunk), *given), {}, expected)  # type: ignore[no-any-return]
        outputs = concatenated([call((rows.inputs(x),), {}, expected)[0] for x in pieces])
        return outputs, self.loss(map_leaves(wrap, outputs), *given) if given else None

    @cached_property
    def _input_size(self) -> int:
        return sum(map(row_size, self.training.x))


def _chunks(chosen: Array, width: int) -> list[Array]:
    size = _CHUNK_ELEMENTS // (width or 1) or 1
    if len(chosen) <= size:
        return [chosen]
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

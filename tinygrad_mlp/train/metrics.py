"""Metrics, gathered a chunk of rows at a time. A row of weight 3 counts as three rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import Tree, leaves, rebuild
from tinygrad_mlp.nn.losses import mae, mse
from tinygrad_mlp.train.task import Task
from tinygrad_mlp.train.weights import options_of

HIGHER_IS_BETTER = ("accuracy", "binary_accuracy", "r2")


class Metric:
    """The weighted mean of the `terms` that a subclass gives for each row."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.total: Any = 0.0  # both become arrays, with a sum for each column of the terms
        self.weight: Any = np.float64(0)

    def terms(self, outputs: Array, targets: Array) -> Array:
        raise NotImplementedError

    def add(self, outputs: Array, targets: Array, weights: Array | None) -> None:
        terms = self.terms(outputs, targets).reshape(len(targets), -1)
        if weights is not None:
            weights = weights.reshape(len(targets), -1).astype(np.float64)
            if weights.shape != terms.shape:
                weights = weights.mean(axis=1, keepdims=True)
        self.total += (terms if weights is None else terms * weights).sum(axis=0, dtype=np.float64)
        self.weight += len(terms) if weights is None else weights.sum(axis=0)

    def result(self) -> float:
        return float(self.total.sum() / self.weight.sum() * (self.weight.size / self.total.size))


class BinaryAccuracy(Metric):
    """The share of right answers, when each output answers yes or no."""

    def terms(self, outputs: Array, targets: Array) -> Array:
        if outputs.size != targets.size or not -1 <= targets.min() <= targets.max() <= 1:
            raise ValueError(
                "The accuracy of yes-or-no answers needs a label for each output: 1 for yes, and 0 "
                'or -1 for no. For several classes, give each an output and use "accuracy".'
            )
        return np.asarray((outputs.ravel() > self.task.threshold) == (targets.ravel() > 0.5))


class Accuracy(BinaryAccuracy):
    """The share of rows whose likeliest class is right. A lone output answers yes or no."""

    def terms(self, outputs: Array, targets: Array) -> Array:
        if outputs.ndim == 1 or outputs.shape[-1] == 1:
            return super().terms(outputs, targets)
        if self.task.model.data_schema.targets == "labels":
            raise ValueError(
                '"accuracy" needs one class in each row, but these rows have several yes-or-no '
                'labels. Use "binary_accuracy".'
            )
        chosen = outputs.argmax(axis=-1)
        labels = targets.argmax(axis=-1) if targets.shape == outputs.shape else targets
        return np.asarray(chosen == labels.reshape(chosen.shape))


class AbsoluteError(Metric):
    def terms(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(mae(outputs, targets, "none"))


class SquaredError(Metric):
    def terms(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(mse(outputs, targets, "none"))


class R2(Metric):
    """The share of the targets' variance that is explained, averaged over the columns."""

    origin: Array | None = None  # measured from one of themselves, large targets keep their digits

    def terms(self, outputs: Array, targets: Array) -> Array:
        errors = mse(outputs, targets, "none").reshape(len(targets), -1)
        targets = targets.reshape(errors.shape).astype(np.float64)
        if self.origin is None:
            self.origin = targets[0]
        return np.hstack([errors, targets - self.origin, np.square(targets - self.origin)])

    def result(self) -> float:
        errors, means, squares = np.split(self.total / self.weight, 3)
        spread = squares - means**2
        explained = 1 - errors / np.where(spread > 0, spread, 1)
        return float(np.mean(np.where(spread > 0, explained, errors == 0)))


class UsersMetric(Metric):
    """A function `(outputs, y)`. It may rank the rows, as AUC does, so it gets them all at once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._chunks: list[tuple[Array, ...]] = []

    def add(self, outputs: Array, targets: Array, weights: Array | None) -> None:
        self._chunks.append((outputs, targets) if weights is None else (outputs, targets, weights))

    def result(self) -> float:
        outputs, targets, *weights = concatenated(self._chunks)
        if weights and "sample_weight" in options_of(self._function):
            per_row = weights[0].reshape(len(weights[0]), -1).mean(axis=1)
            return float(self._function(outputs, targets, sample_weight=per_row))
        return float(self._function(outputs, targets))


def concatenated(chunks: list[Tree]) -> Tree:
    """Arrays, or tuples of them, joined along their rows."""
    columns = zip(*map(leaves, chunks), strict=True)
    return rebuild(chunks[0], [np.concatenate([*map(np.atleast_1d, parts)]) for parts in columns])


_METRICS: dict[str, type[Metric]] = {
    "accuracy": Accuracy,
    "binary_accuracy": BinaryAccuracy,
    "r2": R2,
    "mae": AbsoluteError,
    "mse": SquaredError,
}


def new_metric(metric: Any, task: Task) -> Metric:
    """An empty Metric, given its name or the user's function."""
    if callable(metric):
        return UsersMetric(metric)
    if task.has_tuples:
        raise ValueError(
            f"The metric {metric!r} needs one output and one y. With several, pass a function "
            "(outputs, y) that picks the pair to score."
        )
    return _METRICS[metric](task)


def named_metrics(metrics: Any) -> dict[str, Any]:
    """`metrics` by the names of their curves, given a dict, or names and functions."""
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    pairs: Iterable[tuple[str, Any]]
    if isinstance(metrics, Mapping):
        pairs = metrics.items()
    else:
        pairs = ((getattr(m, "__name__", str(m)), m) for m in metrics or ())
    named = {}
    for name, metric in pairs:
        if not callable(metric) and metric not in _METRICS:
            raise ValueError(f"Unknown metric {metric!r}. Use a function, or one of {[*_METRICS]}.")
        if name in named or name == "loss" or name.startswith("val_"):
            raise ValueError(f"The name {name!r} is taken. Pass metrics as a dict to name them.")
        named[name] = metric
    return named

"""Sample and class weights in `fit`. They mean what they mean to a loss given all rows at once.

A loss divides by the total weight of its batch, so a batch of one row would cancel its own weight.
Here the weights are divided once, by their mean over all the rows, and a batch takes a plain mean.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.nn.losses import CROSS_ENTROPIES, along_rows, class_weights
from tinygrad_mlp.ops.softmax import class_mask
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.step import Loss
from tinygrad_mlp.train.task import Task


def options_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The default of each argument of `function`, or the value that a `partial` gave it."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a compiled function may have no signature
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}


class WeightedLoss:
    """`loss`, with a weight for each row as a third argument."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self.reduction = loss, options_of(loss).get("reduction")

    def __call__(self, outputs: Value, targets: Value, weights: Value = None) -> Value:
        if weights is None:
            return self.loss(outputs, targets).mean()
        each = self.loss(outputs, targets, **({"reduction": "none"} if self.reduction else {}))
        if each.shape[: weights.ndim] != weights.shape:
            raise ValueError(
                "To be weighted, a loss must give a value for each row. Return those rather than "
                'their mean, or take a `reduction` argument that can be "none".'
            )
        each = each * along_rows(weights, each)
        return each.sum() if self.reduction == "sum" else each.mean()


class Weighting:
    """Divides the work of weighting between `loss` and a table of weights beside x and y."""

    def __init__(self, task: Task, class_weight: Any, training: Rows) -> None:
        self._task, self.loss = task, task.loss
        self.is_summed = options_of(task.loss).get("reduction") == "sum"
        self._per_class: Array | None = None
        own = task.keywords.get("class_weight") if task.function in CROSS_ENTROPIES else None
        self._is_in_loss = own is not None and not isinstance(own, Tensor)
        if self._is_in_loss:
            self._per_class = np.asarray(class_weights(own, task.classes))
        if class_weight is not None:
            if task.has_tuples:
                raise ValueError(
                    "class_weight needs one output and one y. With several, pass it to the "
                    "cross-entropy inside your loss, or use sample_weight."
                )
            given = self._weights_of_classes(class_weight, training)
            self._per_class = given if self._per_class is None else given * self._per_class
            # With one whole label to a row, a class's weight is just the weight of its rows.
            y = training.y[0]
            is_whole = y.ndim == 1 and y.dtype.kind != "f"
            is_plain = is_whole and not task.keywords.get("label_smoothing")
            if self._is_in_loss or (task.function in CROSS_ENTROPIES and not is_plain):
                self.loss, self._is_in_loss = partial(task.loss, class_weight=self._per_class), True

    def apply(self, rows: Rows, dtype: DTypeLike) -> Rows:
        """`rows` with the weights that their losses are multiplied by."""
        if rows.weights is None and self._per_class is None:
            return rows
        y = rows.y[0]
        weights = np.ones(len(y)) if rows.weights is None else rows.weights
        totals = self._times_class_weights(weights, y)
        mean = totals[rows.chosen].mean()
        if not mean > 0:
            raise ValueError("All the weights are zero. Give at least one row a positive weight.")
        weights = (weights if self._is_in_loss else totals) / (1 if self.is_summed else mean)
        return replace(rows, weights=weights.astype(dtype))

    def counts(self, y: Array, weights: Array) -> Array:
        """How much each of these rows, or each answer in it, counts in a metric."""
        return self._times_class_weights(weights, y) if self._is_in_loss else weights

    def _times_class_weights(self, weights: Array, y: Array) -> Array:
        if self._per_class is None:
            return weights
        if self._task.has_probabilities(y):
            shares = y @ self._per_class
        elif self._task.is_yes_or_no:
            shares = np.interp(_answers(y), (0, 1), self._per_class)
        else:
            shares = self._per_class[_class_numbers(y, self._task.classes)]
        return np.asarray(along_rows(weights, shares) * shares)

    def _weights_of_classes(self, class_weight: Any, rows: Rows) -> Array:
        """One weight per class. "balanced" makes every class that occurs count the same."""
        classes = self._task.classes
        if not isinstance(class_weight, str):
            return np.asarray(class_weights(class_weight, classes))
        if class_weight != "balanced":
            raise ValueError(f'class_weight is "balanced", a dict or a list, not {class_weight!r}.')
        y = rows.y[0]
        weights = np.zeros(len(y))
        weights[rows.chosen] = 1 if rows.weights is None else rows.weights[rows.chosen]
        if self._task.has_probabilities(y):
            counts = np.tensordot(weights, y, 1).reshape(-1, classes).sum(axis=0)
        elif self._task.is_yes_or_no:
            yes = weights @ _answers(y).reshape(len(y), -1).mean(axis=1)
            counts = np.array([weights.sum() - yes, yes])
        else:
            numbers = _class_numbers(y, classes).ravel()
            counts = np.bincount(numbers, weights.repeat(len(numbers) // len(y)), classes)
        even_share = counts.sum() / max(np.count_nonzero(counts), 1)
        return np.where(counts > 0, even_share / np.where(counts > 0, counts, 1), 1)


def _without_lone_column(y: Array) -> Array:
    return y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y


def _answers(y: Array) -> Array:
    if not 0 <= y.min() <= y.max() <= 1:
        raise ValueError(
            f"class_weight needs labels from 0 for no to 1 for yes, but y runs from {y.min()} to "
            f"{y.max()}. Recode them, or use sample_weight."
        )
    return _without_lone_column(y)


def _class_numbers(y: Array, classes: int) -> Array:
    class_mask(np.setdiff1d(y, np.arange(classes))[:1], classes)  # it names a label that is none
    return _without_lone_column(y).astype(np.int64)

"""Losses and scores on the scale that scikit-learn's MLP gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.guard import assume_pure
from tinygrad_mlp.nn.losses import mse, sigmoid_cross_entropy
from tinygrad_mlp.train.step import Loss


@assume_pure
def half_squared_error(outputs: Value, targets: Value, reduction: str = "mean") -> Value:
    return 0.5 * mse(outputs, targets, reduction)


@assume_pure
def half_poisson_deviance(log_rates: Value, counts: Value, reduction: str = "mean") -> Value:
    counts = counts.astype(log_rates.dtype)
    log_counts = np.log(np.where(counts > 0, counts, 1))
    losses = counts * (log_counts - log_rates) - counts + np.exp(log_rates)
    return losses if reduction == "none" else losses.mean()


@assume_pure
def multilabel_log_loss(logits: Value, labels: Value, reduction: str = "mean") -> Value:
    """Summed over a row's labels, where `sigmoid_cross_entropy` would take their mean."""
    return logits.shape[1] * sigmoid_cross_entropy(logits, labels, reduction)


def r2_of_log_rates(log_rates: Array, counts: Array, sample_weight: Any = None) -> float:
    return float(r2_score(counts, np.nan_to_num(np.exp(log_rates)), sample_weight=sample_weight))


def subset_accuracy(logits: Array, labels: Array, sample_weight: Any = None) -> float:
    """The share of the rows that have every label right."""
    return float(np.average(((logits > 0) == labels).all(axis=1), weights=sample_weight))


class Penalized:
    """`loss`, plus `alpha / 2` times the squared weights, shared among the rows of a batch."""

    def __init__(self, loss: Loss, weights: Sequence[Tensor], alpha: float) -> None:
        self.__wrapped__ = loss  # so that `fit` sees whether it takes a `reduction`
        self.weights, self.alpha = weights, float(alpha)

    def __call__(self, outputs: Tensor, targets: Value, **options: Any) -> Value:
        loss = self.__wrapped__(outputs, targets, **options)
        if not outputs.requires_grad:  # validation judges the predictions alone
            return loss
        squares = sum(np.square(weight).sum() for weight in self.weights)
        return loss + squares * (self.alpha / (2 * len(outputs)))

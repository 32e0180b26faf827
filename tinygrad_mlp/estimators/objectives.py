"""The penalty and the validation scores of scikit-learn's MLP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.train.step import Loss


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

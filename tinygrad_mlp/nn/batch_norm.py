"""Batch normalization: the one layer whose rows depend on each other, while it trains."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.nn.buffer import Buffer
from tinygrad_mlp.nn.config import SavedConfig, rebuildable
from tinygrad_mlp.nn.layers import checked_eps, checked_size, input_for, new_weight
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.logic import assertion


@rebuildable
class BatchNorm(Module):
    """Normalize each feature over the batch, then apply a learned scale and shift.

    Training keeps running averages of the batches' means and variances, and evaluation uses those.
    As in PyTorch, the features lie along axis 1: (rows, features) or (rows, features, length).
    """

    def __init__(
        self,
        features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        dtype: DTypeLike = np.float64,
    ) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, not {momentum}.")
        self.eps, self.momentum = checked_eps(eps), float(momentum)
        self.weight = new_weight(np.ones(checked_size(features)), dtype)
        self.bias = new_weight(np.zeros(features), dtype)
        self.running_mean = Buffer(np.zeros(features, dtype))
        self.running_var = Buffer(np.ones(features, dtype))

    def forward(self, x: Any) -> Any:
        if np.ndim(x) > 2:
            return np.moveaxis(self._normalized(np.moveaxis(x, 1, -1)), -1, 1)
        return self._normalized(x)

    def _normalized(self, x: Any) -> Any:
        x = input_for(self.weight, x, self)
        count, others = math.prod(x.shape[:-1]), tuple(range(x.ndim - 1))
        if self.training and count > 1:
            mean = x.mean(axis=others)
            centred = x - mean
            variance = np.square(centred).mean(axis=others)
            self._blend(self.running_mean, value_of(mean))
            self._blend(self.running_var, value_of(variance) * (count / (count - 1)))  # unbiased
        else:
            centred, variance = x - self.running_mean, self.running_var
            if self.training:
                # A lone row has no variance, so it borrows the running one. Early in a run that
                # is far off, and the row's own term holds the result within 1 / sqrt(momentum).
                self._require_a_batch_seen()
                variance = variance + self.momentum * np.square(centred)
        return centred * (self.weight / np.sqrt(variance + self.eps)) + self.bias

    def _blend(self, average: Buffer, latest: Value) -> None:
        average.data = (1 - self.momentum) * average.value + self.momentum * latest

    def _require_a_batch_seen(self) -> None:
        if not assertion(np.any((self.running_mean.value != 0) | (self.running_var.value != 1))):
            raise ValueError(
                "BatchNorm needs more than one row to learn a variance from. Train on larger "
                "batches, or use LayerNorm. To predict, use model.predict or model.eval()."
            )

    def describe(self) -> str:
        return f"BatchNorm({self.weight.size})"

    def config(self) -> dict[str, Any]:
        weights = {"sizes": self.weight.shape, "weight": self.weight, "bias": self.bias}
        averages = {"running_mean": self.running_mean, "running_var": self.running_var}
        return {**weights, **averages, "eps": self.eps, "momentum": self.momentum}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        layer = cls(1, saved.number("eps"), saved.number("momentum"))
        layer.weight, layer.bias = (saved.tensor(key, saved.sizes(1)) for key in ("weight", "bias"))
        for key in ("running_mean", "running_var"):
            vars(layer)[key] = saved.tensor(key, saved.sizes(1), cls=Buffer)  # `=` would update
        return layer

"""A copy of everything that training changes, to go back to."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.optim import Optimizer


class Checkpoint:
    """Taken many times a second, so the Tensors of each dtype are copied in a single call."""

    def __init__(self, tensors: Sequence[Tensor], optimizer: Optimizer) -> None:
        self._optimizer, self._epoch = optimizer, optimizer.epoch
        self._groups: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor is not optimizer.lr_tensor:  # a rate that the user set is theirs to keep
                self._groups[tensor.value.dtype].append(tensor)
        self._copies = [
            np.concatenate([tensor.value for tensor in group], axis=None)
            for group in self._groups.values()
        ]

    def count_non_finite(self) -> int:
        return sum(copy.size - int(np.count_nonzero(np.isfinite(copy))) for copy in self._copies)

    def restore(self) -> None:
        for group, copy in zip(self._groups.values(), self._copies, strict=True):
            pieces = np.split(copy, np.cumsum([tensor.size for tensor in group])[:-1])
            for tensor, piece in zip(group, pieces, strict=True):
                tensor.hold(piece.reshape(tensor.shape).copy())
        self._optimizer.epoch = self._epoch

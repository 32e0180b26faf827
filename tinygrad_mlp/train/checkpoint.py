"""A copy of everything that training changes, to go back to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.optim import Optimizer


class TrainingState:
    """Copied thousands of times a second, so the Tensors of each dtype go in a single call."""

    def __init__(self, tensors: Iterable[Tensor], optimizer: Optimizer) -> None:
        by_dtype: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in dict.fromkeys(tensors):
            if tensor is not optimizer.lr_tensor:  # a rate that the user set is theirs to keep
                by_dtype[tensor.dtype].append(tensor)
        self.groups, self.optimizer = list(by_dtype.values()), optimizer

    def checkpoint(self) -> Checkpoint:
        copies = [np.concatenate([t.value for t in group], axis=None) for group in self.groups]
        return Checkpoint(self, copies, self.optimizer.epoch)


class Checkpoint(NamedTuple):
    state: TrainingState
    copies: list[Array]
    epoch: int

    def count_non_finite(self) -> int:
        return sum([copy.size - int(np.count_nonzero(np.isfinite(copy))) for copy in self.copies])

    def restore(self) -> None:
        for group, copy in zip(self.state.groups, self.copies, strict=True):
            pieces = np.split(copy, np.cumsum([tensor.size for tensor in group])[:-1])
            for tensor, piece in zip(group, pieces, strict=True):
                tensor.hold(piece.reshape(tensor.shape).copy())
        self.state.optimizer.epoch = self.epoch

"""What a model's outputs and targets stand for, as its loss and its data tell."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.engine.trees import Tree, leaves
from tinygrad_mlp.nn.losses import CROSS_ENTROPIES, LOSSES, softmax_cross_entropy
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.tuples import lone_or_tuple
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.step import Loss


@dataclass
class Task:
    """Each answer is worked out when it is first needed, so a plain `fit` pays for none."""

    model: Module
    loss: Loss
    rows: Rows

    @property
    def function(self) -> Loss:
        """The loss without the options that a `partial` gave it."""
        return self.loss.func if isinstance(self.loss, partial) else self.loss

    @property
    def keywords(self) -> dict[str, Any]:
        """Those options."""
        return self.loss.keywords if isinstance(self.loss, partial) else {}

    @cached_property
    def sample_outputs(self) -> Tree:
        """Those of two rows, since a `squeeze` in the model would drop the axis of a single one."""
        return self.model.predict_raw(lone_or_tuple(self.rows.inputs(slice(2))))

    @property
    def has_tuples(self) -> bool:
        """Whether there are several outputs or targets. Only the loss knows how they pair up."""
        return len(self.rows.y) > 1 or not isinstance(self.sample_outputs, np.ndarray)

    @cached_property
    def output_size(self) -> int:
        """How many numbers the model makes of a row."""
        return sum(np.atleast_1d(output)[:1].size for output in leaves(self.sample_outputs))

    @cached_property
    def first_output(self) -> Array:
        """The model's lone output for the first row, as a batch."""
        return np.atleast_1d(self.sample_outputs)[:1]

    @property
    def is_yes_or_no(self) -> bool:
        """Whether each output answers a question of its own, rather than standing for a class."""
        if self.function in CROSS_ENTROPIES:
            return self.function is not softmax_cross_entropy
        return self.first_output.size == 1 or self.model.data_schema.targets == "labels"

    @property
    def classes(self) -> int:
        return 2 if self.is_yes_or_no else int(self.first_output.shape[-1])

    def has_probabilities(self, y: Array) -> bool:
        """Whether `y` has a column for each class, rather than class numbers."""
        return not self.is_yes_or_no and y.shape[1:] == self.first_output.shape[1:]

    @property
    def has_classes(self) -> bool:
        y = self.rows.y[0]
        if self.function in CROSS_ENTROPIES:
            return True
        if self.has_tuples:
            return self.model.data_schema.targets == "classes"
        if self.model.data_schema.targets == "values":
            return bool(y.size == len(y) and np.all(abs(y) == 1))
        return bool(y.max() < self.classes)

    @cached_property
    def threshold(self) -> float:
        """The output above which a yes-or-no answer is yes: 0 for a score, 0.5 for a probability.

        Outputs are scores if the loss wants them below 0 for "no".
        """
        if self.function in CROSS_ENTROPIES or self.rows.y[0].min() < 0:
            return 0.0
        if self.function in LOSSES:
            return 0.5
        try:
            is_score = self._loss_at(-0.5, label=0) < self._loss_at(0.0, label=0)
            return 0.0 if is_score and np.isfinite(self._loss_at(-0.5, label=1)) else 0.5
        except (ValueError, AssertionError, ArithmeticError):  # it insists on probabilities
            return 0.5

    def _loss_at(self, output: float, label: int) -> float:
        outputs = Tensor(np.full_like(self.first_output, output))
        with no_grad(), np.errstate(all="ignore"):
            return float(np.mean(self.loss(outputs, np.full_like(self.rows.y[0][:1], label))))

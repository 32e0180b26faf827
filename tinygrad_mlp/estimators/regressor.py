"""The estimator that predicts numbers."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array
from sklearn.utils._param_validation import StrOptions

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.estimators.base import CONSTRAINTS, BaseMLP, Problem
from tinygrad_mlp.nn.data import require_exact
from tinygrad_mlp.nn.layers import MLP, Dense, Sequential
from tinygrad_mlp.nn.losses import huber, mae, mse
from tinygrad_mlp.train.step import Loss

_LOSSES: dict[str, Loss] = {"squared_error": mse, "absolute_error": mae, "huber": huber}


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(MultiOutputMixin, RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A multi-layer perceptron that predicts one number per row, or several. Scale its inputs.

    loss: "squared_error", "absolute_error", "huber", or a function of the outputs and the
        targets, both with a column per target.
    scale_targets: whether to train on targets of mean 0 and variance 1, so that one learning
        rate suits any units. The loss, `tol` and the curves are then on that scale, while
        `predict`, `model_` and `coefs_` are always in the units of `y`.

    The other parameters, and the fitted attributes, are those of `MLPClassifier`.

    >>> from tinygrad_mlp.estimators import MLPRegressor
    >>> x = np.linspace(-2, 2, 100).reshape(-1, 1)
    >>> y = 5000 + 300 * x[:, 0] ** 2
    >>> MLPRegressor(random_state=0).fit(x, y).score(x, y) > 0.99
    True
    """

    tol: float = 1e-4
    loss: str | Loss = "squared_error"
    scale_targets: bool = True

    _parameter_constraints: ClassVar[dict[str, Any]] = CONSTRAINTS | {
        "loss": [StrOptions(set(_LOSSES)), callable],
        "scale_targets": ["boolean"],
    }

    score = BaseMLP.score  # in place of the mixin's

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # noqa: N803
        """Train for one epoch on these rows."""
        self._learn(X, y, sample_weight, is_partial=True)
        return self

    def predict(self, X: Any) -> Array:  # noqa: N803
        """The prediction for each row: a number, or a row of them if there are several targets."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _problem(self, y: Array, weights: Array | None, is_new: bool, **options: Any) -> Problem:
        targets = check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")
        require_exact(y, np.float64 if self.scale_targets else self._dtype, "y")
        columns = targets.shape[1]
        if is_new:
            self._scaler: Any = StandardScaler() if self.scale_targets else None
            self._centre, self._spread = np.zeros(columns), np.ones(columns)
        elif columns != len(self._centre):
            raise ValueError(
                f"y has {columns} columns, but training began with {len(self._centre)}. "
                "To start afresh, call fit with warm_start=False."
            )
        if self._scaler is not None:
            self._follow_scale(targets, weights, is_new)
        scaled = (targets - self._centre) / np.where(self._spread > 0, self._spread, 1)
        loss = self.loss if callable(self.loss) else _LOSSES[self.loss]
        return Problem(scaled, columns, loss, "r2")

    def _follow_scale(self, targets: Array, weights: Array | None, is_new: bool) -> None:
        """Standardize by all the targets so far, and adjust the last layer to predict as before."""
        self._scaler = deepcopy(self._scaler).partial_fit(targets, sample_weight=weights)
        centre, spread = self._scaler.mean_, np.sqrt(self._scaler.var_)
        if not is_new:
            shift = self._centre - centre
            if np.all(abs(shift) + abs(self._spread - spread) <= 1e-6 * spread):  # the same data
                return
            last, divisor = self._network[-1], np.where(spread > 0, spread, 1)
            last.weight.data = last.weight.numpy() * self._spread / divisor
            last.bias.data = (last.bias.numpy() * self._spread + shift) / divisor
        self._centre, self._spread = centre, spread

    def _predictor(self, network: MLP) -> Sequential:
        """The network with the scaling undone by its last layer, so that it can be saved alone."""
        *hidden, last = network
        unscaled = Dense(*last.weight.shape, dtype=np.float64)  # a large centre needs the digits
        weight, bias = last.weight.numpy() * self._spread, last.bias.numpy() * self._spread
        unscaled.load_state_dict({"weight": weight, "bias": bias + self._centre})
        return Sequential(*hidden, unscaled)

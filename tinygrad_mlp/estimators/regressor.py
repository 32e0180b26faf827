"""The estimator that predicts numbers."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.estimators.base import BaseMLP
from tinygrad_mlp.estimators.objectives import r2_of_log_rates
from tinygrad_mlp.estimators.settings import FLAG, FUNCTION, Rule, one_of
from tinygrad_mlp.estimators.solvers import Problem
from tinygrad_mlp.nn.data import require_exact
from tinygrad_mlp.nn.losses import half_poisson_deviance, half_squared_error, huber, mae
from tinygrad_mlp.train.step import Loss

_LOSSES: dict[str, Loss] = {
    "squared_error": half_squared_error,
    "poisson": half_poisson_deviance,
    "absolute_error": mae,
    "huber": huber,
}


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(MultiOutputMixin, RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A multi-layer perceptron that predicts one number per row, or several. Scale its inputs.

    loss: "squared_error" (halved, as in scikit-learn), "poisson", "absolute_error", "huber", or a
        function of the outputs and the targets, both with a column per target.
    scale_targets: whether to train on targets of mean 0 and variance 1, so that one learning
        rate suits any units. The loss, `tol` and the curves are then on that scale, while
        `predict`, `model_` and `coefs_` are always in the units of `y`. Counts, for "poisson",
        have no units and are not scaled.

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

    _rules: ClassVar[dict[str, Rule]] = BaseMLP._rules | {
        "loss": one_of(_LOSSES) | FUNCTION,
        "scale_targets": FLAG,
    }

    score = BaseMLP.score  # in place of the mixin's

    @available_if(BaseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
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
        columns, is_poisson = targets.shape[1], self.loss == "poisson"
        is_scaled = self.scale_targets and not is_poisson
        require_exact(y, np.float64 if is_scaled else self._dtype, "y")
        if is_poisson and targets.min() < 0:
            raise ValueError(f'loss="poisson" needs a y of 0 or more, but it has {targets.min()}.')
        if is_new:
            self.out_activation_ = "exp" if is_poisson else "identity"
            self._scaler: Any = StandardScaler() if is_scaled else None
            self._centre, self._spread = np.zeros(columns), np.ones(columns)
        elif columns != len(self._centre):
            raise ValueError(
                f"y has {columns} columns, but training began with {len(self._centre)}. "
                "To start afresh, call fit with warm_start=False."
            )
        elif is_poisson != (self.out_activation_ == "exp"):
            raise ValueError(
                'The loss cannot change to or from "poisson" while training continues. To start '
                "afresh, call fit with warm_start=False."
            )
        if self._scaler is not None:
            self._follow_scale(targets, weights, is_new)
        scaled = (targets - self._centre) / np.where(self._spread > 0, self._spread, 1)
        loss = self.loss if callable(self.loss) else _LOSSES[self.loss]
        metric = {"r2": r2_of_log_rates if is_poisson else "r2"}
        scale = columns if loss in (half_squared_error, half_poisson_deviance) else 1
        return Problem(scaled, columns, loss, metric, gradient_scale=scale)

    def _follow_scale(self, targets: Array, weights: Array | None, is_new: bool) -> None:
        """Standardize by all the targets so far, and adjust the last layer to predict as before."""
        self._scaler = deepcopy(self._scaler).partial_fit(targets, sample_weight=weights)
        centre, spread = self._scaler.mean_, np.sqrt(self._scaler.var_)
        if not is_new:
            shift = self._centre - centre
            if np.all(abs(shift) + abs(self._spread - spread) <= 1e-6 * spread):  # the same data
                return
            last, divisor = self._solver.network[-1], np.where(spread > 0, spread, 1)
            last.weight.data = last.weight.numpy() * self._spread / divisor
            last.bias.data = (last.bias.numpy() * self._spread + shift) / divisor
        self._centre, self._spread = centre, spread

"""What the classifier and the regressor share: checking the data, and the fitted attributes."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.estimators.settings import Settings
from tinygrad_mlp.estimators.solvers import Problem, Solver
from tinygrad_mlp.nn.data import require_aligned, require_exact
from tinygrad_mlp.nn.layers import MLP, Activation, Dense, Sequential
from tinygrad_mlp.train.loop import DivergenceError


class BaseMLP(Settings, BaseEstimator):  # type: ignore[misc]
    """A subclass supplies `_problem`, and reads its predictions off `_outputs`.

    The network that is trained has outputs that suit training. `model_` shares its hidden layers,
    and has a last layer of its own that gives `outputs * _spread + _centre`.
    """

    _centre: Array
    _spread: Array
    out_activation_: str

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # noqa: N803
        """Train until the loss stops improving, or for `max_iter` iterations."""
        if warning := self._learn(X, y, sample_weight, is_partial=False):
            warnings.warn(warning, stacklevel=2)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:  # noqa: N803
        """The accuracy of a classifier on these rows, or the R² of a regressor."""
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        metric = accuracy_score if is_classifier(self) else r2_score
        return metric(y, self.predict(X), sample_weight=sample_weight)

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, shaped (inputs, outputs). Changing them changes the network."""
        return _LiveArrays(self._dense_layers(), "weight", self.n_outputs_)

    @coefs_.setter
    def coefs_(self, arrays: Sequence[Array]) -> None:
        self.coefs_[:] = arrays

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases."""
        return _LiveArrays(self._dense_layers(), "bias", self.n_outputs_)

    @intercepts_.setter
    def intercepts_(self, arrays: Sequence[Array]) -> None:
        self.intercepts_[:] = arrays

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _dense_layers(self) -> list[Any]:
        check_is_fitted(self)
        return [layer for layer in self.model_ if isinstance(layer, Dense)]

    def _has_partial_fit(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit needs solver="adam" or "sgd".')
        return True

    def _problem(self, y: Array, weights: Array | None, is_new: bool, **options: Any) -> Problem:
        """Encode `y`. First learn how: the classes, or the targets' scale."""
        raise NotImplementedError

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self)
        table = validate_data(self, x, reset=False, accept_sparse="csr")
        require_exact(x, self._dtype, "X")
        return np.asarray(self.model_.predict_raw(table))

    def _learn(
        self, x: Any, y: Any, weights: Any, is_partial: bool, **options: Any
    ) -> Warning | None:
        """Train, and return what there is to warn of."""
        self._check_settings()
        require_aligned(X=x, y=y, sample_weight=weights)
        is_new = not (hasattr(self, "model_") and (is_partial or self.warm_start))
        with self._all_or_nothing():
            table, y = validate_data(
                self, x, y, reset=is_new, multi_output=True, accept_sparse="csr"
            )
            if is_new:
                self._dtype = np.float32 if table.dtype == np.float32 else np.float64
            else:
                self._resume()
            require_exact(x, self._dtype, "X")
            y = y.toarray() if hasattr(y, "toarray") else y
            weights = None if weights is None else _checked_weights(weights, len(y))
            problem = self._problem(y, weights, is_new, **options)
            if is_new:
                self._start(table.shape[1], problem.outputs)
            warning = self._train(table, problem, weights, is_partial)
            self._publish(problem)
            return warning

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A fit that fails must not leave, say, new classes beside the old network."""
        before = dict(vars(self))
        try:
            yield
        except BaseException as error:
            self.__dict__ = before
            if isinstance(error, DivergenceError):  # `fit` advises on things that are hidden here
                error.args = (
                    f"Training diverged in epoch {len(error.history.loss) + 1}. Scale the inputs, "
                    "or lower learning_rate_init. The estimator is as it was before this call.",
                )
            raise

    def _architecture(self) -> tuple[list[int], Activation, float]:
        activation = "sigmoid" if self.activation == "logistic" else self.activation
        return np.ravel(self.hidden_layer_sizes).tolist(), activation, self.dropout

    def _start(self, inputs: int, outputs: int) -> None:
        hidden, activation, dropout = self._built_as = self._architecture()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        network = _new_network([inputs, *hidden, outputs], activation, dropout, seed, self._dtype)
        self._solver = Solver(network.eval(), seed)
        self.n_layers_, self.n_outputs_ = len(hidden) + 2, outputs
        self.loss_curve_: list[float] = []
        self.validation_scores_: list[float] | None = None

    def _resume(self) -> None:
        if self._architecture() != self._built_as:
            raise ValueError(
                "hidden_layer_sizes, activation and dropout cannot change while training "
                "continues. To start afresh, call fit with warm_start=False."
            )
        self._solver = deepcopy(self._solver)  # if training fails, the original is still there
        now, as_left = self.model_[-1].state_dict(), self._last_layer().state_dict()
        if not all(np.array_equal(now[name], as_left[name]) for name in now):  # set by the user
            own, trained = slice(-self.n_outputs_, None), self._solver.network[-1]
            spread = np.where(self._spread > 0, self._spread, 1)
            trained.weight.data = (now["weight"] / spread)[:, own]
            trained.bias.data = ((now["bias"] - self._centre) / spread)[own]

    def _train(self, x: Any, problem: Problem, weights: Any, is_partial: bool) -> Warning | None:
        try:
            if self._solver.train(self, x, problem, weights, is_partial):
                return None
        except KeyboardInterrupt:
            if is_partial:  # it is the user's own loop that should stop
                raise
            return UserWarning("Training interrupted by user. The fit so far is kept.")
        except DivergenceError as error:
            if not error.history.val_loss:
                raise
            for curve in error.history.curves.values():
                curve.append(np.nan)
            return ConvergenceWarning(  # type: ignore[no-any-return]
                "Training diverged, and the epoch that validated best is kept. Scale the inputs, "
                "or lower learning_rate_init."
            )
        advice = " or max_fun" if self.solver == "lbfgs" else "; if it overfits, use early_stopping"
        return ConvergenceWarning(  # type: ignore[no-any-return]
            f"Training ended before the loss settled, with max_iter={self.max_iter}. Scale the "
            f"inputs, or raise max_iter{advice}."
        )

    def _publish(self, problem: Problem) -> None:
        """Set the fitted attributes. The lists are new ones, since the caller may hold the old."""
        solver = self._solver
        self.model_: Sequential = Sequential(*solver.network.layers[:-1], self._last_layer()).eval()
        self.history_, self.t_ = solver.history, solver.rows_seen
        self.n_iter_ = len(solver.history.loss)
        self.loss_curve_ = self.loss_curve_ + solver.history.loss
        self.loss_ = self.loss_curve_[-1] if self.loss_curve_ else np.nan
        if scores := solver.history.curves.get(f"val_{next(iter(problem.metric))}"):
            self.validation_scores_ = (self.validation_scores_ or []) + scores
        validated = self.validation_scores_
        self.best_validation_score_ = max(validated) if validated else None
        self.best_loss_ = None if validated else min(self.loss_curve_, default=np.inf)

    def _last_layer(self) -> Dense:
        trained = self._solver.network[-1]
        weight, bias = trained.weight.numpy() * self._spread, trained.bias.numpy() * self._spread
        activation = np.exp if self.out_activation_ == "exp" else None
        dtype = np.float64 if self._centre.any() else self._dtype  # a centre may need the digits
        layer = Dense(len(weight), len(bias), activation, dtype=dtype)
        layer.load_state_dict({"weight": weight, "bias": bias + self._centre})
        return layer


class _LiveArrays(list[Array]):
    """The layers' own weights or biases: writing into one, or replacing it, reaches the layer."""

    def __init__(self, layers: list[Dense], name: str, outputs: int) -> None:
        self._tensors = [getattr(layer, name) for layer in layers]
        self._outputs = outputs  # of two classes' columns, the first is zero, and is left out
        super().__init__(self._arrays())

    def _arrays(self) -> list[Array]:
        *hidden, last = [tensor.data for tensor in self._tensors]
        return [*hidden, last[..., -self._outputs :]]

    def __setitem__(self, key: Any, value: Any) -> None:
        new = self._arrays()
        needed = [array.shape for array in new]
        new[key] = value
        if (given := [np.shape(array) for array in new]) != needed:
            raise ValueError(f"The network needs arrays of shapes {needed}, not {given}.")
        new[-1] = np.concatenate([self._tensors[-1].data[..., : -self._outputs], new[-1]], axis=-1)
        for tensor, array in zip(self._tensors, new, strict=True):
            tensor.data = array
        super().__setitem__(slice(None), self._arrays())

    def __reduce__(self) -> Any:
        return list, (list(self),)  # a copy is a plain list, cut loose from the network


def _checked_weights(weights: Any, rows: int) -> Array:
    if isinstance(weights, int | float | np.number):
        weights = np.full(rows, weights)
    array: Array = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if array.shape != (rows,):
        raise ValueError(f"sample_weight must have shape {(rows,)}, not {array.shape}.")
    check_non_negative(array, "sample_weight")
    return array


def _new_network(
    sizes: list[int], activation: Activation, dropout: float, seed: int, dtype: DTypeLike
) -> MLP:
    rng = np.random.default_rng(seed)
    # He's larger weights suit deep stacks. On small tables, Glorot's score a little better.
    network = MLP(sizes, activation, rng, dtype, init="glorot", dropout=dropout)
    # With zero biases every unit bends at the origin, and a fit to few features stalls there.
    for layer in network.layers[:-1]:
        if isinstance(layer, Dense) and layer.bias is not None:
            limit = abs(layer.weight.numpy()).max()
            layer.bias.data = rng.uniform(-limit, limit, layer.bias.shape)
    return network

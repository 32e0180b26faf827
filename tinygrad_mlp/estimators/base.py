"""What the classifier and the regressor share: their settings, and the way from those to `fit`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.data import require_aligned, require_exact
from tinygrad_mlp.nn.layers import MLP, Activation, Dense, Sequential
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.optim import AdamW
from tinygrad_mlp.train.fit import fit
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.loop import DivergenceError
from tinygrad_mlp.train.step import BACKENDS, Loss

_COUNT = Interval(Integral, 1, None, closed="left")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
CONSTRAINTS: dict[str, Any] = {
    "hidden_layer_sizes": ["array-like", _COUNT],
    "activation": [StrOptions({*ACTIVATIONS, "identity", "logistic"}), callable],
    "dropout": [Interval(Real, 0, 1, closed="left")],
    "weight_decay": [_NOT_NEGATIVE],
    "learning_rate_init": [Interval(Real, 0, None, closed="neither")],
    "batch_size": [StrOptions({"auto"}), _COUNT, None],
    "max_iter": [_COUNT],
    "tol": [_NOT_NEGATIVE],
    "n_iter_no_change": [_COUNT],
    "early_stopping": ["boolean"],
    "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
    "shuffle": ["boolean"],
    "random_state": ["random_state"],
    "warm_start": ["boolean"],
    "verbose": ["verbose"],
    "backend": [StrOptions(set(BACKENDS))],
}


class Problem(NamedTuple):
    """What a subclass makes of `y`: the arguments of `fit` that depend on the kind of target."""

    targets: Array
    outputs: int
    loss: Loss
    metric: str
    class_weight: Array | str | None = None


# scikit-learn wants an __init__ that only stores its arguments, which is what a dataclass writes.
@dataclass(repr=False, eq=False)
class BaseMLP(BaseEstimator):  # type: ignore[misc]
    """A subclass supplies `_problem`, and reads its predictions off `_outputs`."""

    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: Activation = "relu"
    _: KW_ONLY
    dropout: float = 0.0
    weight_decay: float = 0.1
    learning_rate_init: float = 0.005
    batch_size: int | str | None = "auto"
    max_iter: int = 200
    tol: float = 1e-3
    n_iter_no_change: int = 10
    early_stopping: bool = False
    validation_fraction: float = 0.1
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    warm_start: bool = False
    verbose: bool = False
    backend: str = "auto"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # noqa: N803
        """Train until the loss stops improving, or for `max_iter` epochs."""
        if not self._learn(X, y, sample_weight, is_partial=False):
            warnings.warn("Training interrupted by user. The fit so far is kept.", stacklevel=2)
        elif not self.history_.stopped_early:
            warnings.warn(
                f"Training reached max_iter={self.max_iter} before the loss settled. Raise "
                "max_iter or, if the model is overfitting, set early_stopping=True.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:  # noqa: N803
        """The accuracy of a classifier on these rows, or the R² of a regressor."""
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        metric = accuracy_score if is_classifier(self) else r2_score
        return metric(y, self.predict(X), sample_weight=sample_weight)

    @property
    def coefs_(self) -> list[Array]:
        """A copy of each layer's weights, shaped (inputs, outputs)."""
        return [layer.weight.numpy() for layer in self._dense_layers()]

    @property
    def intercepts_(self) -> list[Array]:
        """A copy of each layer's biases."""
        return [layer.bias.numpy() for layer in self._dense_layers()]

    def _dense_layers(self) -> list[Any]:
        check_is_fitted(self)
        return [layer for layer in self.model_ if isinstance(layer, Dense)]

    def _problem(self, y: Array, weights: Array | None, is_new: bool, **options: Any) -> Problem:
        """Encode `y`. First learn how: the classes, or the targets' scale."""
        raise NotImplementedError

    def _predictor(self, network: MLP) -> Sequential:
        """The model to predict with, given the one that was trained."""
        return network

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self)
        table = validate_data(self, x, reset=False)
        require_exact(x, self._dtype, "X")
        return self.model_.predict_raw(table)

    def _learn(self, x: Any, y: Any, weights: Any, is_partial: bool, **options: Any) -> bool:
        """Train, and return whether that ran its course."""
        self._validate_params()
        require_aligned(X=x, y=y, sample_weight=weights)
        is_new = not (hasattr(self, "model_") and (is_partial or self.warm_start))
        with self._all_or_nothing():
            table, y = validate_data(self, x, y, reset=is_new, multi_output=True)
            if is_new:
                self._dtype = np.float32 if table.dtype == np.float32 else np.float64
            else:
                self._resume()
            require_exact(x, self._dtype, "X")
            y = y.toarray() if hasattr(y, "toarray") else y
            if weights is not None:
                weights = _check_sample_weight(weights, table, ensure_non_negative=True)
            problem = self._problem(y, weights, is_new, **options)
            if is_new:
                self._start(table.shape[1], problem.outputs, self._dtype)
            self._carry_weights_over(problem, weights, is_partial)
            return self._train(table, problem, weights, is_partial)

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

    def _start(self, inputs: int, outputs: int, dtype: DTypeLike) -> None:
        hidden, activation, dropout = self._built_as = self._architecture()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self._network = _new_network([inputs, *hidden, outputs], activation, dropout, seed, dtype)
        self._optimizer = AdamW(self._network.parameters())
        self._optimizer.shuffle_seed = seed
        self._mean_weight = 1.0
        self.loss_curve_: list[float] = []

    def _resume(self) -> None:
        if self._architecture() != self._built_as:
            raise ValueError(
                "hidden_layer_sizes, activation and dropout cannot change while training "
                "continues. To start afresh, call fit with warm_start=False."
            )
        # Train a copy: if that fails, the original is still there.
        self._network, self._optimizer = deepcopy((self._network, self._optimizer))

    def _carry_weights_over(self, problem: Problem, weights: Any, is_partial: bool) -> None:
        """Make these rows count against those of earlier calls as their weights say.

        `fit` divides the gradients by the mean weight, so Adam's memory must be in that unit too.
        """
        weights = 1.0 if weights is None else weights
        if isinstance(problem.class_weight, np.ndarray):
            weights = weights * problem.class_weight[problem.targets]
        earlier, self._mean_weight = self._mean_weight, float(np.mean(weights))
        if is_partial and self._mean_weight not in (0, earlier):
            self._optimizer.scale_past_gradients(earlier / self._mean_weight)

    def _train(self, x: Array, problem: Problem, weights: Any, is_partial: bool) -> bool:
        self._optimizer.lr = self.learning_rate_init
        self._optimizer.weight_decay = float(self.weight_decay)
        validates, is_finished = self.early_stopping and not is_partial, True
        self.history_ = History()
        try:
            fit(
                self._network,
                x,
                problem.targets,
                problem.loss,
                self._optimizer,
                epochs=1 if is_partial else self.max_iter,
                batch_size=200 if isinstance(self.batch_size, str) else self.batch_size,
                shuffle=self.shuffle,
                backend=self.backend,
                progress=bool(self.verbose),
                validation_fraction=self.validation_fraction if validates else None,
                metrics=[problem.metric] if validates else [],
                patience=None if is_partial else self.n_iter_no_change,
                min_delta=self.tol,
                class_weight=problem.class_weight,
                sample_weight=weights,
                callback=self._after_epoch,
            )
        except KeyboardInterrupt:
            if is_partial:  # it is the user's own loop that should stop
                raise
            is_finished = False
        self.model_: Sequential = self._predictor(self._network.eval()).eval()
        self.loss_curve_ = self.loss_curve_ + self.history_.loss  # the caller may hold the old one
        self.loss_ = self.loss_curve_[-1] if self.loss_curve_ else np.nan
        self.n_iter_ = len(self.history_.loss)
        self.validation_scores_ = self.history_.curves.get(f"val_{problem.metric}")
        return is_finished

    def _after_epoch(self, history: History) -> None:
        self.history_ = history
        if history.best_epoch == self.max_iter - 1:
            # Still improving at the end: keep the very last step, which a warm start builds on.
            self._network, self._optimizer = deepcopy((self._network, self._optimizer))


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
    return network.eval()  # `fit` turns dropout on for as long as it trains

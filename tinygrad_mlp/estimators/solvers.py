"""scikit-learn's three solvers, on top of `fit` and `minimize`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.user_op import define_op
from tinygrad_mlp.estimators.objectives import Penalized
from tinygrad_mlp.estimators.settings import Settings
from tinygrad_mlp.nn.data import is_sparse
from tinygrad_mlp.nn.layers import Dense, Sequential
from tinygrad_mlp.optim import SGD, AdamW, Optimizer, Updates
from tinygrad_mlp.train.dataset import held_out_count, load_rows
from tinygrad_mlp.train.fit import fit
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.loop import DivergenceError
from tinygrad_mlp.train.minimize import minimize
from tinygrad_mlp.train.step import Loss
from tinygrad_mlp.train.task import Task
from tinygrad_mlp.train.weights import WeightedLoss, Weighting

_LOWEST_ADAPTIVE_RATE = 1e-6


class Problem(NamedTuple):
    """What an estimator makes of `y`."""

    targets: Array
    outputs: int
    loss: Loss
    metric: dict[str, Any]  # of one entry, for `validation_scores_`
    class_weight: Array | str | None = None
    head: tuple[Callable[[Value], Value], ...] = ()  # what comes between the network and the loss
    # With several targets, scikit-learn reports their mean loss but follows the sum's gradient.
    gradient_scale: int = 1


class _SGD(SGD):
    """The velocity sums past steps rather than gradients, which matters once the rate changes."""

    def updates(self, grads: dict[int, Value], rate: Value) -> Updates:
        steps = {k: rate.astype(grad.dtype) * grad for k, grad in grads.items()}
        return super().updates(steps, np.ones(()))


class _Adam(AdamW):
    corrects_eps = False


@dataclass
class Solver:
    """A network in training, with all that one call of an estimator hands on to the next."""

    network: Sequential
    seed: int
    optimizer: Optimizer | None = None
    rows_seen: int = 0
    mean_weight: float = 1.0
    # For the adaptive rate:
    lowest_loss: float = math.inf
    stalled_epochs: int = 0
    rate_divisor: float = 1.0

    def train(
        self, settings: Settings, x: Any, problem: Problem, weights: Array | None, is_partial: bool
    ) -> bool:
        """Return whether training converged. `history` is up to date even if this raises."""
        self.history = History()
        self._carry_weights_over(problem, weights, is_partial)
        if settings.solver == "lbfgs":
            return self._lbfgs(settings, x, problem, weights)
        self._stochastic(settings, x, problem, weights, is_partial)
        return self.history.stopped_early

    def _carry_weights_over(self, problem: Problem, weights: Any, is_partial: bool) -> None:
        """Make these rows count against those of earlier calls as their weights say.

        `fit` divides the gradients by the mean weight, so Adam's memory must be in that unit too.
        """
        weights = 1.0 if weights is None else weights
        if isinstance(problem.class_weight, np.ndarray):
            weights = weights * problem.class_weight[problem.targets]
        earlier, self.mean_weight = self.mean_weight, float(np.mean(weights)) or 1.0
        if is_partial and self.mean_weight != earlier and isinstance(self.optimizer, _Adam):
            self.optimizer.scale_past_gradients(earlier / self.mean_weight)

    def _penalized(self, loss: Loss, settings: Settings, problem: Problem) -> Loss:
        weights = [layer.weight for layer in self.network if isinstance(layer, Dense)]
        alpha = settings.alpha / (problem.gradient_scale * self.mean_weight)
        return Penalized(loss, weights, alpha) if alpha else loss

    def _lbfgs(self, settings: Settings, x: Any, problem: Problem, weights: Array | None) -> bool:
        model, dtype = Sequential(*self.network, *problem.head), self.network[0].weight.dtype
        rows = load_rows([x], [problem.targets], weights, dtype, all_float=True)
        weighting = Weighting(Task(model, problem.loss, rows), problem.class_weight, rows)
        x, *targets = weighting.apply(rows, dtype).tables
        weighted = WeightedLoss(self._penalized(weighting.loss, settings, problem))
        forward = _forward_sparse if is_sparse(x) else Sequential.forward
        try:
            result = minimize(
                lambda model: weighted(forward(model, x), *targets),
                model,
                settings.max_iter,
                gtol=settings.tol / problem.gradient_scale,
                maxfun=settings.max_fun,
            )
        except KeyboardInterrupt as interrupt:
            self.history = interrupt.result.history if hasattr(interrupt, "result") else History()
            raise
        self.history = result.history
        self.history.loss[-1:] = [result.fun]  # there is one even if the start was good enough
        return bool(result.success)

    def _stochastic(
        self, settings: Settings, x: Any, problem: Problem, weights: Array | None, is_partial: bool
    ) -> None:
        validates, rows = settings.early_stopping and not is_partial, x.shape[0]
        rows -= held_out_count(rows, settings.validation_fraction) if validates else 0
        optimizer = self._configured_optimizer(settings, problem)
        epochs = 1 if is_partial else settings.max_iter
        schedule = settings.learning_rate if settings.solver == "sgd" else "constant"
        patience = epochs + 1 if schedule == "adaptive" else settings.n_iter_no_change
        seen, first_epoch, last_rate = self.rows_seen, optimizer.epoch, optimizer.lr

        def follow_schedule(history: History) -> bool:
            nonlocal last_rate
            last_rate = optimizer.lr
            self.rows_seen += rows
            loss = (history.val_loss or history.loss)[-1]
            is_over = schedule == "adaptive" and self._adapt(settings, loss)
            optimizer.lr = self._sgd_rate(settings) * problem.gradient_scale
            return is_over

        run = partial(
            fit,
            Sequential(*self.network, *problem.head).eval(),  # `fit` turns dropout on and off again
            x,
            problem.targets,
            self._penalized(problem.loss, settings, problem),
            optimizer,
            batch_size=200 if isinstance(settings.batch_size, str) else settings.batch_size,
            shuffle=settings.shuffle,
            seed=self.seed,
            backend=settings.backend,
            class_weight=problem.class_weight,
            sample_weight=weights,
        )
        try:
            self.history = history = run(
                epochs=epochs,
                progress=bool(settings.verbose),
                validation_fraction=settings.validation_fraction if validates else None,
                metrics=problem.metric if validates else (),
                patience=None if is_partial else int(min(patience, epochs + 1)),
                min_delta=settings.tol,
                callback=None if schedule == "constant" else follow_schedule,
            )
        except (KeyboardInterrupt, DivergenceError) as error:
            self.history = getattr(error, "history", self.history)
            raise
        finally:
            self.rows_seen = seen + rows * len(self.history.loss)
        # With full batches, the best weights are those from before the best epoch's step. If that
        # is the very last one, take it again: a warm start builds on it.
        if history.best_epoch == epochs - 1 == optimizer.epoch - first_epoch:
            optimizer.lr = last_rate
            run(epochs=1, progress=False)

    def _configured_optimizer(self, settings: Settings, problem: Problem) -> Optimizer:
        """An optimizer with today's settings, and the memory of the last one if it was alike."""
        params, scale = self.network.parameters(), problem.gradient_scale
        new: Optimizer
        if settings.solver == "sgd":
            nesterov = settings.nesterovs_momentum and settings.momentum > 0
            new = _SGD(params, self._sgd_rate(settings) * scale, settings.momentum, nesterov)
        else:
            betas, eps = (settings.beta_1, settings.beta_2), settings.epsilon / scale
            new = _Adam(params, settings.learning_rate_init, betas, eps, settings.weight_decay)
        if (old := self.optimizer) is not None:
            new.epoch = old.epoch
            new.state.update({name: old.state[name] for name in new.state if name in old.state})
        self.optimizer = new
        return new

    def _sgd_rate(self, settings: Settings) -> float:
        divisors: dict[str, float] = {
            "constant": 1.0,
            "invscaling": (self.rows_seen + 1) ** settings.power_t,
            "adaptive": self.rate_divisor,
        }
        return settings.learning_rate_init / divisors[settings.learning_rate]

    def _adapt(self, settings: Settings, loss: float) -> bool:
        """Divide the rate by 5 whenever the loss stalls. Return whether it can fall no further."""
        has_improved = loss <= self.lowest_loss - settings.tol
        self.stalled_epochs = 0 if has_improved else self.stalled_epochs + 1
        self.lowest_loss = min(self.lowest_loss, loss)
        if self.stalled_epochs > settings.n_iter_no_change:
            if self._sgd_rate(settings) <= _LOWEST_ADAPTIVE_RATE:
                return True
            self.rate_divisor, self.stalled_epochs = 5 * self.rate_divisor, 0
        return False


def _forward_sparse(model: Sequential, x: Any) -> Value:
    """L-BFGS takes all the rows at once, too many to make dense: SciPy does the first product."""
    times_x = define_op("sparse_matmul", lambda w: x @ w, lambda grad, out, w: x.T @ grad)
    first = model[0]
    z = times_x(first.weight) + first.bias
    return model[1:](z if first.activation is None else first.activation(z))

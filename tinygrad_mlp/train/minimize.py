"""Minimize a function of all the data at once, with SciPy's L-BFGS."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from tinygrad_mlp import extras
from tinygrad_mlp.engine.core import Tensor, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.mode import recording, setting
from tinygrad_mlp.engine.trees import leaves, map_leaves, rebuild
from tinygrad_mlp.nn.module import Module, run_to_the_end
from tinygrad_mlp.staging.jit import Jitted
from tinygrad_mlp.train.history import History

_OPTIONS = ("ftol", "gtol", "maxcor", "maxfun", "maxls")


def minimize(
    loss_fn: Callable[[Any], Any], model_or_params: Any, max_iter: int = 200, **options: Any
) -> Any:
    """Find the weights at which `loss_fn(model_or_params)` is lowest, and return SciPy's result.

    `model_or_params` is a Module, or arrays in lists, tuples and dicts. Modules and Tensors are
    trained in place, in evaluation mode. Arrays are left alone: `result.x` has the new ones, in the
    same containers. `result.history` has the loss after each iteration. `options` are those of
    SciPy's L-BFGS-B: `ftol`, `gtol`, `maxcor`, `maxfun` and `maxls`.

    After an error, everything is as it was. Ctrl-C keeps the best point so far, which is also the
    `result` attribute of the KeyboardInterrupt.

    >>> result = tg.minimize(lambda p: np.sum((p["w"] - [1, 2]) ** 2), {"w": np.zeros(2)})
    >>> result.x["w"].round(6)
    array([1., 2.])
    """
    extras.require("scipy", "tg.minimize")
    from scipy import optimize

    if not callable(loss_fn) or isinstance(loss_fn, Module):
        raise TypeError("minimize takes the loss first: tg.minimize(lambda model: ..., model).")
    if not isinstance(max_iter, int | np.integer) or max_iter < 1:
        raise ValueError(f"max_iter must be a whole number, at least 1, not {max_iter!r}.")
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(
            f"minimize has no option {unknown[0]!r}, only {', '.join(_OPTIONS)}. For bounds or "
            "another method, give scipy.optimize.minimize a tg.jit(tg.value_and_grad(loss))."
        )
    objective = _Objective(loss_fn, map_leaves(_trainable, model_or_params))
    search = _Search(objective)

    def finished(result: Any) -> Any:
        run_to_the_end(lambda: objective.move_to(search.best_point))
        pairs = zip(leaves(model_or_params), leaves(objective.argument), strict=True)
        found = rebuild(model_or_params, [old if new is old else new.numpy() for old, new in pairs])
        result.update(x=found, fun=search.lowest, history=search.history)
        result.nit = len(search.history.loss)
        return result

    with ExitStack() as modes, ExitStack() as undo:
        for module in objective.modules:  # dropout would make it another function at every call
            modes.callback(setattr, module, "training", module.training)
            module.training = False
        for tensor in objective.tensors:
            undo.callback(tensor.hold, tensor.numpy())
        try:
            result = optimize.minimize(
                search.evaluate,
                search.best_point,
                method="L-BFGS-B",
                jac=True,
                callback=lambda _: search.history.loss.append(search.lowest),
                options={"maxiter": max_iter, **options},
            )
        except KeyboardInterrupt as interrupt:
            undo.pop_all()
            stopped = optimize.OptimizeResult(success=False, message="Interrupted by the user.")
            interrupt.result = finished(stopped)  # type: ignore[attr-defined]
            raise
        undo.pop_all()
        return finished(result)


def _trainable(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Module | Tensor) else Tensor(leaf, requires_grad=True)


class _Objective:
    """The loss and its gradient as SciPy wants them: functions of one long vector of weights."""

    def __init__(self, loss_fn: Callable[[Any], Any], argument: Any) -> None:
        self.loss_fn, self.argument = loss_fn, argument
        models = [part for part in leaves(argument) if isinstance(part, Module)]
        self.modules = [module for model in models for module in model.modules()]
        held = [tensor for model in models for tensor in model.named_tensors().values()]
        loose = [part for part in leaves(argument) if isinstance(part, Tensor)]
        self.tensors = list(dict.fromkeys(held + loose))
        self.weights = [tensor for tensor in self.tensors if tensor.requires_grad]
        if not self.weights or not all(weight.is_leaf for weight in self.weights):
            raise ValueError(
                "minimize needs something to train: arrays, leaf Tensors with requires_grad=True, "
                "or a Module that is not frozen."
            )

    def move_to(self, point: Value) -> None:
        start = 0
        for weight in self.weights:
            piece = point[start : start + weight.size]
            weight.hold(piece.reshape(weight.shape).astype(weight.dtype))
            start += weight.size

    def __call__(self, point: Value) -> tuple[Value, Value]:
        self.move_to(point)
        loss = self.loss_fn(self.argument)
        if np.size(loss) != 1:
            raise ValueError(f"The loss must be one number, not shape {np.shape(loss)}. Sum it.")
        # Unlike `backward`, the walk itself leaves every .grad alone.
        is_tensor = isinstance(loss, Tensor)
        grads = walk({loss.origin: np.ones(loss.shape, loss.dtype)}) if is_tensor else {}
        if not any(weight.origin in grads for weight in self.weights):
            raise ValueError(
                "The loss does not depend on anything that is being trained. Compute it from the "
                "function's argument, without .numpy(), .item() or predict."
            )
        pieces = [grads.get(w.origin, np.zeros(w.shape)).reshape(-1) for w in self.weights]
        return loss.value.reshape(()), np.concatenate([p.astype(np.float64) for p in pieces])


class _Search:
    """Answers SciPy's questions, and remembers the best point that it has asked about."""

    def __init__(self, objective: _Objective) -> None:
        self._objective, self.history = Jitted(objective, "auto"), History()
        self.best_point = np.concatenate([w.numpy() for w in objective.weights], None, dtype=float)
        self.lowest = math.inf

    def evaluate(self, point: Array) -> tuple[float, Array]:
        with setting(recording, True), np.errstate(all="ignore"):
            loss, gradient = self._objective(point)
        self.history.backend, self.history.reason = self._objective.last, self._objective.reason
        if math.isfinite(loss) and np.isfinite(gradient).all():
            if loss < self.lowest:
                self.best_point, self.lowest = point.copy(), float(loss)
            return float(loss), gradient
        if self.lowest == math.inf:
            raise ValueError(
                "The loss or its gradient is NaN or infinite at the starting point. Check the "
                "data, or find the op at fault with tg.detect_anomaly."
            )
        # The step was too long. NaN would end the search, but a higher loss makes it back off.
        return self.lowest + abs(self.lowest) + 1, np.zeros_like(point)

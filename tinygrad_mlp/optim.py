"""Optimizers and learning-rate schedules.

An update makes new arrays and never writes into old ones, so a graph recorded earlier keeps its
values. It is plain array arithmetic, which the compiler can trace as it stands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.staging.numbers import as_number

Schedule: TypeAlias = Callable[[int], float]
Updates: TypeAlias = Iterator[tuple[Tensor, Value]]

_BIAS_CORRECTION = "warmth"  # its name in saved files


class Optimizer:
    """What all optimizers share. A subclass supplies `updates`, and `initial_state` if it has any.

    `lr` is a number, or a function from the epoch to a number. `clip_value` limits each element
    of the gradients; `clip_norm` then scales them all down to that joint length.
    """

    guard_ignores = ("require_rate",)  # a step sees the epoch and the schedule only as the rate

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Schedule,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        self.params = _distinct_leaves(params)
        self.weight_decay = _checked("weight_decay", weight_decay)
        self.clip_norm = None if clip_norm is None else _checked("clip_norm", clip_norm, zero=False)
        self.clip_value = (
            None if clip_value is None else _checked("clip_value", clip_value, zero=False)
        )
        self.shuffle_seed: int | None = None  # kept here by `fit`, so that a run can resume
        self._epoch = 0
        self._epoch_without_rate: int | None = None
        self.lr_tensor = Tensor(0.0)  # compiled code reads the rate from here at every step
        self._state: dict[str, Tensor] = {}
        self.lr = lr

    @property
    def lr(self) -> float:
        """The current learning rate. Assign a number or a schedule at any time."""
        return as_number(self.lr_tensor.value)  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        self.lr_tensor.hold(np.array(_checked("lr", lr(self._epoch) if callable(lr) else lr)))
        self.schedule = lr if callable(lr) else None
        self._epoch_without_rate = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs. `fit` counts it up; in your own loop, you do."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._epoch_without_rate = None if self.schedule is None else epoch
        with suppress(Exception):  # a schedule may end with the run: only a step needs its rate
            self.require_rate()

    def require_rate(self) -> None:
        """Raise the schedule's own error if it has no rate for this epoch."""
        if self._epoch_without_rate is not None and self.schedule is not None:
            self.lr = self.schedule

    @property
    def state(self) -> dict[str, Tensor]:
        """What the optimizer remembers between steps, such as velocities, by name."""
        if not self._state:
            self._state.update((name, Tensor(value)) for name, value in self.initial_state())
        return self._state

    def initial_state(self) -> Iterator[tuple[str, Value]]:
        """The name and first value of everything in `state`."""
        return iter(())

    def updates(self, grads: dict[int, Value], rate: Value) -> Updates:
        """New values for weights and state, given the gradients by position in `params`."""
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Forget the gradients, which `backward` would otherwise add to."""
        for param in self.params:
            param.origin.grad = None

    def step(self) -> None:
        """Update each weight that has a gradient and is not frozen."""
        grads = {
            k: param.origin.grad
            for k, param in enumerate(self.params)
            if param.origin.grad is not None and param.origin.requires_grad
        }
        if grads:
            if self._epoch_without_rate is not None:
                self.require_rate()
            # Every value is worked out before any is stored, so an error changes nothing.
            updates = self.updates(self._clipped(grads), self.lr_tensor.value)
            for tensor, value in [(tensor, _fitted(new, tensor)) for tensor, new in updates]:
                tensor.hold(value)

    def _clipped(self, grads: dict[int, Value]) -> dict[int, Value]:
        if self.clip_value is not None:
            grads = {k: np.clip(g, -self.clip_value, self.clip_value) for k, g in grads.items()}
        if self.clip_norm is not None:
            # In float64, since the gradients that need clipping are those whose squares overflow.
            length = np.sqrt(sum(np.square(g.astype(np.float64)).sum() for g in grads.values()))
            scale = self.clip_norm / np.maximum(length, self.clip_norm)
            grads = {k: g * scale.astype(g.dtype) for k, g in grads.items()}
        return grads

    def _zeros(self, name: str) -> Iterator[tuple[str, Value]]:
        return ((f"{name}.{k}", np.zeros(p.shape, p.dtype)) for k, p in enumerate(self.params))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params)} tensors, lr={self.lr:g})"


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as PyTorch defines them.

    >>> w = tg.Tensor(1.0, requires_grad=True)
    >>> optimizer = tg.SGD([w], lr=0.25)
    >>> (w * w).backward()
    >>> optimizer.step()
    >>> w.item()
    0.5
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Schedule,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, clip_norm=clip_norm, clip_value=clip_value)
        self.momentum = _checked("momentum", momentum)
        self.nesterov = bool(nesterov)
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs momentum; try momentum=0.9.")

    def initial_state(self) -> Iterator[tuple[str, Value]]:
        return self._zeros("velocity") if self.momentum else iter(())

    def updates(self, grads: dict[int, Value], rate: Value) -> Updates:
        momentum, decay = float(self.momentum), float(self.weight_decay)
        rounded = rate
        for k, grad in grads.items():
            param = self.params[k]
            weight = param.value
            if decay:
                grad = grad + decay * weight
            if momentum:
                remembered = self.state[f"velocity.{k}"]
                velocity = _flushed(momentum * remembered.value + grad)
                yield remembered, velocity
                grad = grad + momentum * velocity if self.nesterov else velocity
            if rounded.dtype != weight.dtype:
                rounded = rate.astype(weight.dtype)
            yield param, weight - rounded * grad


class Adam(Optimizer):
    """Adam: each step is the gradient's running mean over its running root mean square.

    `weight_decay` is added to the gradient, as an L2 penalty would be; compare `AdamW`.
    """

    decouples_decay = False
    corrects_eps = True  # whether eps is added after the bias correction, as in PyTorch

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, clip_norm=clip_norm, clip_value=clip_value)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas}.")
        self.betas = (float(betas[0]), float(betas[1]))
        self.eps = _checked("eps", eps, zero=False)

    def initial_state(self) -> Iterator[tuple[str, Value]]:
        yield from self._zeros("mean")
        yield from self._zeros("square")
        yield _BIAS_CORRECTION, np.zeros((2, len(self.params)))

    def scale_past_gradients(self, factor: float) -> None:
        """Remember the gradients so far as if each had been `factor` times as large."""
        for k in range(len(self.params)):
            self.state[f"mean.{k}"].data *= factor
            self.state[f"square.{k}"].data *= factor**2

    def updates(self, grads: dict[int, Value], rate: Value) -> Updates:
        state, decay = self.state, float(self.weight_decay)
        beta1, beta2 = map(float, self.betas)

        # Bias correction: running means start at zero, so they are too small by the factor
        # 1 - beta**t. That is the same running mean taken of the number 1, kept for each weight.
        stepping = [k in grads for k in range(len(self.params))]
        betas = np.where(stepping, [[beta1], [beta2]], 1.0)
        correction = betas * state[_BIAS_CORRECTION].value + (1 - betas)
        yield state[_BIAS_CORRECTION], correction
        root = np.sqrt(correction[1])
        sizes = rate * root / np.where(stepping, correction[0], 1)
        floors = float(self.eps) * (root if self.corrects_eps else np.ones(root.shape))

        for k, grad in grads.items():
            weight = self.params[k].value
            if decay and self.decouples_decay:
                weight = weight * (1 - rate * decay).astype(weight.dtype)
            elif decay:
                grad = grad + decay * weight
            means, squares = state[f"mean.{k}"], state[f"square.{k}"]
            mean = _flushed(beta1 * means.value + (1 - beta1) * grad)
            square = np.maximum(beta2 * squares.value + (1 - beta2) * grad * grad, _tiny(weight))
            size, floor = sizes.astype(weight.dtype)[k], floors.astype(weight.dtype)[k]
            yield means, mean
            yield squares, square
            yield self.params[k], weight - size * (mean / (np.sqrt(square) + floor))


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, whatever their gradients' size."""

    decouples_decay = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **clipping: float | None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **clipping)


@dataclass(frozen=True)
class StepDecay:
    """A schedule that multiplies `lr` by `factor` after every `every` epochs."""

    lr: float
    every: int = 1
    factor: float = 0.1

    def __post_init__(self) -> None:
        _checked("every", self.every, zero=False)

    def __call__(self, epoch: int) -> float:
        return self.lr * self.factor ** (epoch // self.every)


@dataclass(frozen=True)
class CosineDecay:
    """A schedule that climbs to `lr` in `warmup` epochs, then eases to `final` at `epochs`."""

    lr: float
    epochs: int
    final: float = 0.0
    warmup: int = 0

    def __call__(self, epoch: int) -> float:
        if epoch < self.warmup:
            return self.lr * (epoch + 1) / (self.warmup + 1)
        progress = min(1, (epoch - self.warmup) / max(1, self.epochs - self.warmup))
        return self.final + (self.lr - self.final) * (1 + math.cos(math.pi * progress)) / 2


def _fitted(value: Value, tensor: Tensor) -> Value:
    """`value` as `tensor` can hold it. The rate is a float64, which would widen float32 weights."""
    held = tensor.value
    if type(value) is np.ndarray and value.dtype == held.dtype and value.shape == held.shape:
        return value
    return tensor.conforming(value.detach() if isinstance(value, Tensor) else value, "update")


def _flushed(average: Value) -> Value:
    """Zero in place of a vanishingly small average.

    The average of a dead unit's gradient decays into the subnormal numbers and stays there, and
    many processors are a hundred times slower on those.
    """
    return average * (abs(average) >= _tiny(average))


def _tiny(like: Value) -> float:
    """A number that can be scaled by a learning rate before it turns subnormal."""
    return 1e-32 if like.dtype.itemsize == 4 else 1e-300


def _checked(name: str, value: Any, zero: bool = True) -> float:
    number = float(value)
    if not 0 <= number < math.inf or (number == 0 and not zero):
        least = "not negative" if zero else "positive"
        raise ValueError(f"{name} must be finite and {least}, not {value}.")
    return number


def _distinct_leaves(params: Iterable[Tensor]) -> list[Tensor]:
    given = list(params) if np.iterable(params) and not isinstance(params, Tensor) else []
    if not given or not all(isinstance(param, Tensor) and param.is_leaf for param in given):
        raise TypeError("An optimizer takes a list of leaf Tensors, such as model.parameters().")
    return list(dict.fromkeys(given))

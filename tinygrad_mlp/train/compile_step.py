"""A training step to call from a loop of your own."""

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.executable import Routine
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.nn.data import as_numbers, require_finite
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.train.choice import Chooser
from tinygrad_mlp.train.compiled import CompiledStep
from tinygrad_mlp.train.step import Loss, Step, check_arguments

_SHAPES_KEPT = 16


def compile_step(
    model: Any, loss: Loss, optimizer: Optimizer, backend: str = "auto"
) -> "TrainingStep":
    """A function `step(x, y)` that trains on one batch, and returns its loss before the update.

    The learning rate, the weights, freezing, and train and eval mode all stay live. "auto" starts
    eagerly, and compiles once the calls so far would have repaid it.

    >>> model = tg.MLP([2, 8, 2], seed=0)
    >>> step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.5))
    >>> losses = [step(*tg.datasets.xor()) for _ in range(200)]
    >>> bool(losses[-1] < losses[0])
    True
    """
    check_arguments(model, loss, optimizer, backend)
    return TrainingStep(Step(model, loss, optimizer, backend, _check_batch))


class _Variant:
    """How batches of one shape are run."""

    routine: Routine

    def __init__(self, step: Step) -> None:
        self.chooser = Chooser(step)
        self.calls = self.next_review = 0
        self.backend = "eager"
        self.compiled: CompiledStep | None = None


class TrainingStep:
    """What `compile_step` returns. `backend` names what ran last."""

    def __init__(self, step: Step) -> None:
        self.backend = "eager" if step.backend == "auto" else step.backend
        self._step = step
        self._variants: dict[Any, _Variant] = {}

    def __call__(self, x: Any, y: Any) -> np.float64:
        if type(x) is not np.ndarray or type(y) is not np.ndarray:
            x, y = as_numbers(x, "x"), as_numbers(y, "y")
        if self._step.watch.changed():
            self._step, self._variants = self._step.renewed(), {}
        key = (x.shape, x.dtype, y.shape, y.dtype)
        variant = self._variants.get(key) or self._add_variant(key, x, y)
        if variant.calls == variant.next_review:
            self._review(variant, x, y)
        variant.calls += 1

        compiled = variant.compiled
        if compiled is None or (interpreter.get() is not None and self._step.backend == "auto"):
            self.backend = "eager"
            with np.errstate(all="ignore"):
                return np.float64(self._step(*self._prepared(x, y)))
        self.backend = variant.backend
        (x_place, y_place), run, (loss,) = variant.routine
        with compiled.lock:
            compiled.take_tensors()
            x_place[...], y_place[...] = x, y
            if run():
                self._step.raise_failed_check((x_place, y_place))
            return np.float64(loss.item())

    def _add_variant(self, key: Any, x: Array, y: Array) -> _Variant:
        if len(as_numbers(x, "x")) != len(as_numbers(y, "y")) and x.ndim > 1:
            raise ValueError(f"x has {len(x)} rows and y has {len(y)}. Give each row one target.")
        if len(self._variants) == _SHAPES_KEPT:
            del self._variants[next(iter(self._variants))]
        return self._variants.setdefault(key, _Variant(self._step))

    def _review(self, variant: _Variant, x: Array, y: Array) -> None:
        """Expect as many calls again as there have been, and move on if that repays compiling."""
        backend, batch = self._step.backend, self._prepared(x, y)
        if backend == "auto":
            backend = variant.chooser.backend(2 * variant.calls, batch)
        if backend not in (variant.backend, "eager"):
            variant.compiled = CompiledStep(self._step, [batch], backend, in_bursts=False)
            variant.routine = variant.compiled.executable.all_or_nothing(0)
            variant.backend = backend
        variant.next_review = variant.calls + 1 + variant.calls // 4

    def _prepared(self, x: Array, y: Array) -> tuple[Array, Array]:
        x, y = as_numbers(x, "x"), as_numbers(y, "y")
        if x.dtype.kind == "f" or self._step.watch.is_pure:
            x = x.astype(self._step.dtype, copy=False)
        return x, y


def _check_batch(x: Value, y: Value) -> None:
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind == "f" and not assertion(
            np.count_nonzero(np.isfinite(array)) == array.size
        ):
            require_finite(array, name)

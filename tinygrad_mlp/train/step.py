"""One training step, as it runs eagerly. The compiler traces this same code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

from tinygrad_mlp import extras
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import recording, setting
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.train.watch import Watch

Loss: TypeAlias = Callable[..., Any]
BACKENDS = ("auto", "eager", "numpy", "native")


def check_arguments(model: Any, loss: Any, optimizer: Any, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    if not callable(model):
        raise TypeError(f"model must be a Module such as tg.MLP([4, 8, 3]), not {model!r}.")
    if not callable(loss):
        raise TypeError(f"loss must be a function such as tg.mse, not {loss!r}.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be one such as tg.Adam(model.parameters()), not {optimizer!r}."
        )
    if backend == "native":
        extras.require("llvmlite", 'backend="native"')


class Step:
    """Forward, backward and update, for a model as it is now. Gradients are not kept."""

    def __init__(
        self, model: Any, loss: Loss, optimizer: Optimizer, backend: str, checks: Any = None
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.backend, self.checks = backend, checks
        self.look_again()
        self.tensors = self.watch.tensors
        self._counters = [tensor for tensor in self.tensors if tensor.dtype.kind != "f"]
        self._computed = [] if self.watch.is_pure else self.watch.computed
        weights = model.parameters() if isinstance(model, Module) else []
        self.dtype = [*weights, *optimizer.params][0].dtype  # what the model computes in

    def look_again(self) -> None:
        """Take things as they are now for unchanged."""
        compiles_anything = self.backend in ("numpy", "native")
        self.watch = Watch(self.model, self.loss, self.optimizer, compiles_anything)

    def renewed(self) -> "Step":
        return Step(self.model, self.loss, self.optimizer, self.backend, self.checks)

    def evaluate(self, *batch: Value) -> Tensor:
        if self.checks:
            self.checks(*batch)
        loss = self.loss(self.model(batch[0]), *batch[1:])
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any weight that can be trained. Unfreeze a weight, "
                "and compute the loss from the model's outputs without .numpy() or .item()."
            )
        if loss.value.size != 1:
            raise ValueError(f"The loss must be one number, not shape {loss.shape}. Take its mean.")
        return loss

    def __call__(self, *batch: Value) -> Value:
        counts = [tensor.value for tensor in self._counters]
        token = recording.set(True)
        try:
            self._forget_gradients()
            loss = self.evaluate(*batch)
            if self._computed:
                self._refuse_computed_weights(loss)
            loss.backward()
            if all(param.origin.grad is None for param in self.optimizer.params):
                raise ValueError(
                    "None of the optimizer's weights affects the loss. Build it from this "
                    "model's parameters()."
                )
            self.optimizer.step()
        except Exception:  # a refused batch must not use up a dropout mask
            for tensor, count in zip(self._counters, counts, strict=True):
                tensor.hold(count.copy())
            raise
        finally:
            recording.reset(token)
            self._forget_gradients()
        return loss.value.reshape(()) if loss.value.ndim else loss.value

    def _forget_gradients(self) -> None:
        for tensor in self.tensors:
            tensor.origin.grad = None

    def raise_failed_check(self, batch: Sequence[Array]) -> NoReturn:
        """Compiled code can only say that a check failed. Run eagerly, the check says why."""
        with self.restoring_tensors(), setting(recording, True):
            self.evaluate(*batch)
        raise ValueError("A check on this batch failed by a rounding error. Clean up its values.")

    @contextmanager
    def restoring_tensors(self) -> Iterator[None]:
        held = [(tensor.value, tensor.writer) for tensor in self.tensors]
        try:
            yield
        finally:
            for tensor, (value, writer) in zip(self.tensors, held, strict=True):
                tensor.hold(value, writer)

    def _refuse_computed_weights(self, loss: Tensor) -> None:
        """`self.w = 0.01 * Tensor(..., requires_grad=True)` hides its leaf from every optimizer."""
        used = set(ancestors([loss.origin]))
        trained = {param.origin for param in self.optimizer.params}
        for tensor in self._computed:
            if tensor.origin in used and trained.isdisjoint(ancestors([tensor.origin])):
                raise ValueError(
                    f"The model keeps a Tensor that was computed from another ({tensor.origin.site}"
                    "), so it cannot be trained. Do that arithmetic on the array, and then make a "
                    "Tensor of the result with requires_grad=True."
                )
        self._computed = []

"""One training step, as it runs eagerly. The compiler traces this same code."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias

from tinygrad_mlp import extras
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import in_step, recording, setting
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.nn.buffer import Buffer
from tinygrad_mlp.nn.config import LAYERS
from tinygrad_mlp.nn.layers import MLP, Embedding, Sequential
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.search import Found, search
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.optim import Optimizer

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
    """Forward, backward and update. Gradients are not kept."""

    guard_ignores = ("_computed", "_refuse_computed_weights")

    def __init__(self, model: Any, loss: Loss, optimizer: Optimizer) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self._buffers: list[Tensor] = []  # these two are watched, so they stay the same lists
        self._weights: list[Tensor] = []  # those that the optimizer does not have
        self.find_tensors()
        weights = model.parameters() if isinstance(model, Module) else []
        self.dtype = [*weights, *optimizer.params][0].dtype  # what the model computes in
        self.takes_floats = _takes_floats(model)

    def find_tensors(self) -> None:
        """Look again for all that a step may change, as after a change to the model."""
        found = [part for _, part in self._search() if isinstance(part, Tensor)]
        trained = [*self.optimizer.params, *self.optimizer.state.values()]
        is_trained = set(trained)
        self.tensors = list(dict.fromkeys([*(t for t in found if t.is_declared), *trained]))
        self._buffers[:] = [t for t in self.tensors if isinstance(t, Buffer) or t.dtype.kind != "f"]
        self._weights[:] = [t for t in found if t.is_declared and t not in is_trained]
        self._computed = [tensor for tensor in found if not tensor.is_leaf]

    def evaluate(self, inputs: Sequence[Value], *targets: Value) -> Tensor:
        loss = self.loss(self.model(*inputs), *targets)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any weight that can be trained. Unfreeze a weight, "
                "and compute the loss from the model's outputs without .numpy() or .item()."
            )
        if loss.value.size != 1:
            raise ValueError(f"The loss must be one number, not shape {loss.shape}. Take its mean.")
        return loss

    def __call__(self, *batch: Any) -> Value:
        """`batch` is the model's arguments in a tuple, y, and perhaps the rows' weights."""
        before = [t.value if t.writer is None else private_copy(t.value) for t in self._buffers]
        tokens = recording.set(True), in_step.set(True)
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
        except Exception:  # a refused batch must not use up a dropout mask, or move a mean
            for tensor, value in zip(self._buffers, before, strict=True):
                tensor.hold(value)
            raise
        finally:
            recording.reset(tokens[0])
            in_step.reset(tokens[1])
            self._forget_gradients()
        return loss.value.reshape(()) if loss.value.ndim else loss.value

    def _forget_gradients(self) -> None:
        for tensor in (*self._weights, *self.optimizer.params):
            tensor.origin.grad = None

    def raise_failed_check(self, batch: Sequence[Any]) -> NoReturn:
        """Compiled code can only say that a check failed. Run eagerly, the check says why."""
        with setting(recording, True), setting(in_step, True):
            self.evaluate(*batch)
        raise ValueError("A check on this batch failed by a rounding error. Clean up its values.")

    def _refuse_computed_weights(self, loss: Tensor) -> None:
        """`model.w = other.T` keeps its first values for ever, unless `forward` sets it afresh."""
        used, held = set(ancestors([loss.origin])), {id(part) for _, part in self._search()}
        for tensor in self._computed:
            if tensor.origin in used and id(tensor) in held:
                raise ValueError(
                    f"The model keeps a Tensor that was computed from another ({tensor.origin.site}"
                    "), so it cannot be trained. Do that arithmetic on the array, and then make a "
                    "Tensor of the result with requires_grad=True. Tie weights in forward."
                )
        self._computed = []

    def _search(self) -> Found:
        return search(SimpleNamespace(model=self.model, loss=self.loss))


def _takes_floats(model: Any) -> bool:
    """Whether integers are converted for it. A user's own code may want to index with them."""
    while type(model) in (MLP, Sequential) and len(model):
        model = model[0]
    is_layer = type(model) in LAYERS.values() and not isinstance(model, Embedding)
    return is_layer or any(model is activation for activation in ACTIVATIONS.values())

"""The Module: a function with weights, which it finds among its own attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any, Self

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import no_grad, predicting
from tinygrad_mlp.engine.trees import leaves, leaves_with_paths, map_leaves
from tinygrad_mlp.nn.buffer import Buffer
from tinygrad_mlp.nn.prediction import Finish, Predictor
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.nn.search import dotted, search
from tinygrad_mlp.nn.state import Stateful, check_call, named_state
from tinygrad_mlp.ops.softmax import softmax


class Module(Stateful):
    """The base of layers and models. Subclass it, keep weights as attributes, write `forward`.

    Tensors and other Modules are found in attributes, and in the containers and objects there.

    >>> class Residual(tg.Module):
    ...     def __init__(self, width):
    ...         self.layer = tg.Dense(width, width, "tanh")
    ...
    ...     def forward(self, x):
    ...         return x + self.layer(x)
    >>> list(Residual(8).state_dict())
    ['layer.weight', 'layer.bias']
    """

    data_schema = Schema()
    saved_flags: tuple[str, ...] = ("training",)  # they change with use, and a file restores them
    guard_ignores = ("state_notes", "_predictor")
    _training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    @property
    def __call__(self) -> Callable[..., Any]:
        """Calling a module is calling its `forward`, with no wrapper to pass the arguments on."""
        is_plain = self.state_notes is None and not self.data_schema.has_input_names
        return self.forward if is_plain else self._checked_forward

    def _checked_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.data_schema.has_input_names:
            if kwargs:  # inputs may be among them
                bound = inspect.signature(self.forward).bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            args = (*self.data_schema.match_inputs(args),)
        outputs = self.forward(*args, **kwargs)
        if self.state_notes:
            check_call(self, self.state_notes, outputs)
        return outputs

    def modules(self) -> list[Module]:
        """This module and every module inside it, once each."""
        return list(self.named_modules().values())

    def named_modules(self) -> dict[str, Module]:
        """The same by their dotted names, with "" for this one."""
        return {dotted(path): m for path, m in search(self) if isinstance(m, Module)}

    def attributes_with_state(self) -> set[str]:
        """Those that `parameters()` would look at again, for the guard to watch."""
        held = {str(path.steps()[0].key) for path, _ in search(self, into_modules=False)[1:]}
        vacant = {name for name, part in vars(self).items() if _is_vacant(part)}
        return held | vacant

    def named_tensors(self) -> dict[str, Tensor]:
        """All that a file keeps: parameters, Buffers, and Tensors of integers."""
        tensors, lost = named_state(self)
        if lost:
            raise ValueError(
                f"The constant {lost[0]!r} has been replaced by plain numbers, which are not "
                "saved. Assign tg.Tensor(numbers) there, or assign to its .data."
            )
        return tensors

    def named_parameters(self) -> dict[str, Tensor]:
        """The weights by their dotted names. A tied weight appears once; frozen ones are in."""
        return {
            name: tensor if tensor.is_declared else tensor.detach()  # in a constant's place
            for name, tensor in named_state(self)[0].items()
            if tensor.dtype.kind == "f" and not isinstance(tensor, Buffer)
        }

    def parameters(self) -> list[Tensor]:
        """The weights, in the order in which they were assigned: w1, b1, w2, b2, ..."""
        return list(self.named_parameters().values())

    def state_dict(self) -> dict[str, Array]:
        """A copy of each weight and Buffer, by name."""
        return {name: tensor.numpy() for name, tensor in self._state_dict_tensors().items()}

    def _state_dict_tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.named_tensors().items()
            if (tensor.is_in_state_dict if isinstance(tensor, Buffer) else tensor.dtype.kind == "f")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every weight and Buffer; or, if anything does not fit, raise and set none."""
        weights = self._state_dict_tensors()
        if weights.keys() != state.keys():
            raise ValueError(
                f"The state does not fit this model: it lacks {sorted(weights - state.keys())} "
                f"and has no use for {sorted(state.keys() - weights)}."
            )
        values = [w.conforming(state[name], f"data {name!r}") for name, w in weights.items()]

        def fill_in() -> None:
            for weight, value in zip(weights.values(), values, strict=True):
                weight.hold(value)

        run_to_the_end(fill_in)

    def zero_grad(self) -> None:
        """Forget the gradient of every weight."""
        for _, part in search(self):  # quicker than naming them, and this runs at every step
            if isinstance(part, Tensor) and part.is_declared:
                part.origin.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze (False) or unfreeze (True) every weight."""
        for weight in self.parameters():
            weight.requires_grad = requires_grad
        return self

    @property
    def training(self) -> bool:
        """Whether Dropout and its like are active. They never are during `predict`."""
        return self._training and not predicting.get()

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        """Put this module, and all inside it, in training mode."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Put this module, and all inside it, in evaluation mode."""
        return self.train(False)

    def predict(self, x: Any) -> Array:
        """The number of the most likely class for each row. For regression, see `predict_raw`."""
        with no_grad():  # a choice has no gradient to lose
            return self._predict(x, Module._classes)

    def predict_proba(self, x: Any) -> Array:
        """The probability of each class for each row."""
        return self._predict(x, Module._probabilities)

    def predict_raw(self, x: Any) -> Any:
        """The outputs as they are: a classifier's logits, a regression's values, or a tuple."""
        return self._predict(x, Module._values)

    def _classes(self, outputs: Any) -> Any:
        return map_leaves(lambda logits: logits.argmax(axis=-1), self._class_logits(outputs))

    def _probabilities(self, outputs: Any) -> Any:
        finish = np.copy if self.ends_in_softmax() else softmax
        return map_leaves(finish, self._class_logits(outputs))

    def _values(self, outputs: Any) -> Any:
        return map_leaves(np.copy, outputs)

    def _class_logits(self, outputs: Any) -> Any:
        parts = leaves(outputs)
        if len(parts) > 1:
            self.data_schema.require_classes(len(parts))
        if any(part.shape[-1:] in ((), (1,)) for part in parts):
            raise ValueError(
                "This model has one output, so there are no classes to choose among. Use "
                "model.predict_raw(x) for a regression, or tg.sigmoid of it for a yes-or-no logit."
            )
        self.data_schema.require_classes(1)
        return outputs

    def ends_in_softmax(self) -> bool:
        """Whether the outputs are probabilities already."""
        return False

    def _predict(self, x: Any, finish: Finish) -> Array:
        predictor = vars(self).get("_predictor") or vars(self).setdefault("_predictor", Predictor())
        return predictor(self, x, finish)  # type: ignore[no-any-return]

    def describe(self) -> str:
        """This module's own line in a summary."""
        return type(self).__name__

    def __repr__(self) -> str:
        lines = _outline(self, set()).splitlines()
        weights = self.parameters()
        if len(lines) > 1:
            frozen = sum(weight.size for weight in weights if not weight.requires_grad)
            count = f"{sum(weight.size for weight in weights):,} parameters"
            lines.append(count + (f", {frozen:,} of them frozen" if frozen else ""))
        return "\n".join(lines)

    def summary_parts(self) -> dict[str, Module | str]:
        """What a summary shows directly under this module."""
        inner = search(self, into_modules=False)[1:]
        held = {".".join(map(str, path)): part for path, part in leaves_with_paths(vars(self))}
        held |= {dotted(path): part for path, part in inner}  # `held` has the repeats too
        return {name: part for name, part in held.items() if isinstance(part, Module)}


def _outline(module: Module, shown: set[int]) -> str:
    if id(module) in shown:
        return f"{module.describe()}, shared"
    shown.add(id(module))
    lines = [module.describe()]
    for name, part in module.summary_parts().items():
        text = _outline(part, shown) if isinstance(part, Module) else part
        lines.append(indent(f"{name}: {text}", "  "))
    return "\n".join(lines)


def _is_vacant(part: Any) -> bool:
    return part is None or (type(part) in (list, dict) and not part)


def run_to_the_end(*changes: Callable[[], None]) -> None:
    """Make changes that are safe to repeat. Ctrl-C takes effect once all of them are made."""
    try:
        for change in changes:
            change()
    except KeyboardInterrupt:
        run_to_the_end(*changes)
        raise

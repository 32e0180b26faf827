"""One layer as a whole network: its loss is its output, weighed by a random error from above."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.reference import is_float
from tinygrad_mlp.check.handwritten.calling import RATE, parameters
from tinygrad_mlp.check.handwritten.matching import returned_names
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.weights import form
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.objects import Attribute, attributes


class LayerSubject(Subject):
    """The inputs, under the names that `forward` has for them, and the layer, are the params."""

    role = "backward function"
    has_own_loss = False

    def __init__(
        self, forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Any]
    ) -> None:
        self.forward, self.backward = forward, backward
        self.layer = getattr(forward, "__self__", None)
        names, _ = parameters(forward)
        self.inputs = [
            x if x.isidentifier() else f"input{k}" for k, x in enumerate(names[: len(inputs)])
        ]
        # As in backward(x, w, d_out): all of its arguments but the error are named like inputs.
        wanted, required = parameters(backward)
        is_named = required > 1 and len({*wanted[:required]} - {*self.inputs}) == 1
        self.by_name = wanted[:required] if is_named and not RATE.fullmatch(wanted[-1]) else []
        self.latest: tuple[Any, ...] = ()
        params = SimpleNamespace(**dict(zip(self.inputs, inputs, strict=True)), layer=self.layer)
        super().__init__(self._loss, self._gradients, params, (), (forward, backward))
        self.required = [
            (Attribute(name),) for name, x in zip(self.inputs, inputs, strict=True) if is_float(x)
        ][:1]
        # A layer that updates itself shows its gradients by its step, if we know the rate.
        own = [
            x
            for name, x in attributes(self.layer).items()
            if RATE.fullmatch(name) and isinstance(x, float)
        ]
        self.takes_rate = any(map(RATE.fullmatch, wanted[1:]))
        self.lr = self.given_rate if self.takes_rate else next(iter(own), None)

    def result_names(self) -> list[str]:
        return returned_names(self.backward)

    def calls(self) -> str:
        return (
            "The check calls `out, cache = forward(*inputs)` and then `backward(d_out, cache)`. "
            "With no cache, backward gets the inputs: by forward's names for them, or else after "
            "d_out. If that is not what they expect, wrap the call in a lambda."
        )

    def _loss(self, params: SimpleNamespace) -> Any:
        inputs = [getattr(params, name) for name in self.inputs]
        result = self.forward(*(x.copy() if is_float(x) else x for x in inputs))
        if result is None:
            result = next(
                (x for name, x in attributes(self.layer).items() if name.startswith("out")), None
            )
        if isinstance(result, tuple):  # what follows the cache, such as a batch's mean, is extra
            end = next((k for k, x in enumerate(result) if isinstance(x, dict | tuple)), 0)
            result = result[: end + 1] if end else result
        outputs, rest = (
            (result[:-1], result[-1:]) if isinstance(result, tuple) else ([result], inputs)
        )
        if not outputs or any(x is None or isinstance(x, dict | tuple) for x in outputs):
            raise ValueError(
                f"forward must return its output, or (output, cache), not {form(result)}."
            )
        errors = [_error(np.shape(x), k) for k, x in enumerate(outputs)]
        self.latest = (*errors, *([self.lr] if self.takes_rate and rest is inputs else rest))
        if rest is inputs and self.by_name:
            given = dict(zip(self.inputs, inputs, strict=True))
            self.latest = tuple(given.get(name, errors[0]) for name in self.by_name)
        return sum(np.sum(x * error) for x, error in zip(outputs, errors, strict=True))

    def _gradients(self, params: SimpleNamespace) -> Any:
        names, required = parameters(self.backward)
        values = [x.copy() if is_float(x) else x for x in self.latest]
        return self.backward(*values[: len(names) if self.takes_rate else max(required, 1)])


@cache
def _error(shape: tuple[int, ...], seed: int) -> Array:
    return np.random.default_rng(seed + 7919).standard_normal(shape)

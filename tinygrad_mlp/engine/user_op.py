"""Ops that users define. They work as the built-in ones do, behind a guard.

Nodes share their arrays, so code that wrote into one would corrupt other gradients without a
sign. The library's own ops are tested not to; a user's op is handed arrays that refuse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op, Rule, Tensor
from tinygrad_mlp.engine.dispatch import (
    HAS_SHAPE,
    IMPLEMENTATIONS,
    NotRecordableError,
    NumpyLike,
    Settings,
    Value,
    is_elementwise_ufunc,
)
from tinygrad_mlp.engine.mode import in_rule, recording, setting
from tinygrad_mlp.engine.ownership import private_copy, snapshot
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import map_leaves


def define_op(name: str, forward: Callable[..., Value], *rules: Rule | None) -> Op:
    """Make a differentiable function from a NumPy function and its derivative rules.

    There is one rule per positional argument, or None where no gradient flows. A rule is called
    as `rule(grad, out, *inputs, **settings)`, where `grad` is the gradient at the output and
    `settings` are the keyword arguments of the call. It returns the gradient at its own input,
    and may leave broadcasting for the engine to undo. A rule written in plain NumPy also works
    on Tensors, which gives derivatives of every order. Neither function may write to its arrays.

    >>> cube = tg.define_op("cube", lambda x: x**3, lambda grad, out, x: grad * 3 * x**2)
    >>> tg.grad(tg.grad(cube))(2.0)
    array(12.)
    """
    if not isinstance(name, str) or not callable(forward):
        raise TypeError("define_op takes a name, a forward function, and a rule per argument.")
    if not all(rule is None or callable(rule) for rule in rules):
        raise TypeError(f"Each rule of {name} must be a function or None; pass them one by one.")
    return UserOp(name, forward, rules)


class UserOp(Op):
    def __init__(self, name: str, forward: Callable[..., Value], rules: Sequence[Rule | None]):
        super().__init__(name, forward, rules)
        self.is_elementwise = is_elementwise_ufunc(forward)
        self.is_primitive = isinstance(forward, np.ufunc) and forward not in IMPLEMENTATIONS
        self.site = Site.here()

    def __call__(self, *args: Any, **settings: Any) -> Any:
        for position, arg in list(enumerate(args))[len(self.rules) :]:
            if isinstance(arg, Tensor) and arg.requires_grad and recording.get():
                raise NotRecordableError(
                    f"Argument {position + 1} of {self.name} needs a gradient, but the op has no "
                    "rule for it. Give define_op a rule per argument, or None where none flows."
                )
        return super().__call__(*args, **map_leaves(_frozen, settings))

    def compute(self, values: Sequence[Value], settings: Settings) -> Value:
        out = super().compute([*map(_read_only, values)], settings)
        if isinstance(out, Tensor):
            out.refuse_to_drop_gradient(
                f"Using a Tensor from outside in the op {self.name}", "Pass it in by position"
            )
            out = out.value
        if not isinstance(out, (*HAS_SHAPE, int, float, list)):
            raise TypeError(f"{self.name} must return one array, not {type(out).__name__}.")
        return out if isinstance(out, NumpyLike) else np.array(out)  # it may reuse its buffer

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        grad, out, *values = map(_read_only, (grad, out, *values))
        is_recorded = any(isinstance(value, Tensor) for value in (grad, out, *values))
        with setting(in_rule, is_recorded):
            share = super().pull_back(position, grad, out, values, settings)
        if isinstance(share, Tensor) and not is_recorded:  # made with a Tensor from outside
            share = share.value
        if not isinstance(share, (*HAS_SHAPE, int, float)):
            raise self._bad_rule(position, f"{type(share).__name__}, not an array")
        share, shape = private_copy(share), values[position].shape
        pairs = zip(shape[::-1], share.shape[::-1], strict=False)
        if share.ndim < len(shape) or any(length not in (1, given) for length, given in pairs):
            raise self._bad_rule(position, f"shape {share.shape} for an input of {shape}")
        return share

    def _bad_rule(self, position: int, result: str) -> ValueError:
        return ValueError(
            f"The rule for argument {position + 1} of {self.name} ({self.site}) returned {result}. "
            "A rule returns the gradient of its input, in that input's shape or a broadcast of it."
        )


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        value.refuse_to_drop_gradient("Passing a Tensor by keyword", "Pass it by position")
        value = value.value
    return _read_only(snapshot(value))


def _read_only(value: Value) -> Value:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value

"""Ops that users define. They work as the built-in ones do, behind a guard.

Nodes share their arrays, so code that wrote into one would corrupt other gradients without a
sign. The library's own ops are tested not to; a user's op is handed arrays that refuse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import HAS_SHAPE, NumpyLike, Settings, Value
from tinygrad_mlp.engine.mode import in_rule, setting
from tinygrad_mlp.engine.op import Op, Rule
from tinygrad_mlp.engine.snapshot import snapshot
from tinygrad_mlp.engine.tensor import Tensor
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
    def __call__(self, *inputs: Any, **settings: Any) -> Any:
        return super().__call__(*inputs, **map_leaves(_frozen, settings))

    def compute(self, values: Sequence[Value], settings: Settings) -> Value:
        out = super().compute([*map(_read_only, values)], settings)
        if isinstance(out, Tensor):
            out._refuse_to_drop_gradient(
                f"Using a Tensor from outside in the op {self.name}", "Pass it in by position"
            )
            out = out._value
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
            share = share._value
        return share.copy() if isinstance(share, np.ndarray) else share


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        value._refuse_to_drop_gradient("Passing a Tensor by keyword", "Pass it by position")
        value = value._value
    return _read_only(snapshot(value))


def _read_only(value: Value) -> Value:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value

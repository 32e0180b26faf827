"""Shorthands for defining the built-in ops."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from tinygrad_mlp.engine.dispatch import Settings, Value, implements
from tinygrad_mlp.engine.op import Op, Rule, built_in


def op(name: str, forward: Callable[..., Value], *rules: Rule | None) -> Op:
    """`define_op`, for an op that is part of the library."""
    return built_in(Op(name, forward, rules))


def ufunc_op(ufunc: np.ufunc, *rules: Rule | None) -> Op:
    """The op that a NumPy ufunc stands for. Without rules, it carries no gradient."""
    return implements(ufunc)(op(ufunc.__name__, ufunc, *(rules or [None] * ufunc.nin)))


class JoiningOp(Op):
    """An op of any number of inputs, which share `rule(position, grad, inputs, **settings)`.

    The inputs stay in one sequence, since unpacking n arguments n times would be n * n work.
    """

    def __init__(self, name: str, forward: Callable[..., Value], rule: Rule) -> None:
        super().__init__(name, forward, [rule])
        self._ruled = sys.maxsize

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        return self.rules[0](position, grad, values, **settings)  # type: ignore[misc]

"""The library's own ops: how they are defined, and the registry that lists them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op, Rule
from tinygrad_mlp.engine.dispatch import Settings, Value, implements, is_elementwise_ufunc

OPS: dict[str, Op] = {}  # by name


class BuiltInOp(Op):
    """An op that is trusted not to write to its arrays, and is tested by its row in the op table.

    elementwise: each element of the result depends on the matching element of each argument.
    primitive: it is a step of a traced Program. Any other op is traced through its `forward`.
    picks_elements: its rule asks only for the first argument's shape, which spares a snapshot.
    spelling: what printed source calls, if a function of NumPy's or SciPy's does as `forward`.
    """

    is_built_in = True

    def __init__(
        self,
        name: str,
        forward: Callable[..., Value],
        *rules: Rule | None,
        elementwise: bool = False,
        primitive: bool = False,
        picks_elements: bool = False,
        spelling: str | None = None,
    ) -> None:
        super().__init__(name, forward, rules)
        self.is_elementwise, self.is_primitive = elementwise, primitive
        self.picks_elements, self.spelling = picks_elements, spelling
        OPS[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


op = BuiltInOp


def _named(name: str) -> Op:
    return OPS[name]


def ufunc_op(ufunc: np.ufunc, *rules: Rule | None, kind: type[BuiltInOp] = BuiltInOp) -> Op:
    """The op that a NumPy ufunc stands for. Without rules, it carries no gradient."""
    rules = rules or (None,) * ufunc.nin
    elementwise = is_elementwise_ufunc(ufunc)
    return implements(ufunc)(
        kind(ufunc.__name__, ufunc, *rules, elementwise=elementwise, primitive=True)
    )


class JoiningOp(BuiltInOp):
    """An op of any number of inputs, which share `rule(position, grad, inputs, **settings)`.

    The inputs stay in one sequence, since unpacking n arguments n times would be n * n work.
    """

    def __init__(
        self, name: str, forward: Callable[..., Value], rule: Rule, *, primitive: bool = True
    ) -> None:
        super().__init__(name, forward, primitive=primitive)
        self.rules = _ForEveryPosition([rule])

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        return self.rules[0](position, grad, values, **settings)  # type: ignore[misc]


class _ForEveryPosition(list[Any]):
    def __getitem__(self, position: Any) -> Any:
        return super().__getitem__(0)

"""What running an op means right now. Each thread has its own mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tinygrad_mlp.engine.core import Node, Op, Origin
    from tinygrad_mlp.engine.dispatch import Settings, Value
    from tinygrad_mlp.engine.sites import Site


class Interpreter:
    """Runs forward functions and rules. A tool subclasses it to watch them, or to step in."""

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        return op.compute(values, settings)

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        """What `node` sends to its input at `position`, before broadcasting is undone."""
        return node.op.pull_back(position, grad, node.out, node.values, node.settings)


class Transform(NamedTuple):
    """The outermost call of `grad` or a relative that is in progress."""

    began: int  # a serial number
    released: list[tuple[Origin, Site]]  # where plain values have been taken from the graph


transform: ContextVar[Transform | None] = ContextVar("transform", default=None)
recording: ContextVar[bool] = ContextVar("recording", default=True)
predicting: ContextVar[bool] = ContextVar("predicting", default=False)  # so Dropout is off
in_step: ContextVar[bool] = ContextVar("in_step", default=False)  # of training, or any `jit` call
in_rule: ContextVar[bool] = ContextVar("in_rule", default=False)  # a user's, being recorded
in_vmap: ContextVar[bool] = ContextVar("in_vmap", default=False)  # so one run stands for many
interpreter: ContextVar[Interpreter | None] = ContextVar("interpreter", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Give `variable` this value until the block ends, however it ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def no_grad() -> AbstractContextManager[None]:
    """A block in which ops record no graph.

    >>> w = tg.Tensor(2.0, requires_grad=True)
    >>> with tg.no_grad():
    ...     (w * w).requires_grad
    False
    """
    return setting(recording, False)

"""An op: a NumPy function, and one derivative rule for each of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import NotRecordableError, NumpyLike, Settings, Value, as_value
from tinygrad_mlp.engine.graph import Node, user_frame
from tinygrad_mlp.engine.mode import interpreter, recording
from tinygrad_mlp.engine.snapshot import snapshot
from tinygrad_mlp.engine.tensor import Tensor, wrap

Rule: TypeAlias = Callable[..., Value]

OPS: dict[str, Op] = {}  # the built-in ops, by name
_IMMUTABLE = (float, int, np.generic, NumpyLike, str, type(None))


class Op:
    """A differentiable function. Given arrays it returns an array; given any Tensor, a Tensor."""

    # Rules that ask only for the first input's shape spare us a snapshot of it.
    reads_first_input = True

    def __init__(
        self, name: str, forward: Callable[..., Value], rules: Sequence[Rule | None]
    ) -> None:
        self.name = name
        self.forward = forward
        self.rules = rules
        self.is_built_in = False
        self._ruled = [*rules, None].index(None)  # this many leading arguments all have rules

    def compute(self, values: Sequence[Value], settings: Settings) -> Value:
        """Apply the forward function."""
        return self.forward(*values, **settings)

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        """Apply the rule for the input at `position`."""
        return self.rules[position](grad, out, *values, **settings)  # type: ignore[misc]

    def __call__(self, *inputs: Any, **settings: Any) -> Any:
        # 1. Unwrap the Tensors. Python numbers stay as they are, so float32 stays float32.
        values = []
        wanted = []  # the inputs that need a gradient
        writable = []  # the inputs that someone could change before backward
        any_tensor = False
        for position, given in enumerate(inputs):
            if isinstance(given, Tensor):
                any_tensor = True
                if given._requires_grad:
                    wanted.append(position)
                if given._writer is not None:
                    writable.append(position)
                given = given._value
            elif type(given) is np.ndarray or not isinstance(given, _IMMUTABLE):
                given = as_value(given)
                writable.append(position)
            values.append(given)

        # 2. Compute.
        tool = interpreter.get()
        out = tool.forward(self, values, settings) if tool else self.compute(values, settings)
        if not any_tensor:
            return out
        if writable and _may_be_view(out, values):
            out = snapshot(out)

        # 3. Record, keeping the values as they are now, whatever anyone writes in the meantime.
        if not wanted or not recording.get():
            return wrap(out)
        is_plain = wanted[-1] < self._ruled and out.dtype.kind == "f"
        if not is_plain and not (wanted := self._reached(wanted, out)):
            return wrap(out)
        for position in writable:
            if position or self.reads_first_input:
                values[position] = snapshot(values[position])
        caller = user_frame()
        node = Node(self, inputs, wanted, values, settings, out, caller.f_code, caller.f_lasti)
        return wrap(out, node)

    def _reached(self, wanted: Sequence[int], out: Value) -> list[int]:
        """Those of the `wanted` inputs to which a gradient can flow from `out`."""
        if out.dtype.kind not in "fbiu":
            raise NotRecordableError(f"{self.name} gave {out.dtype}; only real numbers will do.")
        if wanted[-1] >= len(self.rules):
            raise NotRecordableError(
                f"Argument {wanted[-1] + 1} of {self.name} needs a gradient, but the op has no "
                "rule for it. Give define_op a rule per argument, or None where no gradient flows."
            )
        return [k for k in wanted if self.rules[k] is not None and out.dtype.kind == "f"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_built_in:
            return _built_in_op, (self.name,)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def built_in(op: Op) -> Op:
    """Enter `op` in the registry, where pickle and the table of generic tests look for it."""
    OPS[op.name] = op
    op.is_built_in = True
    return op


def _built_in_op(name: str) -> Op:
    return OPS[name]


def _may_be_view(out: Value, values: Sequence[Value]) -> bool:
    return isinstance(out, np.ndarray) and (out.base is not None or id(out) in map(id, values))

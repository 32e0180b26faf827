"""Tracing: run a function on arrays that note down what is done to them.

A Tracer can stand wherever an ndarray does, inside a Tensor too. So the backward walk and the
optimizers need no changes to be traced: what they do to tracers is the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.dispatch import NumpyLike, Settings, Value, implementation_of
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.user_op import UserOp
from tinygrad_mlp.ops.define import OPS


class TraceError(TypeError):
    """The code depends on values in a way that a straight-line program cannot."""


def _refuse(what: str, remedy: str) -> NoReturn:
    site = Site.here()
    raise TraceError(
        f"Cannot trace {what} at {site}:\n    {site.text}\n"
        f"A traced program would freeze what it saw the first time. {remedy}."
    )


class Tracer(NumpyLike):
    """An array's stand-in. Its example value serves only to work out shapes and dtypes."""

    __slots__ = ("example", "symbol", "tracing")

    def __init__(self, tracing: Tracing, symbol: Var, example: Value) -> None:
        self.tracing, self.symbol, self.example = tracing, symbol, example

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbol.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.symbol.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if interpreter.get() is not self.tracing:
            _refuse("a value kept from an earlier trace", "Return it rather than storing it")
        is_foreign = implementation_of(ufunc) is None and ufunc.nout == 1
        if is_foreign and method == "__call__" and not kwargs:
            return _foreign_ufunc(ufunc)(*args)
        return super().__array_ufunc__(ufunc, method, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        _refuse("a branch on a value", "Choose with np.where")

    def item(self) -> NoReturn:
        _refuse("turning a value into a Python number", "Keep it an array")

    __float__ = __int__ = __index__ = tolist = item

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        _refuse(
            "turning a value into an ndarray",
            "Write np.take(array, t) for array[t] and array @ t for array.dot(t), and leave out "
            "np.asarray and .numpy()",
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


class Tracing(Interpreter):
    """Notes down each primitive that is applied to its tracers."""

    def __init__(self) -> None:
        self.steps: list[Var] = []

    def run(self, fn: Callable[..., Sequence[Value]], examples: Sequence[Value]) -> Program:
        """The program of `fn`, which takes one array per example and returns a list of them."""
        tracers = [Tracer(self, Var(x.shape, x.dtype), x) for x in examples]
        with setting(interpreter, self), np.errstate(all="ignore"):
            results = fn(*tracers)
        values = [out.value if isinstance(out, Tensor) else out for out in results]
        outputs = [out.symbol if isinstance(out, Tracer) else Var.of(out) for out in values]
        return Program([tracer.symbol for tracer in tracers], self.steps, outputs).pruned()

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if any(isinstance(value, NumpyLike) for value in settings.values()):
            _refuse(f"a Tensor passed to {op.name} by keyword", "Pass it by position")
        if not any(isinstance(value, Tracer) for value in values):
            return op.compute(values, settings)
        if op.is_primitive:
            return self.note(op, values, settings)
        if op.is_built_in:
            return op.forward(*values, **settings)
        try:
            return op.compute(values, settings)
        except Exception:  # a user's op may do anything with its arrays; then it is one step
            return self.note(op, values, settings)

    def note(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        """Add a step to the program."""
        tracers = [value for value in values if isinstance(value, Tracer)]
        if any(tracer.tracing is not self for tracer in tracers):
            _refuse("a value kept from an earlier trace", "Return it rather than storing it")
        if op is OPS["index"] and any(
            isinstance(k, Tracer) and k.dtype == bool for k in values[1:]
        ):
            _refuse("indexing by a mask, whose result has no fixed shape,", "Use np.where")
        examples = [value.example if isinstance(value, Tracer) else value for value in values]
        example = np.asarray(self.example_of(op, examples, settings))
        step = Var(example.shape, example.dtype, op, tuple(map(_argument, values)), settings)
        self.steps.append(step)
        return np.True_ if step.kind == "assertion" else Tracer(self, step, example)

    def example_of(self, op: Op, examples: Sequence[Value], settings: Settings) -> Value:
        return op.compute(examples, settings)


class ShapeTracing(Tracing):
    """Spares itself the arithmetic on large examples, for code that never looks at values."""

    def example_of(self, op: Op, examples: Sequence[Value], settings: Settings) -> Value:
        arrays = [example for example in examples if isinstance(example, np.ndarray)]
        if not isinstance(op.forward, np.ufunc) or all(a.size < 4096 for a in arrays):
            return op.forward(*examples, **settings)
        if op.forward is not np.matmul:
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
        elif arrays[0].ndim == arrays[1].ndim == 2 and arrays[0].shape[1] == len(arrays[1]):
            shape = (len(arrays[0]), arrays[1].shape[1])
        else:
            return op.forward(*examples)
        specks = [np.ones(1, x.dtype) if isinstance(x, np.ndarray) else x for x in examples]
        return np.broadcast_to(op.forward(*specks), shape)


def trace(fn: Callable[..., Sequence[Value]], examples: Sequence[Value]) -> Program:
    """Trace `fn` on arrays like `examples`."""
    return Tracing().run(fn, examples)


def _argument(value: Value) -> Any:
    if isinstance(value, Tracer):
        return value.symbol
    return Var.of(value) if isinstance(value, np.ndarray | np.generic) else value


@cache
def _foreign_ufunc(ufunc: np.ufunc) -> Op:
    return UserOp(ufunc.__name__, ufunc, [])

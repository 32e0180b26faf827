"""Tracing: run a function on arrays that note down what is done to them.

A Tracer can stand wherever an ndarray does, inside a Tensor too. So the backward walk and the
optimizers need no changes to be traced: what they do to tracers is the program.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.conversions import fits_in, value_of
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import NumpyLike, Settings, Value, implementation_of
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.ownership import is_scalar
from tinygrad_mlp.engine.sites import Site, is_users_file
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.engine.user_op import UserOp


class TraceError(TypeError):
    """The code depends on values in a way that a straight-line program cannot."""


def refuse(what: str, remedy: str, site: Site | None = None) -> NoReturn:
    site = site or Site.here()
    error = TraceError(
        f"Cannot trace {what} at {site}:\n    {site.text}\n"
        f"A traced program would freeze what it saw the first time. {remedy}."
    )
    if isinstance(tracing := interpreter.get(), Tracing):
        tracing.refusal = error  # in case the code catches it, and goes on another way
    raise error


def _in_place(ufunc: np.ufunc) -> Callable[[Tracer, Value], Value]:
    return lambda self, other: self.overwritten(ufunc(self, other))


class Tracer(NumpyLike):
    """An array's stand-in. Its example value serves only to work out shapes and dtypes."""

    __slots__ = ("__weakref__", "example", "place", "symbol", "tracing")
    contents = ("tracing", "symbol", "example")  # all that an assignment replaces
    place: Any  # among the arrays that NumPy would keep in one memory; unset until it has any

    def __init__(self, tracing: Tracing, symbol: Var, example: Value) -> None:
        self.tracing, self.symbol, self.example = tracing, symbol, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To the user's `isinstance`, it is what it stands for."""
        is_asked_by_user = is_users_file(sys._getframe(1).f_code.co_filename)
        return type(self.example if self.shape else self.number) if is_asked_by_user else type(self)

    @property
    def base(self) -> Tracer | None:
        return getattr(getattr(self, "place", None), "root", None)

    @property
    def number(self) -> Any:
        return self.example[()]

    def unshared(self) -> Tracer:
        return self.tracing.tracer(self.symbol, self.example)

    def constant(self, array: Value) -> Tracer:
        """A tracer of the same trace, for an array that is about to be assigned to."""
        return self.tracing.tracer(Var.of(array), array)

    @staticmethod
    def mask_refusal() -> Callable[[], NoReturn]:
        """A function that refuses the `x[mask]` of this line, should its shape come to matter."""
        what = "indexing by a mask, whose result has no fixed shape,"
        return partial(refuse, what, "Use np.where", Site.here())

    def become(self, new: Tracer) -> None:
        self.tracing, self.symbol, self.example = new.tracing, new.symbol, new.example

    def overwritten(self, new: Value) -> Value:
        """What `+=` gives, if `+` gives `new`."""
        if is_scalar(self) or not isinstance(new, Tracer):  # NumPy's scalars never change either
            return new
        if not fits_in(new, self):
            raise ValueError(f"Cannot put {new!r} in place of {self!r}. Write `a = a + b`.")
        self[...] = new
        return self

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __irshift__ = _in_place(np.bitwise_xor), _in_place(np.right_shift)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbol.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.symbol.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if not self.tracing.is_running:
            refuse("a value kept from an earlier trace", "Return it rather than storing it")
        is_foreign = implementation_of(ufunc) is None and ufunc.nout == 1
        if is_foreign and method == "__call__" and not kwargs:
            return _foreign_ufunc(ufunc)(*args)
        return super().__array_ufunc__(ufunc, method, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        refuse("a branch on a value", "Choose with np.where")

    def item(self) -> NoReturn:
        refuse(
            "turning a value into a Python number",
            "Keep it an array; for `array[i] = t`, make the array with np.zeros_like(t, shape=...)",
        )

    __float__ = __int__ = tolist = item

    def __index__(self) -> NoReturn:
        if self.shape or self.dtype.kind == "f":  # no value is at stake; NumPy 2.0's `**` asks
            raise TypeError("Only one integer can be an index or a count.")
        self.item()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse(
            "turning a value into an ndarray",
            "Write tg.Tensor(array)[t] for array[t], array @ t for array.dot(t), and np.zeros_like "
            "of an argument for an array to fill; leave out np.asarray and .numpy()",
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


class Tracing(Interpreter):
    """Notes down each primitive that is applied to its tracers."""

    def __init__(self) -> None:
        self.inputs: list[Var] = []
        self.steps: list[Var] = []
        self.refusal: TraceError | None = None
        self.outer: Interpreter | None = None  # who watches what this one leaves alone, if anyone

    @property
    def is_running(self) -> bool:
        tool = interpreter.get()
        while tool is not self and isinstance(tool, Tracing):
            tool = tool.outer
        return tool is self

    def run(self, fn: Callable[..., Sequence[Value]], examples: Sequence[Value]) -> Program:
        """The program of `fn`, which takes one array per example and returns a list of them."""
        tracers = [*map(self.input, examples)]
        with setting(interpreter, self), np.errstate(all="ignore"):
            try:
                outputs = [self._argument(value_of(out)) for out in fn(*tracers)]
            except ValueError as error:  # as NumPy reports our refusal of `array[i] = tracer`
                if isinstance(error.__cause__, TraceError):
                    raise error.__cause__ from None
                raise
        if self.refusal:
            raise self.refusal
        outputs = [out if isinstance(out, Var) else Var.of(out) for out in outputs]
        return Program(self.inputs, self.steps, outputs).pruned()

    def input(self, example: Value) -> Tracer:
        self.inputs.append(Var(example.shape, example.dtype))
        return self.tracer(self.inputs[-1], example)

    def tracer(self, symbol: Var, example: Value) -> Tracer:
        return Tracer(self, symbol, example)

    def check_settings(self, op: Op, settings: Settings) -> None:
        if settings and any(isinstance(value, NumpyLike) for value in leaves(settings)):
            refuse(f"a Tensor passed to {op.name} by keyword", "Pass it by position")

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        self.check_settings(op, settings)
        if not any(isinstance(value, Tracer) for value in values):
            return op.compute(values, settings)
        if op.is_primitive:
            return self.note(op, values, settings)
        if op.is_built_in:
            return op.forward(*values, **settings)
        earlier_refusal = self.refusal
        try:  # a user's op may do anything with its arrays; then it is one step
            unshared = [x.unshared() if isinstance(x, Tracer) else x for x in values]
            result = op.compute(unshared, settings)
            if self.refusal is earlier_refusal:
                return result
        except Exception:
            pass
        self.refusal = earlier_refusal
        return self.note(op, values, settings)

    def note(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        """Add a step to the program."""
        args = tuple(map(self._argument, values))
        if op.picks_elements and any(isinstance(k, Tracer) and k.dtype == bool for k in values[1:]):
            Tracer.mask_refusal()()
        examples = [self._example(x) if isinstance(x, Tracer) else x for x in values]
        example = np.asarray(op.compute(examples, settings))
        step = Var(example.shape, example.dtype, op, args, settings)
        self.steps.append(step)
        if step.kind == "assertion":
            return np.True_
        return self.tracer(step, example)

    def _example(self, tracer: Tracer) -> Value:
        return tracer.example

    def _argument(self, value: Value) -> Any:
        if not isinstance(value, Tracer):
            return Var.of(value) if isinstance(value, np.ndarray | np.generic) else value
        if value.tracing is not self:
            refuse("a value kept from an earlier trace", "Return it rather than storing it")
        return value.symbol


def trace(fn: Callable[..., Sequence[Value]], examples: Sequence[Value]) -> Program:
    """Trace `fn` on arrays like `examples`."""
    return Tracing().run(fn, examples)


@cache
def _foreign_ufunc(ufunc: np.ufunc) -> Op:
    return UserOp(ufunc.__name__, ufunc, [])

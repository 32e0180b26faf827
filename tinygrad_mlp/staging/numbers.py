"""Python numbers as inputs of a program, so that a new one compiles nothing.

An argument becomes a tracer. A setting, such as a weight decay, is read as it is, so a new one
needs a new trace; but it is then lifted out of the program, which leaves the same code to run.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.compiler.trace import TraceError, Tracer, Tracing, refuse
from tinygrad_mlp.engine.core import Node, Op
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.ops.define import OPS
from tinygrad_mlp.ops.logic import assertion

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class Number(Tracer):
    """A Python number's stand-in. Like one, it takes the dtype of the array that it meets."""

    __slots__ = ()

    @property
    def number(self) -> Any:
        return self.example.item()

    def unshared(self) -> Tracer:
        return self  # a number never changes

    __hash__ = None  # type: ignore[assignment]  # a lookup by it would go by identity

    def __format__(self, spec: str) -> str:
        return self.item()

    __str__ = Tracer.item


def _among_numbers(name: str, reflected: bool) -> Callable[..., Any]:
    """An operator that, given only Python numbers, does what Python does or else refuses."""
    method = getattr(Tracer, f"__{'r' * reflected}{name}__")

    def operator(self: Number, *other: Any) -> Any:
        if not all(type(x) in (int, float, bool, Number) for x in other):
            return method(self, *other)
        kinds = {type(_weak(x)) for x in (self, *other)}
        if name in _ARITHMETIC and (bool in kinds or (name in ("mul", "pow") and kinds == {int})):
            refuse("arithmetic that NumPy's integers and booleans do differently", "Use floats")
        if name in ("truediv", "floordiv", "mod"):
            assertion(np.not_equal(self if reflected else other[0], 0))
        result = method(self, *other)
        return Number(result.tracing, result.symbol, result.example)

    return operator


for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(Number, f"__{_name}__", _among_numbers(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _among_numbers(_name, reflected=True))
    setattr(Number, f"__i{_name}__", getattr(Number, f"__{_name}__"))


def as_number(value: Value) -> Any:
    """`value.item()`, but in a trace still a tracer, so that it may change."""
    if isinstance(value, Tracer) and isinstance(value.tracing, NumberTracing):
        return Number(value.tracing, value.symbol, value.example)
    return value.item()


class NumberTracing(Tracing):
    """Gives numbers their dtype, and tells settings from the literals in an op's definition."""

    def __init__(self) -> None:
        super().__init__()
        self._settings: set[float] = set()
        self._depth = 0  # in ops and rules

    def number(self, example: float) -> Number:
        tracer = self.input(np.asarray(example, type(example)))
        return Number(self, tracer.symbol, tracer.example)

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if not self._depth:
            self._settings.update(x for x in (*values, *settings.values()) if type(x) is float)
        self._depth += 1
        try:
            return super().forward(op, values, settings)
        finally:
            self._depth -= 1

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        self._depth += 1
        try:
            return super().backward(node, position, grad)
        finally:
            self._depth -= 1

    def note(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if op.is_elementwise and len(values) > 1 and any(map(self._needs_dtype, values)):
            operands = values[op is OPS["where"] :]
            dtype = np.result_type(*(_weak(x) for x in operands))
            typed = [self._as(x, dtype) if self._needs_dtype(x) else x for x in operands]
            values = [*values[: len(values) - len(typed)], *typed]
        try:
            return super().note(op, values, settings)
        except (np.linalg.LinAlgError, IndexError) as error:
            # The code may catch it and go on, by a route that other values would not take.
            self.refusal = TraceError(f"Cannot trace code that goes on after {error!r}.")
            raise

    def _needs_dtype(self, value: Value) -> bool:
        return type(value) is Number or (type(value) is float and value in self._settings)

    def _as(self, number: Any, dtype: np.dtype[Any]) -> Value:
        if type(number) is float:
            return np.asarray(number, dtype)
        if dtype.kind != "f" and dtype != number.dtype:
            refuse("a whole number beside narrower integers", "Convert them")
        return number if number.dtype == dtype else number.astype(dtype)


def _weak(value: Value) -> Any:
    return value.number if type(value) is Number else getattr(value, "dtype", value)


def lift_settings(programs: Sequence[Program], state: int) -> tuple[list[Program], list[Array]]:
    """The programs with their settings as further state after the first `state`, and the values."""
    lifted: dict[Hashable, Var] = {}
    values: list[Array] = []

    def as_input(constant: Array) -> Var:
        if (key := fingerprint(constant)) not in lifted:
            lifted[key] = Var(constant.shape, constant.dtype)
            values.append(constant)
        return lifted[key]

    bodies = []
    for program in programs:
        current: dict[Var, Var] = {}
        steps = []
        for step in program.steps:
            args = [current.get(arg, arg) if isinstance(arg, Var) else arg for arg in step.args]
            for position, arg in enumerate(args):
                if (setting := _setting(step, position)) is not None:
                    args[position] = as_input(setting)
                    if setting.shape != arg.shape:
                        stretch = OPS["broadcast_to"], (args[position],), {"shape": arg.shape}
                        args[position] = Var(arg.shape, arg.dtype, *stretch)
                        steps.append(args[position])
            current[step] = step.with_args(args)
            steps.append(current[step])
        bodies.append((program.inputs, steps, [current.get(out, out) for out in program.outputs]))

    def with_settings(variables: list[Var]) -> list[Var]:
        return [*variables[:state], *lifted.values(), *variables[state:]]

    return [Program(with_settings(i), s, with_settings(o)) for i, s, o in bodies], values


def _setting(step: Var, position: int) -> Array | None:
    """The constant argument at `position`, unless the compiler gains by knowing it."""
    constant: Array | None = getattr(step.args[position], "constant", None)
    if constant is None or not constant.size or (step.kind, position) == ("power", 1):
        return None
    if constant.dtype.kind != "f" and (constant.ndim or not step.is_elementwise):
        return None
    first = np.array(constant.flat[0])
    if constant.size > 1 and constant.tobytes() != first.tobytes() * constant.size:
        return constant
    return first if math.isfinite(first) and first not in (0, 1, -1) else None

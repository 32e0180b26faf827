"""Tracing a rule, or the inside of an op, for a reader rather than for the compiler."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.trace import Tracer, Tracing
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Settings, Value
from tinygrad_mlp.engine.sites import is_library_file
from tinygrad_mlp.learn.variables import assignments
from tinygrad_mlp.ops.normal import FAR
from tinygrad_mlp.ops.norms import unit


class ReadersTracing(Tracing):
    """For the code of `step`'s op. It keeps `softmax` whole, and notes the code's own names.

    The library's ops guard against infinity and zero, as in `np.minimum(x, 1.797e308)`. A guard
    that does nothing to the values at hand teaches nothing either, and is left out.
    """

    def __init__(self, step: Var) -> None:
        super().__init__()
        self._step = step
        self._assigned: dict[tuple[int, int], tuple[Var, str]] = {}
        self._tests_for_extremes: set[Var] = set()
        self._operands: dict[Var, Sequence[Value]] = {}

    @property
    def variables(self) -> dict[Var, str]:
        """The variable that a step was assigned to, if any."""
        return dict(self._assigned.values())

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if not any(isinstance(value, Tracer) for value in values) or op is unit:
            return super().forward(op, values, settings)
        result = self.note(op, values, settings)
        if not isinstance(result, Tracer):
            return result
        self._operands[result.symbol] = values
        if self._step.kind != "foreign":
            result = self._unguarded(result, values)
        if isinstance(result, Tracer):
            self._note_variable(result.symbol)
        return result

    def _unguarded(self, result: Tracer, values: Sequence[Value]) -> Value:
        step = result.symbol
        # A large number that the user passed in is no guard.
        numbers = [x for x in values if isinstance(x, int | float) and x not in self._step.args]
        is_extreme = any(abs(number) >= FAR for number in numbers) or step.kind == "isfinite"
        is_extreme |= step.kind == "equal" and numbers == [0]  # as before a division
        if step.dtype == bool and (is_extreme or self._tests_for_extremes & {*step.sources}):
            self._tests_for_extremes.add(step)
        elif step.kind in ("maximum", "minimum") and is_extreme and isinstance(values[0], Tracer):
            return values[0] if np.array_equal(values[0].example, result.example) else result
        elif step.kind == "corner" and not np.any(getattr(values[1], "example", values[1])):
            return values[0]
        elif step.kind == "where":
            return self._only_branch(result, *values)
        elif step.kind == "multiply" and _spares_zero_times_infinity(*step.args):
            factor = self._operands[step.args[1]][1]
            return values[0] * factor if np.isfinite(factor.example).all() else result
        return result

    def _only_branch(self, result: Tracer, test: Value, yes: Value, no: Value) -> Value:
        is_guard = result.symbol.args[0] in self._tests_for_extremes
        if yes is not no and not (is_guard and test.example.all() == test.example.any()):
            return result
        branch = yes if yes is no or test.example.all() else no
        if not isinstance(branch, Tracer):
            return np.full(result.shape, branch, result.dtype)
        return np.broadcast_to(branch.astype(result.dtype), result.shape)

    def _note_variable(self, var: Var) -> None:
        """Of the steps behind one assignment, each replaces the one before, so the last stays."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not Tracing.run.__code__:
            is_an_ops = frame.f_globals.get("__package__") == "tinygrad_mlp.ops"
            is_telling = is_an_ops or not is_library_file(frame.f_code.co_filename)
            if is_telling and (name := assignments(frame.f_code).get(frame.f_lasti)):
                self._assigned[id(frame), frame.f_lasti] = var, name
            frame = frame.f_back


def _spares_zero_times_infinity(weight: Value, factor: Value) -> bool:
    """Whether these are the factors of `weight * np.where(weight != 0, x, 0)`."""
    if not isinstance(factor, Var) or factor.kind != "where":
        return False
    test, x, _ = factor.args
    is_traced = all(isinstance(arg, Var) and arg.constant is None for arg in (test, x))
    return is_traced and test.kind == "not_equal" and test.args == (weight, 0)

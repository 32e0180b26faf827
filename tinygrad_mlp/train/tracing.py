"""Trace a training step without leaving a mark on the model, and refuse one that is not pure."""

import copy
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.trace import ShapeTracing, TraceError, Tracer, Tracing
from tinygrad_mlp.engine.core import Tensor, wrap
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.train.step import Step


def trace_step(step: Step, batch: Sequence[Array]) -> Program:
    """The program from (*step.tensors, *batch) to (*step.tensors, loss)."""
    if step.watch.is_pure:
        return _trace(_double_of(step), ShapeTracing(), batch)
    before = [(scope, scope.copy()) for scope in step.watch.scopes]
    try:
        return _trace_twice(step, batch)
    except TraceError as error:
        error.args = (f'{error} Or run the code as it is, with backend="eager".',)
        raise
    finally:
        for scope, saved in before:
            _remove_tracers(scope, saved)
        step.look_again()


def _double_of(step: Step) -> Step:
    """The same step on other Tensors, so that other threads can go on using the model."""
    memo: dict[int, Any] = {id(kept): kept for kept in (step.watch, step.optimizer.schedule)}
    for tensor in step.tensors:
        memo[id(tensor)] = double = wrap(tensor.value)
        double.requires_grad = tensor.requires_grad
    return copy.deepcopy(step, memo)


def _trace(step: Step, tracing: Tracing, batch: Sequence[Array]) -> Program:
    def traced(*tracers: Value) -> list[Value]:
        for tensor, tracer in zip(step.tensors, tracers, strict=False):
            tensor.hold(tracer)
        loss = step(*tracers[len(step.tensors) :])
        return [*(tensor.value for tensor in step.tensors), loss]

    with step.restoring_tensors():
        return tracing.run(traced, [*(tensor.value for tensor in step.tensors), *batch])


def _trace_twice(step: Step, batch: Sequence[Array]) -> Program:
    first, second = _SitedTracing(), _SitedTracing()
    program = _trace(step, first, batch)
    step.look_again()
    again = _trace(step, second, batch)
    if program.structure() != again.structure():
        _refuse_unequal(program, again, first.sites | second.sites)
    if (change := step.watch.changed_number()) is not None:
        raise TraceError(
            f"Each run of this step changes a variable (from {change[0]!r} to {change[1]!r}), and "
            "compiling would freeze it. Keep such a counter outside the model and the loss."
        )
    return program


class _SitedTracing(Tracing):
    """Also notes the user's line for each step."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[Var, Site] = {}

    def note(self, *args: Any) -> Value:
        result = super().note(*args)
        self.sites[self.steps[-1]] = Site.here()
        return result


def _refuse_unequal(first: Program, second: Program, sites: dict[Var, Site]) -> NoReturn:
    summaries = [zip(p.steps, p.structure()[1], strict=True) for p in (first, second)]
    pairs = zip_longest(*summaries, fillvalue=(None, None))
    step = next((a or b for (a, one), (b, other) in pairs if one != other), None)
    site = Site.here() if step is None else sites[step]
    raise TraceError(
        f"Two traces of this step differ, first at {site}:\n    {site.text}\n"
        "It uses something that changes by itself, such as a random draw or a counter, and "
        "compiling would freeze that. Use tg.Dropout for random masks."
    )


def _remove_tracers(scope: Any, saved: Any) -> None:
    """Undo assignments such as `self.hidden = h`, which have stored values that never were."""
    is_dict = isinstance(scope, dict)
    for key in list(scope) if is_dict else reversed(range(len(scope))):
        existed = key in saved if is_dict else key < len(saved)
        if not (existed and scope[key] is saved[key]) and any(map(_is_traced, leaves(scope[key]))):
            if existed:
                scope[key] = saved[key]
            else:
                del scope[key]


def _is_traced(value: Any) -> bool:
    return isinstance(value.value if isinstance(value, Tensor) else value, Tracer)

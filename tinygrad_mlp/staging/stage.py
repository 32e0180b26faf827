"""Turn one call of a function into a program that stands for all calls like it, or say why not."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.executable import collector_paused
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.trace import TraceError, Tracer
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.mode import predicting, recording
from tinygrad_mlp.engine.objects import entries, parts, reachable
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.guard import Guard
from tinygrad_mlp.guard.purity import is_constant
from tinygrad_mlp.guard.watch import Change
from tinygrad_mlp.staging.calls import Trace, is_array, trace_call

_TRACES_KEPT = 64
_BYTES_KEPT = 1 << 18  # of constant arrays, in a trace that is kept


class Staged(NamedTuple):
    guard: Guard
    traces: list[Trace]


_traces: dict[Hashable, Trace] = {}  # the most recently used last


def stage(
    fn: Callable[..., Any],
    calls: Sequence[tuple[Any, ...]],
    numbers: tuple[type, ...] = (),
    effects_may_stop: bool = False,
) -> Staged:
    """Trace `fn(*args)` for each of `calls`, or raise TraceError. No Tensor changes.

    Arrays among the arguments may vary from now on, and so may Python `numbers` of those types.
    Side effects may stop only for a back end that the user has named.
    """
    try:
        with collector_paused():
            return _stage(fn, calls, numbers, effects_may_stop)
    except TraceError as error:
        if effects_may_stop:
            error.args = (f'{error} Or run the code as it is, with backend="eager".',)
        raise


def _stage(
    fn: Callable[..., Any], calls: Sequence[Tree], numbers: tuple[type, ...], effects_may_stop: bool
) -> Staged:
    is_input = [[is_array(x) or type(x) in numbers for x in leaves(args)] for args in calls]
    fixed = [x for x, varies in zip(leaves(calls[0]), is_input[0], strict=True) if not varies]
    fixed += _named_tuples(calls[0])

    def guarded() -> Guard:
        guard = Guard(fn, *fixed)
        if obstacle := guard.obstacle or (None if effects_may_stop else guard.effect):
            raise TraceError(f"{obstacle}\nIf it is harmless, say so with tg.assume_pure.")
        return guard

    def traced(guard: Guard, order: Iterable[int]) -> Iterator[Trace]:
        return (trace_call(fn, calls[k], is_input[k], guard.tensors) for k in order)

    guard = guarded()
    if guard.names.tests_types and any(type(x) in numbers for x in leaves(calls[0])):
        raise TraceError("A tracer would not pass for a number in this code's tests of types.")
    mode = guard.key, numbers, recording.get(), predicting.get()
    keys = [(mode, repr(map_leaves(_layout, args))) for args in calls]
    known = [_traces.pop(key, None) for key in keys]
    traces = [trace for trace in known if trace and trace.suits(guard.tensors)]
    if len(traces) < len(calls):
        traces, changes = _watching(guard, traced(guard, range(len(calls))))
        if changes:
            return _despite(changes, Staged(guard, traces), guarded, traced, effects_may_stop)
    _refuse_shared_memory(guard, traces[0].program)
    for key, trace in zip(keys, traces, strict=True):
        if guard.watch.bytes <= _BYTES_KEPT and _is_worth_keeping(trace.program):
            _traces[key] = trace
    for oldest in list(_traces)[:-_TRACES_KEPT]:
        _traces.pop(oldest, None)
    return Staged(guard, traces)


def _refuse_shared_memory(guard: Guard, program: Program) -> None:
    for tensor, old, new in zip(guard.tensors, program.inputs, program.outputs, strict=False):
        is_exposed = old is not new and tensor.writer is not None
        if is_exposed and any(np.may_share_memory(tensor.value, x) for x in guard.watch.arrays):
            raise TraceError(
                "The code changes a Tensor, and also reads an array that is that Tensor's .data. "
                "Read .data inside the function, or keep a copy."
            )


def _is_worth_keeping(program: Program) -> bool:
    """Not if it is large, nor if it calls the user's code, which may change behind our back."""
    constants = {var for step in program.steps for var in step.sources if var.constant is not None}
    is_small = sum(var.size * var.dtype.itemsize for var in constants) <= _BYTES_KEPT
    return is_small and not _calls_user(program)


def _calls_user(program: Program) -> bool:
    return any(step.kind == "foreign" for step in program.steps)


def _named_tuples(tree: Tree) -> list[type]:
    """Their classes, which may have methods. No other container could be rebuilt around tracers."""
    if not isinstance(tree, list | tuple | dict):
        return []
    is_plain = type(tree) in (list, tuple, dict, OrderedDict)
    if not (is_plain or hasattr(tree, "_make")):
        raise TraceError(f"Cannot trace a {type(tree).__name__}. Pass a list, a tuple or a dict.")
    inner = [cls for _, branch in entries(tree) for cls in _named_tuples(branch)]
    return inner if is_plain else [type(tree), *inner]


def _layout(leaf: Any) -> Any:
    return (type(leaf), leaf.shape, leaf.dtype) if is_array(leaf) else type(leaf)


def _watching(guard: Guard, run: Iterator[Trace]) -> tuple[list[Trace], list[Change]]:
    """The traces, and what has changed meanwhile. Code that is vouched for may change things."""

    def changes() -> list[Change]:
        found = guard.watch.changes()
        return [c if guard.names.could_make(c) else c._replace(undo=lambda: None) for c in found]

    traces, found = [], []
    with guard.watch.undoable() if guard.names.mutates else nullcontext():
        try:
            for trace in run:
                traces.append(trace)
                found += changes()  # now, since the next call may change it back
        except BaseException:
            _undo(changes())
            raise
    if found and all(change.lead.is_vouched for change in found):
        _undo([change for change in found if _holds_tracer(change)])
        guard.watch.forget_changed()
        return traces, []
    return traces, found


def _holds_tracer(change: Change) -> bool:
    inside = reachable(change.new, lambda x: () if isinstance(x, Tensor | Tracer) else parts(x))
    return any(isinstance(value_of(thing), Tracer) for _, thing in inside)


def _despite(
    changes: list[Change],
    first: Staged,
    guarded: Callable[[], Guard],
    traced: Callable[[Guard, Iterable[int]], Iterator[Trace]],
    effects_may_stop: bool,
) -> Staged:
    """The run changed something. A second run shows whether that matters."""
    try:
        guard = guarded()
        tensors, guard.tensors = guard.tensors, first.guard.tensors
        count = len(first.traces)
        order = range(-1 if count > 1 else 0, count)  # so that one call follows another than before
        traces, later = _watching(guard, traced(guard, order))
        pairs = zip([first.traces[k] for k in order], traces, strict=True)
        # A user's op sees real values. What it saves is the same twice only for the same example.
        is_alike = not _calls_user(traces[0].program) and all(
            (a.program.structure(), a.result) == (b.program.structure(), b.result) for a, b in pairs
        )
        has_same_tensors = [*map(id, tensors)] == [*map(id, guard.tensors)]
        if is_alike and has_same_tensors and not later and not any(map(_holds_tracer, changes)):
            return Staged(guard, traces[-count:])  # it only filled a cache, or set a flag
        lasting = guard.watch.changes() if later else []
        _undo(later)
    except TraceError:
        is_alike, lasting = False, []
    except BaseException:
        _undo(changes)
        raise
    _undo(changes)
    counters = [c for c in lasting if is_constant(c.old) and is_constant(c.new)]
    if effects_may_stop and is_alike and not counters:
        return Staged(guarded(), first.traces)
    lead = (counters or changes)[0].lead
    raise TraceError(
        f"Each run changes `{lead.name}`, and compiled code would not. See {lead.site}:\n"
        f"    {lead.site.text}\n"
        "Return the value, or keep it in a tg.Buffer; if it does not matter, use tg.assume_pure."
    )


def _undo(changes: list[Change]) -> None:
    for change in reversed(changes):
        change.undo()

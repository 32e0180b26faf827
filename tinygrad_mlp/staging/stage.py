"""Turn one call of a function into a program that stands for all calls like it, or say why not."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.executable import collector_paused
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.trace import TraceError, Tracer, refuse
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Tensor, serials, wrap
from tinygrad_mlp.engine.dispatch import Detached, NotRecordableError, Value
from tinygrad_mlp.engine.mode import in_step, predicting, recording, setting
from tinygrad_mlp.engine.objects import entries, parts, reachable
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, map_leaves, rebuild
from tinygrad_mlp.guard import Guard
from tinygrad_mlp.guard.purity import is_constant
from tinygrad_mlp.guard.watch import Change
from tinygrad_mlp.staging.numbers import Number, NumberTracing
from tinygrad_mlp.staging.shadows import ShadowLeaf, shadowed

_TRACES_KEPT = 64
_BYTES_KEPT = 1 << 18  # of constant arrays, in a trace that is kept


@dataclass(eq=False)
class Trace:
    """A program, and how it is wired to a call. It mentions no Tensor, so equal models share it.

    Its inputs are the Tensors' values, the arguments at `arguments`, and gradients. Its outputs are
    the Tensors' values, the arrays of the result, the arguments that it changes, and gradients.
    """

    program: Program = field(init=False)
    arguments: list[int] = field(default_factory=list)  # positions among the arguments' leaves
    result: Tree = None  # with `array` or `number` in place of each output
    changes: list[tuple[int, bool]] = field(default_factory=list)  # which argument; if in place
    had_grad: dict[int, bool] = field(default_factory=dict)  # by the Tensor's position
    gets_grad: dict[int, bool] = field(default_factory=dict)
    passes_graph: bool = False  # from weights among the arguments, for the caller's `backward`
    drops_graph: bool = False  # from other weights
    builds: dict[Hashable, Any] = field(default_factory=dict)  # what it has been compiled to

    def suits(self, tensors: Sequence[Tensor]) -> bool:
        pairs = self.had_grad.items()
        return not pairs or all((tensors[k].origin.grad is not None) == had for k, had in pairs)


class Staged(NamedTuple):
    guard: Guard
    traces: list[Trace]


def array(output: Any) -> Any:
    """A result as the caller gets it."""
    return output.copy() if output.ndim else output[()]


def number(output: Any) -> Any:
    return output.item()


def is_array(leaf: Any) -> bool:
    """Whether an argument is just values. A weight or a Buffer is known by identity."""
    if type(leaf) is Tensor:
        return not leaf.origin.requires_grad
    return type(leaf) in (np.ndarray, np.memmap, Detached) or isinstance(leaf, np.generic)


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
        return (_trace(fn, calls[k], is_input[k], guard.tensors) for k in order)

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


class _CallTracing(NumberTracing):
    def __init__(self) -> None:
        super().__init__()
        self._began = next(serials)

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        source = node.inputs[position]
        if source.serial < self._began and not isinstance(source, ShadowLeaf):
            kind = "a hidden weight" if isinstance(source, Leaf) else "a graph recorded earlier"
            refuse(f"a gradient that flows into {kind}", "Compute from the model's own weights")
        return super().backward(node, position, grad)


def _trace(
    fn: Callable[..., Any], args: tuple[Any, ...], is_input: list[bool], tensors: list[Tensor]
) -> Trace:
    tracing, trace = _CallTracing(), Trace()
    trace.arguments = [k for k, varies in enumerate(is_input) if varies]

    def call() -> list[Value]:
        with shadowed(tensors, tracing.input) as shadows, setting(in_step, True):
            origins = [(t.origin, t.origin.requires_grad) for t in shadows]
            given = leaves(args)
            for k in trace.arguments:
                given[k] = _stand_in(given[k], tracing)
            symbols = [value_of(given[k]).symbol for k in trace.arguments]
            passed = rebuild(args, given)
            result = fn(*passed)
            outputs = [*(t.value for t in shadows), *_result(trace, result)]
            needs_grad = [
                any(isinstance(x, Tensor) and x.requires_grad for x in xs)
                for xs in (given, leaves(result))
            ]
            outputs += _changed_arguments(trace, args, passed, given, symbols)
        if [(t.origin, t.origin.requires_grad) for t in shadows] != origins:
            refuse("freezing or replacing a weight", "Do that between calls")
        outputs += _gradients(trace, tracing, shadows)
        if needs_grad[1] and not trace.gets_grad:
            trace.passes_graph, trace.drops_graph = needs_grad[0], not needs_grad[0]
        return outputs

    try:
        trace.program = tracing.run(call, [])
    except NotRecordableError as error:
        site = Site.of(error)
        raise TraceError(f"Cannot trace {site}:\n    {site.text}\n{error}") from error
    return trace


def _stand_in(argument: Any, tracing: NumberTracing) -> Any:
    if isinstance(argument, Tensor):
        return wrap(tracing.input(argument.value))
    if not is_array(argument):
        return tracing.number(argument)
    tracer = tracing.input(np.asarray(argument))
    is_cell = isinstance(argument, np.ndarray) and not argument.shape
    return _Cell(tracing, tracer.symbol, tracer.example) if is_cell else tracer


class _Cell(Tracer):
    """A 0-d array. Unlike the scalars that other 0-d tracers stand for, `+=` would change it."""

    __slots__ = ()

    def overwritten(self, new: Value) -> Value:
        refuse("a change to a 0-d array in place", "Write `t = t + 1`, and return it")


def _result(trace: Trace, result: Tree) -> list[Value]:
    outputs = []

    def placeholder(leaf: Any) -> Any:
        if isinstance(value := value_of(leaf), Tracer | np.ndarray | np.generic):
            outputs.append(value)
            return number if type(value) is Number else array
        if isinstance(leaf, str) and "<traced" in leaf:
            refuse("turning a value into text", "Return the value")
        if not is_constant(leaf):
            raise TraceError(
                f"Compiled code cannot return a {type(leaf).__name__}. Return arrays and numbers, "
                "in lists, tuples and dicts."
            )
        return leaf

    trace.result = map_leaves(placeholder, result)
    return outputs


def _changed_arguments(
    trace: Trace, args: Tree, passed: Tree, given: list[Any], symbols: list[Any]
) -> list[Value]:
    """What `params[k] -= step` or `params[k] = new` has done to the caller's containers."""
    outputs = []
    paths, now = zip(*leaves_with_paths(passed), strict=True) if leaves(passed) else ((), ())
    is_alike = list(paths) == [path for path, _ in leaves_with_paths(args)]
    for k, symbol in zip(trace.arguments, symbols, strict=True):
        if value_of(given[k]).symbol is not symbol:
            trace.changes.append((k, True))
            outputs.append(given[k])
    for k, (old, new) in enumerate(zip(given, now, strict=False)):
        if new is not old and (is_alike := is_alike and type(new) is Tracer):
            trace.changes.append((k, False))
            outputs.append(new)
    if not is_alike:
        refuse("a change to a list or dict that was passed in", "Return a new one")
    return outputs


def _gradients(trace: Trace, tracing: NumberTracing, shadows: list[Tensor]) -> list[Value]:
    touched = {k: t.origin for k, t in enumerate(shadows) if t.is_leaf and t.origin.is_touched}
    trace.had_grad = {k: leaf.had_grad for k, leaf in touched.items() if leaf.had_grad is not None}
    trace.gets_grad = {k: leaf.grad is not None for k, leaf in touched.items()}
    # They became inputs in the order in which they were read.
    incoming = [leaf.incoming.symbol for leaf in touched.values() if leaf.had_grad]
    tracing.inputs[len(tracing.inputs) - len(incoming) :] = incoming
    return [leaf.grad for leaf in touched.values() if leaf.grad is not None]

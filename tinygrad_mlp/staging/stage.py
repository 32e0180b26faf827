"""Turn one call of a function into a program that stands for all calls like it, or say why not."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.executable import collector_paused
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.trace import TraceError, Tracer, refuse
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Tensor, serials, wrap
from tinygrad_mlp.engine.dispatch import NotRecordableError, Value
from tinygrad_mlp.engine.mode import in_step, predicting, recording, setting
from tinygrad_mlp.engine.objects import entries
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
    return type(leaf) in (np.ndarray, np.memmap) or isinstance(leaf, np.generic)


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

    def traced(guard: Guard) -> list[Trace]:
        return [_trace(fn, *call, guard.tensors) for call in zip(calls, is_input, strict=True)]

    guard = guarded()
    mode = guard.key, numbers, recording.get(), predicting.get()
    keys = [(mode, repr(map_leaves(_layout, args))) for args in calls]
    known = [_traces.pop(key, None) for key in keys]
    traces = [trace for trace in known if trace and trace.suits(guard.tensors)]
    if len(traces) < len(calls):
        traces, changes = _watching(guard, traced)
        if changes:
            return _despite(changes, Staged(guard, traces), guarded, traced, effects_may_stop)
    for key, trace in zip(keys, traces, strict=True):
        if guard.watch.bytes <= _BYTES_KEPT and _is_worth_keeping(trace.program):
            _traces[key] = trace
    for oldest in list(_traces)[:-_TRACES_KEPT]:
        _traces.pop(oldest, None)
    return Staged(guard, traces)


def _is_worth_keeping(program: Program) -> bool:
    """Not if it is large, nor if it calls the user's code, which may change behind our back."""
    constants = {var for step in program.steps for var in step.sources if var.constant is not None}
    is_small = sum(var.size * var.dtype.itemsize for var in constants) <= _BYTES_KEPT
    return is_small and not any(step.kind == "foreign" for step in program.steps)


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


def _watching(
    guard: Guard, run: Callable[[Guard], list[Trace]]
) -> tuple[list[Trace], list[Change]]:
    try:
        with guard.watch.undoable():
            return run(guard), guard.watch.changes(forget_vouched=True)
    except BaseException:
        _undo(guard.watch.changes())
        raise


def _despite(
    changes: list[Change],
    first: Staged,
    guarded: Callable[[], Guard],
    traced: Callable[[Guard], list[Trace]],
    effects_may_stop: bool,
) -> Staged:
    """The run changed something. A second run shows whether that matters."""
    try:
        guard = guarded()
        tensors, guard.tensors = guard.tensors, first.guard.tensors
        traces, later = _watching(guard, traced)
        pairs = zip(first.traces, traces, strict=True)
        is_alike = all(a.program.structure() == b.program.structure() for a, b in pairs)
        has_same_tensors = [*map(id, tensors)] == [*map(id, guard.tensors)]
        if is_alike and has_same_tensors and not later:  # it only filled a cache, or set a flag
            return Staged(guard, traces)
        _undo(later)
    except TraceError:
        is_alike, later = False, []
    except BaseException:
        _undo(changes)
        raise
    _undo(changes)
    counters = [change for change in later if is_constant(change.old) and is_constant(change.new)]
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
        trace.passes_graph = all(needs_grad) and not trace.gets_grad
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
    return tracing.input(np.asarray(argument)) if is_array(argument) else tracing.number(argument)


def _result(trace: Trace, result: Tree) -> list[Value]:
    outputs = []

    def placeholder(leaf: Any) -> Any:
        if isinstance(value := value_of(leaf), Tracer | np.ndarray | np.generic):
            outputs.append(value)
            return number if type(value) is Number else array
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

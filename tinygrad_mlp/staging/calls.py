"""Trace one call, and note how the program is wired to its arguments, result and gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.trace import TraceError, Tracer, refuse
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Tensor, serials, wrap
from tinygrad_mlp.engine.dispatch import Detached, NotRecordableError, Value
from tinygrad_mlp.engine.mode import in_step, setting
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, map_leaves, rebuild
from tinygrad_mlp.guard.purity import is_constant
from tinygrad_mlp.staging.numbers import Number, NumberTracing
from tinygrad_mlp.staging.shadows import ShadowLeaf, shadowed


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


def trace_call(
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

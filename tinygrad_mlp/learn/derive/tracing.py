"""Trace a function and its gradient, noting what a reader needs: names, lines and branches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.printer.names import identifier
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.trace import Tracer, Tracing
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Node, Op
from tinygrad_mlp.engine.dispatch import Settings, Value
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.engine.sites import LIBRARY, Site, is_library_file
from tinygrad_mlp.engine.transforms import value_and_grad
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.learn.derive.arguments import Arguments
from tinygrad_mlp.learn.variables import is_chosen, named_within
from tinygrad_mlp.ops.define import OPS
from tinygrad_mlp.ops.views import is_stale

_WELL_NAMED = (LIBRARY + "ops", LIBRARY + "nn")  # whose variables make good names


@dataclass
class Notes:
    """What is known about the Vars of a program, beyond what they compute."""

    names: dict[Var, str] = field(default_factory=dict)  # the user's variables
    hints: dict[Var, str] = field(default_factory=dict)  # the library's, for want of better
    branches: set[Var] = field(default_factory=set)  # the checks that stand for an `if`
    gradients: list[tuple[Var, Var]] = field(default_factory=list)  # a gradient, and of what
    calls: dict[Var, tuple[str, Var]] = field(default_factory=dict)  # as ("softmax", logits)

    def after(self, replacement: Mapping[Var, Var]) -> Notes:
        """These notes, for a rewritten program. Where two Vars became one, the first counts."""

        def new(var: Var) -> Var:
            return replacement.get(var, var)

        def moved(notes: dict[Var, Any]) -> dict[Var, Any]:
            return {new(var): note for var, note in reversed(notes.items())}

        return Notes(
            moved(self.names),
            moved(self.hints),
            set(map(new, self.branches)),
            [(new(gradient), new(var)) for gradient, var in self.gradients],
            moved({var: (name, new(arg)) for var, (name, arg) in self.calls.items()}),
        )


class _BranchingTracer(Tracer):
    """A tracer that lets an `if` go ahead, and leaves a check that it goes the same way."""

    __slots__ = ()
    tracing: AnnotatedTracing

    def __bool__(self) -> bool:  # type: ignore[override]
        return self.tracing.branch(self)


class AnnotatedTracing(Tracing):
    """One trace of `fn`: a program whose outputs are the value and then the gradients.

    Given a `leader`, it takes that trace's branches and spares itself the notes on names.
    """

    def __init__(
        self, fn: Callable[..., Any], arguments: Arguments, leader: AnnotatedTracing | None = None
    ) -> None:
        super().__init__()
        self.notes = Notes()
        self.decisions: list[bool] = []
        self.outside: dict[str, Any] = {}  # the globals and captured variables that `fn` read
        self.arrays: list[tuple[str, Any]] = []  # the untraced arrays that it could see, by name
        self._leader = leader
        self._frames: dict[FrameType, None] = {}
        self._in_forward = True
        self._rule_site: Site | None = None

        def both_passes(*tracers: Tracer) -> list[Value]:
            args = arguments.holding(tracers)
            with no_grad():  # weights that `fn` captures are constants here
                results = value_and_grad(self._forward_pass, arguments.argnums)(*args)
            return leaves(results)

        self._fn = fn
        self.program: Program = self.run(both_passes, arguments.arrays)

    def _forward_pass(self, *args: Any) -> Any:
        result = self._fn(*args)
        self._in_forward = False
        for frame in self._frames:  # a finished frame still holds its last assignments
            self._read_names(frame)
            if not is_library_file(frame.f_code.co_filename):
                self._read_surroundings(frame)
        self._frames.clear()
        return result

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if op is OPS["mean"] and isinstance(values[0], Tracer):  # NumPy has a word for it
            return self.note(op, values, settings)
        out = super().forward(op, values, settings)
        if len(values) == 1 and isinstance(out, Tracer) and isinstance(values[0], Tracer):
            is_composite = out.symbol.op is not op and out is not values[0]
            if is_composite and self._in_forward:
                self.notes.hints[out.symbol] = identifier(op.name)
            elif is_composite:
                self.notes.calls[out.symbol] = (op.name, values[0].symbol)
        return out

    def note(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        out = super().note(op, values, settings)
        if self._leader is None:
            self.steps[-1].site = self._rule_site or Site.here()
            for frame in reversed(list(self._running_frames())):
                self._frames[frame] = None
                self._read_names(frame)
        return out

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        if not self._in_forward:
            self._rule_site = node.site
            # Constants are traced too, so that `1 / n` and `w.T` stay formulas.
            grad = self._traced(grad)
            if node.op.is_built_in and isinstance(node.op.forward, np.ufunc):
                values = [self._traced(v) if isinstance(v, np.ndarray) else v for v in node.values]
                node = replace(node, values=values)
            if isinstance(node.out, Tracer):
                self.notes.gradients.append((grad.symbol, node.out.symbol))
        return super().backward(node, position, grad)

    def branch(self, condition: Tracer) -> bool:
        """Decide an `if`, and note a check that later values decide it alike."""
        earlier = self._leader.decisions[len(self.decisions) :] if self._leader else []
        taken = earlier[0] if earlier else bool(condition.example)
        self.decisions.append(taken)
        OPS["assertion"](condition if taken else np.logical_not(condition))
        self.notes.branches.add(self.steps[-1])
        return taken

    def tracer(self, symbol: Var, example: Value) -> Tracer:
        return _BranchingTracer(self, symbol, example)

    def _traced(self, value: Value) -> Tracer:
        return value if isinstance(value, Tracer) else self.tracer(Var.of(value), np.array(value))

    def _running_frames(self) -> Iterator[FrameType]:
        """The calls in progress within the traced function, innermost first."""
        frames: list[FrameType] = []
        frame = inspect.currentframe()
        while frame and self._in_forward:
            if frame.f_code is self._forward_pass.__code__:
                yield from frames
                return
            file = frame.f_code.co_filename
            if not is_library_file(file) or file.startswith(_WELL_NAMED):
                frames.append(frame)
            frame = frame.f_back

    def _read_names(self, frame: FrameType) -> None:
        code = frame.f_code
        for name, value in frame.f_locals.items():
            if is_stale(value) or not is_chosen(name):  # a look would make it run ops
                continue
            if not isinstance(tracer := value_of(value), Tracer):
                continue
            if not is_library_file(code.co_filename):
                self.notes.names.setdefault(tracer.symbol, name)
            elif name not in code.co_varnames[: code.co_argcount]:
                self.notes.hints[tracer.symbol] = name
            elif len(name) > len("grad"):  # `logits` says something; `x` and `out` do not
                self.notes.hints.setdefault(tracer.symbol, name)

    def _read_surroundings(self, frame: FrameType) -> None:
        code = frame.f_code
        outside = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
        if code is getattr(self._fn, "__code__", None):
            outside |= {k: v for k, v in frame.f_locals.items() if k in code.co_freevars}
        self.outside |= outside
        seen = ((name, value_of(x)) for name, x in named_within({**outside, **frame.f_locals}))
        self.arrays += [(name, x) for name, x in seen if isinstance(x, np.ndarray)]

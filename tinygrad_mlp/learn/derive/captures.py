"""Notice when something that a derived function takes from outside has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.guard import Guard
from tinygrad_mlp.learn.derive.arguments import Arguments
from tinygrad_mlp.learn.derive.tracing import AnnotatedTracing

_MOST_NAMES = 4


class Captures:
    """What `fn` could reach when it gave `trace`."""

    def __init__(
        self, fn: Callable[..., Any], arguments: Arguments, trace: AnnotatedTracing
    ) -> None:
        self._fn, self._arguments, self._trace = fn, arguments, trace
        self._look()

    def have_moved(self) -> bool:
        """Whether anything may differ, though not for the example. If it does for that, raise."""
        if not (self._guard.changed() or self._is_opaque):
            return False
        if not self._traces_alike():
            names = sorted({change.lead.name for change in self._guard.watch.changes()})
            listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
            raise ValueError(
                "The function has changed since this code was derived: the code holds old values "
                f"(look at {listed or 'what it reads from outside'}). Call derive again, or make "
                "what changes an argument of the function."
            )
        self._look()
        return True

    def _look(self) -> None:
        self._is_opaque = Guard(self._fn).obstacle is not None  # then only a new trace can tell
        self._guard = Guard(self._fn, is_vouched=True)
        self._guard.watch_values()

    def _traces_alike(self) -> bool:
        try:
            program = AnnotatedTracing(self._fn, self._arguments, self._trace).program
        except Exception:  # whatever it raises, it did not before
            return False
        return program.structure() == self._trace.program.structure()

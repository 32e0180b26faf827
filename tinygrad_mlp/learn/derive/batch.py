"""The batch axis of a function, and the sizes at which one program is known to serve."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

from tinygrad_mlp.compiler.printer.generalize import Generalization, arithmetic
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.learn.derive.arguments import Arguments
from tinygrad_mlp.learn.derive.tracing import AnnotatedTracing

_LARGE = 128  # rows; tried at once, whereas larger batches wait until they are met


class Batch:
    """One program for `n` rows in the arrays `members`. It is known to be right at `checked`."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, members: list[int]) -> None:
        self._fn, self._arguments, self.members = fn, arguments, members
        # A single row is a poor example: it broadcasts, so its backward pass leaves out sums.
        self.rows = len(arguments.arrays[members[0]])
        start = max(self.rows, 2)
        self.trace = AnnotatedTracing(fn, arguments.resized(members, start))
        self._traces = {start: self.trace.program}
        self._traces |= {size: self._trace(size) for size in (start + 1, start + 2)}
        self.general = Generalization(self._traces)
        self.checked = set(self._traces)
        # The source refuses what lies beyond a size that is known to differ.
        self.least = self._last_to_fit(range(start, 1, -1))
        large = range(start + 2, max(start + 2, _LARGE) + 1)
        self.most = None if self.fits(large[-1]) else self._last_to_fit(large)

    def fits(self, size: int) -> bool:
        """Whether the function, traced with `size` rows, is this program."""
        if size not in self.checked:
            with suppress(Exception):  # whatever the function raises, it does not take this size
                wider = Generalization({**self._traces, size: self._trace(size)})
                if wider.program.structure() == self.general.program.structure():
                    self.checked.add(size)
        return size in self.checked

    def with_one_row(self) -> Batch | None:
        """If one row has the same arithmetic. Its shapes differ, so the caller must run it too."""
        with suppress(Exception):
            traces = {**self._traces, 1: self._trace(1)}
            Generalization({size: arithmetic(program) for size, program in traces.items()})
            wider = copy(self)
            wider.least, wider.checked = 1, self.checked | {1}
            return wider
        return None

    def _trace(self, size: int) -> Program:
        arguments = self._arguments.resized(self.members, size)
        return AnnotatedTracing(self._fn, arguments, self.trace).program

    def _last_to_fit(self, sizes: range) -> int:
        if self.fits(sizes[-1]):
            return sizes[-1]
        return sizes[bisect(sizes, False, key=lambda size: not self.fits(size)) - 1]


def find_batch(fn: Callable[..., Any], arguments: Arguments) -> Batch | None:
    """The first set of arrays whose rows can grow while the function stays one program."""
    for members in arguments.possible_batches():
        with suppress(Exception):
            return Batch(fn, arguments, members)
    return None

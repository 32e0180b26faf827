"""Find the batch axis of a function, and the sizes for which one program serves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.learn.annotate import AnnotatedTracing
from tinygrad_mlp.learn.arguments import Arguments
from tinygrad_mlp.learn.sizes import Generalization

_USUAL_SIZES = (2, 3, 4, 7, 16, 61, 256, 1024, 4099)
_MOST_ELEMENTS = 20_000_000  # in all the arrays of one trial trace
_MOST_GUESSES = 8


@dataclass
class Batch:
    """A program that is right when the arrays in `members` have `least` to `most` rows."""

    members: frozenset[int]
    least: int
    most: int | None
    general: Generalization
    leader: AnnotatedTracing  # the trace whose notes describe the program


def find_batch(
    fn: Callable[..., Any], arguments: Arguments, given: AnnotatedTracing
) -> Batch | None:
    """The first guess at the batch for which the function gives one program at many sizes."""
    for members in arguments.possible_batches()[:_MOST_GUESSES]:
        if batch := _Trials(fn, arguments, given, members).batch():
            return batch
    return None


class _Trials:
    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        given: AnnotatedTracing,
        members: frozenset[int],
    ) -> None:
        self.fn, self.arguments, self.given, self.members = fn, arguments, given, members
        self.traces: dict[int, Program] = {}

    def batch(self) -> Batch | None:
        # A single row is a poor example: it broadcasts, so its backward pass leaves out sums.
        rows = len(self.arguments.arrays[min(self.members)])
        start = max(rows, 2)
        try:
            leader = self.given if rows == start else self._trace(start, None)
            self.traces = {start: leader.program}
            self.traces |= {n: self._trace(n, leader).program for n in (start + 1, start + 2)}
            general = Generalization(self.traces)
        except Exception:  # whatever the function raises, it does not take these sizes
            return None

        # A function can treat a size specially only by some number that it knows.
        known = {value for _, value in leader.surroundings if type(value) is int}
        trials = {*_USUAL_SIZES, start - 1, *(n + step for n in known for step in (-1, 0, 1))}
        smaller = sorted((n for n in trials if 2 <= n < start), reverse=True)
        larger = sorted(n for n in trials if n > start + 2)
        larger = [n for n in larger if n not in _USUAL_SIZES or n in known or self._affordable(n)]
        least = min(self._confirmed(smaller, leader), default=start)
        most = max(self._confirmed(larger, leader), default=start + 2)
        if least == 2 and self._same_forward_for_one_row(leader):
            least = 1
        if rows < least:
            return None
        return Batch(
            self.members, least, most if larger and most < larger[-1] else None, general, leader
        )

    def _trace(self, size: int, leader: AnnotatedTracing | None) -> AnnotatedTracing:
        return AnnotatedTracing(self.fn, self.arguments.resized(self.members, size), leader)

    def _confirmed(self, sizes: Iterable[int], leader: AnnotatedTracing) -> Iterable[int]:
        return takewhile(lambda size: self._affordable(size) and self._fits(size, leader), sizes)

    def _fits(self, size: int, leader: AnnotatedTracing) -> bool:
        try:
            Generalization({**self.traces, size: self._trace(size, leader).program})
        except Exception:
            return False
        return True

    def _affordable(self, size: int) -> bool:
        start = min(self.traces)
        a, b, c = (sum(v.size for v in p.inputs + p.steps) for p in self.traces.values())
        extra = size - start  # extrapolate, allowing for arrays of n by n
        elements = a + extra * (b - a) + extra * (extra - 1) // 2 * (c - 2 * b + a)
        return elements <= max(_MOST_ELEMENTS, c)

    def _same_forward_for_one_row(self, leader: AnnotatedTracing) -> bool:
        """Shapes aside, for `squeeze` drops an axis of one. `derive` compares the numbers too."""

        def ops(program: Program) -> list[Any]:
            forward = Program(program.inputs, program.steps, program.outputs[:1]).pruned()
            return [step.op for step in forward.steps if step.kind != "reshape"]

        try:
            return ops(self._trace(1, leader).program) == ops(leader.program)
        except Exception:
            return False

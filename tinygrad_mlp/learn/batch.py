"""Find the batch axis of a function, and the sizes for which one program serves."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from types import FunctionType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.learn.annotate import AnnotatedTracing
from tinygrad_mlp.learn.arguments import Arguments
from tinygrad_mlp.learn.sizes import Generalization

_USUAL_SIZES = (2, 3, 4, 7, 16, 61, 256, 1024, 4099)
_MOST_ELEMENTS = 20_000_000  # in all the arrays of one trial trace
_NUMBER = (int, float, np.integer, np.floating)
_MOST_GUESSES = 8
_MOST_ROWS = 10**9  # a larger number is not about batches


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

        known = _sizes_near_known_numbers(leader)
        trials = sorted({*_USUAL_SIZES, start - 1, *known})
        smaller = [n for n in reversed(trials) if 2 <= n < start]
        larger = [n for n in trials if n > start + 2 and self._affordable(n)]
        least = min(self._confirmed(smaller, leader), default=start)
        if least == 2 and self._fits_one_row(leader):
            least = 1
        confirmed = self._confirmed(larger, leader)
        most = min((n - 1 for n in known if not self._affordable(n)), default=None)
        if confirmed != larger:
            most = max(confirmed, default=start + 2)
        return Batch(self.members, least, most, general, leader) if rows >= least else None

    def _trace(self, size: int, leader: AnnotatedTracing | None) -> AnnotatedTracing:
        return AnnotatedTracing(self.fn, self.arguments.resized(self.members, size), leader)

    def _confirmed(self, sizes: list[int], leader: AnnotatedTracing) -> list[int]:
        return list(takewhile(lambda size: self._fits(size, leader), sizes))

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
        return extra <= 2 or elements <= _MOST_ELEMENTS

    def _fits_one_row(self, leader: AnnotatedTracing) -> bool:
        """Whether the arithmetic is the same. `derive` then tries the shapes, by running it."""
        try:
            traces = {**self.traces, 1: self._trace(1, leader).program}
            Generalization({size: _arithmetic(program) for size, program in traces.items()})
        except Exception:
            return False
        return True


def _arithmetic(program: Program) -> Program:
    """The ops and their constants, without the steps that an axis of length one can change."""
    steps = [
        Var((), step.dtype, step.op, tuple(arg for arg in step.args if _is_constant(arg)))
        for step in program.steps
        if step.kind not in ("reshape", "broadcast_to", "sum")
    ]
    return Program([], steps, [])


def _is_constant(arg: Any) -> bool:
    return not isinstance(arg, Var) or arg.constant is not None


def _sizes_near_known_numbers(trace: AnnotatedTracing) -> set[int]:
    """A function can single out a batch size only by way of some number that it knows."""
    values = [value for _, value in trace.surroundings]
    values += [c for v in values if isinstance(v, FunctionType) for c in v.__code__.co_consts]
    numbers = [v for v in values if isinstance(v, _NUMBER) and 2 <= v < _MOST_ROWS]
    return {math.floor(number) + step for number in numbers for step in (-1, 0, 1)}

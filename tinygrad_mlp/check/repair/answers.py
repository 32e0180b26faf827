"""What a judge tells the search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array

WRONG, PROPORTIONAL, RIGHT = range(3)


@dataclass(frozen=True, eq=False)
class Answer:
    """Numbers that the user's code gave, and what they should be."""

    given: Any
    expected: Any
    tolerance: Any

    @cached_property
    def error(self) -> Array | None:
        if np.shape(self.given) != np.shape(self.expected):
            return None
        return np.ravel(np.subtract(self.given, self.expected, dtype=float))

    @cached_property
    def is_right(self) -> bool:
        return self.error is not None and bool((abs(self.error) <= np.ravel(self.tolerance)).all())

    @cached_property
    def grade(self) -> int:
        """To be right but for a factor is half the way, where two slips spoil the same answer."""
        if self.is_right or self.error is None:
            return RIGHT if self.is_right else WRONG
        true = np.ravel(self.expected)
        excess = self.error @ true / (true @ true)
        is_multiple = (
            abs(self.error - excess * true) < abs(1 + excess) * np.ravel(self.tolerance)
        ).all()
        return PROPORTIONAL if is_multiple and np.count_nonzero(true) > 2 else WRONG

    @cached_property
    def distance(self) -> float:
        """The length of the error, relative to that of the right answer."""
        if self.error is None or not np.isfinite(self.error).all():
            return 1e3
        return float(np.linalg.norm(self.error) / (np.linalg.norm(np.ravel(self.expected)) or 1))

    def is_same(self, other: Answer) -> bool:
        """Whether the numbers given are equal, up to what rounding can do to a true zero."""
        if np.shape(self.given) != np.shape(other.given):
            return False
        slack = np.ravel(self.tolerance) if self.is_right else 0
        a, b = (np.ravel(x.given).astype(float) for x in (self, other))
        return bool(np.isclose(a, b, rtol=0, atol=np.minimum(slack, 1e300), equal_nan=True).all())


# Runs the user's code afresh. None rejects an edit, such as one that alters the forward pass.
Judge: TypeAlias = Callable[[], Sequence[Answer] | None]

"""What is known of a true gradient, and whether a claimed one agrees with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.report import Row
from tinygrad_mlp.engine.dispatch import Array

EPSILON = float(np.finfo(np.float64).eps)


def largest(values: Any) -> float:
    """The greatest magnitude among `values`."""
    return float(np.abs(values).max(initial=0))


def precision_of(*arrays: Any) -> float:
    """The relative rounding error of the coarsest float type among `arrays`."""
    dtypes = {np.asarray(array).dtype for array in arrays}
    return max([EPSILON, *(float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f")])


def rounding_rtol(precision: float) -> float:
    """The relative error to put down to rounding, for arithmetic of this precision."""
    return max(1e-6, 1000 * precision)


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is an ndarray of floats."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"


def repeats(compute: Callable[[], list[Array]]) -> bool:
    """Whether `compute` gives the same arrays every time, up to rounding."""
    first = compute()
    slack = [16 * precision_of(array) * largest(array[np.isfinite(array)]) for array in first]
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=0, atol=atol, equal_nan=True)
        for _ in range(2)
        for a, b, atol in zip(first, compute(), slack, strict=True)
    )


@dataclass(frozen=True)
class Reference:
    """One parameter's true gradient: each element, or else its slope along a few `directions`."""

    shape: tuple[int, ...]
    values: Array  # flat
    atol: Array  # how far off each value may be; infinite where it could not be measured
    rtol: float  # the share of the largest value that a claim may be off by, besides
    directions: Array | None = None

    def view(self, array: Array) -> Array:
        """`array` seen as the true gradient was, so that it lines up with `values`."""
        seen = array.ravel() if self.directions is None else self.directions @ array.ravel()
        return np.where(np.isinf(self.atol), 0, seen)

    @property
    def tolerance(self) -> Array:
        """How far a claim may be from each value."""
        return self.rtol * largest(self.values) + self.atol

    def accepts(self, claim: Array) -> bool:
        """Whether `claim` is the true gradient, as far as anyone can tell."""
        if not self._is_comparable(claim):
            return False
        return bool(np.all(abs(self.view(claim) - self.values) <= self.tolerance))

    @property
    def is_negligible(self) -> bool:
        """Whether the gradient is so small that it would take a gross error to stand out."""
        return not np.any(abs(self.values) > 100 * self.atol)

    def error(self, claim: Array) -> float:
        """The distance to `claim`, relative to the longer of the two."""
        seen = self.view(claim)
        length = max(np.linalg.norm(seen), np.linalg.norm(self.values))
        return float(np.linalg.norm(seen - self.values) / length) if length else 0.0

    def row(self, name: str, claim: Array) -> Row:
        """The line of the report's table for `claim`."""
        if not self.accepts(claim):
            error = self.error(claim) if self._is_comparable(claim) else None
            return Row(name, self.shape, error, "WRONG")
        if self.is_negligible:
            return Row(name, self.shape, None, "too small to tell")
        return Row(name, self.shape, self.error(claim), "right")

    def contrast(self, name: str, claim: Array) -> str:
        """The plain facts about a wrong claim, for when nothing explains it."""
        if not self.values.any():
            return f"The true gradient of {name} is zero: here the result does not depend on it."
        seen = self.view(claim)
        facts = f"the relative error is {self.error(claim):.2g}"
        if lengths := np.linalg.norm(seen) * np.linalg.norm(self.values):
            facts += f" and the cosine with the true gradient is {seen @ self.values / lengths:.6g}"
        if self.directions is not None:
            return f"For {name}, judged along {len(seen)} random directions, {facts}."
        worst = np.argmax(abs(seen - self.values) - self.tolerance)
        place = [int(k) for k in np.unravel_index(worst, self.shape)]
        return (
            f"For {name}, {facts}. The worst element is {name}{place or ''}: "
            f"{seen[worst]:.6g}, where the true value is {self.values[worst]:.6g}."
        )

    def _is_comparable(self, claim: Array) -> bool:
        return claim.shape == self.shape and bool(np.isfinite(claim).all())

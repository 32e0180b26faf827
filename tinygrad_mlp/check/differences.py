"""Finite differences that choose their own step, and know how far to trust the result."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.check.reference import Reference
from tinygrad_mlp.engine.dispatch import Array

Point: TypeAlias = list[Array]  # a value for each parameter

CLEAR_OF_KINKS = 1e-3  # a nudge that leaves room for several steps

_SHRINK = 7.3  # not a round number, or steps could agree merely by being rounded alike
_SHORTEST_STEP = 1e-14
_DIRECTIONS = 6


class Slope(NamedTuple):
    """A measured derivative. It is `rough` if no step was short enough to see a smooth curve."""

    value: float
    doubt: float
    rough: bool


class Gauge:
    """Measures the slopes of a scalar `function` at `point`.

    `precision` is the function's relative rounding error, and `terms` is the size of the numbers
    that it adds up, if they are larger than its result.
    """

    def __init__(
        self, function: Callable[[Point], float], point: Point, precision: float, terms: float = 1
    ) -> None:
        self.function, self.point = function, point
        self.centre = function(point)
        size = max(abs(self.centre), terms)
        jitter = self._jitter()  # if it is more than even float32 could cause, it is not rounding
        self.noise = max(2 * precision * size, jitter if jitter < 1e-5 * size else 0)
        self.first_step = min((self.noise / size) ** 0.25, 0.02)
        self.met_kink = False

    def gradient(self, rtol: float, most_elements: int) -> list[Reference]:
        """Each array's gradient; beyond `most_elements` in all, only along a few directions."""
        rng = np.random.default_rng(0)
        is_small = sum(array.size for array in self.point) <= most_elements
        references = []
        for k, array in enumerate(self.point):
            if is_small or array.size <= 2 * _DIRECTIONS:
                directions, units = None, _scale(array).ravel()
                moves = np.diag(units)
            else:
                moves = np.stack([random_direction(array, rng).ravel() for _ in range(_DIRECTIONS)])
                directions, units = moves, np.ones(_DIRECTIONS)
            slopes = [self.slope({k: move.reshape(array.shape)}) for move in moves]
            values, doubt, rough = np.reshape(slopes, (-1, 3)).T
            self.met_kink |= bool(rough.any())
            references.append(
                Reference(array.shape, values / units, doubt / units, rtol, directions)
            )
        return references

    def slope(self, direction: dict[int, Array]) -> Slope:
        """The derivative along `direction`, which moves the arrays that it has an entry for.

        A long step is misled by curvature and a short one by rounding, so we shorten the step
        until two in a row agree. A central difference can agree with itself at a kink too, so
        we also watch the gap between the left and right slopes: on a smooth curve it shrinks
        with the step, and at a kink it stays.
        """
        best, best_doubt, kinked = 0.0, math.inf, False
        step = self.first_step
        last_central, last_gap = self._differences(direction, step)
        while (step := step / _SHRINK) > _SHORTEST_STEP:
            central, gap = self._differences(direction, step)
            rounding = self.noise / step
            if abs(last_gap) > 100 * rounding:
                kinked = abs(gap) > abs(last_gap) / 2
            elif kinked:
                break  # any shorter, and rounding would pass the kink off as a smooth curve
            discord = abs(central - last_central) + abs(gap - last_gap / _SHRINK)
            doubt = 4 * (discord + rounding)
            if discord <= 4 * rounding + 1e-7 * abs(central) < math.inf:
                return Slope(central, doubt, rough=False)
            is_refuted = abs(central - best) > best_doubt + 4 * rounding
            if doubt < best_doubt or (is_refuted and doubt < math.inf):
                best, best_doubt = central, doubt
            if rounding * _SHRINK > best_doubt:
                break
            last_central, last_gap = central, gap
        return Slope(best, best_doubt, rough=kinked or best_doubt == math.inf)

    def _jitter(self) -> float:
        """The rounding error that the function really has: it may cancel, or use float32 inside.

        Over tiny steps, differences of differences wear a smooth curve away and leave the rounding.
        """
        direction = dict(enumerate(nudges(self.point, 1, at_zero=0)))
        values = [self._moved(direction, k * 3e-7) for k in range(1, 12)]
        return float(np.median(abs(np.diff(values, 4))))

    def _differences(self, direction: dict[int, Array], step: float) -> tuple[float, float]:
        """The central difference, and the right slope less the left one."""
        ahead, behind = self._moved(direction, step), self._moved(direction, -step)
        return (ahead - behind) / (2 * step), (ahead - 2 * self.centre + behind) / step

    def _moved(self, direction: dict[int, Array], step: float) -> float:
        point = list(self.point)
        for k, move in direction.items():
            point[k] = np.asarray(point[k] + step * move)
        try:
            return self.function(point)
        except (ValueError, OverflowError):  # the step left the function's domain
            return math.nan


def random_direction(array: Array, rng: np.random.Generator) -> Array:
    """A direction that moves every element, large ones in proportion to their size."""
    return np.asarray(rng.standard_normal(array.shape) * _scale(array) / math.sqrt(array.size or 1))


def nudges(point: Point, size: float, at_zero: float = 1) -> Point:
    """A small random move for each element, in proportion to it."""
    rng = np.random.default_rng(0)
    lengths = (np.where(array, _magnitude(array), at_zero) for array in point)
    return [size * rng.uniform(0.5, 1, length.shape) * length for length in lengths]


def nudged(point: Point, size: float) -> Point:
    """A point close by. Zeros and ties, which is where kinks lie, do not survive the move."""
    return [np.asarray(a + move) for a, move in zip(point, nudges(point, size), strict=True)]


def _magnitude(array: Array) -> Array:
    return np.where(np.isfinite(array), abs(array), 0)


def _scale(array: Array) -> Array:
    return np.asarray(np.maximum(_magnitude(array), 1))

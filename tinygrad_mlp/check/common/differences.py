"""Finite differences that choose their own step, and know how far to trust the result."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.check.common.reference import Reference
from tinygrad_mlp.engine.dispatch import Array

Point: TypeAlias = list[Array]  # a value for each parameter
Function: TypeAlias = Callable[[Point], float]

CLEAR_OF_KINKS = 1e-3  # a perturbation that leaves room for several steps

_SHRINK = 7.3  # not a round number, or steps could agree merely by being rounded alike
_SHORTEST_STEP = 1e-14
_DIRECTIONS = 6


class Slope(NamedTuple):
    """A measured derivative. It is `kinked` if no step was short enough to see a smooth curve."""

    value: float
    error: float
    kinked: bool


class FiniteDifferences:
    """Measures the slopes of a scalar `function` at `point`.

    `precision` is the function's relative rounding error, and `terms` is the size of the numbers
    that it adds up, if they are larger than its result.
    """

    def __init__(
        self, function: Function, point: Point, precision: float, terms: float = 1
    ) -> None:
        self.function, self.point = function, point
        self.centre = value_at(function, point)
        size = max(abs(self.centre), terms)
        measured = self._measured_noise()  # more than even float32 could cause is not rounding
        self.noise = max(2 * precision * size, measured if measured < 1e-5 * size else 0)
        self.first_step = min((self.noise / size) ** 0.25, 0.02)
        self.met_kink = False

    def gradient(self, rtol: float, most_elements: int) -> list[Reference]:
        """Each array's gradient; beyond `most_elements` in all, only along a few directions."""
        each = sum(array.size for array in self.point) <= most_elements
        return [self.gradient_of({k: 1}, rtol, each) for k in range(len(self.point))]

    def gradient_of(self, group: dict[int, float], rtol: float, each_element: bool) -> Reference:
        """The gradient of one array, or of several `joined`; `group` says how far each moves."""
        arrays, rng = [self.point[k] for k in group], np.random.default_rng(min(group))
        whole, ends = joined(arrays), np.cumsum([array.size for array in arrays])
        if each_element or whole.size <= 2 * _DIRECTIONS:
            directions, units = None, step_scale(whole).ravel()
            moves = np.diag(units)
        else:
            moves = np.stack([random_direction(whole, rng).ravel() for _ in range(_DIRECTIONS)])
            moves *= np.repeat([*group.values()], np.diff(ends, prepend=0))
            directions, units = moves, np.ones(_DIRECTIONS)
        pieces = (zip(group, np.split(move, ends[:-1]), strict=True) for move in moves)
        slopes = [self.slope({k: x.reshape(self.point[k].shape) for k, x in p}) for p in pieces]
        values, errors, kinked = np.reshape(slopes, (-1, 3)).T
        self.met_kink |= bool(kinked.any())
        return Reference(whole.shape, values / units, errors / units, rtol, directions)

    def slope(self, direction: dict[int, Array]) -> Slope:
        """The derivative along `direction`, which moves the arrays that it has an entry for.

        A long step is misled by curvature and a short one by rounding, so we shorten the step
        until two in a row agree. A central difference can agree with itself at a kink too, so
        we also watch the gap between the left and right slopes: on a smooth curve it shrinks
        with the step, and at a kink it stays.
        """
        best, best_error, kinked = 0.0, math.inf, False
        step = self.first_step
        last_central, last_gap = self._differences(direction, step)
        while (step := step / _SHRINK) > _SHORTEST_STEP:
            central, gap = self._differences(direction, step)
            rounding = self.noise / step
            if abs(last_gap) > 100 * rounding:
                kinked = abs(gap) > abs(last_gap) / 2
            elif kinked:
                break  # any shorter, and rounding would pass the kink off as a smooth curve
            disagreement = abs(central - last_central) + abs(gap - last_gap / _SHRINK)
            error = 4 * (disagreement + rounding)
            if disagreement <= 4 * rounding + 1e-7 * abs(central) < math.inf:
                return Slope(central, error, kinked=False)
            is_refuted = abs(central - best) > best_error + 4 * rounding
            if error < best_error or (is_refuted and error < math.inf):
                best, best_error = central, error
            if rounding * _SHRINK > best_error:
                break
            last_central, last_gap = central, gap
        return Slope(best, best_error, kinked=kinked or best_error == math.inf)

    def _measured_noise(self) -> float:
        """The rounding error that the function really has: it may cancel, or use float32 inside.

        Over tiny steps, differences of differences wear a smooth curve away and leave the rounding.
        """
        direction = dict(enumerate(_perturbations(self.point, 1, at_zero=0)))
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
        return value_at(self.function, point)


def value_at(function: Function, point: Point) -> float:
    """`function(point)`, or NaN if the point is outside its domain."""
    try:
        return function(point)
    except (ValueError, OverflowError):
        return math.nan


def joined(arrays: Sequence[Array]) -> Array:
    """Several arrays as one vector. A lone array keeps its shape."""
    return np.concatenate(arrays, axis=None) if len(arrays) > 1 else arrays[0]


def random_direction(array: Array, rng: np.random.Generator) -> Array:
    """A direction that moves every element, large ones in proportion to their size."""
    return np.asarray(
        rng.standard_normal(array.shape) * step_scale(array) / math.sqrt(array.size or 1)
    )


def _perturbations(point: Point, size: float, at_zero: float = 1, seed: int = 0) -> Point:
    """A small random move for each element, in proportion to it."""
    rng = np.random.default_rng(seed)
    lengths = (np.where(array, _magnitude(array), at_zero) for array in point)
    return [size * rng.uniform(0.5, 1, length.shape) * length for length in lengths]


def perturbed(point: Point, size: float, seed: int = 0) -> Point:
    """A point close by. Zeros and ties, which is where kinks lie, do not survive the move."""
    moves = _perturbations(point, size, seed=seed)
    return [np.asarray(array + move) for array, move in zip(point, moves, strict=True)]


def _magnitude(array: Array) -> Array:
    return np.where(np.isfinite(array), abs(array), 0)


def step_scale(array: Array) -> Array:
    """How far a unit step moves each element."""
    return np.asarray(np.maximum(_magnitude(array), 1))

"""Autodiff's gradients of a function of Tensors, beside those that finite differences measure."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.check.common.differences import (
    CLEAR_OF_KINKS,
    FiniteDifferences,
    Point,
    joined,
    perturbed,
    step_scale,
)
from tinygrad_mlp.check.common.reference import Reference, precision_of, rounding_rtol
from tinygrad_mlp.check.common.report import Row
from tinygrad_mlp.engine.core import Node, Tensor, walk
from tinygrad_mlp.engine.dispatch import Array, NotRecordableError
from tinygrad_mlp.engine.graph import connected
from tinygrad_mlp.engine.trees import Tree, leaves

Function: TypeAlias = Callable[[], Tree]  # of some Tensors, whose values we change between calls

_MOST_ELEMENTS = 200  # to measure one by one
_MOST_ARRAYS = 24  # to measure one by one
_DECADES = 3  # how far apart in size the gradients in a group may be
_ENOUGH_WRONG = 3  # arrays to single out from groups that fail


class Comparison:
    """The derivatives of this `order`. It leaves `tensors` at the point where it was made."""

    def __init__(self, function: Function, tensors: Sequence[Tensor], order: int) -> None:
        self.function = function if order == 1 else _derivative(function, tensors)
        self.tensors = tensors
        self.met_kink = self._compare()
        if self.met_kink and all(np.isfinite(claim).all() for claim in self.claims):
            self._step_aside(range(len(tensors)))
            self._compare()

    def row(self, k: int, name: str) -> Row:
        """The line of the report's table for one Tensor."""
        if k not in self.measured:
            return Row(name, self.claims[k].shape, None, "not checked")
        reference, claim = self.measured[k]
        return reference.row(name, claim)._replace(shape=self.claims[k].shape)

    def _compare(self) -> bool:
        """Compare where the Tensors are, and say whether there is a kink."""
        point, outputs = [tensor.value for tensor in self.tensors], outputs_of(self.function)
        weights = _weights(outputs)

        def total(moved: Point) -> float:
            assign(self.tensors, moved)
            pairs = zip(weights, outputs_of(self.function), strict=True)
            # Infinite outputs, such as the logits of masked classes, have no slope to measure.
            return sum(float(np.vdot(w, np.where(np.isinf(x.value), 0, x.value))) for w, x in pairs)

        self.claims = [*map(np.asarray, _gradients(outputs, weights, self.tensors))]
        self.measured: dict[int, tuple[Reference, Array]] = {}
        self.wrong: list[int] = []
        precision = precision_of(*(out.value for out in outputs))
        terms = np.sqrt(sum(weight.size for weight in weights) or 1)
        differences = FiniteDifferences(total, point, precision, terms)
        is_deep = len(point) > _MOST_ARRAYS
        each_element = not is_deep and sum(array.size for array in point) <= _MOST_ELEMENTS
        sizes = _relative_sizes(point, self.claims)
        # Runs for each array would be quadratic in depth, so those of like gradients go together.
        keys = np.ceil(np.log10(sizes) / _DECADES) if is_deep else np.arange(len(point))
        groups = [np.flatnonzero(keys == key).tolist() for key in dict.fromkeys(keys)]
        while groups and not (is_deep and len(self.wrong) == _ENOUGH_WRONG):
            group = groups.pop(0)
            moves = dict(zip(group, sizes[group].min() / sizes[group], strict=True))  # none drowns
            reference = differences.gradient_of(moves, rounding_rtol(precision), each_element)
            claim = joined([self.claims[k] for k in group])
            if reference.accepts(claim) or len(group) == 1:
                self.measured |= dict.fromkeys(group, (reference, claim))
                self.wrong += [] if reference.accepts(claim) else group
            else:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
        self.wrong.sort()
        assign(self.tensors, point)
        return differences.met_kink

    def _step_aside(self, which: Sequence[int]) -> None:
        """Move clear of kinks. An array that the function needs as it is, like labels, stays."""
        tensors = [self.tensors[k] for k in which]
        point = [tensor.value for tensor in tensors]
        assign(tensors, perturbed(point, CLEAR_OF_KINKS, seed=which[0]))
        with suppress(ValueError):
            self.function()
            return
        assign(tensors, point)
        if half := len(which) // 2:
            self._step_aside(which[:half])
            self._step_aside(which[half:])


def _relative_sizes(point: Point, claims: list[Array]) -> Array:
    """How much a step in each array changes the result, from 1 down to what rounding hides."""
    sizes = [np.linalg.norm(g * step_scale(x)) for g, x in zip(claims, point, strict=True)]
    return np.asarray(np.fmax(sizes / np.fmax.reduce(sizes), 1e-12))


def assign(tensors: Sequence[Tensor], point: Point) -> None:
    for tensor, array in zip(tensors, point, strict=True):
        tensor.hold(array)


def outputs_of(function: Function) -> list[Tensor]:
    results = [out if isinstance(out, Tensor) else Tensor(out) for out in leaves(function())]
    outputs = [out for out in results if out.dtype.kind == "f"]
    if not outputs:
        raise ValueError("The function must return floats: nothing else has a derivative.")
    return outputs


def _weights(outputs: Sequence[Tensor]) -> list[Array]:
    """Random weights that make one number of the outputs, in which no large one drowns the rest.

    A plain sum would hide errors that cancel: the gradient of softmax's sum is zero, right or not.
    """
    rng = np.random.default_rng(1)
    signed = [rng.uniform(0.5, 1.5, out.shape) * rng.choice([-1, 1], out.shape) for out in outputs]
    return [
        np.asarray(w / np.fmax(abs(out.value), 1)) for w, out in zip(signed, outputs, strict=True)
    ]


def _gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Any], tensors: Sequence[Tensor], record: bool = False
) -> list[Any]:
    """The gradient of each of `tensors`, given that of each output. No `.grad` is touched."""
    at: dict[Any, Any] = {}
    for out, seed in zip(outputs, seeds, strict=True):
        at[out.origin] = at[out.origin] + seed if out.origin in at else seed
    found: dict[Any, Any] = walk(
        at, (lambda n, g: connected(n).shares(g)) if record else Node.shares
    )
    return [np.zeros(tensor.shape) + found.get(tensor.origin, 0) for tensor in tensors]


def _derivative(function: Function, tensors: Sequence[Tensor]) -> Function:
    """A function whose first derivatives are right only if the second ones of `function` are."""
    start = [out.detach() for out in outputs_of(function)]
    weights = _weights(start)

    def derivative() -> Tree:
        # The seeds vary with the outputs, to catch a rule that detaches its `grad` argument.
        outputs = outputs_of(function)
        moves = (
            np.where(np.isfinite(a), a - b.value, 0) for a, b in zip(outputs, start, strict=True)
        )
        seeds = [weight * (1 + weight * move) for weight, move in zip(weights, moves, strict=True)]
        try:
            return _gradients(outputs, seeds, tensors, record=True)
        except NotRecordableError:  # a rule that refuses Tensors fails like one that detaches them
            return _gradients(outputs, [seed.numpy() for seed in seeds], tensors)

    return derivative

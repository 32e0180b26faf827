"""The mistakes that show in the numbers alone: a factor, a transpose, a penalty, a shape."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isclose, prod
from typing import NamedTuple, Self

import numpy as np

from tinygrad_mlp.check.common.reference import Reference, largest
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import Tree, leaves


class Clue(NamedTuple):
    """A kind of mistake, and a sentence about it in which "{}" stands for its places or amounts.

    The `cost` is how much it takes for granted. Of two explanations, the cheaper is believed.
    """

    kind: str
    sentence: str
    detail: str = ""
    cost: int = 1


class Match(NamedTuple):
    """The clues that account for a claim, and the share of its error that they leave over."""

    clues: list[Clue]
    residual: float = 0.0


@dataclass(frozen=True)
class Counts:
    """The numbers that people divide by, or forget to. Zero stands for unknown."""

    batch: int = 0
    outputs: int = 0

    @classmethod
    def guess(cls, args: Sequence[Tree], weights: Sequence[Array], last: Sequence[Array]) -> Self:
        """From shapes alone: the batch size is a length that the data has and one sample lacks."""
        lists = [arg for arg in args if isinstance(arg, list) and arg]
        arrays = [leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray)]
        lengths = Counter(map(len, lists)) or Counter(n for array in arrays for n in array.shape)
        widths = {n for array in weights for n in array.shape if n > 1}
        is_table = any(np.iterable(rows[0]) for rows in lists) or any(
            np.squeeze(array).ndim > 1 for array in arrays
        )
        if not is_table:  # a vector may be one sample's features, and a 2 has likelier causes
            lengths = Counter({n: k for n, k in lengths.items() if n not in {*widths, 2}})
        batch = min(lengths, key=lambda n: (n == 1, n in widths, -lengths[n]), default=0)
        smallest = min(last, key=np.size)
        return cls(batch, smallest.size if len(last) > 1 else min(smallest.shape, default=1))

    @cached_property
    def factors(self) -> list[tuple[float, str, str]]:
        """The familiar factors, simplest first, each with its formula and its usual cause."""
        n, c = self.batch, self.outputs
        size = f", where N = {n} is the batch size"
        factors: list[tuple[float, str, str]] = []
        if n > 1:
            two = " Or else the factor is a plain 2, as from a square." * (n == 2)
            factors += [(n, "N", size + _SUM_FOR_MEAN + two)]
            factors += [(1 / n, "1/N", size + _MEAN_FOR_SUM + two)]
        factors += [(2, "", _EXTRA_TWO), (0.5, "", _LOST_TWO)]
        if n > 1:
            factors += [(n**-k, f"1/N**{k}", size + _EVERY_LAYER) for k in range(2, 9)]
        # Then whatever else can be made by multiplying and dividing by 2, N and C.
        numbers = {name: x for name, x in (("2", 2), ("N", n), ("C", c)) if x > 1}
        for powers in sorted(product((0, 1, -1), repeat=len(numbers)), key=np.count_nonzero):
            above = [name for name, power in zip(numbers, powers, strict=True) if power > 0]
            below = [name for name, power in zip(numbers, powers, strict=True) if power < 0]
            value = prod(numbers[name] for name in above) / prod(numbers[name] for name in below)
            text = "/".join(["*".join(above) or "1", *below])
            legend = size * ("N" in text) + f", with C = {c} outputs" * ("C" in text)
            if value != 1:
                factors.append((value, text, legend + _SAME_DIVISOR))
        return factors


_TIMES = "Your gradient is {} times the true one"
_SUM_FOR_MEAN = ": the loss is a mean, but the gradient is a sum. Divide it by N."
_MEAN_FOR_SUM = (
    ": you divide by N once too often, perhaps in an np.mean. A loss that is a sum needs no "
    "division, and a mean needs only one."
)
_EXTRA_TWO = ". Is there a 1/2 in the loss, or a 2 too many in the gradient?"
_LOST_TWO = ". A 2 is lost, perhaps the one that comes from differentiating a square."
_EVERY_LAYER = (
    ": you divide by N again at each layer. Divide once, at the output; the error carries that "
    "factor back through every layer."
)
_SAME_DIVISOR = ". Check what the loss divides by: np.mean with no axis divides by all elements."

NONFINITE = Clue(
    "nonfinite",
    "Your gradient holds NaN or infinity. The usual causes are an np.exp that overflows (in "
    "softmax, subtract each sample's largest logit first) and a logarithm of or division by 0.",
)
ZERO = Clue(
    "zero",
    "Your gradient is zero everywhere and the true one is not: it is never computed, never "
    "stored, or wiped out on the way.",
)
SIGN = Clue(
    "sign",
    "Your gradient has the opposite sign, so descent would climb. If the update subtracts, the "
    "error must be output minus target, not target minus output.",
)
TRANSPOSED = Clue(
    "transposed",
    "Your gradient is the transpose of the true one. Swap the operands of the product that makes "
    "it, as in `a.T @ error` for `error.T @ a`.",
)
SUMMED_TOO_FAR = Clue(
    "shape",
    "Your gradient is one number, the sum of the true one's elements. Give np.sum an axis, so "
    "that it sums over the samples only.",
)


def match(
    claim: Array, truth: Reference, weight: Array, counts: Counts, seen: Container[Clue] = ()
) -> Match | None:
    """How `claim` relates to `truth`, if in any simple way. Clues `seen` before need less proof."""
    if truth.accepts(claim):
        return Match([], truth.error(claim))
    if not np.isfinite(claim).all():
        return Match([NONFINITE])
    if claim.shape == truth.shape and not claim.any():
        return Match([ZERO])
    if _is_total(claim, truth):
        return Match([SUMMED_TOO_FAR])
    for clues, candidate in (([], claim), ([TRANSPOSED], claim.T))[: max(claim.ndim, 1)]:
        if candidate.shape != truth.shape or (clues and min(claim.shape) == 1):
            continue
        if clues and truth.accepts(candidate):
            return Match(clues, truth.error(candidate))
        if found := _linear(truth.view(candidate), truth, weight, counts, seen):
            return Match(found.clues + clues, found.residual)
    return None if claim.shape == truth.shape else Match([_misshapen(claim, truth)])


def _is_total(claim: Array, truth: Reference) -> bool:
    if truth.directions is not None or truth.values.size < 2 or np.ptp(claim) > truth.atol.max():
        return False
    if claim.shape == truth.shape and np.squeeze(claim).ndim > 1:
        return False  # only a bias is made by a sum; a level matrix is more likely at a minimum
    # Equal values on both sides would fit any factor, this one among them.
    tolerance = truth.tolerance.sum()
    return bool(abs(claim.flat[0] - truth.values.sum()) <= tolerance < np.ptp(truth.values))


def _misshapen(claim: Array, truth: Reference) -> Clue:
    shapes = f"{claim.shape} for a parameter of shape {truth.shape}"
    for axis in range(claim.ndim):
        summed = claim.sum(axis)
        fits = summed.size == np.prod(truth.shape) < claim.size
        if fits and truth.accepts(summed.reshape(truth.shape)):
            advice = f"It still has an entry for each sample: sum it over axis {axis}."
            return Clue("shape", f"Your gradient has shape {{}}. {advice}", shapes)
    return Clue("shape", "Your gradient has shape {}. The two must be the same.", shapes)


def _linear(
    claim: Array, truth: Reference, weight: Array, counts: Counts, seen: Container[Clue]
) -> Match | None:
    """Try claim = factor * truth, then truth + rate * weight, then both at once."""
    true = truth.values
    decay, signs = truth.view(weight), truth.view(np.sign(weight))
    if not claim.any() or _least_squares(claim, true, decay, signs)[1] > 0.1:
        return None  # as for most replays, so it pays to leave early

    # Fitting k unknowns proves nothing unless there are more than k numbers to fit. Where they sum
    # to zero, one is no news: with two classes, any bias gradient is a multiple of (1, -1).
    evidence = np.count_nonzero(np.maximum(abs(true), abs(claim)) > 100 * truth.tolerance)
    evidence -= int(abs(true.sum()) <= truth.tolerance.sum())

    def judge(clue: Clue, fit: Array, factor: float, unknowns: int) -> Match | None:
        left = abs(claim - fit)
        residual = largest(left) / min(largest(claim - true), largest(claim))
        proven = not unknowns or clue in seen or evidence > unknowns
        fits = residual < 0.01 and np.all(
            left <= truth.rtol * largest(fit) + max(abs(factor), 1) * truth.atol
        )
        return Match([clue], residual) if proven and fits else None

    (factor,), _ = _least_squares(claim, true)
    clue, exact = _factor(factor, counts)
    if found := judge(clue, (exact or factor) * true, factor, unknowns=0 if exact else 1):
        return found
    for name, term in (("L2", decay), ("L1", signs)):
        (rate,), _ = _least_squares(claim - true, term)
        if found := judge(_penalty(name, rate), true + rate * term, 1, unknowns=1):
            return found
    # A factor on the data's part of the gradient, beside a penalty that escaped it.
    (factor, rate), _ = _least_squares(claim, true, decay)
    clue, exact = _factor(factor, counts)
    return judge(clue, exact * true + rate * decay, exact, unknowns=2) if exact else None


def _least_squares(target: Array, *columns: Array) -> tuple[list[float], float]:
    """The multiples of `columns` that add up closest to `target`, and the share left over."""
    peaks = np.array([largest(column) or 1 for column in columns])
    basis = np.stack(columns) / peaks[:, None]
    multiples = np.linalg.lstsq(basis @ basis.T, basis @ target)[0]
    return list(multiples / peaks), largest(target - multiples @ basis) / (largest(target) or 1)


def _factor(factor: float, counts: Counts) -> tuple[Clue, float | None]:
    """The clue for a factor, and its exact value if it is a familiar one."""
    if isclose(factor, -1, rel_tol=1e-3):
        return SIGN, -1
    for value, formula, cause in counts.factors:
        if isclose(abs(factor), value, rel_tol=1e-3):
            if factor < 0:
                value, formula = -value, formula and f"-{formula}"
                cause += " The sign is wrong too."
            amount = f"{formula} = {value:.4g}" if formula else f"{value:.4g}"
            return Clue("scale", _TIMES + cause, amount), value
    advice = ". Look for a constant that is in only one of the loss and the gradient."
    return Clue("scale", _TIMES + advice, f"{factor:.5g}", cost=3), None


def _penalty(name: str, rate: float) -> Clue:
    term = f"{abs(rate):.4g} * {'w' if name == 'L2' else 'np.sign(w)'}"
    if rate < 0:
        sentence = f"Your gradient lacks {{}}, where w is the parameter: the loss has an {name} "
        return Clue("penalty", sentence + "penalty that the gradient leaves out. Add it.", term)
    sentence = f"Your gradient has an extra {{}}, where w is the parameter: an {name} penalty that "
    return Clue("penalty", sentence + "the loss lacks, or weighs less. Make the two agree.", term)

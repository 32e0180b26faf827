"""The judges for the repair search: is the gradient right now, and at other weights too?"""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import within_reach
from tinygrad_mlp.check.common.differences import Point, random_direction
from tinygrad_mlp.check.common.reference import Reference, is_float, largest
from tinygrad_mlp.check.handwritten.comparing import compare, is_clipped, most_favourable
from tinygrad_mlp.check.handwritten.diagnosis import Diagnosis, Mend
from tinygrad_mlp.check.repair import Answer, Edit, Repair, find_repair
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import map_leaves

SECONDS = 7.0  # of processor time for the backward pass; the loss gets half as much
_GLANCE = 300  # elements of each gradient are enough to turn most edits down
_STEP = 1e-6
# Taking something out of the loss would mend it to fit a backward pass that lacks it.
_IN_A_LOSS = {"sign", "scale", "transposed", "not_accumulated", "missing_term", "missing_function"}
_IN_A_LOSS |= {
    f"wrong_{x}" for x in ("constant", "function", "axis", "operator", "variable", "index")
}
_IN_EITHER = {"sign", "scale", "wrong_constant", "wrong_function"}


def mend(outcomes: list[Diagnosis]) -> tuple[list[Mend], Repair]:
    """Search the backward pass for the slips behind these outcomes, and then the loss."""
    given = most_favourable(outcomes)
    subject = given.subject
    trials = [found for seed in (1, 2) if (found := _elsewhere(given, seed))] + [outcomes]
    # Ordinary weights leave least to coincidence, but some slips show only at the user's own.
    main = next((x for x in trials if {*most_favourable(x).wrong} >= {*given.wrong}), outcomes)
    others = [_Judge(x, np.inf) for x in trials]
    search = partial(find_repair, reach=subject.roots)
    repair = search(_Judge(main, _GLANCE), others, seconds=SECONDS)
    mends = [_described(edit, most_favourable(main)) for edit in repair.edits]
    # A loss that ignores a weight would fit a gradient that was never computed.
    if (
        repair.obstacle
        or not subject.has_own_loss
        or not all(given.claims[k].any() for k in given.wrong)
    ):
        return mends, repair

    causes = given.causes(given.wrong)
    is_factor = len(given.wrong) == len(given.claims) and causes[0].clues[0].kind in (
        "sign",
        "scale",
    )
    is_penalty = all(cause.clues[0].kind == "penalty" for cause in causes)
    if repair.patch and not (is_factor or is_penalty):
        return mends, repair
    slips, seconds = (_IN_EITHER, SECONDS / 10) if repair.patch else (_IN_A_LOSS, SECONDS / 2)
    confirmations = [partial(_measured_anew, x[0]) for x in trials[-2:]]
    in_loss = search(_LossJudge(main[0]), confirmations, seconds=seconds, allow=slips.__contains__)
    if not in_loss.patch or len(in_loss.edits) > 1:
        return mends, repair
    (edit,) = in_loss.edits
    # Either will do, and only the user knows which they meant. But no cross-entropy is negative.
    is_negative = "log" in edit.before and subject.loss(given.truth.point) < 0
    if len(mends) == 1 and repair.patch and not (is_negative and causes[0].clues[0].kind == "sign"):
        return [
            mends[0]._replace(edit=replace(mends[0].edit, rivals=[edit, *mends[0].edit.rivals]))
        ], repair
    rivals = repair.edits if repair.patch and len(mends) == 1 else edit.rivals
    return [
        Mend(
            replace(edit, rivals=rivals),
            given.wrong,
            given if is_factor or is_penalty else None,
            True,
        )
    ], in_loss


class _Answers(list[Answer]):
    """Answers that remember the whole gradients."""

    claims: list[Array]


class _Judge:
    """Holds an edit of the backward pass to the gradient of the loss, which must not change."""

    def __init__(self, outcomes: list[Diagnosis], most_elements: float) -> None:
        first = outcomes[0]
        self.subject, self.point = first.subject, first.truth.point
        self.truths = [
            x.truth.references
            for x in outcomes
            if all(map(np.array_equal, x.truth.point, self.point))
        ]
        self.loss = self.subject.loss(self.point)
        self.glances = [
            [_glance(reference, most_elements) for reference in references]
            for references in self.truths
        ]

    def __call__(self) -> Sequence[Answer] | None:
        loss, claims = self.subject.outcome(self.point)
        if abs(loss - self.loss) > 1e-12 * abs(self.loss):
            return None
        answers = _Answers()
        answers.claims = copy(self.subject).calibrated(claims, self.truths[-1])
        for k, claim in enumerate(answers.claims):
            # With a guarded logarithm, there are two gradients that count as right.
            pairs = zip(self.truths, self.glances, strict=True)
            options = [self._answer(claim, truth[k], *glances[k]) for truth, glances in pairs]
            answers.append(next((answer for answer in options if answer.is_right), options[-1]))
        return answers

    @staticmethod
    def _answer(claim: Array, truth: Reference, places: slice, tolerance: Array) -> Answer:
        if claim.shape != truth.shape:
            return Answer(claim[None], truth.values[places], tolerance)
        seen = (
            claim.ravel()[places] if truth.directions is None else truth.directions @ claim.ravel()
        )
        return Answer(np.where(np.isinf(tolerance), 0, seen), truth.values[places], tolerance)


def _glance(truth: Reference, most_elements: float) -> tuple[slice, Array]:
    places = slice(None, None, int(truth.values.size // most_elements) | 1)
    return places, truth.tolerance[places]


class _LossJudge:
    """Holds an edit of the loss to the user's gradient, along a few directions."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.subject, self.point = diagnosis.subject, diagnosis.truth.point
        rng = np.random.default_rng(0)
        self.directions = [[random_direction(x, rng) for x in self.point] for _ in range(3)]
        self.loss = self.subject.loss(self.point)
        self.unedited = self._measured()

    def __call__(self) -> Sequence[Answer] | None:
        return self.unedited if self.subject.loss(self.point) == self.loss else self._measured()

    def _measured(self) -> Sequence[Answer]:
        def loss(direction: Point, step: float) -> float:
            return self.subject.loss(
                [np.asarray(x + step * d) for x, d in zip(self.point, direction, strict=True)]
            )

        claims = self.subject.claims(self.point)
        if any(claim.shape != x.shape for claim, x in zip(claims, self.point, strict=True)):
            return [Answer(1.0, 0.0, 0)]
        claimed = np.array([sum(map(np.vdot, claims, direction)) for direction in self.directions])
        slopes = np.array([loss(d, _STEP) - loss(d, -_STEP) for d in self.directions]) / (2 * _STEP)
        if self.subject.finds_rate:
            claimed *= largest(slopes) / largest(claimed)
        return [Answer(slopes, claimed, 1e-4 * largest(claimed) or -1)]


def _measured_anew(old: Diagnosis) -> Sequence[Answer]:
    subject = copy(old.subject)
    subject.rate = None
    return [Answer(len(compare(subject, old.truth.point, is_quick=True)[-1].wrong), 0, 0)]


def _elsewhere(given: Diagnosis, seed: int) -> list[Diagnosis] | None:
    """The outcomes at other weights, and for the second seed with other data too."""
    subject, rng = copy(given.subject), np.random.default_rng(seed)

    # Data that one function takes as an argument, the other may read from a global variable.
    shared = {*map(id, within_reach(subject.roots[:-1]))}

    def other_data(leaf: Any) -> Any:
        is_input = is_float(leaf) and id(leaf) not in shared and not _is_like_targets(leaf)
        return (leaf * rng.uniform(0.7, 1, np.shape(leaf))).astype(leaf.dtype) if is_input else leaf

    if seed > 1:
        subject.args = map_leaves(other_data, subject.args)
    point = given.truth.point
    spreads = [max(np.sqrt(np.mean(x**2)), max([4, *x.shape]) ** -0.5) / 2 for x in point]
    moves = [
        spread * rng.standard_normal(x.shape) for x, spread in zip(point, spreads, strict=True)
    ]
    for size in (1, 0.2, 0.02):
        moved = [np.asarray(x + size * move) for x, move in zip(point, moves, strict=True)]
        with suppress(ValueError, ArithmeticError):  # not every function is defined there
            loss, claims = subject.outcome(moved)
            if np.isfinite(loss) and not is_clipped(claims):
                outcomes = compare(subject, moved, is_quick=True)
                if _count_negligible(outcomes[0]) <= _count_negligible(given):
                    return outcomes
    return None


def _is_like_targets(array: Array) -> bool:
    """Labels, masks and distributions must stay as they are: a formula like y - t counts on it."""
    sums = (array.sum(axis) for axis in range(array.ndim))
    return (
        len(np.unique(array)) <= 2 or not (array % 1).any() or any(np.allclose(x, 1) for x in sums)
    )


def _count_negligible(diagnosis: Diagnosis) -> int:
    return sum(reference.is_negligible for reference in diagnosis.truth.references)


def _described(edit: Edit, main: Diagnosis) -> Mend:
    assert isinstance(edit.was, _Answers)
    is_cured = all(edit.now[k].is_right for k in edit.mends)
    return Mend(
        edit, edit.mends, Diagnosis(main.subject, main.truth, edit.was.claims) if is_cured else None
    )

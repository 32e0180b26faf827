"""The user's gradient against the true one at one point, with room for rounding and no more."""

from dataclasses import replace

import numpy as np

from tinygrad_mlp.check.common.differences import Point, perturbed, value_at
from tinygrad_mlp.check.common.reference import EPSILON, largest, precision_of, rounding_rtol
from tinygrad_mlp.check.handwritten.diagnosis import Diagnosis
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.truth import Truth, find_truths
from tinygrad_mlp.engine.dispatch import Array

_SINGLE = float(np.finfo(np.float32).eps)


def compare(
    subject: Subject,
    point: Point,
    overflowed: dict[int, Array] | None = None,
    is_quick: bool = False,
) -> list[Diagnosis]:
    """The outcome for each gradient that counts as right, up to the first that agrees."""
    outcomes: list[Diagnosis] = []
    overflowed = overflowed or {}
    for truth in find_truths(subject, point, is_quick):
        if outcomes and not np.isfinite(value_at(truth.loss, truth.point)):
            outcomes[-1].unguarded_loss = truth.loss
            break  # here the loss cannot do without its guard
        raw = subject.claims(truth.point)
        if not truth.replay and not any(reference.values.any() for reference in truth.references):
            subject.require_dependence(point)
        precision = precision_of(*(claim for k, claim in enumerate(raw) if k not in overflowed))
        for _ in range(2):
            claims = subject.calibrated(raw, _allowing(precision, subject, truth).references)
            claims = [overflowed.get(k, claim) for k, claim in enumerate(claims)]
            diagnosis = Diagnosis(subject, _allowing(precision, subject, truth), claims)
            if not diagnosis.wrong or precision >= _SINGLE:
                break
            precision = _hidden_precision(subject, truth.point, raw)
        outcomes.append(diagnosis)
        if not diagnosis.wrong:
            break
    return outcomes


def most_favourable(outcomes: list[Diagnosis]) -> Diagnosis:
    return min(reversed(outcomes), key=lambda x: (bool(x.wrong), x.unexplained))


def is_clipped(claims: list[Array]) -> bool:
    """Whether some gradient seems to have been cut off at a round number, as with np.clip."""
    return any(largest(c) >= 1 and largest(c) % 1 == 0 and (c % 0.125).any() for c in claims)


def _allowing(precision: float, subject: Subject, truth: Truth) -> Truth:
    """`truth`, with room for the rounding in a claim that was computed to this precision."""
    rounding = 4 * precision * max(largest(reference.values) for reference in truth.references)
    references = [
        replace(
            reference,
            atol=reference.atol + subject.readout_error(array, precision) + rounding,
            rtol=max(reference.rtol, rounding_rtol(precision)),
        )
        for reference, array in zip(truth.references, truth.point, strict=True)
    ]
    return replace(truth, references=references)


def _hidden_precision(subject: Subject, point: Point, claims: list[Array]) -> float:
    """Find out whether float32 is used along the way: then the claims move in small jumps."""
    ahead, behind = (subject.claims(perturbed(point, sign * 2 * _SINGLE)) for sign in (1, -1))
    jump = max(largest(a + b - 2 * c) for a, b, c in zip(ahead, behind, claims, strict=True))
    return _SINGLE if 1e-9 < jump / (max(map(largest, claims)) or 1) < 1e-4 else EPSILON

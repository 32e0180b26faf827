"""Checking a hand-written gradient or training step against the loss that it is meant for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import restoring
from tinygrad_mlp.check.common.differences import Function, Point, perturbed, value_at
from tinygrad_mlp.check.common.patterns import NONFINITE
from tinygrad_mlp.check.common.reference import EPSILON, largest, precision_of, rounding_rtol
from tinygrad_mlp.check.common.report import Finding, Report, Row, are, listing
from tinygrad_mlp.check.handwritten.diagnosis import Diagnosis
from tinygrad_mlp.check.handwritten.guards import is_near_log_zero
from tinygrad_mlp.check.handwritten.replay.network import constants
from tinygrad_mlp.check.handwritten.replay.recording import record
from tinygrad_mlp.check.handwritten.subject import Subject, UpdateSubject
from tinygrad_mlp.check.handwritten.truth import Truth, find_truths
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import interpreter, recording, setting
from tinygrad_mlp.engine.trees import Tree

_MOST_HALVINGS = 40
_SINGLE = float(np.finfo(np.float32).eps)
_NO_GUARD = (
    "No guard on a logarithm is seen to explain the difference, so it counts, even if it "
    "fades at smaller weights. Look for a clip or a threshold that only large values reach."
)


def verify(
    loss_fn: Callable[..., Any], grad_fn: Callable[..., Tree], params: Tree, *args: Any
) -> Report:
    """Check that `grad_fn` gives the gradient of `loss_fn`, and if not, say what the mistake is.

    Both are plain NumPy, called as `fn(params, *args)` on copies. `params` is an array, or a
    list, tuple or dict of arrays, and `grad_fn` returns the same structure.

    >>> def loss(w, x):
    ...     return np.mean((x @ w) ** 2)
    >>> def gradient(w, x):
    ...     return 2 * x.T @ (x @ w)
    >>> report = tg.verify(loss, gradient, np.ones(2), np.arange(10.0).reshape(5, 2))
    >>> report.ok, report.findings[0].kind
    (False, 'scale')
    """
    return _check(Subject(loss_fn, grad_fn, params, args))


def verify_update(
    loss_fn: Callable[..., Any],
    update_fn: Callable[..., Tree],
    params: Tree,
    *args: Any,
    lr: float = 0.1,
) -> Report:
    """Like `verify`, for a step of gradient descent that changes `params` or returns new ones.

    `lr` is the learning rate that the step uses; it is not passed to the step.

    >>> def step(w):
    ...     w += 0.1 * np.cos(w)
    >>> tg.verify_update(lambda w: np.sum(np.sin(w)), step, np.ones(3), lr=0.1).findings[0].kind
    'sign'
    """
    return _check(UpdateSubject(loss_fn, update_fn, params, args, lr=lr))


def _check(subject: Subject) -> Report:
    # Overflow is something for the report to explain, not for NumPy or detect_anomaly to stop at.
    with (
        np.errstate(all="ignore"),
        setting(recording, True),
        setting(interpreter, None),
        restoring(subject.loss_fn, subject.claim_fn, subject.params, subject.args),
    ):
        subject.require_repeatable()
        # In float64, rounding is too small to be mistaken for a bug, or to hide one. Overflow is
        # another matter: that must be looked for in the user's own dtype.
        point = [array.astype(np.float64) for array in subject.given]
        claims = enumerate(subject.claims(subject.given))
        if overflowed := {k: claim for k, claim in claims if not np.isfinite(claim).all()}:
            if not np.isfinite(subject.loss(point)):
                return _without_truth(subject, list(overflowed))
            return _report(_diagnose(subject, point, overflowed)[0], _overflow(subject))

        diagnosis, notes = _within_range(subject, point)
        weaknesses = [] if diagnosis.wrong else list(_weaknesses(diagnosis))
        if diagnosis.wrong or weaknesses:
            subject.require_unrounded(point)
        if weaknesses:
            notes += [f"The check at your weights is weak: {weakness}." for weakness in weaknesses]
            if second := _second_look(subject, point):
                diagnosis = second if second.wrong else diagnosis
                outcome = "the table is for those" if second.wrong else "it passes there too"
                notes.append(f"So it was repeated at weights of ordinary size, and {outcome}.")
        if not diagnosis.wrong and diagnosis.counts.batch == 1:
            notes.append("This pass is weak: a batch of one cannot tell a sum from a mean.")
        return _report(diagnosis, notes)


def _within_range(subject: Subject, point: Point) -> tuple[Diagnosis, list[str]]:
    """Diagnose at `point`, halved no more often than it takes for floats to hold the loss."""

    def halved(times: int) -> Point:
        return [np.asarray(array / 2**times) for array in point]

    tries, reason = range(_MOST_HALVINGS), "The loss is not finite."
    times = next((k for k in tries if np.isfinite(value_at(subject.loss, halved(k)))), None)
    if times is None:
        remedy = "A gradient can only be checked where the loss is a number."
        raise ValueError(" ".join([reason, *_overflow(subject), remedy]))
    diagnosis, unguarded = _diagnose(subject, halved(times), {})
    if diagnosis.wrong:
        clear = next((k for k in tries[times:] if not is_near_log_zero(unguarded, halved(k))), 0)
        if clear > times:
            reason = "Some probabilities are so near 0 or 1 that the loss no longer follows them."
            times, (diagnosis, _) = clear, _diagnose(subject, halved(clear), {})
    note = f"{reason} So the check was made with the weights divided by {2**times}."
    return diagnosis, [note] if times else []


def _diagnose(
    subject: Subject, point: Point, overflowed: dict[int, Array]
) -> tuple[Diagnosis, Function]:
    """The most favourable outcome among the gradients that count as right, and the last's loss."""
    failures: list[Diagnosis] = []
    for truth in find_truths(subject, point):
        if failures and not np.isfinite(value_at(truth.loss, truth.point)):
            break  # here the loss cannot do without its guard
        claims = [overflowed.get(k, claim) for k, claim in enumerate(subject.claims(truth.point))]
        if not truth.replay and not any(reference.values.any() for reference in truth.references):
            subject.require_dependence(point)
        precision = precision_of(*(c for k, c in enumerate(claims) if k not in overflowed))
        if not _agrees(_allowing(precision, subject, truth), claims):
            precision = max(precision, _hidden_precision(subject, truth.point, claims))
        diagnosis = Diagnosis(subject, _allowing(precision, subject, truth), claims)
        if not diagnosis.wrong:
            return diagnosis, truth.loss
        failures.insert(0, diagnosis)
    return min(failures, key=lambda diagnosis: diagnosis.unexplained), truth.loss


def _agrees(truth: Truth, claims: list[Array]) -> bool:
    return all(r.accepts(claim) for r, claim in zip(truth.references, claims, strict=True))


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


def _second_look(subject: Subject, point: Point) -> Diagnosis | None:
    """Diagnose at weights of the size that networks start with. Signs and symmetries stay."""
    rng = np.random.default_rng(0)
    units = [a / largest(a) if a.any() else rng.uniform(-1, 1, a.shape) for a in point]
    ordinary = [np.asarray(a * rng.uniform(0.7, 1) / max([1, *a.shape]) ** 0.25) for a in units]
    with suppress(ValueError):  # not every function is defined there
        # A gradient that was computed beforehand claims nothing about other weights.
        if not all(map(np.array_equal, subject.claims(point), subject.claims(ordinary))):
            return _within_range(subject, ordinary)[0]
    return None


def _without_truth(subject: Subject, overflowed: list[int]) -> Report:
    """When not even the loss is finite, there is nothing to compare a gradient with."""
    rows = [
        Row(name, array.shape, None, "WRONG" if k in overflowed else "not checked")
        for k, (name, array) in enumerate(zip(subject.names, subject.given, strict=True))
    ]
    message = f"{are([subject.names[k] for k in overflowed], 'wrong')}. {NONFINITE.sentence}"
    finding = Finding(subject.labels[overflowed[-1]].key, NONFINITE.kind, message)
    return Report(rows, [finding], _overflow(subject), "inspection")


def _overflow(subject: Subject) -> list[str]:
    """A note on where the loss first stops being finite, if it does."""
    tape = record(subject, subject.given)
    step = next((var for var, value in tape.values.items() if not np.isfinite(value).all()), None)
    if step is None:
        return []
    if step.op is None or not all(np.isfinite(x).all() for x in constants(step)):
        return ["The weights or the data already hold NaN or infinity."]
    return [f"In the loss, the first to give NaN or infinity is {step.op.name} ({step.site})."]


def _report(diagnosis: Diagnosis, notes: list[str]) -> Report:
    truth = diagnosis.truth
    parts = zip(truth.references, diagnosis.subject.names, diagnosis.claims, strict=True)
    rows = [reference.row(name, claim) for reference, name, claim in parts]
    notes = notes + truth.notes + [_NO_GUARD] * (diagnosis.unexplained and not truth.replay)
    method = "autodiff" if truth.replay else "finite differences"
    return Report(rows, diagnosis.findings, notes, method)


def _weaknesses(diagnosis: Diagnosis) -> Iterator[str]:
    """The reasons why agreement at these weights might not mean much."""
    truth, names = diagnosis.truth, diagnosis.subject.names
    if all(largest(reference.values) < 1e-7 for reference in truth.references):
        yield "all gradients are near zero"
    elif small := [n for n, r in zip(names, truth.references, strict=True) if r.is_negligible]:
        yield f"the gradient of {listing(small)} is near zero"
    if not truth.replay:
        if max(map(largest, truth.point)) < 0.1:
            yield "they are so small that an activation may act as a straight line"
        return
    if saturated := truth.replay.network.saturated():
        yield f"nearly all units of {listing(saturated)} are saturated, so little gets through them"
    if idle := truth.replay.network.idle():
        yield f"the slope of {listing(idle)} is 1 at every unit, so leaving it out would not show"

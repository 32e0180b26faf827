"""Checking a hand-written gradient or training step against the loss that it is meant for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.diagnosis import Diagnosis
from tinygrad_mlp.check.differences import Point, nudged
from tinygrad_mlp.check.patterns import NONFINITE
from tinygrad_mlp.check.recording import record
from tinygrad_mlp.check.reference import EPSILON, largest, precision_of
from tinygrad_mlp.check.report import Finding, Report, Row, are, listing
from tinygrad_mlp.check.subject import Subject, UpdateSubject
from tinygrad_mlp.check.truth import Truth, find_truths, rounding_rtol
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import interpreter, recording, setting
from tinygrad_mlp.engine.trees import Tree

_MOST_HALVINGS = 30
_SINGLE = float(np.finfo(np.float32).eps)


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
        ExitStack() as afterwards,
    ):
        afterwards.callback(subject.restore)
        subject.require_repeatable()
        # A loss that stores its weights must not be left with Tensors.
        afterwards.callback(subject.loss, subject.given)
        return _verdict(subject)


def _verdict(subject: Subject) -> Report:
    # In float64, rounding is too small to be mistaken for a bug, or to hide one. Overflow is
    # another matter: that must be looked for in the user's own dtype.
    point = [array.astype(np.float64) for array in subject.given]
    claims = enumerate(subject.claims(subject.given))
    overflowed = {k: claim for k, claim in claims if not np.isfinite(claim).all()}
    has_loss = np.isfinite(subject.loss(point))
    if overflowed:
        if has_loss:
            report = _report(_diagnose(subject, point, overflowed))
        else:
            report = _without_truth(subject, list(overflowed))
        return replace(report, notes=[*_overflow(subject), *report.notes])
    if not has_loss:
        reason = " ".join(["The loss is not finite.", *_overflow(subject)])
        if (tamer := _at_tamer_weights(subject, point, reason)) is None:
            raise ValueError(f"{reason} A gradient can only be checked where the loss is a number.")
        return tamer

    diagnosis = _diagnose(subject, point, {})
    report = _report(diagnosis)
    if diagnosis.wrong:
        _require_unrounded(subject, point)
    if diagnosis.wrong and diagnosis.truth.near_log_zero:
        reason = "Some probabilities are so near 0 or 1 that the loss no longer follows them."
        tamer = _at_tamer_weights(subject, point, reason)
        return report if tamer is None else tamer
    if diagnosis.unexplained and not diagnosis.truth.replay and _is_cross_entropy(subject, point):
        # With no graph we cannot see a guard such as log(p + 1e-9). But its effect falls away
        # far faster than that of any mistake when the network is made less sure of itself.
        reason = "The two differ at your weights, as happens when a loss clips tiny probabilities."
        tamer = _at_tamer_weights(subject, point, reason)
        return tamer if tamer is not None and _is_clearer(tamer, report) else report
    return report


def _is_cross_entropy(subject: Subject, point: Point) -> bool:
    """Zero weights make all C classes equally likely, which costs a round multiple of log C."""
    loss = subject.loss([np.zeros_like(array) for array in point])
    multiples = loss / np.log([2, *(n for array in point for n in array.shape if n > 2)])
    multiples = np.maximum(multiples, 1 / multiples)
    return bool(np.any(abs(multiples - np.rint(multiples)) < 1e-4 * multiples))


def _is_clearer(tamer: Report, report: Report) -> bool:
    if tamer.ok:
        before, after = (max(row.error or 0 for row in r.rows) for r in (report, tamer))
        return after < before / 5  # halving the weights divides the effect of a mistake by 4
    before, after = (sum(row.verdict == "WRONG" for row in r.rows) for r in (report, tamer))
    return after < before or all(finding.kind != "unknown" for finding in tamer.findings)


def _diagnose(subject: Subject, point: Point, overflowed: dict[int, Array]) -> Diagnosis:
    """Compare with each gradient that counts as right, and keep the most favourable outcome."""
    truths = find_truths(subject, point)
    point = truths[0].point
    claims = [overflowed.get(k, claim) for k, claim in enumerate(subject.claims(point))]
    if not truths[0].replay and not any(r.values.any() for r in truths[0].references):
        _require_dependence(subject, point, claims)

    precision = precision_of(*(c for k, c in enumerate(claims) if k not in overflowed))
    if not any(_agrees(_allowing(precision, subject, truth), claims) for truth in truths):
        precision = max(precision, _hidden_precision(subject, point, claims))
    truths = [_allowing(precision, subject, truth) for truth in truths]
    agreeing = [truth for truth in truths if _agrees(truth, claims)]
    diagnoses = []
    for truth in agreeing[-1:] or truths:
        diagnoses.append(Diagnosis(subject, truth, claims))
        if not diagnoses[-1].unexplained:
            return diagnoses[-1]
    return diagnoses[0]


def _agrees(truth: Truth, claims: list[Array]) -> bool:
    return all(r.accepts(claim) for r, claim in zip(truth.references, claims, strict=True))


def _allowing(precision: float, subject: Subject, truth: Truth) -> Truth:
    """`truth`, with room for the rounding in a claim that was computed to this precision."""
    overall = max(largest(reference.values) for reference in truth.references)
    references = [
        replace(
            reference,
            doubt=reference.doubt + subject.blur(array, precision) + 4 * precision * overall,
            rtol=max(reference.rtol, rounding_rtol(precision)),
        )
        for reference, array in zip(truth.references, truth.point, strict=True)
    ]
    return replace(truth, references=references)


def _hidden_precision(subject: Subject, point: Point, claims: list[Array]) -> float:
    """Find out whether float32 is used along the way: then the claims move in jerks."""
    ahead, behind = (subject.claims(nudged(point, size)) for size in (2 * _SINGLE, -2 * _SINGLE))
    jerk = max(largest(a + b - 2 * c) for a, b, c in zip(ahead, behind, claims, strict=True))
    return _SINGLE if 1e-9 < jerk / (max(map(largest, claims)) or 1) < 1e-4 else EPSILON


def _require_dependence(subject: Subject, point: Point, claims: list[Array]) -> None:
    losses = {subject.loss(_shrunk(point, halvings)) for halvings in (0, 1, _MOST_HALVINGS)}
    if len(losses) == 1 and any(map(np.any, claims)):
        raise ValueError(
            "The loss does not change when params does. Take the weights from its first argument, "
            "not from a global variable or an object."
        )


def _require_unrounded(subject: Subject, point: Point) -> None:
    """A loss that was rounded for printing is a staircase, whose slope is zero."""
    losses = [subject.loss(nudged(point, size)) for size in (0, 1e-3, 1e-2, 1e-1)]
    is_short = all(abs(loss) < 1e4 and round(loss, 8) == loss for loss in losses)
    # Whole numbers, float32 values and constants have few decimals without having been rounded.
    if (
        is_short
        and len(set(losses)) > 1
        and any(float(np.float32(loss)) != loss for loss in losses)
    ):
        raise ValueError(
            f"The loss seems to be rounded (it is {losses[0]}), which hides its slope. Return it "
            "with all its digits, and round it only for printing."
        )


def _shrunk(point: Point, halvings: int) -> Point:
    return [np.asarray(array * 0.5**halvings) for array in point]


def _at_tamer_weights(subject: Subject, point: Point, reason: str) -> Report | None:
    """Check at weights halved until the loss is near that of a network with no opinion."""
    modest = subject.loss(_shrunk(point, 2 * _MOST_HALVINGS))
    for halvings in range(1, _MOST_HALVINGS + 1):
        tamer = _shrunk(point, halvings)
        if abs(subject.loss(tamer) - modest) < abs(modest) / 5:
            report = _report(_diagnose(subject, tamer, {}))
            note = f"{reason} So the check was made with the weights divided by {2**halvings}."
            return replace(report, notes=[note, *report.notes])
    return None


def _without_truth(subject: Subject, overflowed: list[int]) -> Report:
    """When not even the loss is finite, there is nothing to compare a gradient with."""
    rows = [
        Row(name, array.shape, None, "WRONG" if k in overflowed else "not checked")
        for k, (name, array) in enumerate(zip(subject.names, subject.given, strict=True))
    ]
    message = f"{are([subject.names[k] for k in overflowed], 'wrong')}. {NONFINITE.sentence}"
    finding = Finding(subject.labels[overflowed[-1]].key, NONFINITE.kind, message)
    return Report(rows, [finding], [], "inspection")


def _overflow(subject: Subject) -> list[str]:
    """A note on where the loss first stops being finite, if it does."""
    steps = record(subject, subject.given).tape.steps
    step = next((step for step in steps if not np.isfinite(step.out).all()), None)
    if step is None:
        return []
    if not step.sources or not all(np.isfinite(x).all() for x in step.constants):
        return ["The weights or the data already hold NaN or infinity."]
    return [f"In the loss, the first to give NaN or infinity is {step.op.name} ({step.site})."]


def _report(diagnosis: Diagnosis) -> Report:
    truth, names = diagnosis.truth, diagnosis.subject.names
    parts = zip(truth.references, names, diagnosis.claims, strict=True)
    rows = [reference.row(name, claim) for reference, name, claim in parts]
    findings = diagnosis.findings
    notes = truth.notes + ([] if findings else list(_weaknesses(diagnosis)))
    return Report(rows, findings, notes, "autodiff" if truth.replay else "finite differences")


def _weaknesses(diagnosis: Diagnosis) -> Iterator[str]:
    """The reasons why a pass might not mean much."""
    truth = diagnosis.truth
    faint = [
        n for n, r in zip(diagnosis.subject.names, truth.references, strict=True) if r.is_faint
    ]
    if all(largest(reference.values) < 1e-7 for reference in truth.references):
        yield "This pass is weak: all gradients are near zero. Try again with random weights."
    elif faint:
        yield f"This pass is weak for {listing(faint)}: the gradient there is near zero."
    saturated = truth.replay.network.saturated() if truth.replay else []
    if saturated:
        yield (
            f"This pass is weak: nearly all units of {listing(saturated)} are saturated, so little "
            "gradient gets through them. Try again with smaller weights or scaled inputs."
        )
    if idle := truth.replay.network.idle() if truth.replay else []:
        yield (
            f"This pass is weak: the slope of {listing(idle)} is 1 at every unit, so leaving it "
            "out would not show. Try again with larger, random weights."
        )
    if diagnosis.counts.batch == 1:
        yield "This pass is weak in one way: a batch of one cannot tell a sum from a mean."

"""Checking a hand-written gradient or training step against the loss that it is meant for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.differences import Point, value_at
from tinygrad_mlp.check.common.patterns import NONFINITE
from tinygrad_mlp.check.common.reference import largest
from tinygrad_mlp.check.common.report import Finding, Report, Row, are, listing
from tinygrad_mlp.check.handwritten.comparing import compare, is_clipped, most_favourable
from tinygrad_mlp.check.handwritten.diagnosis import Diagnosis
from tinygrad_mlp.check.handwritten.discovery import discover
from tinygrad_mlp.check.handwritten.guards import is_near_log_zero
from tinygrad_mlp.check.handwritten.layer import LayerSubject
from tinygrad_mlp.check.handwritten.mending import mend
from tinygrad_mlp.check.handwritten.replay.network import constants
from tinygrad_mlp.check.handwritten.replay.recording import record
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.update import UpdateSubject
from tinygrad_mlp.check.repair import Repair
from tinygrad_mlp.check.repair.sandbox import silence
from tinygrad_mlp.engine.mode import interpreter, recording, setting
from tinygrad_mlp.engine.sites import Site, is_users_file

_MOST_HALVINGS = 40
_NO_GUARD = (
    "No guard on a logarithm is seen to explain the difference, so it counts, even if it "
    "fades at smaller weights. Look for a clip or a threshold that only large values reach."
)


def verify(
    loss_fn: Callable[..., Any], grad_fn: Callable[..., Any] | None, params: Any, *args: Any
) -> Report:
    """Check that `grad_fn` gives the gradient of `loss_fn`; if not, find the line and mend it.

    Both are plain NumPy or Python, called as `fn(params, *args)`. `params` is an array, a list,
    tuple or dict of arrays, or an object that holds the weights, whose own methods are called
    without it. `grad_fn` returns the gradients or leaves them in attributes; it is None if
    `loss_fn` gives them too.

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
    update_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    lr: float | None = 0.1,
) -> Report:
    """Like `verify`, for a step of gradient descent that changes `params` or returns new ones.

    `lr` is the learning rate that the step uses. With None it is found, and the report gives it.

    >>> def step(w):
    ...     w += 0.1 * np.cos(w)
    >>> tg.verify_update(lambda w: np.sum(np.sin(w)), step, np.ones(3), lr=0.1).findings[0].kind
    'sign'
    """
    return _check(UpdateSubject(loss_fn, update_fn, params, args, lr=lr))


def verify_layer(forward: Any, backward: Any, *inputs: Any) -> Report:
    """Like `verify`, for one layer: `out, cache = forward(*inputs)`, then `backward(d_out, cache)`.

    An object with the methods `forward` and `backward` is checked, its weights included, by
    `verify_layer(layer, *inputs)`.

    >>> def forward(x):
    ...     return np.tanh(x), x
    >>> def backward(d_out, x):
    ...     return d_out * (1 - np.tanh(x) ** 2)
    >>> tg.verify_layer(forward, backward, np.linspace(-1, 1, 5)).ok
    True
    """
    if not callable(backward):
        if not (hasattr(forward, "forward") and hasattr(forward, "backward")):
            raise TypeError(
                "verify_layer takes two functions, or an object with forward and backward methods."
            )
        inputs = inputs if backward is None else (backward, *inputs)
        forward, backward = forward.forward, forward.backward
    return _check(LayerSubject(forward, backward, inputs))


def _check(subject: Subject) -> Report:
    # Overflow is something for the report to explain, not for NumPy or detect_anomaly to stop at.
    with (
        np.errstate(all="ignore"),
        setting(recording, True),
        setting(interpreter, None),
        subject.backup,
        silence(),
    ):
        try:
            discover(subject)
        except Exception as error:
            if is_users_file(Site.of(error).file):
                error.add_note(subject.calls())
            raise
        keeps_state = subject.keeps_state()
        report = _verdict(subject)
    if keeps_state and not (subject.lr and (report.ok or report.patch)):
        raise ValueError(
            f"Your {subject.role} gave different results for the same arguments. It keeps "
            "something between calls, such as momentum or a sum that is never reset to zero."
        )
    note = (
        "Your step keeps something between calls, such as momentum. Only the next one was checked."
    )
    return replace(report, notes=report.notes + [note] * keeps_state)


def _verdict(subject: Subject) -> Report:
    # In float64, rounding is too small to be mistaken for a bug, or to hide one. Overflow is
    # another matter: that must be looked for in the user's own dtype.
    point = [array.astype(np.float64) for array in subject.given]
    claims = enumerate(subject.claims(subject.given))
    if overflowed := {k: claim for k, claim in claims if not np.isfinite(claim).all()}:
        if not np.isfinite(subject.loss(point)):
            return _without_truth(subject, list(overflowed))
        return _report(
            compare(subject, point, overflowed),
            _overflow(subject),
            is_mendable=not _overflow(subject),
        )

    outcomes, notes = _within_range(subject, point)
    diagnosis = outcomes[-1]
    weaknesses = [] if diagnosis.wrong else list(_weaknesses(diagnosis))
    if diagnosis.wrong or weaknesses:
        subject.require_unrounded(point)
    notes += [f"The check at your weights is weak: {weakness}." for weakness in weaknesses]
    # A rate that was fitted at one point proves little until it holds at another.
    if (weaknesses or (subject.finds_rate and not diagnosis.wrong)) and (
        second := _second_look(subject, point)
    ):
        outcome = "the table is for those" if second[-1].wrong else "it passes there too"
        if weaknesses or second[-1].wrong:
            opening = "So it" if weaknesses else "The check"
            notes.append(f"{opening} was repeated at weights of ordinary size, and {outcome}.")
        outcomes = second if second[-1].wrong else outcomes
    if not outcomes[-1].wrong and diagnosis.counts.batch == 1 and subject.has_own_loss:
        notes.append("This pass is weak: a batch of one cannot tell a sum from a mean.")
    return _report(outcomes, notes)


def _within_range(subject: Subject, point: Point) -> tuple[list[Diagnosis], list[str]]:
    """Compare at `point`, halved no more often than it takes for floats to hold the loss."""

    def halved(times: int) -> Point:
        return [np.asarray(array / 2**times) for array in point]

    tries, reason = range(_MOST_HALVINGS), "The loss is not finite."
    times = next((k for k in tries if np.isfinite(value_at(subject.loss, halved(k)))), None)
    if times is None:
        remedy = "A gradient can only be checked where the loss is a number."
        raise ValueError(" ".join([reason, *_overflow(subject), remedy]))
    outcomes = compare(subject, halved(times))
    if outcomes[-1].wrong:
        unguarded = outcomes[-1].unguarded_loss
        clear = next((k for k in tries[times:] if not is_near_log_zero(unguarded, halved(k))), 0)
        if clear > times:
            reason = "Some probabilities are so near 0 or 1 that the loss no longer follows them."
            times, outcomes = clear, compare(subject, halved(clear))
    note = f"{reason} So the check was made with the weights divided by {2**times}."
    return outcomes, [note] if times else []


def _second_look(subject: Subject, point: Point) -> list[Diagnosis] | None:
    """Compare at weights of the size that networks start with. Signs and symmetries stay."""
    rng = np.random.default_rng(0)
    units = [a / largest(a) if a.any() else rng.uniform(-1, 1, a.shape) for a in point]
    ordinary = [np.asarray(a * rng.uniform(0.7, 1) / max([1, *a.shape]) ** 0.25) for a in units]
    with suppress(ValueError):  # not every function is defined there
        for smaller in ([np.asarray(a / divisor) for a in ordinary] for divisor in (1, 2, 4, 8)):
            claims = subject.claims(smaller)
            # A gradient that was computed beforehand claims nothing about other weights.
            if not is_clipped(claims) and not all(
                map(np.array_equal, subject.claims(point), claims)
            ):
                return _within_range(subject, smaller)[0]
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


def _report(outcomes: list[Diagnosis], notes: list[str], is_mendable: bool = True) -> Report:
    diagnosis = most_favourable(outcomes)
    subject, truth = diagnosis.subject, diagnosis.truth
    parts = zip(truth.references, subject.names, diagnosis.claims, strict=True)
    rows = [reference.row(name, claim) for reference, name, claim in parts]
    mends, repair = mend(outcomes) if diagnosis.wrong and is_mendable else ([], Repair())
    findings = diagnosis.findings(mends, _bounds(repair))
    notes = subject.notes + notes + truth.notes + [repair.obstacle] * bool(repair.obstacle)
    if any(finding.kind == "unknown" for finding in findings) and not truth.replay:
        notes.append(_NO_GUARD)
    if diagnosis.wrong and subject.redraws:
        notes.append(
            f"Your {subject.role} draws random numbers of its own. A dropout mask must be kept "
            "from the forward pass, not drawn again."
        )
    if subject.rate:
        notes.append(
            f"The learning rate was found to be {subject.rate:.6g}. "
            "It takes up any constant factor, as of a sum for a mean."
        )
    method = "autodiff" if truth.replay else "finite differences"
    is_guess = any(edit.doubt for edit in repair.edits)
    return Report(rows, findings, notes, method, "" if is_guess else repair.patch)


def _bounds(repair: Repair) -> str:
    """Where a slip that no edit mends must lie."""
    if not (wrong := repair.first_wrong):
        return ""
    where = f" No small edit mends it. What {wrong} computes is wrong (`{wrong.text}`)"
    if not (right := repair.last_right):
        return f"{where}: look there, and at what leads to it."
    return f"{where}, and what {right} computes still gives right gradients: look between them."


def _weaknesses(diagnosis: Diagnosis) -> Iterator[str]:
    """The reasons why agreement at these weights might not mean much."""
    truth, names = diagnosis.truth, diagnosis.subject.names
    if all(largest(reference.values) < 1e-7 for reference in truth.references):
        yield "all gradients are near zero"
    elif small := [n for n, r in zip(names, truth.references, strict=True) if r.is_negligible]:
        yield f"the gradient of {listing(small)} is near zero"
    if ones := [
        n for n, x in zip(names, truth.point, strict=True) if x.size > 1 and np.allclose(x, 1)
    ]:
        yield f"{are(ones, 'all ones')}, so leaving out that factor would not show"
    if not truth.replay:
        if max(map(largest, truth.point)) < 0.1:
            yield "they are so small that an activation may act as a straight line"
        return
    if saturated := truth.replay.network.saturated():
        yield f"nearly all units of {listing(saturated)} are saturated, so little gets through them"
    if idle := truth.replay.network.idle():
        yield f"the slope of {listing(idle)} is 1 at every unit, so leaving it out would not show"

"""The true gradient of the user's loss: by autodiff if it can be recorded, or else measured."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.check.differences import CLEAR_OF_KINKS, Gauge, Point, nudged, random_direction
from tinygrad_mlp.check.network import Network, Replay
from tinygrad_mlp.check.recording import record
from tinygrad_mlp.check.reference import Reference, precision_of
from tinygrad_mlp.check.report import Label, listing
from tinygrad_mlp.check.subject import Subject
from tinygrad_mlp.check.tape import Step

_RTOL = 1e-6
_MEASURED_RTOL = 1e-5
_MOST_ELEMENTS = 1000  # to measure one by one, which lets a report point to the worst
_GUARD = 1e-4  # a constant this close to 0 or 1 is only there to keep a logarithm finite
_LOGS = ("log", "log2", "log10")
_BEFORE_LOGS = ("add", "subtract", "maximum", "minimum", "index", "reshape", "transpose", "copy")


@dataclass
class Truth:
    """The true gradient at `point`. It comes with a `replay` if the loss could be recorded."""

    point: Point
    references: list[Reference]
    layers: list[list[int]]  # the parameters of each, starting from the loss
    replay: Replay | None = None
    notes: list[str] = field(default_factory=list)
    near_log_zero: bool = False  # so near that rounding or a guard decides the gradient


def find_truths(subject: Subject, point: Point) -> list[Truth]:
    """The gradients that count as right near `point`. Usually there is one.

    If the loss guards a logarithm, as in `np.log(p + 1e-9)`, the gradient without the guard
    counts too, and comes first: that is the one that everybody writes.
    """
    # At a kink any slope is as good as another, so we step off it by a hair.
    beside = nudged(point, 1e-9)
    recording = record(subject, beside)
    if recording.root is None:
        return [_measured(subject, point, recording.obstacle)]
    network = Network(recording.tape.parameters, recording.tape.steps, recording.root)
    precision = precision_of(*(step.out for step in network.steps))
    faithful = _replayed(network, beside, precision)
    if not _is_finite(faithful):
        reason = "Autodiff gives NaN or infinity here, as it does for np.sqrt at 0."
        return [_measured(subject, point, reason)]
    if not _passes_spot_check(subject, network, point, precision):
        return [_measured(subject, point, recording.obstacle)]

    guards, smallest = _remove_guards(network)
    truths = [faithful]
    if guards and _is_finite(unguarded := _replayed(network, beside, precision)):
        truths.insert(0, unguarded)
        pairs = zip(faithful.references, unguarded.references, strict=True)
        if not all(exact.accepts(r.values.reshape(r.shape)) for exact, r in pairs):
            unguarded.notes.append(
                f"The small constant or clip that guards the logarithm ({listing(guards)}) changes "
                "the gradient. It was left out of the comparison, as it is from the usual formulas."
            )
    for truth in truths:
        truth.near_log_zero = smallest < 1e7 * precision
    return truths


def rounding_rtol(precision: float) -> float:
    """The relative error to put down to rounding, for arithmetic of this precision."""
    return max(_RTOL, 1000 * precision)


def _replayed(network: Network, point: Point, precision: float) -> Truth:
    replay = Replay(network, point)
    gradients = replay.gradients()
    rounding = max(1e-12, 30 * precision)
    references = [
        Reference(g.shape, g.ravel(), np.full(g.size, rounding * moves), rounding_rtol(precision))
        for g, moves in zip(gradients.values(), replay.sensitivity(gradients), strict=True)
    ]
    return Truth(point, references, network.layers, replay)


def _is_finite(truth: Truth) -> bool:
    return all(np.isfinite(r.values + r.doubt).all() for r in truth.references)


def _passes_spot_check(subject: Subject, network: Network, point: Point, precision: float) -> bool:
    """Whether the recording has the slope of the real loss, along one random direction."""
    point, rng = nudged(point, 1e-5), np.random.default_rng(0)
    direction = {k: random_direction(array, rng) for k, array in enumerate(point)}
    measured = Gauge(subject.loss, point, precision).slope(direction)
    terms = [np.vdot(g, direction[k]) for k, g in Replay(network, point).gradients().items()]
    tolerance = measured.doubt + rounding_rtol(precision) * np.abs(terms).sum()
    return bool(abs(sum(terms) - measured.value) <= tolerance)


def _remove_guards(network: Network) -> tuple[list[str], float]:
    """Make each guard before a logarithm too small to matter.

    Returns the guards' lines, and the smallest number that a logarithm would get without them.
    """

    def relaxed(x: Any) -> Any:
        if isinstance(x, Step) or np.size(x) != 1 or not 0 < abs(x - np.rint(x)) <= _GUARD:
            return x
        return np.rint(x) + 1e-300

    lines, smallest = [], np.inf
    for log in (step for step in network.steps if step.op.name in _LOGS):
        step = log.sources[0]
        lowest = np.min(step.out, initial=np.inf)
        while len(step.sources) == 1 and step.op.name in _BEFORE_LOGS:
            inputs = list(map(relaxed, step.inputs))
            if any(new is not old for new, old in zip(inputs, step.inputs, strict=True)):
                step.inputs = inputs
                lines.append(str(step.site))
            step = step.sources[0]
        if step.out.min(initial=0) >= 0 and step.out.max(initial=0) <= 1:  # probabilities
            lowest = min(lowest, np.min(np.minimum(step.out, 1 - step.out), initial=np.inf))
        smallest = min(smallest, lowest)
    return lines, smallest


def _measured(subject: Subject, point: Point, reason: str) -> Truth:
    precision = precision_of(subject.raw_loss(point))
    rtol = max(_MEASURED_RTOL, rounding_rtol(precision))
    gauge = Gauge(subject.loss, point, precision)
    references = gauge.gradient(rtol, _MOST_ELEMENTS)
    if gauge.met_kink:
        point = nudged(point, CLEAR_OF_KINKS)
        references = Gauge(subject.loss, point, precision).gradient(rtol, _MOST_ELEMENTS)
    note = (
        "Autodiff could not follow the loss, so finite differences took over. They give a sound "
        f"verdict, but cannot name a mistake inside the backward pass. {reason}"
    )
    return Truth(point, references, _guess_layers(subject.labels), notes=[note])


def _guess_layers(labels: list[Label]) -> list[list[int]]:
    """With no graph to go by, trust the numbers in the names, or else the order w, b, w, b."""
    layers: dict[int, list[int]] = {}
    for k, (key, name) in enumerate(labels):
        numbers = [] if isinstance(key, int) else re.findall(r"\d+", name)
        layers.setdefault(int(numbers[0]) if numbers else k // 2, []).append(k)
    return [layers[number] for number in sorted(layers, reverse=True)]

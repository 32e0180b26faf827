"""The true gradient of the user's loss: by autodiff if it can be recorded, or else measured."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tinygrad_mlp.check.common.differences import (
    CLEAR_OF_KINKS,
    FiniteDifferences,
    Function,
    Point,
    perturbed,
    random_direction,
)
from tinygrad_mlp.check.common.reference import Reference, precision_of, rounding_rtol
from tinygrad_mlp.check.common.report import Label, listing
from tinygrad_mlp.check.handwritten import guards
from tinygrad_mlp.check.handwritten.replay.network import Network, Replay
from tinygrad_mlp.check.handwritten.replay.recording import record
from tinygrad_mlp.check.handwritten.subject import Subject

_MEASURED_RTOL = 1e-5
_MOST_ELEMENTS = 1000  # to measure one by one, which lets a report point to the worst
_PATIENCE = 0.2  # seconds for one run of the loss for each of them
_MEASURED = "Autodiff could not follow the loss, so finite differences took over. "
_UNGUARDED = (
    "The small constant or clip that guards the logarithm ({}) was left out of the comparison, as "
    "it is from the usual formulas."
)


@dataclass
class Truth:
    """The gradient of `loss` at `point`. It comes with a `replay` if the loss was recorded."""

    loss: Function
    point: Point
    references: list[Reference]
    layers: list[list[int]]  # the parameters of each, starting from the loss
    replay: Replay | None = None
    notes: list[str] = field(default_factory=list)


def find_truths(subject: Subject, point: Point, is_quick: bool) -> Iterator[Truth]:
    """The gradient of the loss near `point`; then, if it has guards, its gradient without them."""
    # At a kink any slope is as good as another, so we step off it by a hair.
    beside = perturbed(point, 1e-9)
    tape = record(subject, beside)
    obstacle = tape.obstacle()
    has_leaked = bool(tape.error or tape.loose_ends())
    if tape.program.outputs:
        network = Network(tape.program, tape.values)
        precision = precision_of(*(tape.values[step] for step in network.steps))
        truth = _replayed(network, beside, precision)
        if not all(np.isfinite(r.values + r.atol).all() for r in truth.references):
            obstacle = "Autodiff gives NaN or infinity here, as it does for np.sqrt at 0."
        elif _passes_spot_check(subject, network, point, precision, has_leaked):
            yield truth
            if lines := guards.remove_from_program(network.program):
                truth = _replayed(network, beside, precision)
                yield replace(truth, notes=[_UNGUARDED.format(listing(lines))])
            return

    yield _measured(subject, subject.loss, point, [_MEASURED + obstacle], is_quick)
    loss, sizes = guards.remove_from_code(subject, point)
    if sizes:
        notes = [_MEASURED + obstacle, _UNGUARDED.format(listing(map(str, sizes)))]
        yield _measured(subject, loss, point, notes, is_quick)


def _replayed(network: Network, point: Point, precision: float) -> Truth:
    replay = Replay(network, point)
    gradients = replay.gradients()
    rounding = max(1e-12, 30 * precision)
    references = [
        Reference(g.shape, g.ravel(), np.full(g.size, rounding * moves), rounding_rtol(precision))
        for g, moves in zip(gradients.values(), replay.sensitivity(gradients), strict=True)
    ]

    def loss(point: Point) -> float:
        return float(network.program.evaluate(*point)[network.program.outputs[0]].item())

    return Truth(loss, point, references, network.layers, replay)


def _passes_spot_check(
    subject: Subject, network: Network, point: Point, precision: float, has_leaked: bool
) -> bool:
    """Whether the recording has the slope of the real loss, along one random direction.

    If values leaked out of it, it must also reach every parameter, and agree on more than zero.
    """
    point, rng = perturbed(point, 1e-5), np.random.default_rng(0)
    direction = {k: random_direction(array, rng) for k, array in enumerate(point)}
    measured = FiniteDifferences(subject.loss, point, precision).slope(direction)
    terms = [np.vdot(g, direction[k]) for k, g in Replay(network, point).gradients().items()]
    tolerance = measured.error + rounding_rtol(precision) * np.abs(terms).sum()
    is_whole = len(network.behind[network.program.outputs[0]]) == len(point)
    if has_leaked and not (is_whole and np.abs(terms).sum() > 100 * measured.error):
        return False
    return bool(abs(sum(terms) - measured.value) <= tolerance)


def _measured(
    subject: Subject, loss: Function, point: Point, notes: list[str], is_quick: bool
) -> Truth:
    start = time.perf_counter()
    precision = precision_of(subject.raw_loss(point))
    most = 0 if is_quick else min(_MOST_ELEMENTS, int(_PATIENCE / (time.perf_counter() - start)))
    rtol = max(_MEASURED_RTOL, rounding_rtol(precision))
    differences = FiniteDifferences(loss, point, precision)
    references = differences.gradient(rtol, most)
    if differences.met_kink:
        point = perturbed(point, CLEAR_OF_KINKS)
        references = FiniteDifferences(loss, point, precision).gradient(rtol, most)
    return Truth(loss, point, references, _guess_layers(subject.labels), notes=notes)


def _guess_layers(labels: list[Label]) -> list[list[int]]:
    """With no graph to go by, trust the numbers in the names, or else the order w, b, w, b."""
    layers: dict[int, list[int]] = {}
    for k, (key, name) in enumerate(labels):
        numbers = [] if isinstance(key, int) else re.findall(r"\d+", name)
        layers.setdefault(int(numbers[0]) if numbers else k // 2, []).append(k)
    return [layers[number] for number in sorted(layers, reverse=True)]

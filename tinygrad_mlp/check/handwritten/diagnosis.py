"""The search for the simplest account of a wrong gradient.

We go layer by layer from the loss, as the error does. At the first layer that is wrong we look
for the cheapest set of clues that reproduces the user's numbers. Any mistake among them stays
planted from then on, so that deeper layers are blamed only for what it does not explain.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.common.patterns import Clue, Counts, Match, match
from tinygrad_mlp.check.common.reference import Reference
from tinygrad_mlp.check.common.report import Finding, are, listing
from tinygrad_mlp.check.handwritten.replay.mistakes import Mistake, WrongLayer
from tinygrad_mlp.check.handwritten.replay.network import Hooks, Replay
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.truth import Truth
from tinygrad_mlp.engine.dispatch import Array

_ONE_MISTAKE = 2  # the cost of a planted mistake
_EXACT = 1e-12

_UNKNOWN = Clue("unknown", "None of the usual mistakes gives your numbers. {}")
_OUT_OF_ORDER = Clue(
    "shape",
    "The gradients are right, but not in the order of params: {}. A backward loop finds them last "
    "layer first.",
)
_BEHIND_DROPOUT = (
    " It starts behind the mask at {}: if dropout divides by the share of units kept, the backward "
    "pass must do so too."
)
_AT_THE_OUTPUT = " This is the last layer, so look first at the error at the output."
_ON_THE_WAY = " Going back from the loss, this is where it starts: see how the error gets here."
_NO_UPDATE = (
    "Your step leaves the values as they were, though the true gradient is not zero. Note that "
    "`w = w - lr * dw` makes a new array: return it, or write `w -= lr * dw`."
)


class Hypothesis(NamedTuple):
    """An explanation of one layer: mistakes to plant, and what is left over in each parameter."""

    cost: int
    residual: float
    mistakes: Sequence[Mistake]
    matches: dict[int, Match]


@dataclass
class Cause:
    """A finding in the making: one slip, perhaps made in several places."""

    clues: list[Clue] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # where each clue first shows
    parameters: set[int] = field(default_factory=set)  # all that it spoils


class Diagnosis:
    """Why `claims` differ from `truth`."""

    def __init__(self, subject: Subject, truth: Truth, claims: list[Array]) -> None:
        self.subject, self.truth, self.claims = subject, truth, claims
        self.wrong = [k for k, r in enumerate(truth.references) if not r.accepts(claims[k])]
        self.counts = _counts(subject, truth)
        self.planted: list[Hooks] = []
        self.seen: set[Clue] = set()
        self.causes: dict[tuple[str, str], Cause] = {}

        if places := self._places():
            for k, place in places.items():
                detail = f"{subject.names[place]}'s stands in the place of {subject.names[k]}'s"
                self._blame(_OUT_OF_ORDER._replace(detail=detail), [k])
            return
        nearer: set[int] = set()
        for layer in truth.layers if self.wrong else ():
            self._examine(layer, nearer)
            nearer.update(layer)

    def _places(self) -> dict[int, int]:
        """For each wrong claim, the parameter that it is right for, if they are only shuffled."""
        references = self.truth.references
        places = {}
        for k in self.wrong:
            owners = [j for j in self.wrong if references[j].accepts(self.claims[k])]
            # Two gradients that are each other's negatives would pass a wrong sign off as a swap.
            if len(owners) != 1 or references[k].accepts(-self.claims[k]):
                return {}
            places[k] = owners[0]
        return places if len(set(places.values())) == len(places) else {}

    @property
    def findings(self) -> list[Finding]:
        """What was found, nearest the loss first."""
        names, findings = self.subject.names, list[Finding]()
        right = [name for k, name in enumerate(names) if k not in self.wrong]
        for cause in self.causes.values():
            verdict = are([names[k] for k in sorted(cause.parameters)], "wrong")
            if not findings and 0 < len(right) <= 4:  # beyond that, the table says it better
                verdict += f", {are(right, 'right')}"
            key = self.subject.labels[cause.origins[0]].key
            findings.append(Finding(key, cause.clues[0].kind, f"{verdict}. {self._story(cause)}"))
        return findings

    def _story(self, cause: Cause) -> str:
        kind, sentence, *_ = cause.clues[0]
        story = sentence.replace("{}", listing(clue.detail for clue in cause.clues))
        lr = self.subject.lr
        if kind == "zero" and lr:
            return _NO_UPDATE
        if kind == "scale" and "N" not in cause.clues[0].detail and (masks := self._masks(cause)):
            story = story.partition(". ")[0] + "." + _BEHIND_DROPOUT.format(listing(masks))
        if kind == "scale" and lr:
            return f"{story} (This assumes that your step's learning rate is lr={lr:g}.)"
        if "derivative" in kind and len(self.truth.layers) > 1:  # one line may serve every layer
            layers = listing(self.subject.names[k] for k in cause.origins)
            return f"{story} The slip is in the layer{'s' * (len(cause.origins) > 1)} of {layers}."
        return story

    def _masks(self, cause: Cause) -> list[str]:
        """The lines of the masks that have behind them just the parameters that `cause` spoils."""
        if not self.truth.replay:
            return []
        network = self.truth.replay.network
        return [str(s.site) for s in network.masks if network.behind[s] == cause.parameters]

    def _examine(self, layer: list[int], nearer: set[int]) -> None:
        wrong = [k for k in layer if k in self.wrong]
        if not wrong:
            return
        hypothesis = self._simplest(layer, nearer) or self._partial(wrong)
        patterns = [
            (clue, [k])
            for k in wrong
            if k in hypothesis.matches
            for clue in hypothesis.matches[k].clues
        ]
        replayed = [
            (mistake.clue, self._affected(mistake, wrong)) for mistake in hypothesis.mistakes
        ]
        # A factor in the last layer comes from the loss itself, ahead of any hook further back.
        ahead = [p for p in patterns if not nearer and p[0].kind in ("sign", "scale")]
        if mysteries := [k for k in wrong if k not in hypothesis.matches]:
            self._give_up(mysteries, is_last_layer=not nearer)
        for clue, parameters in ahead + replayed + patterns:
            self._blame(clue, parameters)
        self.planted += [mistake.hooks for mistake in hypothesis.mistakes]

    def _blame(self, clue: Clue, parameters: list[int]) -> None:
        cause = self.causes.setdefault((clue.kind, clue.sentence), Cause())
        cause.clues.append(clue)
        cause.origins.append(parameters[0])
        cause.parameters.update(parameters)
        self.seen.add(clue)

    def _affected(self, mistake: Mistake, in_layer: list[int]) -> list[int]:
        """The wrong parameters that lie behind `mistake`, starting with those of its own layer."""
        assert self.truth.replay
        behind = self.truth.replay.network.behind
        reached = {k for step, at in mistake.hooks for k in behind[step.args[at]]}
        return [k for k in in_layer + self.wrong if k in reached] or in_layer

    def _give_up(self, parameters: list[int], is_last_layer: bool) -> None:
        if self.unexplained:  # whatever went wrong there may well have spoiled this layer too
            self.causes[_UNKNOWN[:2]].parameters.update(parameters)
            return
        k = parameters[0]
        facts = self.truth.references[k].contrast(self.subject.names[k], self.claims[k])
        if self.truth.replay and len(self.truth.layers) > 1:
            facts += _AT_THE_OUTPUT if is_last_layer else _ON_THE_WAY
        self._blame(_UNKNOWN._replace(detail=facts), parameters)

    @property
    def unexplained(self) -> bool:
        """Whether some of the error has no explanation."""
        return _UNKNOWN[:2] in self.causes

    def _partial(self, wrong: list[int]) -> Hypothesis:
        """Where a layer as a whole defies explanation, some of its parameters may not."""
        expected = self._expected(wrong, ())
        matches = {k: found for k in wrong if (found := self._match(k, expected[k], self.seen))}
        return Hypothesis(0, 0, (), matches)

    def _simplest(self, layer: list[int], nearer: set[int]) -> Hypothesis | None:
        best = self._hypothesis(layer, ())
        if (best and best.cost < _ONE_MISTAKE) or not self.truth.replay or self.unexplained:
            return best
        for mistakes in _combinations(
            self._wrong_layer(self.truth.replay, layer, nearer).suspects()
        ):
            if best and (best.cost, best.residual) < (_ONE_MISTAKE * len(mistakes), _EXACT):
                break
            hypothesis = self._hypothesis(layer, mistakes)
            if hypothesis and (best is None or hypothesis[:2] < best[:2]):
                best = hypothesis
        return best

    def _hypothesis(self, layer: list[int], mistakes: Sequence[Mistake]) -> Hypothesis | None:
        """What it takes to explain all of `layer` once `mistakes` are planted, if anything does."""
        if mistakes and self._fails_quickly(layer, mistakes):
            return None
        expected = self._expected(layer, mistakes)
        matches: dict[int, Match] = {}
        clues: set[Clue] = set()
        # The largest goes first: a factor that it proves may then be used for a lone bias.
        for k in sorted(layer, key=lambda k: -self.claims[k].size):
            found = self._match(k, expected[k], self.seen | clues)
            if found is None or (mistakes and not self._is_borne_out(k, found)):
                return None
            matches[k] = found
            clues.update(found.clues)
        cost = sum(clue.cost for clue in clues - self.seen) + _ONE_MISTAKE * len(mistakes)
        return Hypothesis(
            cost, max(found.residual for found in matches.values()), mistakes, matches
        )

    def _fails_quickly(self, layer: list[int], mistakes: Sequence[Mistake]) -> bool:
        """In a large layer the bias alone rules out most mistakes, for a fraction of the work."""
        k = min(layer, key=lambda k: self.claims[k].size)
        if not 10 <= self.claims[k].size < sum(self.claims[j].size for j in layer) / 10:
            return False
        return self._match(k, self._expected([k], mistakes)[k], self.seen) is None

    def _is_borne_out(self, k: int, found: Match) -> bool:
        """A replay must leave right what was right, and do more than scrape past the tolerance."""
        if k not in self.wrong:
            return not found.clues
        return (
            bool(found.clues)
            or found.residual < self.truth.references[k].error(self.claims[k]) / 100
        )

    def _match(self, k: int, expected: Reference, seen: set[Clue]) -> Match | None:
        return match(self.claims[k], expected, self.truth.point[k], self.counts, seen)

    def _expected(self, layer: list[int], mistakes: Sequence[Mistake]) -> dict[int, Reference]:
        """The gradients of `layer` under the mistakes found so far, and `mistakes` besides."""
        references, planted = self.truth.references, self.planted + [m.hooks for m in mistakes]
        if not planted or not self.truth.replay:
            return {k: references[k] for k in layer}
        gradients = self.truth.replay.gradients(planted, layer)
        finite = {k: np.where(np.isfinite(g), g, 0) for k, g in gradients.items()}
        return {k: replace(references[k], values=finite[k].ravel()) for k in layer}

    def _wrong_layer(self, replay: Replay, layer: list[int], nearer: set[int]) -> WrongLayer:
        def rate(hooks: Callable[[float], Hooks]) -> float:
            """The gradient is linear in the rate of an early update, so two replays give it."""
            k = max(layer, key=lambda k: self.claims[k].size)
            # Through a single unit, some rate or other would fit any mistake.
            is_narrow = min(replay.point[j].size for j in layer) < 2
            if self.subject.lr or is_narrow or self.claims[k].shape != replay.point[k].shape:
                return self.subject.lr or 0
            at_0, at_1 = (replay.gradients([*self.planted, hooks(r)], [k])[k] for r in (0, 1))
            change = at_1 - at_0
            return float(np.vdot(self.claims[k] - at_0, change) / np.vdot(change, change))

        network = replay.network
        steps = [
            step
            for step in network.steps
            if not network.behind[step].isdisjoint(layer)
            and network.behind[step].isdisjoint(nearer)
        ]
        return WrongLayer(replay, layer, steps, self.subject.names, self.counts, self.claims, rate)


def _combinations(suspects: list[Mistake]) -> Iterator[Sequence[Mistake]]:
    """Each mistake alone, and then the pairs that can meet in one layer, in the error's order."""
    yield from ([mistake] for mistake in suspects)
    early = [mistake for mistake in suspects if mistake.clue.kind == "updated_too_early"]
    others = [mistake for mistake in suspects if mistake.clue.kind != "updated_too_early"]
    yield from product(early, others)


def _counts(subject: Subject, truth: Truth) -> Counts:
    if truth.replay:
        return Counts(*truth.replay.network.counts())
    return Counts.guess(subject.args, truth.point, [truth.point[k] for k in truth.layers[0]])

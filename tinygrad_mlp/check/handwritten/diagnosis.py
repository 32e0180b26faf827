"""The findings for a wrong gradient: one for each mended line, then what the numbers alone show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tinygrad_mlp.check.common.patterns import Clue, Counts, match
from tinygrad_mlp.check.common.report import Finding, are, listing
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.truth import Truth
from tinygrad_mlp.check.repair import Edit
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import Site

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
_OF_FACTORS = ("scale", "wrong_formula", "extra_term", "missing_term")
_NO_UPDATE = (
    "Your step leaves the values as they were, though the true gradient is not zero. Note that "
    "`w = w - lr * dw` makes a new array: return it, or write `w -= lr * dw`."
)


@dataclass
class Cause:
    """A finding in the making: one slip, perhaps made in several places."""

    clues: list[Clue] = field(default_factory=list)
    parameters: list[int] = field(
        default_factory=list
    )  # all that it spoils, nearest the loss first


class Mend(NamedTuple):
    """An edit, and the `symptoms` that it cured, of just these `parameters`."""

    edit: Edit
    parameters: list[int]
    symptoms: "Diagnosis | None"
    is_in_loss: bool = False


class Diagnosis:
    """How `claims` differ from `truth`."""

    def __init__(self, subject: Subject, truth: Truth, claims: list[Array]) -> None:
        self.subject, self.truth, self.claims = subject, truth, claims
        self.unguarded_loss = truth.loss
        self.order = [k for layer in truth.layers for k in layer]  # the error's own
        self.wrong = [k for k in self.order if not truth.references[k].accepts(claims[k])]
        if truth.replay:
            self.counts = Counts(*truth.replay.network.counts())
        else:
            self.counts = Counts.guess(
                subject.args, truth.point, [truth.point[k] for k in truth.layers[0]]
            )

    def causes(self, parameters: Sequence[int]) -> list[Cause]:
        """What the numbers show of these wrong parameters, nearest the loss first."""
        clues = self._shuffled()
        # The largest goes first: a factor that it proves may then be used for a lone bias.
        for k in sorted(set(parameters) - clues.keys(), key=lambda k: -self.claims[k].size):
            reference, seen = (
                self.truth.references[k],
                {x for found in clues.values() for x in found},
            )
            found = match(self.claims[k], reference, self.truth.point[k], self.counts, seen)
            clues[k] = found.clues if found else []
        causes: dict[tuple[str, str], Cause] = {}
        for k in (k for k in self.wrong if k in parameters):
            for clue in clues[k] or [_UNKNOWN]:
                cause = causes.setdefault(clue[:2], Cause())
                cause.clues.append(clue)
                cause.parameters.append(k)
        return [*causes.values()]

    @property
    def unexplained(self) -> bool:
        """Whether some of the error shows no pattern."""
        return any(cause.clues[0] is _UNKNOWN for cause in self.causes(self.wrong))

    def findings(self, mends: Sequence[Mend] = (), bounds: str = "") -> list[Finding]:
        """What was found, nearest the loss first. `bounds` says where an unknown slip lies."""
        mended = {k for mend in mends for k in mend.parameters}
        found = [(mend.parameters, self._of_mend(mend)) for mend in mends]
        for cause in self.causes([k for k in self.wrong if k not in mended]):
            story = self.story(cause) + bounds * (cause.clues[0] is _UNKNOWN)
            found.append((cause.parameters, Finding(None, cause.clues[0].kind, story)))
        depth = {k: n for n, layer in enumerate(self.truth.layers) for k in layer}
        found.sort(
            key=lambda x: (
                min(map(depth.__getitem__, x[0])),
                x[1].kind == "unknown",
                x[1].line or 0,
            )
        )
        return [*self._with_verdicts(found)]

    def _with_verdicts(self, found: list[tuple[list[int], Finding]]) -> Iterator[Finding]:
        names = self.subject.names
        right = [name for k, name in enumerate(names) if k not in self.wrong]
        for n, (parameters, finding) in enumerate(found):
            verdict = are([names[k] for k in sorted(parameters)], "wrong")
            if not n and 0 < len(right) <= 4:  # beyond that, the table says it better
                verdict += f", {are(right, 'right')}"
            key = self.subject.labels[min(parameters, key=self.order.index)].key
            yield replace(finding, parameter=key, message=f"{verdict}. {finding.message}")

    def _of_mend(self, mend: Mend) -> Finding:
        """A pattern in the numbers names a slip better than the form of its edit does."""
        edit, symptoms = mend.edit, mend.symptoms
        kind, story = edit.kind, edit.why
        if mend.is_in_loss:
            kind = "wrong_loss"
            story = f"The mistake seems to be in the loss or its forward pass. {story}"
        if symptoms:
            layer = next(
                layer for layer in symptoms.truth.layers if set(layer) & set(mend.parameters)
            )
            causes = symptoms.causes([k for k in mend.parameters if k in layer])
            # The gradient of a single neuron is some multiple of the truth, whatever went wrong.
            clues = {clue for cause in causes for clue in cause.clues}
            is_chance = kind not in _OF_FACTORS and any(clue.cost > 1 for clue in clues)
            if clues and _UNKNOWN not in clues and not is_chance:
                cause = next(
                    x
                    for x in symptoms.causes(mend.parameters)
                    if x.clues[0][:2] == causes[0].clues[0][:2]
                )
                kind = cause.clues[0].kind
                story = story if mend.is_in_loss else symptoms.story(cause)
        story += edit.doubt
        for rival in edit.rivals[:2]:
            change = " ".join(rival.after.split())
            story += f" Changing {Site(rival.file, rival.line)} to `{change}` does as well."
        return Finding(None, kind, story, edit.file, edit.line, edit.before, edit.after)

    def _shuffled(self) -> dict[int, list[Clue]]:
        """A clue for each wrong claim, if each is right for another parameter."""
        references, names = self.truth.references, self.subject.names
        places: dict[int, int] = {}
        for k in self.wrong:
            owners = [j for j in self.wrong if references[j].accepts(self.claims[k])]
            # Two gradients that are each other's negatives would pass a wrong sign off as a swap.
            if (
                len(owners) != 1
                or references[k].accepts(-self.claims[k])
                or owners[0] in places.values()
            ):
                return {}
            places[k] = owners[0]
        detail = "{}'s stands in the place of {}'s"
        return {
            k: [_OUT_OF_ORDER._replace(detail=detail.format(names[j], names[k]))]
            for k, j in places.items()
        }

    def story(self, cause: Cause) -> str:
        """What to tell the learner about `cause`."""
        (kind, sentence, detail, *_), k, subject = cause.clues[0], cause.parameters[0], self.subject
        if kind == "unknown":
            return sentence.format(
                self.truth.references[k].contrast(subject.names[k], self.claims[k])
            )
        story = sentence.replace("{}", listing(clue.detail for clue in cause.clues))
        if kind == "zero" and subject.lr:
            return _NO_UPDATE
        if kind == "scale" and "N" not in detail and (masks := self._masks(cause)):
            story = story.partition(". ")[0] + "." + _BEHIND_DROPOUT.format(listing(masks))
        if kind == "scale" and subject.lr:
            rate = subject.lr * subject.unit
            return f"{story} (This assumes that your step's learning rate is lr={rate:g}.)"
        return story

    def _masks(self, cause: Cause) -> list[str]:
        """The lines of the masks that have behind them just the parameters that `cause` spoils."""
        if not self.truth.replay:
            return []
        network = self.truth.replay.network
        return [str(s.site) for s in network.masks if network.behind[s] == set(cause.parameters)]

"""The search: which edit to try next, and when to believe one.

Edits are tried from the likeliest on. One that rights only some answers is kept if nothing about
as simple does better, and the search goes on from there. Where two slips spoil the same answers,
neither edit rights any, so an edit that comes close is taken on trial.
"""

from __future__ import annotations

import heapq
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.common.backup import Backup, within_reach
from tinygrad_mlp.check.repair import doubts, kinds, source
from tinygrad_mlp.check.repair.answers import RIGHT, Answer, Judge
from tinygrad_mlp.check.repair.edits.expression import AMOUNT, Candidate
from tinygrad_mlp.check.repair.observation import Statement, observe
from tinygrad_mlp.check.repair.sandbox import Sandbox, limited_memory, open_channel, silence
from tinygrad_mlp.check.repair.source import Function, shared_start
from tinygrad_mlp.check.repair.version import Version
from tinygrad_mlp.engine.sites import Site

_AS_GOOD = 0.3  # an edit that costs this little more is a rival
_PATIENCE = 0.9  # how much more a whole repair may cost, before a part of one is preferred
_USUAL = 3.0  # the cost up to which edits undo everyday slips
_SHRINKING = ("extra_term", "extra_statement")  # to drop a wrong share always comes closer
_CLOSE = {_USUAL: 0.25, np.inf: 0.8}  # the share of the error that an edit on trial may leave


@dataclass(frozen=True)
class Edit:
    """A confirmed change of the lines `before`, which start at `file` and `line`, to `after`."""

    file: str
    line: int
    before: str
    after: str
    kind: str
    why: str
    mends: list[int]  # the positions of the answers that it improves
    was: Sequence[Answer] = field(repr=False)  # the answers before this edit, and after it
    now: Sequence[Answer] = field(repr=False)
    rivals: Sequence[Edit] = ()  # edits of other lines that do as well
    doubt: str = ""  # why it may be right for this call alone


@dataclass(frozen=True)
class Repair:
    """The edits, in the order found. There is a `patch` only if they make every answer right.

    Otherwise the slip that is left lies after `last_right`, and at or before `first_wrong`.
    `obstacle` says why no search could be made.
    """

    edits: Sequence[Edit] = ()
    patch: str = ""
    last_right: Site | None = None
    first_wrong: Site | None = None
    obstacle: str = ""


def find_repair(
    judge: Judge,
    others: Sequence[Judge] = (),
    *,
    seconds: float = 4,
    allow: Callable[[str], bool] = lambda slip: True,
    reach: Any = None,
) -> Repair:
    """Edit the user's functions that `judge` runs, until its answers are right.

    `others` ask the same questions about other inputs, and must confirm each edit. The search
    takes about `seconds` of processor time at the most. Afterwards it restores all that the judges
    can reach, or else all that `reach` can.
    """
    search, sandbox = _Search(others, time.thread_time() + seconds, allow), Sandbox()
    with silence(), np.errstate(all="ignore"), Backup(reach or (judge, others)) as backup:
        answers = sandbox.attempt(judge)
        sandbox.limit_to_latest()
        functions = source.editable([*sandbox.codes.values()])
        things = backup.things + within_reach([function.objects for function in functions])
        if trespass := sandbox.trespass or open_channel(things):
            return Repair(obstacle=f"No edit was tried, because your code {trespass}.")
        start = Version(judge, sandbox, functions, answers or ())
        # A file may have changed since it was imported.
        start.functions = [
            f
            for f in functions
            if answers and (same := start.answers_with(f)) and not start.changed(same)
        ]
        if not start.functions:
            return Repair(
                obstacle="No edit was tried, because the source of your functions cannot be found."
            )
        with limited_memory():
            return search.mend(start)


class _Find(NamedTuple):
    """An edit that was tried, and did some good."""

    statement: Statement
    edit: Candidate
    answers: Sequence[Answer]
    merit: float


@dataclass
class _Search:
    others: Sequence[Judge]
    deadline: float
    allow: Callable[[str], bool]
    next_look: float = 0

    def mend(self, version: Version, is_on_trial: bool = False) -> Repair:
        if not version.wrong:
            return Repair([], source.patch(version.functions))
        trials = _Trials(self, version)
        for limit in [_USUAL] if is_on_trial else _CLOSE:
            if finds := trials.up_to(limit):
                repair = self._going_on(version, finds, False)
                if repair.edits:
                    return repair
            for near_miss in [] if is_on_trial else trials.near_misses(_CLOSE[limit]):
                if (repair := self._going_on(version, [near_miss], True)).edits:
                    return repair
        return Repair([], "", *version.bounds())

    def _going_on(self, version: Version, finds: list[_Find], is_on_trial: bool) -> Repair:
        """Keep the first of these edits and mend the rest. It counts once it rights something."""
        best, old = finds[0], finds[0].statement.function
        new = old.tidied(best.edit.span, best.edit.text)
        with new.installed():
            edited = version.with_edit(old, new, best.answers)
            rest = self.mend(edited, is_on_trial)
            if edited.wrong == version.wrong and not any(
                edit.now[k].is_right for edit in rest.edits for k in version.changed(best.answers)
            ):
                return Repair()
            start = shared_start(old.text, new.text)
            end = len(new.text) - shared_start(old.text[start:][::-1], new.text[start:][::-1])
            after = observe([new], partial(version.sandbox.attempt, version.judge, 10))
        kind, why = kinds.named(best.edit, best.statement, after, (start - (start == end), end))
        places: dict[tuple[str, int], Edit] = {}
        for edit in (
            _described(x, version) for x in finds if x.edit.cost <= best.edit.cost + _AS_GOOD
        ):
            places.setdefault((edit.file, edit.line), edit)
        chosen, *rivals = places.values()
        doubt = doubts.ambiguity(best.statement, best.edit)
        chosen = replace(chosen, kind=kind, why=why, rivals=rivals, doubt=doubt)
        return replace(rest, edits=_joined(chosen, rest.edits))

    @property
    def has_time(self) -> bool:
        # To ask for processor time is slow, and it passes no faster than the wall clock's.
        if (now := time.perf_counter()) >= self.next_look:
            self.next_look = now + self.deadline - time.thread_time()
        return now < self.next_look


class _Trials:
    """The edits of one version, tried in order of cost."""

    def __init__(self, search: _Search, version: Version) -> None:
        self.search, self.version = search, version
        self.queue: list[tuple[float, int, Statement, Candidate]] = []
        self.order, self.tried = count(), set[str]()
        self.close: list[_Find] = []
        for statement in version.statements:
            for edit in version.candidates(statement) if search.has_time else ():
                if search.allow(edit.kind) and statement.function.holds(edit.span):
                    self._add(statement, edit)

    def up_to(self, limit: float) -> list[_Find]:
        """The confirmed edits that do the most good, the simplest first."""
        version, finds = self.version, list[_Find]()
        while self.queue and self.queue[0][0] <= limit and self.search.has_time:
            *_, statement, edit = heapq.heappop(self.queue)
            function = statement.function.edited(edit.span, edit.text)
            if function.text in self.tried:
                continue
            self.tried.add(function.text)
            if AMOUNT in edit.text:
                for fitted in version.fitted(statement, edit):
                    self._add(statement, fitted)
            elif answers := version.answers_with(function):
                gains = [a.grade - b.grade for a, b in zip(answers, version.answers, strict=True)]
                if min(gains) < 0 or doubts.ignores_argument(statement.function, edit):
                    continue
                if not any(gains):
                    if edit.kind in _SHRINKING:
                        continue
                    shares = (
                        answers[k].distance / (version.answers[k].distance or 1)
                        for k in version.wrong
                    )
                    self.close.append(_Find(statement, edit, answers, min(shares)))
                elif sum(gains) >= max((x.merit for x in finds), default=0) and self._is_confirmed(
                    function, answers
                ):
                    is_whole = all(answer.grade == RIGHT for answer in answers)
                    enough = edit.cost + (2 * _AS_GOOD if is_whole else _PATIENCE)
                    edit = edit._replace(
                        cost=edit.cost + _awkwardness(statement.function, function)
                    )
                    limit = min(limit, enough) if finds else enough
                    finds.append(_Find(statement, edit, answers, sum(gains)))
        most = max((find.merit for find in finds), default=0)
        return sorted((x for x in finds if x.merit == most), key=lambda x: x.edit.cost)

    def near_misses(self, share: float) -> list[_Find]:
        """The two edits so far that leave least of some error, if that is under `share`."""
        distinct: dict[float, _Find] = {}
        for find in self.close:
            distinct.setdefault(round(find.merit, 6), find)
        best = sorted(merit for merit in distinct if merit < share)[:2]
        self.close = [find for find in self.close if round(find.merit, 6) not in best]
        return [distinct[merit] for merit in best]

    def _add(self, statement: Statement, edit: Candidate) -> None:
        heapq.heappush(self.queue, (edit.cost, next(self.order), statement, edit))

    def _is_confirmed(self, function: Function, answers: Sequence[Answer]) -> bool:
        """Whether what the edit rights is right for the other judges too."""
        for judge in self.search.others:
            again = self.version.answers_with(function, judge, patience=10_000)
            if not again or not all(
                again[k].is_right for k in self.version.wrong if answers[k].is_right
            ):
                return False
            if all(answer.is_right for answer in answers) and not all(x.is_right for x in again):
                return False
        return True


def _joined(first: Edit, later: Sequence[Edit]) -> list[Edit]:
    """The edits in order. Two in a row of one line are one, which the deeper slip names."""
    if not later or (later[0].file, later[0].line, later[0].before) != (
        first.file,
        first.line,
        first.after,
    ):
        return [first, *later]
    second = later[0]
    named = second if first.kind in ("scale", "sign") else first
    mends = sorted({*first.mends, *second.mends})
    return [
        replace(
            named,
            before=first.before,
            after=second.after,
            mends=mends,
            was=first.was,
            now=second.now,
            rivals=(),
            doubt=first.doubt or second.doubt,
        ),
        *later[1:],
    ]


def _awkwardness(old: Function, new: Function) -> float:
    """Backprop repeats itself, and uses what it computes. A true fix leaves it more that way."""
    start = shared_start(old.text, new.text)
    row, lines = old.text.count("\n", 0, start), [f.text.split("\n") for f in (old, new)]
    others = [_outline(line) for line in lines[0][:row] + lines[0][row + 1 :]]

    def likeness(line: str) -> float:
        return max((SequenceMatcher(None, _outline(line), x).ratio() for x in others), default=0)

    names = set(old.code.co_varnames)
    unused = [sum(f.mentions(name) == 1 for name in names) for f in (old, new)]
    is_rewrite = len(lines[0]) == len(lines[1])
    gain = likeness(lines[1][row]) - likeness(lines[0][row]) if is_rewrite else 0
    return 0.4 * max(unused[1] - unused[0], 0) - 2 * max(min(gain, 0.2), -0.1)


def _outline(line: str) -> list[str]:
    """The words and operators of a line, without the digits that tell layers apart."""
    return re.findall(r"[^\W\d]+|[-+*/@<>]", line.partition("#")[0])


def _described(find: _Find, version: Version) -> Edit:
    function, edit, was, now = find.statement.function, find.edit, version.answers, find.answers
    before, after = function.difference(tidied := function.tidied(edit.span, edit.text))
    start = min(shared_start(function.text, tidied.text), len(function.text) - 1)
    mends = [k for k in sorted(version.wrong) if now[k].grade > was[k].grade]
    mends = mends or sorted(version.changed(now) & version.wrong)
    return Edit(*function.site(start), before, after, edit.kind, "", mends, was, now)

"""The search: which edit to try next, and when to believe one.

Each statement is first nudged, to see which answers depend on it. Edits are then tried from the
likeliest on, starting in the statements that reach all the wrong answers and no right one. An edit
that rights only some answers is kept if nothing as simple does better, and the search goes on.
"""

from __future__ import annotations

import ast
import heapq
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.check.common.backup import restoring, within_reach
from tinygrad_mlp.check.repair import kinds, source
from tinygrad_mlp.check.repair.amounts import written_with
from tinygrad_mlp.check.repair.expressions import AMOUNT, Candidate, Expression
from tinygrad_mlp.check.repair.observation import Statement, observe
from tinygrad_mlp.check.repair.sandbox import Sandbox, Stopped, open_channel, silence
from tinygrad_mlp.check.repair.source import Function, shared_start
from tinygrad_mlp.check.repair.statements import edits_of_order, edits_of_value
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import Site

WRONG, PROPORTIONAL, RIGHT = range(3)

_AS_GOOD = 0.35  # an edit that costs this little more is a rival
_PATIENCE = 0.8  # how much more a whole repair may cost, before a part of one is preferred


class Answer(NamedTuple):
    """Numbers that the user's code gave, and what they should be."""

    given: Any
    expected: Any
    tolerance: Any

    @property
    def error(self) -> Array | None:
        if np.shape(self.given) != np.shape(self.expected):
            return None
        return np.ravel(np.subtract(self.given, self.expected))

    @property
    def grade(self) -> int:
        """To be right but for a factor is half the way, where two slips spoil the same answer."""
        if (error := self.error) is None:
            return WRONG
        if np.all(abs(error) <= np.ravel(self.tolerance)):
            return RIGHT
        true = np.ravel(self.expected)
        factor = 1 + error @ true / (true @ true)
        is_multiple = np.all(
            abs(error - (factor - 1) * true) < abs(factor) * np.ravel(self.tolerance)
        )
        return PROPORTIONAL if is_multiple and np.count_nonzero(true) > 2 else WRONG


# Runs the user's code afresh. None rejects an edit, such as one that alters the forward pass.
Judge: TypeAlias = Callable[[], Sequence[Answer] | None]


@dataclass(frozen=True)
class Edit:
    """A confirmed change of the lines `before`, which start at `file` and `line`, to `after`."""

    file: str
    line: int
    before: str
    after: str
    kind: str
    why: str
    was: Sequence[Answer] = field(repr=False)  # the answers before this edit, and after it
    now: Sequence[Answer] = field(repr=False)
    rivals: Sequence[Edit] = ()  # edits of other lines that do as well

    @property
    def mends(self) -> list[int]:
        """The positions of the answers that it improves."""
        return [
            k for k, (a, b) in enumerate(zip(self.was, self.now, strict=True)) if b.grade > a.grade
        ]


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
) -> Repair:
    """Edit the user's functions that `judge` runs, until its answers are right.

    `others` ask the same questions about other inputs, and must confirm each edit. The search
    takes about `seconds` of processor time at the most, and leaves everything as it was.
    """
    with silence(), np.errstate(all="ignore"), restoring(judge, others), ExitStack() as edited:
        search = _Search(judge, others, time.thread_time() + seconds, allow)
        if obstacle := search.start():
            return Repair(obstacle=obstacle)
        edits: list[Edit] = []
        while search.wrong and (successes := search.best_edits()):
            edits.append(search.adopt(successes, edited))
        if not search.wrong:
            return Repair(edits, source.patch(search.functions))
        while edits and not any(edits[-1].now[k].grade == RIGHT for k in edits[-1].mends):
            edits.pop()
        return Repair(edits, "", *search.bounds())


class _Success(NamedTuple):
    cost: float
    statement: Statement
    edit: Candidate
    answers: Sequence[Answer]
    score: int


class _Search:
    def __init__(
        self, judge: Judge, others: Sequence[Judge], deadline: float, allow: Callable[[str], bool]
    ) -> None:
        self.judge, self.others, self.deadline, self.allow = judge, others, deadline, allow
        self.sandbox, self.most_lines = Sandbox(), np.inf
        self.functions: list[Function] = []
        self.statements: list[Statement] = []
        self.answers: Sequence[Answer] = ()
        self.reach: dict[Statement, set[int] | None] = {}

    def start(self) -> str:
        """Run the code as it is, and say what stands in the way of editing it."""
        answers = self._ask(self.judge)
        self.most_lines = 10 * self.sandbox.lines + 1000
        self.functions = source.editable([*self.sandbox.codes.values()])
        reach = within_reach([self.judge, [function.objects for function in self.functions]])
        if trespass := self.sandbox.trespass or open_channel(reach):
            return f"No edit was tried, because your code {trespass}."
        if not self.functions or answers is None:
            return "No edit was tried, because the source of your functions cannot be found."
        self._set(answers)
        self.functions = [f for f in self.functions if self._changed(self._try(f)) == set()]
        if not self.functions:
            return "No edit was tried, because your source has changed since it was loaded."
        self.statements = observe(self.functions, lambda: self._ask(self.judge, 10))
        return ""

    def best_edits(self) -> list[_Success]:
        """The confirmed edits that do the most good, the simplest first."""
        found: list[_Success] = []
        enough, full_marks = np.inf, RIGHT * len(self.answers)
        queue, tried, order = self._queue(), set(), count(10**7)
        while queue and queue[0][0] <= enough and time.thread_time() < self.deadline:
            cost, _, statement, edit = heapq.heappop(queue)
            function = statement.function.edited(edit.span, edit.text)
            if function.text in tried:
                continue
            tried.add(function.text)
            if AMOUNT in edit.text:
                for oddity, text in self._fitted(statement, edit):
                    heapq.heappush(
                        queue, (cost + oddity, next(order), statement, edit._replace(text=text))
                    )
            elif answers := self._try(function):
                grades = [answer.grade for answer in answers]
                is_better = grades != self.grades and all(map(int.__ge__, grades, self.grades))
                is_better &= sum(grades) >= max((s.score for s in found), default=0)
                if is_better and self._is_confirmed(function, grades):
                    found.append(_Success(cost, statement, edit, answers, sum(grades)))
                    enough = min(
                        enough, cost + (_AS_GOOD if sum(grades) == full_marks else _PATIENCE)
                    )
        best = max((success.score for success in found), default=0)
        return sorted((s for s in found if s.score == best), key=lambda s: s.cost)

    def adopt(self, successes: list[_Success], edited: ExitStack) -> Edit:
        """Keep the first of these edits installed, and describe it."""
        best, old = successes[0], successes[0].statement.function
        new = old.tidied(best.edit.span, best.edit.text)
        chosen, rivals = self._described(best), dict[tuple[str, int], Edit]()
        for rival in (self._described(s) for s in successes if s.cost <= best.cost + _AS_GOOD):
            rivals.setdefault((rival.file, rival.line), rival)
        edited.enter_context(new.installed())
        self.functions[self.functions.index(old)] = new
        self._set(best.answers)
        self.statements = observe(self.functions, lambda: self._ask(self.judge, 10))
        start = shared_start(old.text, new.text)
        end = len(new.text) - shared_start(old.text[start:][::-1], new.text[start:][::-1])
        after = [statement for statement in self.statements if statement.function is new]
        kind, why = kinds.named(best.edit, best.statement, after, (start - (start == end), end))
        return replace(chosen, kind=kind, why=why, rivals=[*rivals.values()][1:])

    def bounds(self) -> tuple[Site | None, Site | None]:
        """The last line that right answers vouch for, and the first that computes a wrong one."""
        reach = {s: answers for s, answers in self.reach.items() if answers}
        suspects = [s for s, answers in reach.items() if answers <= self.wrong]
        if not suspects:
            return None, None
        wrong = min(suspects, key=lambda s: len(reach[s]))
        earlier = [*reach][: [*reach].index(suspects[0])]
        return earlier[-1].site if earlier else None, wrong.site

    def _queue(self) -> list[tuple[float, int, Statement, Candidate]]:
        queue: list[tuple[float, int, Statement, Candidate]] = []
        self.reach = {}
        for statement in self.statements:
            if time.thread_time() > self.deadline:
                break
            for detour, edits in self._edits(statement):
                for edit in edits:
                    if self.allow(edit.kind) and statement.function.holds(edit.span):
                        queue.append((edit.cost + detour, len(queue), statement, edit))
        heapq.heapify(queue)
        return queue

    def _edits(self, statement: Statement) -> Iterator[tuple[float, Iterator[Candidate]]]:
        """A statement's edits, which cost more if it reaches other answers than the wrong ones."""
        results = [node for node in statement.expressions if _is_result(statement, node)]
        nudged = statement.function
        for node in sorted(results, key=nudged.source.span, reverse=True):
            text = statement.function.source.of(node)
            nudged = nudged.edited(statement.function.source.span(node), f"(({text}) * 1.1 + 0.01)")
        is_mask = any(np.isin(statement.value(node).sample, (0, 1)).all() for node in results)
        reach = None
        if results:
            try:
                with nudged.installed():
                    if (answers := self.sandbox.run(self.judge, self.most_lines)) is None:
                        return  # a part of what must stay as it is
                reach = self._changed(answers)
            except (Exception, Stopped):
                pass  # an index, perhaps, which only an edit can tell about
        self.reach[statement] = reach
        if reach is None or (is_mask and not reach):
            yield 0.3, edits_of_value(statement)
        elif reach & self.wrong:
            yield (
                1.2 * bool(reach - self.wrong) + 0.4 * bool(self.wrong - reach),
                edits_of_value(statement),
            )
        yield 0, edits_of_order(statement)

    def _fitted(self, statement: Statement, edit: Candidate) -> Iterator[tuple[float, str]]:
        """The answers are linear in most constants, so two runs give the value that rights one."""

        def errors(amount: int) -> list[Array | None]:
            text = edit.text.replace(AMOUNT, str(amount))
            is_as_now = edit.kind == ("scale" if amount else "missing_term")
            answers = (
                self.answers if is_as_now else self._try(statement.function.edited(edit.span, text))
            )
            return [answer.error for answer in answers or ()]

        amounts = set()
        for k, (at_0, at_1) in enumerate(zip(errors(0), errors(1), strict=False)):
            if (
                k in self.wrong
                and at_0 is not None
                and at_1 is not None
                and (slope := at_1 - at_0).any()
            ):
                amount = -(at_0 @ slope) / (slope @ slope)
                if np.linalg.norm(at_0 + amount * slope) < 1e-3 * np.linalg.norm(at_0):
                    amounts.add(float(f"{amount:.7g}"))
                elif edit.kind == "scale" and np.isfinite(amount):  # in a loop it compounds
                    amounts.add(-1)
        for amount in sorted(amounts, key=abs, reverse=True)[:4]:
            yield from written_with(edit.text, amount, statement)

    def _is_confirmed(self, function: Function, grades: list[int]) -> bool:
        with function.installed():
            for judge in self.others:
                answers = self._ask(judge, 10_000)  # it may measure its own gradient first
                if not answers or any(
                    a.grade < grade for a, grade in zip(answers, grades, strict=True)
                ):
                    return False
        return True

    def _described(self, success: _Success) -> Edit:
        function, edit = success.statement.function, success.edit
        before, after = function.difference(tidied := function.tidied(edit.span, edit.text))
        start = min(shared_start(function.text, tidied.text), len(function.text) - 1)
        return Edit(
            *function.site(start), before, after, edit.kind, "", self.answers, success.answers
        )

    def _set(self, answers: Sequence[Answer]) -> None:
        self.answers, self.grades = answers, [answer.grade for answer in answers]
        self.wrong = {k for k, grade in enumerate(self.grades) if grade != RIGHT}

    def _changed(self, answers: Sequence[Answer] | None) -> set[int] | None:
        if answers is None:
            return None
        pairs = enumerate(zip(self.answers, answers, strict=True))
        return {
            k
            for k, (a, b) in pairs
            if not all(
                np.array_equal(x, y, equal_nan=True) for x, y in zip(a[:2], b[:2], strict=True)
            )
        }

    def _try(self, function: Function) -> Sequence[Answer] | None:
        try:
            with function.installed():
                return self._ask(self.judge)
        except (SyntaxError, ValueError):  # an edit that is not Python, or has other free variables
            return None

    def _ask(self, judge: Judge, patience: int = 1) -> Sequence[Answer] | None:
        try:
            return self.sandbox.run(judge, patience * self.most_lines)
        except (Exception, Stopped, SystemExit):  # most edits are nonsense
            return None


def _is_result(statement: Statement, node: ast.expr) -> bool:
    """Whether `node` is a float that the statement assigns, returns or appends."""
    expression = Expression(statement, node)
    if expression.value.sort != "real" or isinstance(statement.node, ast.If | ast.For):
        return False
    if not statement.function.holds(expression.source.span(node)):
        return False
    for holder in expression.source.around(expression.parent):
        if node is statement.node or holder is statement.node:
            return True
        is_append = getattr(getattr(holder, "func", None), "attr", "") in ("append", "insert")
        if not (is_append or isinstance(holder, ast.Tuple | ast.List | ast.Dict)):
            return False
    return False

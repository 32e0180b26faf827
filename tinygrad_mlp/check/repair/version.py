"""The user's code as it stands, perhaps with some edits: its answers, and what might mend them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tinygrad_mlp.check.repair.answers import Answer, Judge
from tinygrad_mlp.check.repair.edits.amounts import written_with
from tinygrad_mlp.check.repair.edits.expression import AMOUNT, Candidate
from tinygrad_mlp.check.repair.edits.statements import edits_of_order, edits_of_value
from tinygrad_mlp.check.repair.observation import Statement, observe
from tinygrad_mlp.check.repair.sandbox import Sandbox
from tinygrad_mlp.check.repair.source import Function
from tinygrad_mlp.engine.sites import Site

_OF_AN_ACTIVATION = re.compile(r"(?i)prime|deriv|sigm|tanh|relu|softmax")  # a favourite place
_NUDGE = "(({}) * 1.1 + 0.01)"


class Version:
    """These `functions` gave these `answers`. It is used only while they are installed."""

    def __init__(
        self, judge: Judge, sandbox: Sandbox, functions: list[Function], answers: Sequence[Answer]
    ) -> None:
        self.judge, self.sandbox, self.functions, self.answers = judge, sandbox, functions, answers
        self.wrong = {k for k, answer in enumerate(answers) if not answer.is_right}
        self.reach: dict[Statement, set[int]] = {}  # the answers that depend on each statement

    @cached_property
    def statements(self) -> list[Statement]:
        return observe(self.functions, lambda: self.sandbox.attempt(self.judge, patience=10))

    def with_edit(self, old: Function, new: Function, answers: Sequence[Answer]) -> Version:
        return Version(
            self.judge, self.sandbox, [new if x is old else x for x in self.functions], answers
        )

    def answers_with(
        self, function: Function, judge: Judge | None = None, patience: int = 1
    ) -> Sequence[Answer] | None:
        """What the judge says with `function` in place, if that compiles and runs."""

        def ask() -> Sequence[Answer] | None:
            with function.installed():
                return (judge or self.judge)()

        return self.sandbox.attempt(ask, patience)

    def changed(self, answers: Sequence[Answer]) -> set[int]:
        return {k for k, answer in enumerate(answers) if not answer.is_same(self.answers[k])}

    def candidates(self, statement: Statement) -> Iterator[Candidate]:
        """A statement's edits, which cost more if it reaches other answers than the wrong ones."""
        source = statement.function.source
        results = [node for node in statement.expressions if _is_result(statement, node)]
        nudged = statement.function
        for node in sorted(results, key=source.span, reverse=True):
            nudged = nudged.edited(source.span(node), _NUDGE.format(source.of(node)))
        detour: float | None = 0.3  # for an index or a mask, which only an edit can tell about
        if results and (answers := self.answers_with(nudged)):
            reach = self.reach[statement] = self.changed(answers)
            if reach & self.wrong:
                detour = 1.2 * bool(reach - self.wrong) + 0.4 * bool(self.wrong - reach)
            elif reach or not all(
                np.isin(statement.value(x).sample, (0, 1)).all() for x in results
            ):
                detour = None
        elif results and not self.sandbox.has_failed:
            return  # the judge wants it to stay as it is
        if detour is not None:
            detour -= 0.25 * bool(_OF_AN_ACTIVATION.search(statement.function.code.co_name))
            # Of a caller and the function that it calls, the second is where formulas are written.
            detour += 0.15 * statement.only_calls
            is_misshapen = any(answer.error is None for answer in self.answers)
            for edit in edits_of_value(statement):
                is_apt = is_misshapen and edit.kind in ("shape", "wrong_axis", "transposed")
                yield edit._replace(cost=edit.cost + detour - 1.4 * is_apt)
        yield from edits_of_order(statement)

    def fitted(self, statement: Statement, edit: Candidate) -> Iterator[Candidate]:
        """The answers are linear in most constants, so two runs give the value that rights one."""

        def answers_at(amount: int) -> Sequence[Answer]:
            if edit.kind == ("scale" if amount else "missing_term"):
                return self.answers
            text = edit.text.replace(AMOUNT, str(amount))
            return self.answers_with(statement.function.edited(edit.span, text)) or ()

        amounts = set()
        for k, (zero, one) in enumerate(zip(answers_at(0), answers_at(1), strict=False)):
            if (
                k in self.wrong
                and zero.error is not None
                and one.error is not None
                and (slope := one.error - zero.error).any()
            ):
                amount = -(zero.error @ slope) / (slope @ slope)
                if np.linalg.norm(zero.error + amount * slope) < 1e-3 * np.linalg.norm(zero.error):
                    amounts.add(float(f"{amount:.7g}"))
                elif statement.count > 1 and edit.kind != "wrong_constant" and edit.cost < 3.2:
                    amounts |= {-1, 1}  # in a loop it compounds
        for amount in sorted(amounts, key=abs, reverse=True)[:4]:
            for oddity, text in written_with(edit.text, amount, statement):
                yield edit._replace(cost=edit.cost + oddity, text=text)

    def bounds(self) -> tuple[Site | None, Site | None]:
        """The last line that right answers vouch for, and the first that computes a wrong one."""
        reach = {
            statement: answers
            for statement, answers in self.reach.items()
            if answers and not statement.only_zeros
        }
        suspects = [statement for statement in reach if reach[statement] <= self.wrong]
        if not suspects:
            return None, None
        earlier = [*reach][: [*reach].index(suspects[0])]
        # What goes into a wrong answer and nothing else is wrong, where that answer is made.
        narrowest = min(map(reach.__getitem__, suspects), key=len)
        last = [x for x in suspects if reach[x] == narrowest][-1]
        return earlier[-1].site if earlier else None, last.site


def _is_result(statement: Statement, node: ast.expr) -> bool:
    """Whether `node` is a float that the statement assigns, returns or appends."""
    source = statement.function.source
    if statement.value(node).sort != "real" or isinstance(statement.node, ast.If | ast.For):
        return False
    for holder in source.around(source.parents[node]):
        if node is statement.node or holder is statement.node:
            return statement.function.holds(source.span(node))
        is_append = getattr(getattr(holder, "func", None), "attr", "") in ("append", "insert")
        if not (is_append or isinstance(holder, ast.Tuple | ast.List | ast.Dict)):
            break
    return False

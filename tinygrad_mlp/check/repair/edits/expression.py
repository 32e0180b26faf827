"""An expression that ran, and how to put other text in its place."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tinygrad_mlp.check.repair.observation import Statement
from tinygrad_mlp.check.repair.source import CLOSE, OPEN, Span

AMOUNT = "\x04"  # stands for a number that the search works out


class Candidate(NamedTuple):
    """New text for a `span` of a function, the `kind` of slip that it undoes, and its `subject`."""

    cost: float
    span: Span
    text: str
    kind: str
    subject: Any = ""


def grouped(text: str) -> str:
    return OPEN + text + CLOSE


class Expression:
    """An expression that ran, and the ways to rewrite it."""

    def __init__(self, statement: Statement, node: ast.expr) -> None:
        self.statement, self.node, self.source = statement, node, statement.function.source
        self.value, self.parent = statement.value(node), self.source.parents[node]
        self.text = self.of(node)
        self.is_real = self.value.sort == "real" or (
            self.value.sort == "whole" and (isinstance(getattr(self.parent, "op", None), ast.Div)
            or (isinstance(self.parent, ast.BinOp) and statement.value(self.parent).sort == "real"))
        )  # fmt: skip

    def of(self, node: ast.AST) -> str:
        return grouped(self.source.of(node))

    def becomes(self, cost: float, text: str, kind: str, subject: Any = "") -> Candidate:
        return Candidate(cost, self.source.span(self.node), grouped(text), kind, subject)

    def swapping(self, cost: float, changes: dict[Any, str], kind: str) -> Candidate:
        """An edit of some of its parts, which leaves the rest as it was written."""
        (start, end), text = self.source.span(self.node), self.source.text
        for part in sorted(changes, key=self.source.span, reverse=True):
            a, b = self.source.span(part)
            text, end = text[:a] + changes[part] + text[b:], end + len(changes[part]) - (b - a)
        return Candidate(cost, self.source.span(self.node), text[start:end], kind)

    @property
    def remoteness(self) -> float | None:
        """The extra cost of adding a factor or a term here. None if an outer place does as well."""
        node, parent = self.node, self.parent
        if self.value.sort != "real" and not (self.value.sort == "whole" and self.is_whole_value):
            return None
        if self.is_whole_value:
            # To hand on a value as it came is to do nothing, which few lines are written for.
            is_idle = re.fullmatch(r"\w+(\.copy\(\))?", self.source.of(node))
            return -0.3 if is_idle and (isinstance(parent, ast.Assign) or self._is_argument) else 0
        if isinstance(parent, ast.BinOp):
            is_term = isinstance(parent.op, ast.Add | ast.Sub)
            return 0.3 + 0.2 * isinstance(node, ast.Name) if is_term else None
        if isinstance(parent, ast.Tuple | ast.List | ast.Dict | ast.IfExp):
            return 0.7 if isinstance(node, ast.Name) else 0.1
        if isinstance(parent, ast.Subscript) and not isinstance(node, ast.Name | ast.Attribute):
            return 0.4 if node is parent.value else None
        if isinstance(parent, ast.Call) and node is not parent.func:
            return 0.7 if isinstance(node, ast.Name) else 0.4
        return 0.7 if isinstance(parent, ast.Attribute) and parent.attr != "shape" else None

    @property
    def _is_argument(self) -> bool:
        """Whether this is returned as it was passed in."""
        name = self.source.of(self.node)
        return not re.search(rf"(?m)^\s*{re.escape(name)}\b.*=", self.source.text)

    @property
    def is_whole_value(self) -> bool:
        return self.node is self.statement.node or self.parent is self.statement.node

    def variables(self, broadcast: bool = False) -> Iterator[tuple[float, str]]:
        """The variables that would fit here, and how odd it would be to use each."""
        for name in self.statement.like(self.node, broadcast):
            yield self.statement.oddity(name), name

    def everywhere(
        self, cost: float, text: str, kind: str, subject: str = ""
    ) -> Iterator[Candidate]:
        """New text for this expression; and for all its twins, as in `z * (1 - z)`."""
        yield self.becomes(cost, text, kind, subject)
        old = self.source.of(self.node)
        twins = [node for node in self.statement.expressions if self.source.of(node) == old]
        if len(twins) > 1 and twins[0] is self.node:
            holders = (
                x for x in self.source.around(self.node) if isinstance(x, ast.expr | ast.stmt)
            )
            common: Any = next(x for x in holders if {*twins} <= {*ast.walk(x)})
            edit = Expression(self.statement, common).swapping(
                cost, dict.fromkeys(twins, grouped(text)), kind
            )
            yield edit._replace(subject=subject)

"""The edits of a statement: another assignment, another place, or one that is missing."""

import ast
import re
from collections.abc import Iterator
from itertools import permutations

from tinygrad_mlp.check.repair.edits import derivatives
from tinygrad_mlp.check.repair.edits.expression import (
    AMOUNT,
    Candidate,
    grouped,
)
from tinygrad_mlp.check.repair.edits.omissions import Omissions, matrix_products
from tinygrad_mlp.check.repair.edits.rewrites import Rewrites
from tinygrad_mlp.check.repair.observation import Statement

_ASSIGNMENTS: dict[type, str] = {ast.Add: "+=", ast.Sub: "-=", ast.Mult: "*=", ast.Div: "/="}


class Line:
    """A statement that ran, and the ways to rewrite it."""

    def __init__(self, statement: Statement, node: ast.stmt) -> None:
        self.statement, self.node, self.source = statement, node, statement.function.source
        self.span, self.text = self.source.span(node), self.source.of(node)
        self.newline = "\n" + self.source.indent(node)
        self.owner = self.source.parents[node]
        blocks = (block for _, block in ast.iter_fields(self.owner) if isinstance(block, list))
        block = next(block for block in blocks if node in block)
        self.block = [x for x in block if statement.function.holds(self.source.span(x))]
        self.target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]

    def becomes(self, cost: float, text: str, kind: str, subject: str = "") -> Candidate:
        return Candidate(cost, self.span, text, kind, subject)

    def followed_by(self, cost: float, text: str, kind: str, subject: str = "") -> Candidate:
        end = self.source.text.find("\n", self.span[1])  # after its comment
        end = end if end > 0 else self.span[1]
        return Candidate(cost, (end, end), self.newline + text, kind, subject)

    def rewrites(self) -> Iterator[Candidate]:
        if not isinstance(self.node, ast.Assign | ast.AugAssign) or not self.target:
            return
        target, value = self.source.of(self.target), self.source.of(self.node.value)
        old = _ASSIGNMENTS.get(type(getattr(self.node, "op", None)), "=")
        slips = {("=", "+="): "not_accumulated", ("+=", "-="): "sign", ("-=", "+="): "sign"}
        for new in ("=", *_ASSIGNMENTS.values()):
            kind = slips.get((old, new), "wrong_operator")
            yield self.becomes(
                2 if kind == "wrong_operator" else 0.7, f"{target} {new} {value}", kind, target
            )
        if old == "=":
            yield self.becomes(
                1.9, f"{target} = {target} + {grouped(value)}", "not_accumulated", target
            )
        else:
            yield self.becomes(
                2, f"{target} = {target} {old[0]} {grouped(value)}", "overwritten", target
            )
        if isinstance(self.target, ast.Subscript) and self.statement.numpy and old in ("=", "+="):
            table, rows = (
                self.source.of(self.target.value),
                grouped(self.source.of(self.target.slice)),
            )
            yield self.becomes(
                1.5, f"{self.statement.numpy}.add.at({table}, {rows}, {value})", "repeated_index"
            )
        if isinstance(self.target, ast.Tuple):
            names = [self.source.of(part) for part in self.target.elts]
            for a, b in permutations(range(len(names)), 2):
                order = [{a: names[b], b: names[a]}.get(k, name) for k, name in enumerate(names)]
                yield self.becomes(2.2, f"{', '.join(order)} = {value}", "wrong_variable")
        elif self.statement.value(self.node.value).sort == "real":
            for name in self.statement.like(self.node.value):
                yield self.becomes(2.8, f"{name} {old} {value}", "wrong_variable", name)

    def moves(self) -> Iterator[Candidate]:
        """Leave it out, or run it at another time. The lines that it passes stay as written."""
        if isinstance(self.node, ast.Return) or self.newline == "\n" + self.source.indent(
            self.owner
        ):
            return
        (start, end), text, k = self.span, self.source.text, self.block.index(self.node)
        later = [x for x in self.block[k + 1 :] if not isinstance(x, ast.Return)]
        if not isinstance(self.node, ast.For):
            gone = (start, self.source.span(self.block[k + 1])[0]) if self.block[k + 1 :] else None
            yield Candidate(1.9, gone or self.span, "" if gone else "pass", "extra_statement")
        for count in range(1, 5 if isinstance(self.node, ast.AugAssign | ast.Assign) else 2):
            for last in later[count - 1 : count + 7] + later[count + 7 :][-1:]:
                cut, stop = self.source.span(self.block[k + count])[0], self.source.span(last)[1]
                moved = text[cut:stop] + self.newline + text[start:cut].rstrip()
                cost = 1.4 if isinstance(self.node, ast.AugAssign) or "-" in self.text else 2.4
                yield Candidate(cost + 0.3 * count, (start, stop), moved, "wrong_order", self.text)
        if isinstance(self.owner, ast.For) and len(self.block) > 1 and "\n" not in self.text:
            outside, loop = "\n" + self.source.indent(self.owner), self.source.span(self.owner)[0]
            before = text[:start].rstrip()
            if self.node is self.block[-1]:
                yield Candidate(
                    2.3, (len(before), end), outside + self.text, "wrong_order", self.text
                )
            hoisted = self.text + outside + before[loop:]
            yield Candidate(2.3, (loop, end), hoisted, "wrong_order", self.text)
        if k and isinstance(loop_before := self.block[k - 1], ast.For):
            inside = "\n" + self.source.indent(loop_before.body[0]) + self.text
            yield Candidate(
                2.3, (len(text[:start].rstrip()), end), inside, "wrong_order", self.text
            )

    def insertions(self) -> Iterator[Candidate]:
        """A statement that is missing after this one."""
        if not isinstance(self.node, ast.Assign | ast.AugAssign) or not self.target:
            return
        statement, target = self.statement, self.source.of(self.target)
        variables = {k: v for k, (v, *_) in statement.variables.items() if v.sort == "real"}
        whole = self.source.of(getattr(self.target, "value", self.target))
        if isinstance(self.target, ast.Subscript) and whole in variables:  # it was changed in place
            yield self.followed_by(1.3, f"{whole} = {whole} * {AMOUNT}", "scale")
            for name in (k for k, v in variables.items() if v.shape == variables[whole].shape):
                for rarity, slope, activation in derivatives.spelled_for(statement, name):
                    yield self.followed_by(
                        3 + rarity, f"{whole} = {whole} * {slope}", "missing_derivative", activation
                    )
        shape = statement.value(self.node.value).shape
        for labels, (value, *_) in statement.variables.items():
            is_labels = value.sample.size and not (value.sample % 1).any() and len(shape) == 2
            if is_labels and value.shape == shape[:1]:
                yield self.followed_by(
                    2.8,
                    f"{target}[range(len({labels})), {labels}] -= 1",
                    "missing_term",
                    "the target",
                )
            elif is_labels and value.sort == "whole" and shape[1] == 1:
                yield self.followed_by(3, f"{target}[{labels}] -= 1", "missing_term", "the target")
        # The same update for another weight, with another gradient.
        names = {self.source.of(x) for x in statement.expressions} & variables.keys()
        operands = [name for name in names - {target} if variables[name].shape == shape]
        if target in variables and len(operands) == 1:
            for weight, gradient in permutations(variables, 2):
                if variables[weight].shape == variables[gradient].shape and weight != target:
                    pattern = "|".join(
                        rf"(?<![\w.]){re.escape(x)}(?!\w)" for x in (target, *operands)
                    )
                    names_for = {target: weight, operands[0]: gradient}
                    twin = re.sub(pattern, lambda m: names_for[m[0]], self.text)  # noqa: B023
                    is_named_so = re.split(r"\W+", weight.strip("\"']"))[-1] in gradient
                    yield self.followed_by(
                        2.4 if is_named_so else 4.6, twin, "missing_statement", weight
                    )
        for step in (
            (-1, 1) if re.search(r"[^\W\d]\d", target) else ()
        ):  # the same for the next layer
            twin = re.sub(r"(?<=[^\W\d])\d", lambda m: str(int(m[0]) + step), self.text)  # noqa: B023
            yield self.followed_by(2.2, twin, "missing_statement", twin.split()[0])
        # What a loop carries to its next turn, such as the error of the hidden state.
        if isinstance(self.owner, ast.For) and all(
            isinstance(x, ast.Pass) for x in self.block[self.block.index(self.node) + 1 :]
        ):
            for name in (k for k, v in variables.items() if k.isidentifier()):
                if not any(value.sample.any() for value in statement.variables[name]):
                    for carried in matrix_products(statement, variables[name].shape):
                        yield self.followed_by(
                            2.8, f"{name} = {carried}", "missing_statement", name
                        )


def edits_of_value(statement: Statement) -> Iterator[Candidate]:
    """The edits that change what a statement computes."""
    if isinstance(statement.node, ast.stmt):
        yield from Line(statement, statement.node).rewrites()
    for node in statement.expressions:
        if statement.value(node).sort not in ("unseen", "module", "NoneType"):
            yield from Rewrites(statement, node).edits()
            yield from Omissions(statement, node).edits()


def edits_of_order(statement: Statement) -> Iterator[Candidate]:
    """The edits that move a statement, or add one. These can matter wherever its value goes."""
    if isinstance(statement.node, ast.stmt):
        line = Line(statement, statement.node)
        yield from line.moves()
        yield from line.insertions()

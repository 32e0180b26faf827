"""The edits that put in what was left out: a derivative, a factor, a term."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import combinations, product

from tinygrad_mlp.check.repair.edits import derivatives
from tinygrad_mlp.check.repair.edits.expression import AMOUNT, Candidate, Expression, grouped
from tinygrad_mlp.check.repair.observation import Statement


class Omissions(Expression):
    def edits(self) -> Iterator[Candidate]:
        yield from self._derivatives()
        if (remoteness := self.remoteness) is not None:
            for edit in (*self._factors(), *self._terms()):
                yield edit._replace(cost=edit.cost + remoteness)

    def _derivatives(self) -> Iterator[Candidate]:
        """The right derivative in place of a wrong one, or a step that its formula lacks."""
        node, x = self.node, self.text
        if self.value.sort != "real" or isinstance(node, ast.Constant):
            return
        yield self.becomes(1.9, f"{x}**2", "missing_function", "a square")
        yield self.becomes(2.1, f"1 - {x}", "missing_function", "1 minus it")
        yield self.becomes(2.2, f"{x} > 0", "missing_function", "a test of its sign")
        yield self.becomes(2.8, f"1 / {x}", "missing_function", "its reciprocal")
        for name in ("tanh", "sqrt", "exp", "sign", "log") if self.statement.numpy else ():
            call = f"{self.statement.numpy}.{name}"
            yield from self.everywhere(
                2 if name == "tanh" else 2.9, f"{call}({x})", "missing_function", call
            )
        for helper in self.statement.helpers:
            yield from self.everywhere(
                2, helper.replace("{}", x), "missing_function", helper.partition("(")[0]
            )
        is_factor = isinstance(getattr(self.parent, "op", None), ast.Mult)
        if not is_factor and self.remoteness is None:
            return
        # A function of the user's that gives the wrong derivative is better mended from within.
        detour = 0.8 * (self.statement.value(getattr(node, "func", node)).sort == "function")
        errors = [
            self.of(arg)
            for arg in getattr(node, "args", ())
            if self.statement.value(arg).shape == self.value.shape
        ]
        for oddity, name in self.variables():
            for rarity, slope, activation in derivatives.spelled_for(self.statement, name):
                cost = oddity + rarity + (0 if name in x else 0.6)
                yield self.becomes(2.1 + cost + detour, slope, "wrong_derivative", activation)
                for error in errors[:1]:
                    yield self.becomes(2 + cost, f"{error} * {slope}", "derivative_of_error")
                match node:
                    case ast.BinOp(ast.BinOp(first, ast.Mult()), ast.Mult()):
                        yield self.becomes(
                            2.2 + cost,
                            f"{self.of(first)} * {slope}",
                            "wrong_derivative",
                            activation,
                        )
            if errors and isinstance(node, ast.Call):
                mended = self.swapping(0, {node.args[0]: name}, "").text
                yield self.becomes(2.1 + oddity, f"{errors[0]} * {mended}", "derivative_of_error")

    def _factors(self) -> Iterator[Candidate]:
        x = self.text
        yield self.becomes(1.1, f"{x} * {AMOUNT}", "scale")
        if self.value.sort != "real":
            return
        names = [*self.variables()]
        # A derivative belongs where the error is sent back, not where a gradient is put away.
        lateness = 0.35 * isinstance(getattr(self.statement.node, "op", None), ast.Add | ast.Sub)
        for oddity, name in names:
            for rarity, slope, activation in derivatives.spelled_for(self.statement, name):
                yield self.becomes(
                    1.8 + lateness + oddity + rarity,
                    f"{x} * {slope}",
                    "missing_derivative",
                    activation,
                )
            yield self.becomes(
                2.4 - 0.7 * (name in x) + oddity,
                f"{x} * (1 - {name})",
                "missing_factor",
                f"1 - {name}",
            )
        for oddity, name in self.variables(broadcast=True):
            if self.statement.variables[name][0].shape or not self.value.shape:
                is_mask = self.statement.variables[name][0].is_mask
                yield self.becomes(
                    1.3 if is_mask else 1.8 + oddity, f"{x} * {name}", "missing_factor", name
                )
                yield self.becomes(2.6 + oddity, f"{x} / {name}", "missing_factor", f"1 / {name}")
                yield self.becomes(3.2 + oddity, f"{x} * {name} * {AMOUNT}", "missing_factor", name)
        for (a, first), (b, second) in combinations(names, 2) if len(names) < 16 else ():
            yield self.becomes(
                4.5 + a + b, f"{x} * {first} * {second}", "missing_factor", f"{first} * {second}"
            )
        for name, (value, *_) in self.statement.variables.items():
            if (
                len(value.shape) == 2
                and value.shape[0] == value.shape[1]
                and len(value.shape) in (len(self.value.shape), 2)
                and value.shape[0] in self.value.shape
            ):
                for form in (f"{x} @ {name}.T", f"{name}.T @ {x}"):
                    yield self.becomes(3, form, "missing_factor", f"{name}.T")

    def _terms(self) -> Iterator[Candidate]:
        x, shape = self.text, self.value.shape
        if self.value.sort != "real":
            return

        def plus(cost: float, term: str) -> Candidate:
            return self.becomes(cost, f"{x} + {AMOUNT} * {grouped(term)}", "missing_term", term)

        for oddity, name in self.variables(broadcast=True):
            if self.statement.variables[name][0].shape or not shape:
                yield plus(2 + oddity, name)
        yield self.becomes(3, f"{x} - 1", "missing_term", "-1")
        names = [*self.variables()]
        for oddity, name in names if self.statement.numpy and shape else ():
            yield plus(3.2 + oddity, f"{self.statement.numpy}.sign({name})")
        # What normalization and softmax send back by way of their sums.
        for axis, (a, first) in product((0, -1)[: len(shape)], names):
            over = "axis=0" if axis == 0 else "axis=-1, keepdims=True"
            yield plus(3.3 + a, f"{first}.sum({over})")
            for b, second in names if first in self.source.of(self.statement.node) else ():
                yield plus(3.8 + a + b, f"{second} * ({first} * {second}).sum({over})")
            sample = self.statement.variables[first][0].sample
            if ((sample > 0) & (sample < 1)).all():
                jacobian = f"{first} * ({x} - ({x} * {first}).sum({over}))"
                yield self.becomes(2.6 + a, jacobian, "missing_derivative", "softmax")
        for (a, first), (b, second) in combinations(self.variables(broadcast=True), 2):
            if min(a, b) < 0 or len(names) < 10:
                yield plus(4.2 + a + b, f"{first} * {second}")
        for term in matrix_products(self.statement, shape):
            yield plus(3.9 if self.value.sample.any() else 1.9, term)  # zeros may be a stub


def matrix_products(statement: Statement, shape: tuple[int, ...]) -> Iterator[str]:
    """The products of two variables, one of them transposed, that have this shape."""
    arrays = {name: v.shape for name, (v, *_) in statement.variables.items() if v.shape}
    for (a, left), (b, right) in product(arrays.items(), repeat=2):
        if len(left) == 2 and left[0] == right[0] and (left[1], *right[1:]) == shape:
            yield f"{a}.T @ {b}"
        if len(right) == 2 and left[-1] == right[1] and (*left[:-1], right[0]) == shape:
            yield f"{a} @ {b}.T"

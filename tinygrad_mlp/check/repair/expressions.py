"""The edits of an expression. Each undoes a slip, and costs more the rarer that slip is."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

from tinygrad_mlp.check.repair import derivatives
from tinygrad_mlp.check.repair.observation import Statement
from tinygrad_mlp.check.repair.source import CLOSE, OPEN, Span

AMOUNT = "\x04"  # stands for a number that the search works out

_SYMBOLS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_SYMBOLS |= {ast.MatMult: "@", ast.Pow: "**", ast.FloorDiv: "//", ast.Mod: "%"}
_MIXED_UP = [
    ("sum", "mean"), ("max", "min", "sum"), ("maximum", "minimum"), ("argmax", "argmin"),
    ("dot", "outer", "multiply"), ("matmul", "multiply"), ("zeros_like", "ones_like"),
    ("zeros", "ones"), ("sin", "cos"), ("exp", "log"), ("var", "std"), ("sqrt", "square"),
    ("abs", "sign"), ("repeat", "tile"), ("correlate", "convolve"), ("correlate2d", "convolve2d"),
    ("append", "extend"), ("tanh", "cosh"),
]  # fmt: skip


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

    def edits(self) -> Iterator[Candidate]:
        if self.value.sort in ("unseen", "module", "NoneType"):
            return
        yield from self._operators()
        yield from self._calls()
        yield from self._matrix_products()
        yield from self._whole_numbers()
        yield from self._substitutes()
        if self.is_real:
            yield from self._layouts()
            yield from self._derivatives()
        if (remoteness := self.remoteness) is not None:
            for edit in (*self._factors(), *self._terms()):
                yield edit._replace(cost=edit.cost + remoteness)

    def _operators(self) -> Iterator[Candidate]:
        match self.node:
            case ast.BinOp(left, op, right) if type(op) in _SYMBOLS:
                a, b, symbol = self.of(left), self.of(right), _SYMBOLS[type(op)]
                is_sum = symbol in "+-"
                for other in (
                    "+-*/".replace(symbol, "") if self.is_real else "+-*".replace(symbol, "")
                ):
                    is_sign = is_sum and other in "+-"
                    kind = "sign" if is_sign else "wrong_operator"
                    yield self.becomes(1 if is_sign else 1.7, f"{a} {other} {b}", kind)
                if symbol in ("-", "/"):
                    kind = "sign" if is_sum else "wrong_operator"
                    yield self.becomes(0.8 if is_sum else 2, f"{b} {symbol} {a}", kind)
                kind = "extra_term" if is_sum else "extra_factor"
                yield self.becomes(1, a, kind, [right])
                yield self.becomes(1.1, b, kind, [left])
                if symbol == "*" and isinstance(left, ast.BinOp):  # as in error * y * (1 - y)
                    yield self.becomes(1.4, self.of(left.left), kind, [left.right, right])
                if is_sum and isinstance(left, ast.BinOp) and type(left.op) in (ast.Mult, ast.Div):
                    inner = f"{self.of(left.left)} {_SYMBOLS[type(left.op)]}"
                    yield self.becomes(
                        2.2, f"{inner} ({self.of(left.right)} {symbol} {b})", "wrong_operator"
                    )
                if (
                    is_sum
                    and isinstance(right, ast.BinOp)
                    and type(right.op) in (ast.Mult, ast.Div)
                ):
                    outer = f"{_SYMBOLS[type(right.op)]} {self.of(right.right)}"
                    yield self.becomes(
                        2.2, f"({a} {symbol} {self.of(right.left)}) {outer}", "wrong_operator"
                    )
            case ast.UnaryOp(ast.USub() | ast.Not() | ast.Invert(), operand):
                yield self.becomes(0.9, self.of(operand), "sign")
            case ast.Compare(
                left,
                [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() | ast.Eq() | ast.NotEq()],
                [right],
            ):
                for k, symbol in enumerate((">", "<=", "<", ">=", "==", "!=")):
                    yield self.becomes(
                        1.2 + k / 50,
                        f"{self.of(left)} {symbol} {self.of(right)}",
                        "wrong_condition",
                    )
            case ast.IfExp(_, body, orelse):
                yield self.swapping(
                    2, {body: self.of(orelse), orelse: self.of(body)}, "wrong_condition"
                )
            case ast.Constant(bool(flag)):
                yield self.becomes(1.5, str(not flag), "wrong_constant")
            case ast.Constant(int() | float()) if self.is_real:
                yield self.becomes(1.15, AMOUNT, "wrong_constant")
                for number in (0, 1, 2, 0.5, -0.5, -1.5, 1.5, 3):
                    yield self.becomes(2.1, str(number), "wrong_constant")
            case ast.Constant("full" | "valid" | "same"):
                for mode in ("full", "valid", "same"):
                    yield self.becomes(2, repr(mode), "wrong_constant")
            case ast.Constant(str(word)) if word.isidentifier():
                words = re.findall(
                    r"(['\"]\w+['\"])", self.source.text + self.statement.function.file.text
                )
                for other in [*dict.fromkeys(words)][:16]:
                    yield self.becomes(1.9, other, "wrong_key")

    def _calls(self) -> Iterator[Candidate]:
        if not isinstance(call := self.node, ast.Call):
            return
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        callee, whole = self.source.of(call.func), self.source.of(call)
        for other in (x for group in _MIXED_UP if name in group for x in group if x != name):
            yield self.swapping(
                0.9 if name in ("sum", "mean") else 1.6,
                {call.func: callee.removesuffix(name) + other},
                "wrong_function",
            )
        for inner in [*call.args[:2], *filter(None, [getattr(call.func, "value", None)])]:
            if (value := self.statement.value(inner)).sort == self.value.sort or name == "reversed":
                yield from self._everywhere(
                    2.1 + (value.shape != self.value.shape),
                    self.of(inner),
                    "extra_function",
                    callee,
                )
        for a, b in combinations(call.args[:5], 2):
            yield self.swapping(
                1.8,
                {a: self.of(b), b: self.of(a)},
                "wrong_axis" if self.statement.value(a).sort == "whole" else "wrong_variable",
            )
        if name in ("sum", "mean", "max", "var", "std") and "." in callee:
            bare = re.sub(r",?\s*(axis\s*=\s*(\(.*?\)|-?\w+)|keepdims\s*=\s*\w+)", "", whole)[:-1]
            rank = max(len(self.statement.value(part).shape) for part in ast.walk(call))
            axes = [axes for n in range(1, rank) for axes in combinations(range(rank), n)]
            for axis, keep in product(axes, ("", ", keepdims=True")):
                options = f"axis={axis if len(axis) > 1 else axis[0]}{keep}"
                comma = "" if bare.endswith("(") else ", "
                yield self.becomes(
                    1.2 + 0.1 * (bool(keep) != ("keepdims" in whole)),
                    f"{bare}{comma}{options})",
                    "wrong_axis",
                )
            yield self.becomes(2, bare + ")", "wrong_axis")
        if name in ("reshape", "flatten", "ravel"):
            yield self.becomes(2.5, re.sub(r",?\s*order\s*=\s*.F.", "", whole), "wrong_axis")
            yield self.becomes(2.6, f"{whole[:-1]}{', ' * bool(call.args)}order='F')", "wrong_axis")
            if inner := getattr(call.func, "value", None):
                yield self.becomes(2, f"{self.of(inner)}.T", "transposed")
        for helper in self.statement.helpers if len(call.args) == 1 else ():
            if self.statement.value(call.func).sort == "function":
                yield self.becomes(
                    1.6, helper.replace("{}", self.source.of(call.args[0])), "wrong_helper"
                )

    def _matrix_products(self) -> Iterator[Candidate]:
        """Each order of the operands, with each transposed or not."""
        match self.node:
            case ast.BinOp(a, ast.MatMult(), b):
                pass
            case ast.Call(ast.Attribute(_, "dot" | "matmul" | "outer"), [a, b]):
                pass
            case ast.Call(ast.Attribute(a, "dot"), [b]):
                pass
            case ast.BinOp(a, ast.Mult(), b) if (
                self.statement.value(a).shape and self.statement.value(b).shape
            ):
                yield self.becomes(2.2, f"{self.of(a)} @ {self.of(b)}", "wrong_operator")
                return
            case _:
                return
        yield self.becomes(2.2, f"{self.of(a)} * {self.of(b)}", "wrong_operator")
        for kept, other in ((a, b), (b, a)):
            yield self.becomes(2.5, self.of(kept), "extra_factor", [other])
        forms = [[self.of(x), self._transposed(x)] for x in (a, b)]
        for first, second in product(*forms):
            yield self.swapping(1.5, {a: first, b: second}, "transposed")
            yield self.swapping(1.3, {a: second, b: first}, "transposed")

    def _transposed(self, node: ast.expr) -> str:
        match node:
            case ast.Attribute(inner, "T") | ast.Call(ast.Attribute(inner, "transpose"), []):
                return self.of(inner)
        return f"{self.of(node)}.T"

    def _layouts(self) -> Iterator[Candidate]:
        shape, x = self.value.shape, self.text
        if len(shape) >= 2:
            is_operand = isinstance(self.parent, ast.Call | ast.Attribute) or isinstance(
                getattr(self.parent, "op", None), ast.MatMult
            )
            is_square = shape == shape[::-1]
            yield self.becomes(
                (1.2 if is_operand else 1.6) if is_square else 3,
                self._transposed(self.node),
                "transposed",
            )
            flip = "::-1, ::-1" if len(shape) == 2 else "..., ::-1, ::-1"
            if shape[-1] == shape[-2]:
                yield self.becomes(3, f"{x}[{flip}]", "wrong_index")
        if shape and self.remoteness is not None:
            for axis, (reduce, keep) in product(
                range(len(shape)), product(("sum", "mean"), ("", ", keepdims=True"))
            ):
                yield self.becomes(
                    2.4 + self.remoteness, f"{x}.{reduce}(axis={axis}{keep})", "shape"
                )
            if isinstance(self.node, ast.Name | ast.Attribute | ast.Subscript):
                yield self.becomes(2, f"{x}.copy()", "overwritten", self.source.of(self.node))
        if isinstance(self.node, ast.Subscript):
            yield self.becomes(2.5, self.of(self.node.value), "wrong_index")
            whole = self.source.of(self.node)
            if (unflipped := re.sub(r"(, *:+(-1)?)+\]$", "]", whole)) != whole:
                yield self.becomes(2, unflipped, "wrong_index")

    def _whole_numbers(self) -> Iterator[Candidate]:
        node, x = self.node, self.text
        if self.value.sort == "whole" and not isinstance(self.parent, ast.UnaryOp):
            kind = "wrong_constant" if self.is_real else "wrong_index"
            is_written = re.fullmatch(r"-?\d+", self.source.of(node))
            for step in (1, -1):
                shifted = (
                    str(int(is_written[0]) + step) if is_written else f"{x} {'+-'[step < 0]} 1"
                )
                yield self.becomes(1.3 if is_written else 1.5 + self.is_real, shifted, kind)
            yield self.becomes(2.3, str(-int(is_written[0]) or -1) if is_written else f"-{x}", kind)
            for _, name in self.variables() if not self.is_real and not is_written else ():
                if re.search(r"stride|step|pool|size|pad", name):
                    yield self.becomes(2.4, f"{x} * {name}", kind)
                    yield self.becomes(2.8, f"{x} + {name}", kind)
        if isinstance(node, ast.Tuple) and len(node.elts) <= 5:
            for a, b in combinations(node.elts, 2):
                kind = "wrong_index" if isinstance(self.parent, ast.Subscript) else "wrong_axis"
                yield self.swapping(
                    1.8,
                    {a: self.source.of(b), b: self.source.of(a)},
                    kind if self.statement.value(a).sort != "real" else "wrong_variable",
                )
        match node:
            case ast.Subscript(ast.Subscript(_, i), j):
                yield self.swapping(
                    1.5, {i: self.source.of(j), j: self.source.of(i)}, "wrong_index"
                )
        for part in ast.walk(node.slice) if isinstance(node, ast.Subscript) else ():
            if isinstance(part, ast.Slice) and self.source.of(part) != ":":
                for other in ("1:", ":-1", ":"):
                    yield self.swapping(2, {part: other}, "wrong_index")
        slices = [
            x
            for x in getattr(getattr(node, "slice", None), "elts", ())
            if isinstance(x, ast.Slice) and x.upper
        ]
        for name, (value, *_) in self.statement.variables.items() if slices else ():
            if (
                value.sort == "whole" and name.isidentifier()
            ):  # a window that should start elsewhere
                ends = {
                    x: [f"{name} + {self.of(end)}" if end else name for end in (x.lower, x.upper)]
                    for x in slices
                }
                yield self.swapping(
                    2.4, {x: ":".join(pair) for x, pair in ends.items()}, "wrong_index"
                )
        if isinstance(self.parent, ast.For):
            yield self.becomes(1.8, f"reversed({x})", "wrong_order")
            yield self.becomes(1.9, f"reversed(list({x}))", "wrong_order")
        if isinstance(node, ast.Subscript) and self.value.sort in ("list", "tuple"):
            yield self.becomes(2, self.of(node.value), "wrong_index")

    def _substitutes(self) -> Iterator[Candidate]:
        """Another variable in its place: here, or wherever the statement has it."""
        is_fetch = isinstance(self.node, ast.Name | ast.Attribute | ast.Subscript)
        if not (is_fetch or self.value.sort in ("real", "whole")) or self.value.sort in (
            "type",
            "ufunc",
        ):
            return
        old = self.source.of(self.node)
        if old.endswith(".T") or self.value.sort.startswith(("builtin", "_Array")):
            return
        is_index = self.value.sort == "whole" and not self.is_real
        kind = (
            "wrong_index"
            if is_index
            else "wrong_helper"
            if self.value.sort == "function"
            else "wrong_variable"
        )
        for oddity, name in self.variables():
            yield from self._everywhere(
                oddity + (1.7 if is_fetch else 2.9) - 0.3 * (self.value.sort == "whole"), name, kind
            )

    def _everywhere(
        self, cost: float, text: str, kind: str, subject: str = ""
    ) -> Iterator[Candidate]:
        """New text for this expression; and for all its twins, as in `z * (1 - z)`."""
        yield self.becomes(cost, text, kind, subject)
        old = self.source.of(self.node)
        twins = [node for node in self.statement.expressions if self.source.of(node) == old]
        if len(twins) > 1 and twins[0] is self.node:
            common: Any = next(x for x in self.source.around(twins[-1]) if self.node in ast.walk(x))
            edit = Expression(self.statement, common).swapping(
                cost, dict.fromkeys(twins, grouped(text)), kind
            )
            yield edit._replace(subject=subject)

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
            yield from self._everywhere(
                2 if name == "tanh" else 2.9, f"{call}({x})", "missing_function", call
            )
        for helper in self.statement.helpers:
            yield from self._everywhere(
                2, helper.replace("{}", x), "missing_function", helper.partition("(")[0]
            )
        is_factor = isinstance(getattr(self.parent, "op", None), ast.Mult)
        if not (is_factor or self.is_whole_value):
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
        for oddity, name in names:
            for rarity, slope, activation in derivatives.spelled_for(self.statement, name):
                yield self.becomes(
                    1.9 + oddity + rarity, f"{x} * {slope}", "missing_derivative", activation
                )
            yield self.becomes(
                2.4 - 0.7 * (name in x) + oddity,
                f"{x} * (1 - {name})",
                "missing_factor",
                f"1 - {name}",
            )
        for oddity, name in self.variables(broadcast=True):
            if self.statement.variables[name][0].shape or not self.value.shape:
                yield self.becomes(1.8 + oddity, f"{x} * {name}", "missing_factor", name)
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
                if first in x and first != second:
                    jacobian = f"{second} * ({first} - ({first} * {second}).sum({over}))"
                    yield self.becomes(3.6 + b, jacobian, "missing_derivative", "softmax")
        for (a, first), (b, second) in combinations(self.variables(broadcast=True), 2):
            if min(a, b) < 0 or len(names) < 10:
                yield plus(4.2 + a + b, f"{first} * {second}")
        for term in matrix_products(self.statement, shape):
            yield plus(3.9, term)


def matrix_products(statement: Statement, shape: tuple[int, ...]) -> Iterator[str]:
    """The products of two variables, one of them transposed, that have this shape."""
    arrays = {name: v.shape for name, (v, *_) in statement.variables.items() if v.shape}
    for (a, left), (b, right) in product(arrays.items(), repeat=2):
        if len(left) == 2 and left[0] == right[0] and (left[1], *right[1:]) == shape:
            yield f"{a}.T @ {b}"
        if len(right) == 2 and left[-1] == right[1] and (*left[:-1], right[0]) == shape:
            yield f"{a} @ {b}.T"

"""The edits of what was written wrongly: an operator, a call, an index, a variable."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import combinations, permutations, product

from tinygrad_mlp.check.repair.edits.expression import AMOUNT, Candidate, Expression

_SYMBOLS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_SYMBOLS |= {ast.MatMult: "@", ast.Pow: "**", ast.FloorDiv: "//", ast.Mod: "%"}
_PRODUCTS = ("dot", "matmul", "outer")
_MIXED_UP = [
    ("sum", "mean"), ("max", "min", "sum"), ("maximum", "minimum"), ("argmax", "argmin"),
    ("dot", "outer", "multiply"), ("matmul", "multiply"), ("zeros_like", "ones_like"),
    ("zeros", "ones"), ("sin", "cos"), ("exp", "log"), ("var", "std"), ("sqrt", "square"),
    ("abs", "sign"), ("repeat", "tile"), ("correlate", "convolve"), ("correlate2d", "convolve2d"),
    ("append", "extend"), ("tanh", "cosh"),
]  # fmt: skip


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return sum(n > 1 for n in shape) > 1


class Rewrites(Expression):
    def edits(self) -> Iterator[Candidate]:
        yield from self._operators()
        yield from self._calls()
        yield from self._matrix_products()
        yield from self._whole_numbers()
        yield from self._substitutes()
        if self.is_real:
            yield from self._layouts()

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
                for cost, kept, dropped in ((1, left, right), (1.1, right, left)):
                    is_smaller = self.statement.value(kept).shape != self.value.shape
                    yield self.becomes(cost + 1.5 * is_smaller, self.of(kept), kind, [dropped])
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
                    and type(right.op) in (ast.Mult, ast.Div, ast.Pow)
                ):
                    outer = f"{_SYMBOLS[type(right.op)]} {self.of(right.right)}"
                    yield self.becomes(
                        2.2, f"({a} {symbol} {self.of(right.left)}) {outer}", "wrong_operator"
                    )
            case ast.UnaryOp(ast.USub() | ast.Not() | ast.Invert(), operand):
                kind = "sign" if isinstance(self.node.op, ast.USub) else "wrong_condition"
                yield self.becomes(0.9, self.of(operand), kind)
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
            if other == "outer" and any(
                _is_matrix(self.statement.value(x).shape) for x in call.args
            ):
                continue  # it would have the right shape for nothing, and might fill the memory
            yield self.swapping(
                0.9 if name in ("sum", "mean") else 1.6,
                {call.func: callee.removesuffix(name) + other},
                "wrong_function",
            )
        for inner in [*call.args[:2], *filter(None, [getattr(call.func, "value", None)])]:
            if (value := self.statement.value(inner)).sort == self.value.sort or name == "reversed":
                yield from self.everywhere(
                    2.1 + (value.shape != self.value.shape),
                    self.of(inner),
                    "extra_function",
                    callee,
                )
        for kept, dropped in permutations(call.args, 2) if name in ("multiply", "divide") else ():
            yield self.becomes(1.1, self.of(kept), "extra_factor", [dropped])
        if name == "einsum" and (spec := re.search(r"[a-z,]+->[a-z]*", whole)):
            for k in range(*spec.span())[:-1]:
                if whole[k : k + 2].isalpha():
                    yield self.becomes(
                        1.8, whole[:k] + whole[k + 1] + whole[k] + whole[k + 2 :], "wrong_axis"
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
            case ast.Call(ast.Attribute(_, name) | ast.Name(name), [a, b]) if name in _PRODUCTS:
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
        if getattr(self.node, "attr", "") == "T" or self.value.sort.startswith(
            ("builtin", "_Array")
        ):
            return
        # Another activation may have been meant. Another whole backward pass would mend nothing.
        if self.value.sort == "function" and self.statement.value(self.parent).sort != "real":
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
            cost = oddity + (1.7 if is_fetch else 2.8) - 0.3 * (self.value.sort == "whole")
            is_neighbour = "[" in old and re.sub(r"\[[^\"']*?\]", "[]", old) == re.sub(
                r"\[.*?\]", "[]", name
            )
            yield from self.everywhere(cost, name, "wrong_index" if is_neighbour else kind, name)

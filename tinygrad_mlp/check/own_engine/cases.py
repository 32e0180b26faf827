"""Small expressions, each with one new demand on an engine: the first to fail names the cause."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array

Shape: TypeAlias = tuple[int, ...]

MATRIX = (2, 3)
BASICS = ("a.sum()", "a + b", "a * b")  # the cases of every other op are written with these

# An op comes after those that it is usually built from, so that a slip is met at its source.
_ELEMENTWISE = (
    "a ** 3", "a ** -1", "a ** 0.5", "a.exp()", "a.log()", "-a", "a - b", "a / b",
    "a + 3", "3 + a", "a * 3", "3 * a", "a - 3", "3 - a", "a / 3", "3 / a",
    "a.pow(3)", "a.sqrt()", "a.tanh()", "a.relu()", "a.sigmoid()", "a.leaky_relu()",
    "a.softplus()", "a.sin()", "a.cos()", "abs(a)", "a.abs()", "a ** b", "3 ** a",
)  # fmt: skip
_OF_ARRAYS = (
    "a @ b", "a.matmul(b)", "a.dot(b)", "a.sum(axis=0)", "a.sum(axis=1)",
    "a.sum(axis=1, keepdims=True)", "a.mean()", "a.mean(axis=1)", "a.T", "a.transpose()",
    "a.reshape((3, 2))", "a.max()", "a.max(axis=1)", "a[1]", "a.softmax()", "a.log_softmax()",
)  # fmt: skip
_PRODUCT = re.compile(r"@|matmul|dot")
_POSITIVE_ONLY = re.compile(r"log\(|sqrt|\*\* (0\.5|[bk])")
_OPTIONAL = re.compile(r"\*\* [ab]|\[|\.max")
_STRETCHED = ((MATRIX, (3,)), (MATRIX, (1, 3)), (MATRIX, (2, 1)), (MATRIX, ()), ((2, 1), (1, 3)))
_SHARING = (
    "h = a + b; (h + c) + h",
    "h = a + b; h + (h + c)",
    "h = a + b; (h + c + d) + h",
    # Children kept in a set come in any order. Here a faulty walk can hardly be lucky throughout.
    "h = a + b; " + "k = h + c; h = k + d + h; " * 3 + "k = h + c; h = h + (d + k); " * 3 + "h",
)


class Case(NamedTuple):
    """The expression `text`, which tests `op`, and the `fault` that its failure points to."""

    op: str
    text: str
    shapes: dict[str, Shape]
    fault: str = "rule"
    is_optional: bool = False  # an engine may well stop short of it, but must not get it wrong

    def inputs(self, seed: int) -> dict[str, Array]:
        """Short numbers, away from 0 (a kink) and 1 (which hides a factor). Odd seeds negate."""
        sizes = [int(np.prod(shape)) for shape in self.shapes.values()]
        tenths = np.random.default_rng(seed // 2).permutation([*range(3, 10), *range(11, 20)])
        numbers = np.resize(tenths / 10, sum(sizes))
        if not _POSITIVE_ONLY.search(self.text):
            numbers[1 - seed % 2 :: 2] *= -1
        parts = zip(self.shapes.items(), np.split(numbers, np.cumsum(sizes)), strict=False)
        return {name: part.reshape(shape) for (name, shape), part in parts}


def cases(shape: Shape) -> Iterator[Case]:
    """All the cases for an engine of scalars, with the shape (), or of arrays, with MATRIX."""

    def case(op: str, text: str, fault: str = "rule", **shapes: Shape) -> Case:
        usual = dict.fromkeys(sorted(set(re.findall(r"\b[abcd]\b", text))), shape)
        if _PRODUCT.search(op):
            usual["b"] = (3, 4)
        return Case(op, text, usual | shapes, fault, bool(_OPTIONAL.search(op)))

    def in_context(op: str) -> Iterator[Case]:
        yield case(op, f"h = {op}; h * w", "chain")  # w takes the shape of h
        steps = "h = a + a; k = b + b; " if re.search(r"\bb\b", op) else "h = a + a; "
        yield case(op, steps + re.sub(r"\ba\b", "h", re.sub(r"\bb\b", "k", op)), "link")
        yield case(op, f"h = {op}; k = {op}; h + k", "sum")

    def stretched(op: str) -> Iterator[Case]:
        for a, b in _STRETCHED if shape and re.fullmatch(r"a [-+*/] b", op) else ():
            for text in (op, f"h = {op}; h * w"):
                yield case(op, text, "broadcast", a=a, b=b)
                yield case(op, text, "broadcast", a=b, b=a)

    basics = BASICS if shape else BASICS[1:]
    yield from (case(op, op) for op in basics)
    yield case("a + b", "a + b + c", "link")
    chains, links, sums = zip(*map(in_context, basics[::-1]), strict=True)
    yield from (*chains, case("a + b", "a + a", "sum"), case("a * b", "a * a", "sum"))
    yield from (*links, *sums)
    yield case("a + b", "h = a + b; h + h", "order")
    for symbol in "+*":
        for text in _SHARING if symbol == "+" else _SHARING[:-1]:
            yield case(f"a {symbol} b", text.replace("+", symbol), "order")
    for op in basics:
        yield from stretched(op)
    for op in _ELEMENTWISE + (_OF_ARRAYS if shape else ()):
        yield from (case(op, op), *in_context(op), *stretched(op))
    if shape:
        yield case("a[1]", "a[[0, 0, 1]]", "sum")
        for a, b in ((MATRIX, (3,)), ((2,), MATRIX), ((2, 2, 3), (3, 2))):
            fault = "broadcast" if len(a) > 2 else "rule"
            yield Case("a @ b", "h = a @ b; h * w", {"a": a, "b": b}, fault, is_optional=True)

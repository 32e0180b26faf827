"""A number that the search has worked out, written as the user would: `/ m`, `2 * reg`."""

import re
from collections.abc import Iterator
from itertools import permutations
from math import isclose

from tinygrad_mlp.check.repair.edits.expression import AMOUNT, grouped
from tinygrad_mlp.check.repair.observation import Statement

_LIKELY = re.compile(
    r"\b(m|n|N)$|batch|sample|example|num_train|reg|lam|decay|keep|prob|rate|lr|eta"
)


def written_with(template: str, amount: float, statement: Statement) -> Iterator[tuple[float, str]]:
    """`template` with each way to write `amount` in it, and how far-fetched that way is."""
    ways = [way for way in _ways(statement) if isclose(abs(amount), way[1], rel_tol=1e-4)]
    short = float(f"{abs(amount):.3g}")
    if isclose(abs(amount), short, rel_tol=1e-6):
        ways.append((1.6, short, f"{short:g}", ""))
    for oddity, _, above, below in sorted(ways)[:3]:
        yield oddity, _filled(template, amount < 0, above, below)


def _filled(template: str, is_negative: bool, above: str, below: str) -> str:
    head, _, tail = template.partition(AMOUNT)
    divided = f" / {grouped(below)}" * bool(below)
    if head.endswith(" + "):  # x + k * term
        factor = (
            f"{above}{divided} * " * bool(above or below)
            if above or not below
            else f"1{divided} * "
        )
        return f"{head[:-3]} {'+-'[is_negative]} {factor}{tail.removeprefix(' * ')}"
    if head.endswith(" * "):  # x * k
        if is_negative and not above and " = " not in head:
            return f"{head[0]}-{head[1:-3]}{divided}{tail}"
        factor = f" * {'-' * is_negative}{above or 1}" * bool(above or is_negative)
        return head[:-3] + factor + divided + tail
    return f"{head}{'-' * is_negative}{above or 1}{divided}{tail}"


def _ways(statement: Statement) -> Iterator[tuple[float, float, str, str]]:
    """Products and ratios of the numbers in scope: their oddity, value, numerator and divisor."""
    numbers: dict[str, tuple[float, float]] = {"2": (0, 2)}
    text = statement.function.text
    for name, (value, *others) in statement.variables.items():
        oddity = 0.2 + 0.1 * (name not in text) + 0.1 * name.count("[")
        if value.shape and value.sort == "real":
            for axis, length in enumerate(value.shape):
                if all(other.shape[axis : axis + 1] == (length,) for other in others):
                    numbers.setdefault(f"{name}.shape[{axis}]", (oddity + 0.1, length))
            if len(value.shape) > 1:
                size = statement.visits[0].scope[name].size
                numbers[f"{name}.size"] = oddity + 0.15, size
        elif value.sample.size == 1 and all(
            x.sample.tolist() == value.sample.tolist() for x in others
        ):
            numbers[name] = oddity - 0.15 * bool(_LIKELY.search(name)), value.sample[0]
            if 0 < value.sample[0] < 1:
                numbers[grouped(f"1 - {name}")] = oddity + 0.2, 1 - value.sample[0]
        elif value.sort in ("list", "tuple"):
            numbers[f"len({name})"] = oddity + 0.1, len(statement.visits[0].scope[name])
    for literal in re.findall(r"(?<![\w.])\d*\.\d+\b", statement.function.file.text):
        numbers.setdefault(literal, (0.6, float(literal)))
    simplest: dict[float, tuple[float, str]] = {}
    for name, (oddity, number) in sorted(numbers.items(), key=lambda item: item[1][0]):
        if number > 0 and number != 1:
            simplest.setdefault(number, (oddity, name))
    yield 0, 1, "", ""
    for x, (oddity, name) in simplest.items():
        yield oddity, x, name, ""
        yield oddity, 1 / x, "", name
        yield oddity + 0.6, x**-2, "", f"{name}**2"
    for (x, (a, first)), (y, (b, second)) in permutations([*simplest.items()][:24], 2):
        yield a + b + 0.4, x / y, first, second
        yield a + b + 0.4, x * y, f"{first} * {second}", ""
        yield a + b + 0.5, 1 / x / y, "", f"{first} * {second}"
        yield a + b + 0.8, 2 * x / y, f"2 * {first}", second

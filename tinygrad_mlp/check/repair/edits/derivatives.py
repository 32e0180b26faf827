"""The textbook derivatives: as formulas to try, and as numbers to recognize."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.repair.observation import Glimpse, Statement
from tinygrad_mlp.check.repair.source import CLOSE, OPEN
from tinygrad_mlp.engine.dispatch import Array


class Formula(NamedTuple):
    """A derivative in terms of `{v}`, which lies between `low` and `high` if it is an output."""

    activation: str
    text: str
    low: float = -np.inf
    high: float = np.inf
    is_common: bool = True


FORMULAS = [
    Formula("tanh", "1 - {v}**2", -1, 1),
    Formula("the sigmoid", "{v} * (1 - {v})", 0, 1),
    Formula("ReLU", "{v} > 0"),
    Formula("tanh", "1 - {np}.tanh({v})**2"),
    Formula("the sigmoid", "{np}.exp(-{v}) / (1 + {np}.exp(-{v}))**2", is_common=False),
    Formula("leaky ReLU", "{np}.where({v} > 0, 1, {leak})", is_common=False),
    Formula("ELU", "{np}.exp({np}.minimum({v}, 0))", is_common=False),
    Formula("softplus", "1 / (1 + {np}.exp(-{v}))", is_common=False),
    Formula("the absolute value", "{np}.sign({v})", is_common=False),
    Formula("the sine", "{np}.cos({v})", is_common=False),
]
# The rest are also what a forward pass computes. The last is the mask of `d[z <= 0] = 0`.
_UNMISTAKABLE = [*FORMULAS[:6], Formula("ReLU", "{v} <= 0")]
_NAMED_AS_ONE = re.compile(
    r"prime|deriv|grad|slope|diff|back|\bd_?(sig|tanh|relu|act)|_d(er|x)?\(", re.I
)


def spelled_for(statement: Statement, variable: str) -> Iterator[tuple[float, str, str]]:
    """Each derivative that could be taken at `variable`: its oddity, its text, and whose it is."""
    for call in statement.helpers:
        if _NAMED_AS_ONE.search(call):
            yield -0.2, call.replace("{}", variable), "the activation"
    sample = np.concatenate([glimpse.sample for glimpse in statement.variables[variable]])
    for name, text, low, high, is_common in FORMULAS:
        if np.all((low <= sample) & (sample <= high)) and (statement.numpy or "{np}" not in text):
            oddity = 0.1 * ("{np}" in text) if is_common else 1.2
            for leak in _leaks(statement) if "{leak}" in text else [""]:
                formula = text.format(v=variable, np=statement.numpy, leak=leak)
                yield oddity, OPEN + formula + CLOSE, name


def _leaks(statement: Statement) -> list[str]:
    named = [name for name in statement.variables if re.search(r"(alpha|leak|slope)\w*$", name)]
    written = re.findall(r"\b0\.[0-3]\d?\b", statement.function.file.text)
    return [*dict.fromkeys(named + written)][:4]


def recognized(statement: Statement, node: ast.AST) -> tuple[str, str] | None:
    """The activation whose derivative `node` computed, and the formula, if it is a textbook one."""
    seen = [(k, value) for k, value in enumerate(statement.values(node)) if value]
    if not seen or seen[0][1].sort != "real":
        return None
    if np.ptp(np.concatenate([value.sample for _, value in seen])) == 0:
        return None
    if np.ptp(seen[0][1].sample) == 0 and len(seen) < 3:
        return None
    inner = [statement.values(part) for part in ast.walk(node) if part is not node]
    arguments: list[Any] = [*inner, *statement.variables.values()]

    lowest = min(value.sample.min() for _, value in seen)

    def gives(text: str, argument: Glimpse | None, value: Glimpse) -> bool:
        if not argument or (argument.sort, argument.shape) != (value.sort, value.shape):
            return False
        if np.isin(argument.sample, (0, 1)).all():  # labels are their own mask
            return False
        slope = _evaluated(text, argument.sample, leak=lowest if 0 < lowest < 0.5 else np.nan)
        return bool(np.all(abs(slope - value.sample) <= 1e-5 * abs(value.sample) + 1e-12))

    for name, text, *_ in _UNMISTAKABLE:
        if any(all(gives(text, argument[k], value) for k, value in seen) for argument in arguments):
            return name, text
    return None


def _evaluated(text: str, v: Array, leak: float) -> Any:
    return eval(_compiled(text), {"np": np, "v": v, "leak": leak})


@cache
def _compiled(text: str) -> Any:
    return compile(text.format(v="v", np="np", leak="leak"), "", "eval")

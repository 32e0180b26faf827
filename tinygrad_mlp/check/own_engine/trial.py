"""One case at one set of numbers: what their engine gives, beside what ours does."""

import re
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tinygrad_mlp.check.own_engine.adapter import Engine, numbers, ours
from tinygrad_mlp.check.own_engine.cases import Case
from tinygrad_mlp.engine.dispatch import Array

TOLERANCE = 1e-3  # room for float32, and for guards such as log(x + 1e-6); slips are far larger

# Engines differ on these: the base, the slope, the default axis, the order of the operands.
_CONVENTIONS = re.compile(r"log|leaky|soft|max|sum|mean|dot|transpose")


@dataclass(frozen=True)
class Question:
    case: Case
    seed: int

    @cached_property
    def inputs(self) -> dict[str, Array]:
        inputs = self.case.inputs(self.seed)
        if self.case.text.endswith("h * w"):
            shapes = self.case.shapes | {"w": ours(self.case.op, inputs)[0].shape}
            return self.case._replace(shapes=shapes).inputs(self.seed)
        return inputs

    @cached_property
    def truth(self) -> tuple[Array, dict[str, Array]]:
        return ours(self.case.text, self.inputs)


@dataclass
class Trial:
    """`verdict` is "right" or "wrong"; or if there was nothing to judge, "absent" or "unlike"."""

    question: Question
    verdict: str
    error: Exception | None = None
    value: Array | None = None  # kept only if it differs from ours
    gradients: dict[str, Array] = field(default_factory=dict)
    is_seeded: bool = False  # whether the last result got a gradient

    @property
    def errors(self) -> dict[str, float]:
        true = self.question.truth[1]
        return {name: distance(given, true[name]) for name, given in self.gradients.items()}

    @property
    def wrong(self) -> list[str]:
        """The inputs whose gradient is wrong."""
        return [name for name, error in self.errors.items() if error > TOLERANCE]

    @property
    def is_starved(self) -> bool:
        """Whether no gradient at all arrived at those."""
        return bool(self.wrong) and not any(self.gradients[name].any() for name in self.wrong)


def attempt(engine: Engine, question: Question) -> Trial:
    case = question.case
    try:
        out, leaves = engine.forward(case.text, question.inputs)
        _ = out.data, out.backward  # a method that returns a plain number is no op
        value = numbers(out)
    except Exception as error:
        return Trial(question, "absent", error)
    true_value, true = question.truth
    if value.size != true_value.size:
        return Trial(question, "unlike")
    if distance(value.reshape(true_value.shape), true_value) > TOLERANCE:
        is_convention = case.is_optional or _CONVENTIONS.search(case.op)
        return Trial(question, "unlike" if is_convention else "wrong", value=value)
    try:
        root = engine.backward(out)
        gradients = {name: _shaped(numbers(x.grad), true[name]) for name, x in leaves.items()}
        is_seeded = bool(numbers(getattr(root, "grad", None)).any())
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) or (
            isinstance(error, AssertionError) and case.fault == "broadcast"
        )
        return Trial(question, "absent" if is_refusal or case.is_optional else "wrong", error)
    trial = Trial(question, "right", gradients=gradients, is_seeded=is_seeded)
    if trial.wrong:
        trial.verdict = "absent" if case.is_optional and trial.is_starved else "wrong"
    return trial


def distance(given: Array, true: Array) -> float:
    """The largest difference, relative to the largest true number (or to 0.1, near zero)."""
    if given.shape != true.shape or not np.isfinite(given).all():
        return np.inf
    return float(abs(given - true).max() / max(abs(true).max(), 0.1))


def _shaped(given: Array, true: Array) -> Array:
    """Axes of length 1 do not matter, and one number may stand for all: an update takes either."""
    is_flat = given.shape == (true.size,)
    if given.size == 1 or is_flat or given.squeeze().shape == true.squeeze().shape:
        return np.resize(given, true.shape)
    return given

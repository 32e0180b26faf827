"""A training step as the claim: the gradient is what the step subtracts, over the learning rate."""

from collections.abc import Sequence
from math import isclose
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.differences import Point
from tinygrad_mlp.check.common.reference import Reference
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.weights import Keys, fetch
from tinygrad_mlp.engine.dispatch import Array


class UpdateSubject(Subject):
    """A loss and a training step. With `lr=None`, steps are read as if the rate were 1."""

    role = "training step"
    lr: float

    def __init__(self, *parts: Any, lr: float | None) -> None:
        if lr is not None and not 0 < lr < np.inf:
            raise ValueError(f"lr must be the positive learning rate that the step uses, not {lr}.")
        super().__init__(*parts)
        self.lr, self.given_rate = float(lr or 1), float(lr or self.given_rate)
        self.finds_rate = lr is None
        self.returned_at: Keys | None = None  # where in its result the step has the new weights

    def stepped(self, result: Any, params: Any, point: Point) -> list[Any]:
        if self.returned_at is None:
            return super().stepped(result, params, point)
        return [fetch(result, self.returned_at + keys) for keys in self.weights.found]

    def calibrated(self, claims: list[Array], truths: Sequence[Reference]) -> list[Array]:
        if not self.finds_rate:
            return claims
        rate = _common_factor(claims, truths)
        if rate and (self.rate is None or isclose(rate, self.rate, rel_tol=1e-3)):
            self.rate = rate
        rate = self.rate or _overall_factor(claims, truths)
        self.unit = rate
        return [claim / rate for claim in claims]


def _common_factor(claims: list[Array], truths: Sequence[Reference]) -> float | None:
    """The factor that most of the claims have, of those that are multiples of the truth."""
    factors, evidence = [], []
    for claim, truth in zip(claims, truths, strict=True):
        if claim.shape == truth.shape and not truth.is_negligible:
            seen, true = truth.view(claim), truth.values
            factor = seen @ true / (true @ true)
            if factor and truth.accepts(claim / factor):
                factors.append(abs(float(factor)))
                evidence.append(int(np.count_nonzero(true)))

    def support(factor: float) -> tuple[bool, bool, int]:
        agreeing = [
            n for x, n in zip(factors, evidence, strict=True) if isclose(x, factor, rel_tol=1e-4)
        ]
        is_proven = sum(agreeing) > 2 or len(agreeing) == len(claims)
        return is_proven, _rounded(factor) is not None, len(agreeing)

    best = max(factors, key=support, default=None)
    return (_rounded(best) or best) if best and support(best)[0] else None


def _rounded(factor: float) -> float | None:
    short = float(f"{factor:.2g}")
    return short if isclose(short, factor, rel_tol=1e-6) else None


def _overall_factor(claims: list[Array], truths: Sequence[Reference]) -> float:
    """A rough rate, for when no claim shows the real one."""
    pairs = [
        (t.view(c), t.values) for c, t in zip(claims, truths, strict=True) if c.shape == t.shape
    ]
    given, true = (sum(np.sum(pair[k] ** 2) for pair in pairs) for k in (0, 1))
    return float(np.sqrt(given / true)) if given and true and np.isfinite(given) else 1.0

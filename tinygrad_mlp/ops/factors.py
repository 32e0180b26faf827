"""An op has one result, and a factorization has several. So they travel packed in one vector."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.engine.core import Rule
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.ops.define import BuiltInOp


class Factorization(BuiltInOp):
    """A function of np.linalg, with its results for each matrix laid end to end.

    has_flag: one more number follows them, a 0, whose use spectra.py explains.
    """

    def __init__(self, function: Callable[..., Any], rule: Rule, *, has_flag: bool = False) -> None:
        def forward(a: Array, **settings: Any) -> Array:
            parts, batch = function(a, **settings), a.shape[:-2]
            if has_flag:
                parts = (*parts, np.zeros(batch, parts[0].dtype))
            rows = [p.reshape(*batch, math.prod(p.shape[len(batch) :])) for p in parts]
            return np.concatenate(rows, -1)

        name, self.has_flag = function.__name__, has_flag
        super().__init__(name, forward, rule, primitive=True, spelling=f"np.linalg.{name}")


def unpack(packed: Value, shapes: Sequence[tuple[int, ...]]) -> list[Value]:
    edges = [*accumulate(map(math.prod, shapes), initial=0)]
    return [
        packed[..., start:end].reshape(packed.shape[:-1] + shape)
        for start, end, shape in zip(edges, edges[1:], shapes, strict=False)
    ]


# NumPy's own named tuples are private.


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


class QRResult(NamedTuple):
    Q: Value
    R: Value


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value

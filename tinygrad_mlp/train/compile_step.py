"""A training step to call from a loop of your own."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.nn.data import (
    all_finite,
    as_exact_floats,
    as_numbers,
    require_aligned,
    require_exact,
    require_finite,
)
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.staging.jit import Jitted
from tinygrad_mlp.train.step import Loss, Step, check_arguments


def compile_step(
    model: Any, loss: Loss, optimizer: Optimizer, backend: str = "auto"
) -> "TrainingStep":
    """A function `step(x, y)` that trains on one batch, and returns its loss before the update.

    The learning rate, the weights, freezing, and train and eval mode all stay live. "auto" starts
    eagerly, and compiles once a shape of batch has recurred for a while.

    >>> model = tg.MLP([2, 8, 2], seed=0)
    >>> step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.5))
    >>> losses = [step(*tg.datasets.xor()) for _ in range(200)]
    >>> bool(losses[-1] < losses[0])
    True
    """
    check_arguments(model, loss, optimizer, backend)
    return TrainingStep(Step(model, loss, optimizer), backend)


class TrainingStep:
    """What `compile_step` returns. `backend` names what ran last, and `reason` says why."""

    guard_reads = ("_jitted",)

    def __init__(self, step: Step, backend: str) -> None:
        self._step = step
        self._jitted = Jitted(lambda x, y: _checked_step(step, x, y), backend)

    @property
    def backend(self) -> str:
        return self._jitted.last

    @property
    def reason(self) -> str | None:
        return self._jitted.reason

    def __call__(self, x: Any, y: Any) -> np.float64:
        if type(x) is not np.ndarray or type(y) is not np.ndarray:
            require_aligned(x=x, y=y)
            schema = getattr(self._step.model, "data_schema", Schema())
            given, y = schema.match_x(x), as_numbers(schema.match_y(y), "y")
            if (x := as_numbers(given, "x")).dtype.kind == "f":  # which may hide integers
                require_exact(given, self._step.dtype, "x")
        return np.float64(self._jitted.call((x, y), {}))


def _checked_step(step: Step, x: Value, y: Value) -> Value:
    if {x.dtype.kind, y.dtype.kind} - {*"biuf"} or not (x.ndim and y.ndim):
        x, y = as_numbers(x, "x"), as_numbers(y, "y")
    if len(x) != len(y) and x.ndim > 1:
        raise ValueError(f"x has {len(x)} rows and y has {len(y)}. Give each row one target.")
    with np.errstate(all="ignore"):
        if x.dtype.kind == "f" or step.takes_floats:
            x = as_exact_floats(x, step.dtype, "x")
        for name, table in (("x", x), ("y", y)):
            if not all_finite(table):
                require_finite(table, name)
        return step(x, y)

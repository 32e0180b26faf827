"""A training step to call from a loop of your own."""

from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.trace import Tracer
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.nn.data import (
    all_finite,
    as_exact_floats,
    as_numbers,
    as_table,
    dense_rows,
    require_aligned,
    require_exact,
    require_finite,
    require_same_rows,
)
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.nn.tuples import inputs_in, lone_or_tuple, named, targets_in
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.staging.jit import Jitted
from tinygrad_mlp.train.step import Loss, Step, check_arguments

Tables = tuple[Any, ...]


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
        self._jitted = Jitted(partial(_checked_step, step), backend)

    @property
    def backend(self) -> str:
        return self._jitted.last

    @property
    def reason(self) -> str | None:
        return self._jitted.reason

    def __call__(self, x: Any, y: Any) -> np.float64:
        if type(x) is np.ndarray and type(y) is np.ndarray:
            return np.float64(self._jitted.call(((x,), (y,)), {}))
        step = self._step
        inputs, targets = inputs_in(x, step.model), targets_in(y, step.loss)
        if all(type(table) in (np.ndarray, Tracer) for table in (*inputs, *targets)):
            loss = self._jitted.call((inputs, targets), {})
            return loss.astype(np.float64)  # type: ignore[no-any-return]
        known = getattr(step.model, "data_schema", Schema())
        schema = known.with_names_of(inputs, targets)
        loss = self._jitted.call(_as_arrays(step, schema, inputs, targets), {})
        if isinstance(step.model, Module) and schema != known:  # now that the batch is accepted
            step.model.data_schema = schema
        return np.float64(loss)


def _as_arrays(step: Step, schema: Schema, inputs: Tables, targets: Tables) -> tuple[Tables, ...]:
    require_aligned(**named("x", inputs), **named("y", targets))
    arrays = []
    for name, given in named("x", schema.match_inputs(inputs)).items():
        arrays.append(dense_rows(as_table(given, name), slice(None)))
        if arrays[-1].dtype.kind == "f":  # which may hide integers
            require_exact(given, step.dtype, name)
    matched = named("y", schema.match_targets(targets))
    return tuple(arrays), tuple(as_numbers(y, name) for name, y in matched.items())


def _checked_step(step: Step, inputs: Tables, targets: Tables) -> Value:
    x, y = named("x", inputs), named("y", targets)
    tables = x | y
    for name, table in tables.items():
        if table.dtype.kind not in "biuf" or not table.ndim:
            tables[name] = as_numbers(table, name)
    if len(x) > 1 or inputs[0].ndim > 1:  # a lone vector may be one row
        require_same_rows(tables)
    with np.errstate(all="ignore"):
        for name, table in tables.items():
            if name in x and (table.dtype.kind == "f" or step.takes_floats):
                tables[name] = table = as_exact_floats(table, step.dtype, name)
            if not all_finite(table):
                require_finite(table, name)
        return step([tables[name] for name in x], lone_or_tuple([tables[name] for name in y]))

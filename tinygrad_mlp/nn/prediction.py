"""Run a model on data: in evaluation mode, a chunk of rows at a time, and with no graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.trace import Tracer
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.mode import interpreter, predicting, recording
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.nn.data import (
    Table,
    all_finite,
    as_table,
    dense_rows,
    is_sparse,
    require_aligned,
    require_exact,
    require_finite,
    require_same_rows,
    row_size,
)
from tinygrad_mlp.nn.tuples import inputs_in, named
from tinygrad_mlp.staging.jit import Jitted

Finish = Callable[[Any, Value], Value]  # what to make of a model's outputs
_CHUNK_ROWS = 1024
_DENSE_ELEMENTS = 1 << 22  # the most that is made of a sparse matrix, or by a layer, at once
_FEW_ROWS = 256


class Predictor:
    """A model's compiled predictions. They are no part of the model: a copy starts afresh."""

    guard_reads = ()

    def __init__(self) -> None:
        self._jitted = Jitted(_finished, "auto")

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, ()

    def __call__(self, model: Any, x: Any, finish: Finish) -> Tree:
        traced = [value_of(part) for part in leaves(x)] if interpreter.get() else []
        is_traced = any(isinstance(part, Tracer) for part in traced)  # as a teacher in a loss is
        tables = traced if is_traced else _tables(model, x)
        tokens = recording.set(False), predicting.set(True)
        try:
            if is_traced:
                return _finished(model, finish, *tables)
            count, size = tables[0].shape[0], _CHUNK_ROWS
            widths = [row_size(table) for table in tables if is_sparse(table)]
            if count > _FEW_ROWS:
                widths += [weight.shape[-1] for weight in model.parameters() if weight.shape]
            size = min(size, max(1, _DENSE_ELEMENTS // max([1, *widths])))
            if count <= size or (len(tables) == 1 and tables[0].ndim == 1):  # which is one row
                return self._chunk(model, tables, slice(0, count), finish, 0)
            # The last chunk overlaps the one before, and so is no new shape.
            starts, results = [*range(0, count - size, size), count - size], None
            for start in starts:
                rows = slice(start, start + size)
                outputs = self._chunk(model, tables, rows, finish, len(starts))
                if results is None:
                    results = map_leaves(lambda output: _room_for(output, size, count), outputs)
                for result, output in zip(leaves(results), leaves(outputs), strict=True):
                    result[rows] = output
            return results
        finally:
            recording.reset(tokens[0])
            predicting.reset(tokens[1])

    def _chunk(
        self, model: Any, tables: list[Table], rows: slice, finish: Finish, expected: int
    ) -> Tree:
        inputs = [dense_rows(table, rows) for table in tables]
        try:
            return map_leaves(np.asarray, self._jitted.call((model, finish, *inputs), {}, expected))
        except ValueError:
            for name, x in named("x", inputs).items():
                require_finite(x, name, rows.start)  # to give the row's number among all the rows
            raise


def _tables(model: Any, x: Any) -> list[Table]:
    """The model's inputs, with their columns in the fitted order."""
    if type(x) is np.ndarray:
        return [as_table(x, "x")]
    given, tables = named("x", model.data_schema.match_inputs(inputs_in(x, model))), {}
    require_aligned(**given)
    for name, data in given.items():
        if isinstance(data, Tensor):
            data.refuse_to_drop_gradient("Predicting from a Tensor", "Call the model itself")
        table = tables[name] = as_table(data, name)
        if table is not data and table.dtype.kind == "f":  # layers cannot see which were integers
            for weight in model.parameters()[:1]:
                require_exact(data, weight.dtype, name)
    require_same_rows(tables)
    return list(tables.values())


def _room_for(output: Array, rows: int, total: int) -> Array:
    if output.shape[:1] != (rows,):
        raise ValueError(
            f"The model made an output of shape {output.shape} from {rows} rows. To be joined "
            "from chunks, each output needs a row for each row of x. Or call the model itself."
        )
    return np.empty((total, *output.shape[1:]), output.dtype)


def _finished(model: Any, finish: Finish, *inputs: Value) -> Tree:
    for x in inputs:
        if not all_finite(x):
            require_finite(x, "x")
    # Copies, since a model may well write `x /= 255`.
    return finish(model, map_leaves(value_of, model(*map(private_copy, inputs))))

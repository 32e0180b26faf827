"""Run a model on data: in evaluation mode, a chunk of rows at a time, and with no graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.mode import predicting, recording
from tinygrad_mlp.nn.data import all_finite, require_finite
from tinygrad_mlp.staging.jit import Jitted

Finish = Callable[[Any, Value], Value]  # what to make of a model's outputs
_CHUNK_ROWS = 1024


class Predictor:
    """A model's compiled predictions. They are no part of the model: a copy starts afresh."""

    guard_reads = ()

    def __init__(self) -> None:
        self._jitted = Jitted(_finished, "auto")

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, ()

    def __call__(self, model: Any, x: Array, finish: Finish) -> Array:
        tokens = recording.set(False), predicting.set(True)
        try:
            if x.ndim == 1 or len(x) <= _CHUNK_ROWS:
                return self._chunk(model, x, finish, 0, 0)
            starts = range(0, len(x), _CHUNK_ROWS)
            first = self._chunk(model, x[:_CHUNK_ROWS], finish, 0, len(starts))
            results = np.empty((len(x), *first.shape[1:]), first.dtype)
            results[:_CHUNK_ROWS] = first
            for start in starts[1:]:
                start = min(
                    start, len(x) - _CHUNK_ROWS
                )  # the last overlaps, and so is no new shape
                rows = slice(start, start + _CHUNK_ROWS)
                results[rows] = self._chunk(model, x[rows], finish, start, len(starts))
            return results
        finally:
            recording.reset(tokens[0])
            predicting.reset(tokens[1])

    def _chunk(self, model: Any, rows: Array, finish: Finish, start: int, expected: int) -> Array:
        try:
            result = self._jitted.call((model, rows, finish), {}, expected)
        except ValueError:
            require_finite(rows, "x", start)  # to give the row's number among all the rows
            raise
        return np.asarray(result)


def _finished(model: Any, rows: Value, finish: Finish) -> Value:
    if not all_finite(rows):
        require_finite(rows, "x")
    return finish(model, value_of(model(rows)))

"""Take many steps in a row, on whichever back end."""

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.train.compiled import CompiledStep
from tinygrad_mlp.train.step import Step


class Runner:
    """Runs a Step on batches of rows of `tables`. An epoch has `rows` rows."""

    def __init__(
        self, step: Step, tables: Sequence[Array], rows: int, batch_size: int, backend: str
    ) -> None:
        self.step = step
        self._tables, self._batch_size = tables, batch_size
        self._per_epoch = -(-rows // batch_size)
        self._compiled = None
        if backend != "eager":
            sizes = [batch_size, rows % batch_size] if rows % batch_size else [batch_size]
            batches = [[table[:size] for table in tables] for size in sizes]
            self._compiled = CompiledStep(step, batches, backend, in_bursts=True)

    def run(self, order: Array, first: int, count: int) -> Array:
        """The losses of `count` steps, or of fewer if the last is not finite.

        Each row of `order` lists an epoch's rows; `first` counts batches from the start of `order`.
        """
        compiled = self._compiled
        if compiled is None:
            return self._run_in_python(order, first, count)
        with compiled.lock:
            compiled.take_tensors()
            return self._run_compiled(compiled, order, first, count)

    def _run_compiled(self, compiled: CompiledStep, order: Array, first: int, count: int) -> Array:
        native = compiled.executable.code.native
        if native is None or native.loop is None:
            return self._run_in_python(order, first, count)
        losses = np.zeros(count, compiled.routines[0].outputs[0].dtype)
        done = native.loop(compiled.executable.arena, self._tables, order, first, losses)
        if done < count and math.isfinite(losses[done]):
            rows = self._rows(order, first + done)
            self.step.raise_failed_check([table[rows] for table in self._tables])
        return losses[: done + 1].astype(np.float64)

    def close(self) -> None:
        if self._compiled is not None:
            self._compiled.release_tensors()

    def _rows(self, order: Array, number: int) -> Array:
        epoch, batch = divmod(number, self._per_epoch)
        return order[epoch, batch * self._batch_size : (batch + 1) * self._batch_size]

    def _run_in_python(self, order: Array, first: int, count: int) -> Array:
        take_step = self._eager_step if self._compiled is None else self._compiled_step
        losses = []
        with np.errstate(all="ignore"):  # overflow shows in the loss, and is reported from there
            for number in range(first, first + count):
                losses.append(loss := take_step(self._rows(order, number)))
                if not math.isfinite(loss):
                    break
        return np.array(losses)

    def _eager_step(self, rows: Array) -> float:
        return float(self.step(*[table.take(rows, 0) for table in self._tables]))

    def _compiled_step(self, rows: Array) -> float:
        assert self._compiled is not None
        inputs, run, (loss,) = self._compiled.routines[len(rows) != self._batch_size]
        for table, place in zip(self._tables, inputs, strict=True):
            table.take(rows, 0, place, "clip")  # any mode but "raise" writes straight to `place`
        if run():
            self.step.raise_failed_check(inputs)
        return float(loss)

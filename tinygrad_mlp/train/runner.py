"""Take many steps in a row, on whichever back end."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.nn.data import row_size
from tinygrad_mlp.staging.compiled import Compiled
from tinygrad_mlp.train.dataset import Rows
from tinygrad_mlp.train.step import Step

_CONVERTED_AT_ONCE = 1 << 18  # elements


class Runner:
    """Runs a Step on batches of `rows`."""

    def __init__(self, step: Step, rows: Rows, batch_size: int, compiled: Compiled | None) -> None:
        self.step = step
        self._rows, self._batch_size = rows, batch_size
        self._per_epoch = -(-len(rows.chosen) // batch_size)
        self._short = len(rows.chosen) % batch_size  # the rows of an epoch's last batch, or 0
        self.compiled = compiled
        self._bound: tuple[Array, Callable[[int, Array], int]] | None = None  # to that order

    def run(self, order: Array, first: int, count: int) -> Array:
        """The losses of up to `count` steps. If one is not finite, it is the last.

        Each row of `order` lists an epoch's rows; `first` counts batches from the start of `order`.
        """
        if self._rows.is_ready:
            return self._run(self._rows.tables, order, first, count)
        losses: list[float] = []
        while len(losses) < count and (not losses or math.isfinite(losses[-1])):
            losses.extend(self._run_converted(order, first + len(losses), count - len(losses)))
        return np.array(losses)

    def close(self) -> None:
        if self.compiled is not None:
            self.compiled.release_tensors()

    def _run_converted(self, order: Array, first: int, count: int) -> Array:
        """Convert a few batches of a memory map or a sparse matrix, and run them as an epoch."""
        size, (epoch, batch) = self._batch_size, divmod(first, self._per_epoch)
        fitting = _CONVERTED_AT_ONCE // (size * sum(map(row_size, self._rows.tables)))
        count = max(1, min(count, fitting, self._per_epoch - batch))
        rows = order[epoch, batch * size : (batch + count) * size]
        # Native code expects each epoch to end in the short batch, even if it stops before that.
        in_turn = np.arange(len(rows) // size * size + self._short, dtype=np.int64) % len(rows)
        losses = self._run(leaves(self._rows.batch(rows)), in_turn[None], 0, count)
        self._bound = None  # it would keep this block alive beside the next
        return losses

    def _run(self, tables: Sequence[Array], order: Array, first: int, count: int) -> Array:
        compiled = self.compiled
        if compiled is None:
            return self._run_in_python(tables, order, first, count)
        with compiled.lock:
            compiled.take_tensors()
            native = compiled.executable.code.native
            if native is None or native.loop is None:
                return self._run_in_python(tables, order, first, count)
            losses = np.zeros(count, compiled.routines[0].outputs[0].dtype)
            if self._bound is None or self._bound[0] is not order:
                self._bound = order, native.loop.bound(compiled.executable.arena, tables, order)
            done = self._bound[1](first, losses)
            if done < count and math.isfinite(losses[done]):
                rows = self._rows_of_batch(order, first + done)
                self.step.raise_failed_check(self._rows.as_batch([table[rows] for table in tables]))
        return losses[: done + 1].astype(np.float64)

    def _rows_of_batch(self, order: Array, number: int) -> Array:
        epoch, batch = divmod(number, self._per_epoch)
        return order[epoch, batch * self._batch_size : (batch + 1) * self._batch_size]

    def _run_in_python(
        self, tables: Sequence[Array], order: Array, first: int, count: int
    ) -> Array:
        losses = []
        with np.errstate(all="ignore"):  # overflow shows in the loss, and is reported from there
            for number in range(first, first + count):
                losses.append(loss := self._take_step(tables, self._rows_of_batch(order, number)))
                if not math.isfinite(loss):
                    break
        return np.array(losses)

    def _take_step(self, tables: Sequence[Array], rows: Array) -> float:
        if self.compiled is None:
            return float(self.step(*self._rows.as_batch([table.take(rows, 0) for table in tables])))
        inputs, run, (loss,) = self.compiled.routines[len(rows) != self._batch_size]
        for table, place in zip(tables, inputs, strict=True):
            table.take(rows, 0, place, "clip")  # any mode but "raise" writes straight to `place`
        if run():
            self.step.raise_failed_check(self._rows.as_batch(inputs))
        return float(loss)

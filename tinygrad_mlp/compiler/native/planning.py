"""Which steps get kernels of ours, and how their arrays should lie."""

import math
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from tinygrad_mlp.compiler.batch_axis import batch_axes, row_wise
from tinygrad_mlp.compiler.canonical import COMBINERS
from tinygrad_mlp.compiler.keys import is_basic
from tinygrad_mlp.compiler.layout import Arrangement, fastest_axis, is_view
from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import kernels, primitives
from tinygrad_mlp.compiler.native.cores import MOST_CORES
from tinygrad_mlp.compiler.native.loops import LONG_STEPS
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.native.transpose import crosses
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.sharding import shard, total_size
from tinygrad_mlp.compiler.tasks import Task, schedule

_SMALL_PRODUCT = 1 << 21  # multiplications
_NARROW = 16  # columns


class _Sharding(NamedTuple):
    shards: int
    fewest_rows: int
    least_work: int
    largest_product: float  # larger ones could each keep more cores busy than there are shards
    most_steps: float  # since each shard adds as many to plan


_SHARDINGS = [
    _Sharding(8, 512, 1 << 25, math.inf, 500),
    _Sharding(4, 128, 1 << 23, 1 << 25, 1000),
    _Sharding(2, 16, 1 << 19, 3 << 21, 20_000),
]
_MOST_SUMS_PER_RESULT = 3  # beyond this, sharing out each kernel is as fast


class Planner:
    """Plans some lowered programs.

    BLAS's threads and ours would compete for the cores. So programs either keep all their
    products, or hand BLAS all but the small ones and run on one core themselves.
    """

    def __init__(self, programs: Sequence[Program], target: Target) -> None:
        self._target = target
        self._largest = largest_product(target)
        products = [step for program in programs for step in program.steps if step.kind == "matmul"]
        self.uses_blas = any(
            kernels.multiplications(step) > _SMALL_PRODUCT and not self.is_native(step)
            for step in products
        )
        if self.uses_blas:
            self._largest = _SMALL_PRODUCT

    def in_shards(self, program: Program, state: int, least_work: int) -> Program:
        """Sharded, if that suits it."""
        if self.uses_blas:
            return program
        if len(program.steps) > _SHARDINGS[-1].most_steps:
            return program
        axes = batch_axes(program, program.inputs[state:])
        count = _shard_count(program, axes, least_work)
        sharded = shard(program, axes, count, Lowering()) if count > 1 else None
        parts = [step for step in sharded.steps if step.shard is not None] if sharded else []
        # Helper threads cannot run NumPy.
        return (
            sharded if sharded and all(is_view(s) or self.is_native(s) for s in parts) else program
        )

    def plan(self, program: Program, state: int, start: int) -> Plan:
        """Lay out none of the batch's matrices by columns, the narrow ones, or all of them."""
        rows = row_wise(program, program.inputs[state:])
        rows = {var for var in rows if var.kind not in kernels.ROW_KINDS}
        narrow = {var for var in rows if var.ndim == 2 and var.shape[1] < _NARROW}
        in_vectors = cache(self._in_vectors)
        # Only views, and the steps that make or read those matrices, are worth trying out.
        concerned = [
            step
            for step in program.steps
            if is_view(step) or not rows.isdisjoint([step, *step.sources])
        ]
        trial = Program([], concerned, [var for var in program.outputs if var in rows])
        ways = dict.fromkeys(map(frozenset, ((), narrow, rows)))
        best = min(ways, key=lambda way: self._cycles(Arrangement(trial, way, in_vectors)))
        layouts = Arrangement(program, best, in_vectors)
        tasks = schedule(layouts, partial(_fuses, layouts=layouts), self._can_stop)
        return Plan(layouts, tasks, state, start)

    def _can_stop(self, step: Var) -> bool:
        """A check can fail, and in a step of NumPy's anything can be raised, Ctrl-C too."""
        return step.kind == "assertion" or not self.is_native(step)

    def is_native(self, step: Var) -> bool:
        if step.kind == "scatter_add" and not _adds_slices(step):
            return False
        if step.kind in kernels.KINDS:
            return primitives.fits_in_vectors(step)
        return step.kind == "assertion" or self._in_vectors(step)

    def _in_vectors(self, step: Var) -> bool:
        if step.kind != "matmul" or step.dtype.kind != "f" or not primitives.fits_in_vectors(step):
            return primitives.is_supported(step)
        rows, columns = step.shape[-2:]
        return (
            min(rows, columns) > 1 and rows * columns * step.sources[0].shape[-1] <= self._largest
        )

    def _cycles(self, layouts: Arrangement) -> float:
        """A rough estimate, good only for comparing two arrangements of one program."""
        total, vector_bytes = 0.0, self._target.vector_bytes
        for step in layouts.steps:
            if is_view(step) or (step.kind == "matmul" and not self._in_vectors(step)):
                continue
            whole = step.args[0] if step.kind in COMBINERS else step
            if (axis := fastest_axis(layouts[whole].strides)) is None:
                continue
            lanes = vector_bytes // max(4, whole.dtype.itemsize)
            runs = whole.size // whole.shape[axis]
            vectors = runs * -(-whole.shape[axis] // lanes)
            if step.kind == "matmul":
                total += vectors * step.args[0].shape[-1] / 2
            elif whole is not step and axis in step.settings["axis"]:
                total += vectors + 4 * step.size
            elif step.kind in LONG_STEPS:  # a short run is over before its steps can overlap
                total += 14 * vectors + 30 * runs * (whole.shape[axis] < 4 * lanes)
            else:
                total += vectors * (3 if step.kind == "copy" else 0.7)
        return total


def _shard_count(program: Program, axes: dict[Var, int], least_work: int) -> int:
    """Shards change how sums round, so the number of cores at hand must have no say in this."""
    rows = min((var.shape[axis] for var, axis in axes.items()), default=0)
    work = {step: kernels.work(Task([step])) for step in program.steps if not is_view(step)}
    product = max((amount for step, amount in work.items() if step.kind == "matmul"), default=0)
    # Cores that share out each kernel trade its results; cores with shards trade their sums.
    results = sum(var.size for var in axes if var.kind in ("matmul", "sum"))
    sums = total_size(program, axes)
    total = sum(work.values())
    for way in _SHARDINGS:
        is_enough = rows >= way.fewest_rows and total >= max(way.least_work, least_work)
        is_too_much = product > way.largest_product or len(work) > way.most_steps
        if is_enough and not is_too_much and way.shards * sums <= _MOST_SUMS_PER_RESULT * results:
            return way.shards
    return 1


def largest_product(target: Target) -> int:
    if not target.triple.startswith("x86"):  # BLAS may have matrix units there
        return _SMALL_PRODUCT
    # And here more cores than we use. We count the machine's, so a limit changes no result.
    return 1 << 26 if (os.cpu_count() or 1) > MOST_CORES else 1 << 31


def _adds_slices(step: Var) -> bool:
    return step.dtype.kind != "b" and all(map(is_basic, step.settings["keys"]))


def _fuses(step: Var, layouts: Arrangement) -> bool:
    if step.kind != "copy" or step.dtype.itemsize < 4:
        return primitives.is_supported(step)
    is_transposing = crosses(layouts[step.args[0]].strides, layouts[step].strides)
    return primitives.is_supported(step) and not is_transposing

"""The kernel calls that carry out a task: one, or one for each core if the task is large."""

import math
from collections.abc import Hashable, Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np

from tinygrad_mlp.compiler.memory import Place, Plan
from tinygrad_mlp.compiler.native.ir import Call, Kernel
from tinygrad_mlp.compiler.native.loops import LoopKernel, work_per_element
from tinygrad_mlp.compiler.native.matmul import MatmulKernel
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.native.transpose import crosses, transpose_kernel
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task

_WORTH_A_PIECE = 1 << 16  # multiplications, or the like of them in time: over a microsecond
_GRAIN = 16  # elements; pieces that begin on separate cache lines do not fight over one


def multiplications(product: Var) -> int:
    return product.size * product.sources[0].shape[-1]


def work(task: Task) -> int:
    """Roughly how long a task takes, in the float32 multiplications of a matrix product."""
    step = task.steps[0]
    width = 2 if any(step.dtype == np.float64 for step in task.steps) else 1
    if step.kind == "matmul":
        return width * multiplications(step)
    elements = math.prod(task.domain[0]) if task.domain else step.size
    return width * elements * (3 + work_per_element(task))


class Kernels:
    """Writes the kernels of a plan's tasks; only once for tasks that differ only in addresses."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target
        self._product = cache(partial(MatmulKernel, target=target))
        self._transpose = cache(partial(transpose_kernel, target=target))
        self._loops: dict[Hashable, Kernel] = {}

    def calls(self, task: Task, cores: int) -> list[Call]:
        step, plan = task.steps[0], self._plan
        pieces = max(1, min(cores, work(task) // _WORTH_A_PIECE))
        if step.kind == "matmul":
            return [*self._products(plan[step.args[0]], plan[step.args[1]], plan[step], pieces)]
        if task.domain is None and crosses(plan[step.args[0]].strides, plan[step].strides):
            return [*self._transposes(plan[step.args[0]], plan[step], pieces)]
        return [self._loop(task, places) for places in self._loop_parts(task, pieces)]

    def _products(self, a: Place, b: Place, out: Place, pieces: int) -> Iterator[Call]:
        if out.strides[1] > 1:  # the transpose of a product is the reversed product of transposes
            a, b, out = b.transposed(), a.transposed(), out.transposed()
        axis = int(out.shape[1] > out.shape[0])  # the operand that is not divided is the smaller
        for run in _runs(out.shape[axis], pieces):
            places = (*((a, b.part(1, run)) if axis else (a.part(0, run), b)), out.part(axis, run))
            product = self._product(*(place._replace(address=0) for place in places))
            yield Call(product.kernel, [place.address for place in places], product.scratch_bytes)

    def _transposes(self, source: Place, out: Place, pieces: int) -> Iterator[Call]:
        axis = out.shape.index(max(out.shape))
        for run in _runs(out.shape[axis], pieces):
            read, written = source.part(axis, run), out.part(axis, run)
            kernel = self._transpose(read._replace(address=0), written._replace(address=0))
            yield Call(kernel, [read.address, written.address])

    def _loop_parts(self, task: Task, pieces: int) -> list[dict[Var, Place]]:
        shape, fastest = task.domain or (task.steps[0].shape, None)
        arrays = [var for var in task.operands if var.constant is None or var.size > 1]
        arrays += [step for step in task.steps if self._plan.is_stored(step)]
        places = {var: self._plan[var].broadcast_to(shape) for var in arrays}
        kept = [k for k, length in enumerate(shape) if length > 1 and k not in (task.reduced or ())]
        if not kept or pieces == 1:
            return [places]
        axis = max(kept, key=lambda k: (shape[k] >= pieces * _GRAIN, k != fastest, -k))
        runs = _runs(shape[axis], pieces)
        return [{var: place.part(axis, run) for var, place in places.items()} for run in runs]

    def _loop(self, task: Task, places: dict[Var, Place]) -> Call:
        addresses = list(dict.fromkeys(place.address for place in places.values()))
        places = {v: p._replace(address=addresses.index(p.address)) for v, p in places.items()}
        steps = Program(task.operands, task.steps, list(places)).structure()
        if (key := (steps, task.domain, *places.values())) not in self._loops:
            self._loops[key] = LoopKernel(task, places, self._target).kernel
        return Call(self._loops[key], addresses)


def _runs(length: int, pieces: int) -> list[range]:
    """Up to `pieces` ranges that cover `length`, all alike but for the last."""
    size = -(-length // (pieces * _GRAIN)) * _GRAIN
    # A last range of one would lose its axis, and with it the order in which sums are taken.
    return [range(*pair) for pair in pairwise([*range(0, max(length - 1, 1), size), length])]

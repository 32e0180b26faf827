"""The kernel calls that carry out a task: one, or one for each core if the task is large."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.memory import Place, Plan
from tinygrad_mlp.compiler.native.ir import Function
from tinygrad_mlp.compiler.native.loops import LoopKernel, work_per_element
from tinygrad_mlp.compiler.native.matmul import MatmulKernel
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.native.transpose import crosses, transpose_kernel
from tinygrad_mlp.compiler.tasks import Task

_WORTH_A_PIECE = 1 << 16  # multiplications, or the like of them in time: over a microsecond
_GRAIN = 16  # elements; pieces that begin on separate cache lines do not fight over one


class Call(NamedTuple):
    function: Function
    addresses: list[int]
    scratch_bytes: int = 0  # if not 0, the function takes that much spare memory as well


def work(task: Task) -> int:
    """Roughly how long a task takes, in the float32 multiplications of a matrix product."""
    step = task.steps[0]
    width = 2 if any(step.dtype == np.float64 for step in task.steps) else 1
    if step.kind == "matmul":
        return int(width * step.size * step.args[0].shape[1])
    elements = math.prod(task.domain[0]) if task.domain else step.size
    return width * elements * (3 + work_per_element(task))


def calls(task: Task, plan: Plan, target: Target, cores: int) -> list[Call]:
    step = task.steps[0]
    pieces = max(1, min(cores, work(task) // _WORTH_A_PIECE))
    if step.kind == "matmul":
        return [*_products(plan[step.args[0]], plan[step.args[1]], plan[step], target, pieces)]
    if task.domain is None and crosses(plan[step.args[0]].strides, plan[step].strides):
        source, out = plan[step.args[0]], plan[step]
        axis = out.shape.index(max(out.shape))
        parts = [(source.part(axis, r), out.part(axis, r)) for r in _runs(out.shape[axis], pieces)]
        return [Call(transpose_kernel(s, o, target), [s.address, o.address]) for s, o in parts]
    return [*_loops(task, plan, target, pieces)]


def _products(a: Place, b: Place, out: Place, target: Target, pieces: int) -> Iterator[Call]:
    if out.strides[1] > 1:  # the transpose of a product is the reversed product of transposes
        a, b, out = b.transposed(), a.transposed(), out.transposed()
    axis = int(out.shape[1] > out.shape[0])  # the operand that is not divided is the smaller one
    for run in _runs(out.shape[axis], pieces):
        left, right = (a, b.part(1, run)) if axis else (a.part(0, run), b)
        kernel = MatmulKernel(left, right, result := out.part(axis, run), target)
        addresses = [left.address, right.address, result.address]
        yield Call(kernel.function, addresses, kernel.scratch_bytes)


def _loops(task: Task, plan: Plan, target: Target, pieces: int) -> Iterator[Call]:
    shape, fastest = task.domain or (task.steps[0].shape, None)
    arrays = [var for var in task.operands if var.constant is None or var.size > 1]
    arrays += [step for step in task.steps if plan.is_stored(step)]
    places = {var: plan[var].broadcast_to(shape) for var in arrays}
    kept = [k for k, length in enumerate(shape) if length > 1 and k not in (task.reduced or ())]
    parts = [places]
    if kept and pieces > 1:
        axis = max(kept, key=lambda k: (shape[k] >= pieces * _GRAIN, k != fastest, -k))
        runs = _runs(shape[axis], pieces)
        parts = [{var: place.part(axis, run) for var, place in places.items()} for run in runs]
    for part in parts:
        kernel = LoopKernel(task, part, fastest, target)
        yield Call(kernel.function, kernel.addresses)


def _runs(length: int, pieces: int) -> list[range]:
    """Up to `pieces` ranges that cover `length`, all alike but for the last."""
    size = -(-length // (pieces * _GRAIN)) * _GRAIN
    # A last range of one would lose its axis, and with it the order in which sums are taken.
    return [range(*pair) for pair in pairwise([*range(0, max(length - 1, 1), size), length])]

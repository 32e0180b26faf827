"""The kernel calls that carry out a task: in one piece, or one for each core if it is large."""

import math
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from tinygrad_mlp.compiler.keys import indexed
from tinygrad_mlp.compiler.layout import fastest_axis
from tinygrad_mlp.compiler.memory import Place, Plan
from tinygrad_mlp.compiler.native import rows
from tinygrad_mlp.compiler.native.loops import LoopKernel, work_per_element
from tinygrad_mlp.compiler.native.matmul import matmul_kernel
from tinygrad_mlp.compiler.native.runtime import Call, Kernel
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.native.transpose import crosses, transpose_kernel
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task
from tinygrad_mlp.ops.define import OPS
from tinygrad_mlp.ops.indexing import Key

ROW_KINDS = ("take_rows", "add_rows", "add_to_rows")  # their results have to lie row by row
KINDS = (*ROW_KINDS, "cumsum", "concatenate", "scatter_add")  # besides products and fused loops
_WORTH_A_PIECE = 1 << 16  # multiplications, or the like of them in time: over a microsecond
_GRAIN = 16  # elements; pieces that begin on separate cache lines do not fight over one
Piece = list[Call]


def multiplications(product: Var) -> int:
    return product.size * product.sources[0].shape[-1]


def work(task: Task) -> int:
    """Roughly how long a task takes, in the float32 multiplications of a matrix product."""
    step = task.steps[0]
    width = 2 if any(step.dtype.char == "d" for step in task.steps) else 1
    if step.kind == "matmul":
        return width * multiplications(step)
    if step.kind == "add_to_rows":  # which passes over most of its result
        step = step.sources[0]
    elements = math.prod(task.domain[0]) if task.domain else step.size
    return width * elements * (3 + work_per_element(task))


# Kernels are written only once for tasks that differ only in addresses.
_KEPT = 256
_product = lru_cache(_KEPT, typed=True)(matmul_kernel)
_transpose = lru_cache(_KEPT, typed=True)(transpose_kernel)
_loops: dict[Hashable, Kernel] = {}


class Kernels:
    """Writes the kernels of a plan's tasks."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target

    def pieces(self, task: Task, cores: int) -> list[Piece]:
        """Lists of calls that can be made at the same time."""
        count = 1 if cores == 1 else max(1, min(cores, work(task) // _WORTH_A_PIECE))
        if task.domain is not None:
            return [[self._loop(task, places)] for places in self._loop_parts(task, count)]
        step = task.steps[0]
        args, out = [self._plan[arg] for arg in step.args], self._plan[step]
        match step.kind:
            case "matmul":
                return [[call] for call in self._products(args[0], args[1], out, count)]
            case "take_rows":
                parts = [
                    (args[1].part(0, run), out.part(0, run)) for run in _runs(step.shape[0], count)
                ]
                return [[rows.take_rows(args[0], *part, self._target)] for part in parts]
            case "add_rows":
                return [*self._added_rows(args[0], args[1], out, count)]
            case "add_to_rows":
                copies = [] if args[2] == out else [self._copy(args[2], out)]
                return [[*copies, rows.add_rows(args[0], args[1], out, 0, False, self._target)]]
            case "cumsum":
                return [[rows.cumsum(args[0], out, step.settings["axis"], self._target)]]
            case "concatenate":
                axis, runs = step.settings["axis"], pairwise(step.settings["edges"])
                parts = [
                    (arg, out.part(axis, range(*run))) for arg, run in zip(args, runs, strict=True)
                ]
                return [[self._copy(*part) for part in parts]]
            case "scatter_add":
                return [[*self._added_slices(args, step.settings["keys"], out)]]
        return [[call] for call in self._copies(args[0], out, count)] or [[]]

    def _copies(self, source: Place, out: Place, pieces: int) -> Iterator[Call]:
        """A copy that is in no loop either crosses the grain, or puts new state in its place."""
        if source.strides == out.strides or 0 in out.shape:  # as bits, since it may be of any dtype
            size = math.prod(out.shape) * out.dtype.itemsize
            unit = math.gcd(size, 4)
            source, out = (
                Place(p.address, (size // unit,), (1,), np.dtype(f"u{unit}")) for p in (source, out)
            )
        axis = out.shape.index(max(out.shape))
        for run in _runs(out.shape[axis], pieces) if out.shape[axis] else ():
            yield self._copy(source.part(axis, run), out.part(axis, run))

    def _products(self, a: Place, b: Place, out: Place, pieces: int) -> Iterator[Call]:
        if out.strides[-1] > 1:  # the transpose of a product is the reversed product of transposes
            a, b, out = b.transposed(), a.transposed(), out.transposed()
        stack = out.shape[:-2]
        a, b = a.broadcast_to(stack + a.shape[-2:]), b.broadcast_to(stack + b.shape[-2:])
        # Of two matrices, the one that is not divided is the smaller.
        axis = stack.index(max(stack)) if stack else int(out.shape[1] > out.shape[0])
        for run in _runs(out.shape[axis], pieces, 1 if stack else _GRAIN):
            places = (
                a.part(axis, run) if stack or axis == 0 else a,
                b.part(axis, run) if stack or axis == 1 else b,
                out.part(axis, run),
            )
            at_zero = (place._replace(address=0) for place in places)
            kernel, scratch_bytes = _product(*at_zero, self._target)
            yield Call(kernel, [place.address for place in places], scratch_bytes)

    def _added_rows(
        self, values: Place, numbers: Place, out: Place, pieces: int
    ) -> Iterator[Piece]:
        """Each piece is a part of the table, and passes over the values for the other parts."""
        for run in _runs(out.shape[0], pieces if out.shape[0] > values.shape[0] else 1):
            part = out.part(0, run)
            yield [
                self._zeros(part),
                rows.add_rows(values, numbers, part, run.start, True, self._target),
            ]

    def _added_slices(self, values: list[Place], keys: list[Key], out: Place) -> Iterator[Call]:
        yield self._zeros(out)
        for part, key in zip(values, keys, strict=True):
            offset, shape, strides = indexed(out.shape, out.strides, key)
            view = Place(out.address + offset * out.dtype.itemsize, shape, strides, out.dtype)
            yield self._elementwise("add", view, view, part)

    def _zeros(self, out: Place) -> Call:
        return self._elementwise("copy", out, Var.of(np.zeros((), out.dtype)))

    def _copy(self, source: Place, out: Place) -> Call:
        is_whole_words = source.dtype == out.dtype and out.dtype.itemsize >= 4
        if not (is_whole_words and crosses(source.strides, out.strides)):
            return self._elementwise("astype", out, source)
        kernel = _transpose(source._replace(address=0), out._replace(address=0), self._target)
        return Call(kernel, [source.address, out.address])

    def _elementwise(self, kind: str, out: Place, *operands: Place | Var) -> Call:
        """A loop of one step, on places that are not those of any Var."""
        args = [x if isinstance(x, Var) else Var(x.shape, x.dtype) for x in operands]
        step = Var(out.shape, out.dtype, OPS[kind], tuple(args))
        pairs = zip([*args, step], [*operands, out], strict=True)
        places = {var: x.broadcast_to(out.shape) for var, x in pairs if isinstance(x, Place)}
        return self._loop(Task([step], (out.shape, fastest_axis(out.strides))), places)

    def _loop_parts(self, task: Task, pieces: int) -> list[dict[Var, Place]]:
        assert task.domain is not None
        shape, fastest = task.domain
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
        places = {v: Place(addresses.index(p.address), *p[1:]) for v, p in places.items()}
        steps = Program(task.operands, task.steps, list(places)).structure()
        key = (steps, task.domain, self._target.vector_bytes, *places.values())
        if (kernel := _loops.get(key)) is None:
            if len(_loops) >= _KEPT:
                _loops.clear()
            kernel = _loops[key] = LoopKernel(task, places, self._target).kernel
        return Call(kernel, addresses)


def _runs(length: int, pieces: int, grain: int = _GRAIN) -> list[range]:
    """Up to `pieces` ranges that cover `length`, all alike but for the last."""
    size = -(-length // (pieces * grain)) * grain
    # A last range of one would lose its axis, and with it the order in which sums are taken.
    return [range(*pair) for pair in pairwise([*range(0, max(length - 1, 1), size), length])]

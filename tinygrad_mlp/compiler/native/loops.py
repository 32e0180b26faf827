"""The kernel of a task of elementwise steps and reductions: one nest of loops over its shape.

The innermost axis is taken a few vectors at a time, as cover.py lays them out, so nothing outside
an array is ever read or written.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from tinygrad_mlp.compiler.memory import Place
from tinygrad_mlp.compiler.native import libm, primitives
from tinygrad_mlp.compiler.native.cover import LARGEST_GROUP, Cover
from tinygrad_mlp.compiler.native.ir import Function, Index, Vector
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.tasks import Task
from tinygrad_mlp.engine.sums import accumulator

LONG_STEPS = {"exp", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "sinh", "cosh", "tanh"}
LONG_STEPS |= {"sin", "cos", "tan", "arctan"}
_SLOW_STEPS = {"divide": 6, "sqrt": 10}
_SLOW_STEPS |= dict.fromkeys([*libm.FUNCTIONS, "hypot", "ndtr", "remainder", "floor_divide"], 200)
_MOST_LONG_STEPS = 8  # to go side by side; more would take long to compile
Pointers = dict[Var, str]
Values = dict[Var, Vector]


class _Axis(NamedTuple):
    length: int
    is_reduced: bool
    strides: dict[Var, int]


def work_per_element(task: Task) -> int:
    """Roughly how many instructions the task's steps come to."""
    return sum(
        20 if step.kind in LONG_STEPS else _SLOW_STEPS.get(step.kind, 1) for step in task.steps
    )


class LoopKernel:
    """`places` has everything that is loaded or stored, each broadcast to the shape to loop over.

    Their addresses say which of the kernel's pointers points to them.
    """

    def __init__(self, task: Task, places: dict[Var, Place], target: Target) -> None:
        self.function = Function()
        self._places = places
        self._steps = [step for step in task.steps if step.is_elementwise]
        self._reductions = [step for step in task.steps if not step.is_elementwise]
        self._uses = Counter(var for step in task.steps for var in step.sources)
        self._stored = [step for step in self._steps if step in places]
        pointers = {var: f"%p{place.address}" for var, place in places.items()}

        *outer, self._inner = self._axes(task)
        self._across = [axis for axis in outer if axis.is_reduced]
        self._cover = self._covered(task, target)
        operands = [var for var in task.operands if var in places]
        self._loaded = [var for var in operands if any(places[var].strides)]
        self._scalars = {  # read once, so that they cost no more than constants
            var: self.function.load(pointers.pop(var), var.dtype, self._cover.lanes, stride=0)
            for var in operands
            if not any(places[var].strides)
        }
        with self._loops([axis for axis in outer if not axis.is_reduced], pointers, []) as row:
            if self._inner.is_reduced:
                self._reduce_along_lanes(row)
            else:
                self._keep_lanes(row)
        self.kernel = self.function.kernel(1 + max(place.address for place in places.values()))

    def _axes(self, task: Task) -> list[_Axis]:
        """The axes to loop over, slowest first. Neighbours that every array runs through as one
        become one, so that a contiguous matrix is a single long row."""
        shape = next(iter(self._places.values())).shape
        fastest = task.domain[1] if task.domain else None
        axes: list[_Axis] = []
        for k in sorted(range(len(shape)), key=lambda k: k == fastest):
            if shape[k] == 1:
                continue
            strides = {var: place.strides[k] for var, place in self._places.items()}
            axis = _Axis(shape[k], k in (task.reduced or ()), strides)
            spanned = {var: stride * axis.length for var, stride in strides.items()}
            if axes and (axes[-1].is_reduced, axes[-1].strides) == (axis.is_reduced, spanned):
                axis = axis._replace(length=axes.pop().length * axis.length)
            axes.append(axis)
        return axes or [_Axis(1, False, dict.fromkeys(self._places, 0))]

    def _covered(self, task: Task, target: Target) -> Cover:
        """Several vectors at once keep the processor busy while each waits on its last step."""
        sizes = [var.dtype.itemsize for var in task.steps if var.dtype.kind == "f"]
        is_scattered = any(stride not in (0, 1) for stride in self._inner.strides.values())
        lanes = target.vector_bytes // min(sizes, default=4)
        long_steps = sum(step.kind in LONG_STEPS for step in task.steps)
        waits = (self._reductions or long_steps) and long_steps <= _MOST_LONG_STEPS
        most = 1 if is_scattered else LARGEST_GROUP if waits else 2
        return Cover.of(self._inner.length, lanes, most)

    def _keep_lanes(self, row: Pointers) -> None:
        cover = self._cover
        pairs = list(product(range(len(cover.windows)), self._reductions))
        with self.function.loop(cover.groups) as group:
            top = self._moved(row, self._inner, group, cover.span)
            offsets = [window.offset(self.function, group) for window in cover.windows]
            totals = [self._identity(reduction) for _, reduction in pairs]
            with self._loops(self._across, top, totals) as at:
                results = self._body(at, offsets)
                for k, (window, reduction) in enumerate(pairs):
                    totals[k] = self._taken_in(reduction, results[window], totals[k])
            for total, (window, reduction) in zip(totals, pairs, strict=True):
                self._store(total.astype(reduction.dtype), reduction, top, offsets[window])

    def _reduce_along_lanes(self, row: Pointers) -> None:
        cover, totals = self._cover, [*map(self._identity, self._reductions)]
        with (
            self._loops(self._across, row, totals) as start,
            self.function.loop(cover.groups, totals) as group,
        ):
            at = self._moved(start, self._inner, group, cover.span)
            offsets = [window.offset(self.function, group) for window in cover.windows]
            results = self._body(at, offsets)
            for k, reduction in enumerate(self._reductions):
                part = self._reduced_group(reduction, results, group).astype(totals[k].dtype)
                totals[k] = primitives.combine(reduction, totals[k], part)
        for reduction, total in zip(self._reductions, totals, strict=True):
            while half := total.lanes // 2:
                halves = total.pick(range(half)), total.pick(range(half, 2 * half))
                total = primitives.combine(reduction, *halves)
            total.astype(reduction.dtype).store(row[reduction])

    def _reduced_group(self, reduction: Var, results: list[Values], group: Index) -> Vector:
        """A group's vectors as one, so that the running total waits on a single step."""
        terms = [self._value(reduction.args[0], values) for values in results]
        for k, window in enumerate(self._cover.windows):
            if window.shift and reduction.kind == "sum":
                terms[k] = window.without_repeats(terms[k], group)
        return reduce(partial(primitives.combine, reduction), terms)

    def _identity(self, reduction: Var) -> Vector:
        """The start of a running total, in a dtype that stays accurate to the end of the loops."""
        terms = math.prod(axis.length for axis in self._across)
        terms *= self._cover.groups if self._inner.is_reduced else 1
        dtype = accumulator(reduction.dtype, terms) if reduction.kind == "sum" else reduction.dtype
        return self.function.constant(primitives.identity(reduction), dtype, self._cover.lanes)

    @contextmanager
    def _loops(self, axes: list[_Axis], at: Pointers, carried: list[Vector]) -> Iterator[Pointers]:
        with ExitStack() as nest:
            for axis in axes:
                at = self._moved(
                    at, axis, nest.enter_context(self.function.loop(axis.length, carried))
                )
            yield at

    def _moved(self, at: Pointers, axis: _Axis, index: Index, times: int = 1) -> Pointers:
        move = self.function.advance if axis is self._inner else self.function.leap
        return {
            var: move(pointer, index, axis.strides[var] * var.dtype.itemsize * times)
            for var, pointer in at.items()
        }

    def _body(self, at: Pointers, offsets: list[Index]) -> list[Values]:
        """Load, compute and store a vector of every array at each of `offsets`."""
        results = self.function.side_by_side(self._computed, [self._load(at, k) for k in offsets])
        for step in self._stored:  # only now, since a result may take the place of an operand
            for offset, values in zip(offsets, results, strict=True):
                self._store(values[step], step, at, offset)
        return results

    def _load(self, at: Pointers, offset: Index) -> Values:
        load, lanes, strides = self.function.load, self._cover.lanes, self._inner.strides
        at = self._moved({var: at[var] for var in self._loaded}, self._inner, offset)
        return self._scalars | {var: load(at[var], var.dtype, lanes, strides[var]) for var in at}

    def _computed(self, values: Values) -> Values:
        for step in self._steps:
            args = [self._value(arg, values) for arg in step.args]
            if step.kind in ("add", "subtract") and self._is_bare_product(step.args[1]):
                x, y = (self._value(factor, values) for factor in step.args[1].args)
                values[step] = (-x if step.kind == "subtract" else x).times_plus(y, args[0])
            elif step.kind == "add" and self._is_bare_product(step.args[0]):
                values[step] = self._product_plus(step.args[0], values, args[1])
            else:
                values[step] = primitives.evaluate(step, args)
        return values

    def _value(self, var: Var, values: Values) -> Vector:
        if var in values:
            return values[var]
        assert var.constant is not None
        return self.function.constant(var.constant.item(), var.dtype, self._cover.lanes)

    def _taken_in(self, reduction: Var, values: Values, total: Vector) -> Vector:
        """`total`, with one more vector of what is being reduced."""
        term = reduction.args[0]
        if reduction.kind == "sum" and total.dtype == term.dtype and self._is_bare_product(term):
            return self._product_plus(term, values, total)
        return primitives.combine(reduction, total, self._value(term, values).astype(total.dtype))

    def _product_plus(self, product: Var, values: Values, addend: Vector) -> Vector:
        x, y = (self._value(factor, values) for factor in product.args)
        return x.times_plus(y, addend)

    def _is_bare_product(self, var: Var) -> bool:
        """Whether `var` is a product that only one step sees, and so need not be rounded first."""
        is_product = var.kind == "multiply" and var.dtype.kind == "f"
        return is_product and var not in self._places and self._uses[var] == 1

    def _store(self, vector: Vector, var: Var, at: Pointers, offset: Index) -> None:
        size = self._inner.strides[var] * var.dtype.itemsize
        start = self.function.advance(at[var], offset, size)
        if size == var.dtype.itemsize or vector.lanes == 1:
            vector.store(start)
            return
        for lane in range(vector.lanes):
            vector.pick([lane]).store(self.function.advance(start, lane, size))

"""The kernel of a task of elementwise steps and reductions: one nest of loops over its shape.

The innermost axis is taken a vector at a time. Its last few elements get a narrower vector, so
nothing outside an array is ever read or written.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tinygrad_mlp.compiler.memory import Place
from tinygrad_mlp.compiler.native import primitives
from tinygrad_mlp.compiler.native.ir import Function, Index, Vector
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.tasks import Task

LONG_STEPS = {"exp", "expm1", "log", "log1p", "log2", "log10", "tanh"}
_SLOW_STEPS = {"divide": 6, "sqrt": 10}
Pointers = dict[Var, str]


class _Axis(NamedTuple):
    length: int
    is_reduced: bool
    strides: dict[Var, int]


class _Stretch(NamedTuple):
    """A part of the innermost axis: `vectors` of `lanes` elements, from `start`."""

    start: int
    vectors: int
    lanes: int


def work_per_element(task: Task) -> int:
    """Roughly how many instructions the task's steps come to."""
    return sum(
        20 if step.kind in LONG_STEPS else _SLOW_STEPS.get(step.kind, 1) for step in task.steps
    )


class LoopKernel:
    """`function` is the code, and `addresses` are the arguments to call it with.

    `places` has everything that is loaded or stored, each broadcast to the shape to loop over.
    """

    def __init__(
        self, task: Task, places: dict[Var, Place], fastest: int | None, target: Target
    ) -> None:
        self.function = Function()
        self._places = places
        self._steps = [step for step in task.steps if step.is_elementwise]
        self._reductions = [step for step in task.steps if not step.is_elementwise]
        self._uses = Counter(var for step in task.steps for var in step.sources)
        self._stored = [step for step in self._steps if step in places]
        self._loaded = [var for var in task.operands if var in places]
        self.addresses = list(dict.fromkeys(place.address for place in self._places.values()))
        pointers = {v: f"%p{self.addresses.index(p.address)}" for v, p in self._places.items()}

        *outer, self._inner = self._axes(task, fastest)
        self._across = [axis for axis in outer if axis.is_reduced]
        stretches = self._stretches(task, target)
        with self._loops([axis for axis in outer if not axis.is_reduced], pointers, []) as row:
            if self._inner.is_reduced:
                self._reduce_along_lanes(row, stretches)
            else:
                self._keep_lanes(row, stretches)

    def _axes(self, task: Task, fastest: int | None) -> list[_Axis]:
        """The axes to loop over, slowest first. Neighbours that every array runs through as one
        become one, so that a contiguous matrix is a single long row."""
        shape = next(iter(self._places.values())).shape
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

    def _stretches(self, task: Task, target: Target) -> list[_Stretch]:
        """Several registers at once keep the processor busy while each waits on its last step."""
        sizes = [var.dtype.itemsize for var in task.steps if var.dtype.kind == "f"]
        width = target.vector_bytes // min(sizes, default=4)
        is_scattered = any(stride not in (0, 1) for stride in self._inner.strides.values())
        most = 1 if is_scattered or work_per_element(task) > 60 else 4
        vectors, leftover = divmod(self._inner.length, width)
        # A group that divides them evenly spares a copy of the loop's body, and compile time.
        even = [n for n in range(2, most + 1) if vectors % n == 0]
        together = max(even, default=most) if vectors > most else max(vectors, 1)
        groups, spare = divmod(vectors, together)
        stretches = [
            _Stretch(0, groups, together * width),
            _Stretch(groups * together * width, spare, width),
            _Stretch(vectors * width, min(leftover, 1), leftover),
        ]
        return [stretch for stretch in stretches if stretch.vectors]

    def _keep_lanes(self, row: Pointers, stretches: list[_Stretch]) -> None:
        for stretch in stretches:
            with self._along(stretch, row, []) as top:
                totals = self._identities(stretch.lanes)
                with self._loops(self._across, top, totals) as pointers:
                    totals[:] = self._body(pointers, stretch.lanes, totals)
                for reduction, total in zip(self._reductions, totals, strict=True):
                    self._store(total, reduction, top)

    def _reduce_along_lanes(self, row: Pointers, stretches: list[_Stretch]) -> None:
        count = len(self._reductions)
        totals = [total for stretch in stretches for total in self._identities(stretch.lanes)]
        with self._loops(self._across, row, totals) as start:
            for k, stretch in enumerate(stretches):
                own = totals[k * count : (k + 1) * count]
                with self._along(stretch, start, own) as pointers:
                    own[:] = self._body(pointers, stretch.lanes, own)
                totals[k * count : (k + 1) * count] = own
        for k, reduction in enumerate(self._reductions):
            _fold(reduction, totals[k::count]).store(row[reduction])

    def _identities(self, lanes: int) -> list[Vector]:
        constant = self.function.constant
        return [constant(primitives.identity(r), r.dtype, lanes) for r in self._reductions]

    @contextmanager
    def _loops(self, axes: list[_Axis], at: Pointers, carried: list[Vector]) -> Iterator[Pointers]:
        with ExitStack() as nest:
            for axis in axes:
                at = self._moved(
                    at, axis, nest.enter_context(self.function.loop(axis.length, carried))
                )
            yield at

    @contextmanager
    def _along(self, stretch: _Stretch, at: Pointers, carried: list[Vector]) -> Iterator[Pointers]:
        at = self._moved(at, self._inner, stretch.start)
        with self.function.loop(stretch.vectors, carried) as index:
            yield self._moved(at, self._inner, index, stretch.lanes)

    def _moved(self, at: Pointers, axis: _Axis, index: Index, times: int = 1) -> Pointers:
        return {
            var: self.function.advance(
                pointer, index, axis.strides[var] * var.dtype.itemsize * times
            )
            for var, pointer in at.items()
        }

    def _body(self, at: Pointers, lanes: int, totals: list[Vector]) -> list[Vector]:
        """Load, compute and store one vector of every array; return the new running totals."""
        values = {
            var: self.function.load(at[var], var.dtype, lanes, self._inner.strides[var])
            for var in self._loaded
        }

        def value(var: Var) -> Vector:
            if var in values:
                return values[var]
            assert var.constant is not None
            return self.function.constant(var.constant.item(), var.dtype, lanes)

        def plus(term: Var, addend: Vector, negate: bool = False) -> Vector:
            x, y = map(value, term.args)
            return (-x if negate else x).times_plus(y, addend)

        for step in self._steps:
            if step.kind in ("add", "subtract") and self._is_bare_product(step.args[1]):
                values[step] = plus(step.args[1], value(step.args[0]), step.kind == "subtract")
            elif step.kind == "add" and self._is_bare_product(step.args[0]):
                values[step] = plus(step.args[0], value(step.args[1]))
            else:
                values[step] = primitives.evaluate(step, [value(arg) for arg in step.args])
        for step in self._stored:  # only now, since a result may take the place of an operand
            self._store(values[step], step, at)
        return [
            plus(reduction.args[0], total)
            if reduction.kind == "sum" and self._is_bare_product(reduction.args[0])
            else primitives.combine(reduction, total, value(reduction.args[0]))
            for reduction, total in zip(self._reductions, totals, strict=True)
        ]

    def _is_bare_product(self, var: Var) -> bool:
        """Whether `var` is a product that only one step sees, and so need not be rounded first."""
        is_product = var.kind == "multiply" and var.dtype.kind == "f"
        return is_product and var not in self._places and self._uses[var] == 1

    def _store(self, vector: Vector, var: Var, at: Pointers) -> None:
        stride = self._inner.strides[var]
        if stride == 1 or vector.lanes == 1:
            vector.store(at[var])
            return
        for lane in range(vector.lanes):
            place = self.function.advance(at[var], lane, stride * var.dtype.itemsize)
            vector.pick([lane]).store(place)


def _fold(reduction: Var, vectors: list[Vector]) -> Vector:
    """Combine all the lanes of `vectors` into one, halving the widest each time."""
    while len(vectors) > 1 or vectors[0].lanes > 1:
        widest, *vectors = sorted(vectors, key=lambda vector: -vector.lanes)
        if vectors and vectors[0].lanes == widest.lanes:
            vectors[0] = primitives.combine(reduction, widest, vectors[0])
        else:
            cut = 1 << ((widest.lanes - 1).bit_length() - 1)
            vectors += [widest.pick(range(cut)), widest.pick(range(cut, widest.lanes))]
    return vectors[0]

"""How each array lies in memory.

Loops are fast along the axis whose elements are adjacent, and only if that axis is long. A batch
of 200 rows of 2 numbers is therefore better kept column by column. Transposes, slices and most
reshapes move nothing: they are other ways to look at the same memory.
"""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.keys import Ints, indexed, is_basic
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.simplify import with_changed
from tinygrad_mlp.ops.define import OPS


class Layout(NamedTuple):
    """Where a Var's elements are within those of `base`, counted in elements."""

    base: Var
    offset: int
    strides: tuple[int, ...]  # 0 along an axis of length one


@lru_cache(1024)
def fastest_axis(strides: tuple[int, ...]) -> int | None:
    """The axis along which elements are closest, or None if there is only one element."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    return min(moving, key=lambda axis: abs(strides[axis]), default=None)


def is_view(step: Var) -> bool:
    if step.kind == "index":
        return is_basic(step.settings["key"])
    return step.kind in ("reshape", "transpose", "broadcast_to")


class Arrangement:
    """A program with a Layout for each Var, and copies inserted where one layout will not do.

    The matrices in `by_columns` are stored column by column. `in_vectors` says which steps
    need their operands to run the same way as their result.
    """

    def __init__(
        self, program: Program, by_columns: Container[Var], in_vectors: Callable[[Var], bool]
    ) -> None:
        self._layouts: dict[Var, Layout] = {}
        self._copies: dict[tuple[Var, str, int | None], Var] = {}
        self.steps: list[Var] = []  # with any that no output needs
        current: dict[Var, Var] = {}
        for old in program.steps:
            step = old.with_args([current.get(a, a) if type(a) is Var else a for a in old.args])
            if is_view(step):
                current[old] = self._add_view(step)
                continue
            order = "F" if old in by_columns and old.ndim == 2 and min(old.shape) > 1 else "C"
            is_aligned = old.ndim < 2 or not in_vectors(old)
            current[old] = self._add(step if is_aligned else self._aligned(step, order), order)
        outputs = [
            var if var in program.inputs[k : k + 1] else self._owned(current.get(var, var))
            for k, var in enumerate(program.outputs)
        ]
        self.program = Program(program.inputs, self.steps, outputs).pruned()

    def __getitem__(self, var: Var) -> Layout:
        if var not in self._layouts:  # an input or a constant
            self._layouts[var] = _packed(var, "C")
        return self._layouts[var]

    def _add(self, step: Var, order: str) -> Var:
        self._layouts[step] = _packed(step, order)
        self.steps.append(step)
        return step

    def _add_view(self, step: Var) -> Var:
        source = step.args[0]
        base, offset, strides = self[source]
        if step.size == 0:
            offset, strides = 0, (0,) * step.ndim
        elif step.kind == "transpose":
            strides = tuple([strides[axis] for axis in step.settings["axes"]])
        elif step.kind == "broadcast_to":
            strides = (0,) * (step.ndim - source.ndim) + strides
        elif step.kind == "index":
            start, _, strides = indexed(source.shape, strides, step.settings["key"])
            offset += start
        elif (reshaped := _reshaped(source.shape, strides, step.shape)) is None:
            return self._add_view(step.with_args([self._copy(source, "C", step)]))
        else:
            strides = reshaped
        self._layouts[step] = Layout(base, offset, strides)
        self.steps.append(step)
        return step

    def _aligned(self, step: Var, order: str) -> Var:
        args = list(step.args)
        axis, other = (-2, -1) if order == "F" else (-1, -2)
        if step.kind == "matmul":  # the other operand is read one number at a time
            if self[args[axis]].strides[axis] != 1:
                args[axis] = self._copy(args[axis], order, step)
        elif step.is_elementwise and step.ndim >= 2 and min(step.shape[-2:]) > 1:
            for position, arg in enumerate(args):
                if arg.shape == step.shape and self[arg].strides[other] == 1:
                    crosswise = abs(self[arg].strides[axis]) > 1
                    args[position] = self._copy(arg, order, step) if crosswise else arg
        return with_changed(step, args)

    def _copy(self, var: Var, order: str, reader: Var) -> Var:
        """Each shard makes its own, which is quicker than fetching one from another core."""
        if (key := (var, order, reader.shard)) not in self._copies:
            if var.constant is not None:
                copy = Var(var.shape, var.dtype, constant=var.constant)
                self._layouts[copy] = _packed(copy, order)
            else:
                copy = Var(var.shape, var.dtype, OPS["copy"], (var,), shard=reader.shard)
                self._add(copy, order)
            self._copies[key] = copy
        return self._copies[key]

    def _owned(self, var: Var) -> Var:
        """`var` as all of a step's result, row by row, as an output must be."""
        base, offset, strides = self[var]
        if base.op and (base.size, offset, strides) == (var.size, 0, _packed(var, "C").strides):
            return var
        return self._add(Var(var.shape, var.dtype, OPS["copy"], (var,)), "C")


def _packed(var: Var, order: str) -> Layout:
    return Layout(var, 0, _packed_strides(var.shape, order))


@lru_cache(1024)
def _packed_strides(shape: tuple[int, ...], order: str) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in range(len(shape)) if order == "F" else reversed(range(len(shape))):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= shape[axis]
    return tuple(strides)


@lru_cache(1024)
def _reshaped(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides of a reshaped view, or None if it takes a copy. NumPy works that out."""
    reach = sum((length - 1) * abs(stride) for length, stride in zip(shape, strides, strict=True))
    memory = np.empty(2 * reach + 1, np.uint8)  # which nobody reads
    view = np.ndarray(shape, np.uint8, memory, reach, strides).reshape(new_shape)
    if not np.may_share_memory(view, memory):
        return None
    return tuple(stride if n > 1 else 0 for n, stride in zip(new_shape, view.strides, strict=True))

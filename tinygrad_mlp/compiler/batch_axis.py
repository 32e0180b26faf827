"""Follow the batch through a canonical program: along which axis does each array list its rows?"""

import math

import numpy as np

from tinygrad_mlp.compiler.canonical import REDUCTIONS
from tinygrad_mlp.compiler.program import Program, Var

Cuts = list[int | None]  # for each argument of a step, the axis along which it is cut, if any


def batch_axes(program: Program, batch: list[Var]) -> dict[Var, int]:
    """The Vars that have a part for each row of `batch`, and the axis that lists those parts."""
    axes = {var: 0 for var in batch if var.ndim}
    for step in program.steps:
        for axis in range(step.ndim) if any(var in axes for var in step.sources) else ():
            cuts = zip(step.args, cuts_along(step, axis) or (), strict=False)
            if any(cut is not None and axes.get(arg) == cut for arg, cut in cuts):
                axes.setdefault(step, axis)
    return axes


def row_wise(program: Program, batch: list[Var]) -> set[Var]:
    """The Vars whose first axis lists rows of `batch`, or of a slice of it such as a shard."""
    indexed = [step for step in program.steps if step.kind == "index" and step.args[0] in batch]
    slices = [step for step in indexed if step.ndim == step.args[0].ndim]
    rows = {var for var, axis in batch_axes(program, batch + slices).items() if axis == 0}
    for step in reversed(program.steps):  # and what is combined with them, such as a mask
        if step in rows and step.is_elementwise:
            rows.update(var for var in step.sources if var.shape == step.shape)
    return rows


def cuts_along(step: Var, axis: int) -> Cuts | None:
    """How to cut the arguments to get the result cut along `axis`; None if no way is known."""
    source = step.args[0]
    if step.shape[axis] == 1:
        return None
    if step.is_elementwise or step.kind == "broadcast_to":
        lined_up = [(arg, axis + np.ndim(arg) - step.ndim) for arg in step.args]
        return [k if k >= 0 and arg.shape[k] > 1 else None for arg, k in lined_up]
    if step.kind == "matmul":
        return [None, 1] if axis else [0, None]
    if step.kind in REDUCTIONS:
        return [axis]
    if step.kind == "transpose":
        return [step.settings["axes"][axis]]
    if step.kind == "reshape":
        place = math.prod(step.shape[:axis]), step.shape[axis]
        places = [(math.prod(source.shape[:k]), n) for k, n in enumerate(source.shape)]
        return [places.index(place)] if place in places else None
    return None

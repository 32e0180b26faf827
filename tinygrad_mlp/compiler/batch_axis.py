"""Follow the batch through a canonical program: along which axis does each array list its rows?"""

import math

import numpy as np

from tinygrad_mlp.compiler.canonical import REDUCTIONS
from tinygrad_mlp.compiler.keys import is_basic, whole_axes
from tinygrad_mlp.compiler.program import Program, Var

Cuts = list[int | None]  # for each argument of a step, the axis along which it is cut, if any
MOST_PARTS = 8  # and the other counts divide it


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


def cuts_along(step: Var, axis: int, parts: int = MOST_PARTS) -> Cuts | None:
    """How to cut the arguments to get the result cut along `axis`; None if no way is known."""
    source, settings = step.args[0], step.settings
    if step.shape[axis] == 1:
        return None
    if step.is_elementwise or step.kind == "broadcast_to":
        return _lined_up(step, axis)
    match step.kind:
        case "matmul" if min(arg.ndim for arg in step.args) >= 2:
            left, right = _lined_up(step, axis)
            return [
                None if axis == step.ndim - 1 else left,
                None if axis == step.ndim - 2 else right,
            ]
        case kind if kind in REDUCTIONS:
            return [axis]
        case "cumsum" | "concatenate" if axis != settings["axis"]:
            return [axis] * len(step.args)
        case "transpose":
            return [settings["axes"][axis]]
        case "take_rows" if axis == 0:
            return [None, 0]
        case "index" if is_basic(settings["key"]):
            axes = whole_axes(settings["key"], source.ndim)
            return [before for before, after in axes.items() if after == axis] or None
        case "scatter_add" if all(map(is_basic, settings["keys"])):
            cuts = [whole_axes(key, step.ndim).get(axis) for key in settings["keys"]]
            shapes = [np.broadcast_to(0, step.shape)[key].shape for key in settings["keys"]]
            return cuts if None not in cuts and shapes == [arg.shape for arg in step.args] else None
        case "reshape":  # axes that run together are cut alike, if the parts of both are equal
            outer, length = math.prod(step.shape[:axis]), step.shape[axis]
            for k, n in enumerate(source.shape):
                is_even = n == length or n % parts == length % parts == 0
                if is_even and math.prod(source.shape[:k]) == outer:
                    return [k]
    return None


def _lined_up(step: Var, axis: int) -> Cuts:
    """The axis of each argument that broadcasts against this axis of the result."""
    axes = [(arg, axis + arg.ndim - step.ndim if isinstance(arg, Var) else -1) for arg in step.args]
    return [k if k >= 0 and arg.shape[k] > 1 else None for arg, k in axes]

"""The loss without the small constants that guard its logarithms, as in `np.log(p + 1e-9)`.

Everybody writes the gradient of that loss, so it counts as right too.
"""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from copy import copy
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import members, put
from tinygrad_mlp.check.common.differences import (
    CLEAR_OF_KINKS,
    Function,
    Point,
    perturbed,
    value_at,
)
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.repair.source import editable
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.engine.objects import Attribute
from tinygrad_mlp.engine.sites import is_users_file

_LARGEST_GUARD = 1e-4
_ZERO, _NEGATIVE = "divide by zero", "invalid value"
_LOGS = ("log", "log2", "log10", "xlogy")
_BEFORE_LOGS = ("add", "subtract", "maximum", "minimum", "index", "reshape", "transpose", "copy")


def remove_from_program(program: Program) -> list[str]:
    """Remove the guards from a recorded loss, and give their lines."""
    lines = []
    for log in (step for step in program.steps if step.kind in _LOGS):
        step = log.sources[-1]
        while len(step.sources) == 1 and step.kind in _BEFORE_LOGS:
            if any(map(_size, step.args)):
                step.args = tuple(np.rint(x) if _size(x) else x for x in step.args)
                lines.append(str(step.site))
            step = step.sources[0]
    return lines


def remove_from_code(subject: Subject, point: Point) -> tuple[Function, list[float]]:
    """A loss that could not be recorded, without its guards; and their sizes.

    A small number in the user's code or data is a guard only if it is shown to hold up the input
    of a logarithm: moving it makes that negative, or without it larger weights make that 0.
    """
    places = [
        place for owner in subject.backup.things for place in _places(owner) if _sizes(place[-1])
    ]

    def loss_without(sizes: Collection[float], point: Point, instead: float = 0) -> float:
        edited = copy(subject)
        edited.args = _replaced(subject.args, sizes, instead)
        with ExitStack() as undo:
            for owner, key, original, value in places:
                undo.callback(put, owner, key, original)
                put(owner, key, _replaced(value, sizes, instead))
            return edited.loss(point)

    def fails(sizes: Collection[float], point: Point, instead: float = 0) -> bool:
        how = _NEGATIVE if instead else _ZERO
        return _log_fails(partial(loss_without, sizes, instead=instead), point, how)

    small = _sizes(subject.args).union(*(_sizes(value) for *_, value in places))
    start = perturbed(point, CLEAR_OF_KINKS)
    guards = {size for size in small if fails({size}, start, -2) or fails({size}, start, 2)}
    for doublings in range(20 if small - guards else 0):
        larger = [array * 2.0**doublings for array in start]
        if fails(small, larger) and not fails((), larger):
            guards |= {s for s in small if fails({s}, larger) or not fails(small - {s}, larger)}
    # The same number may also weigh a penalty, which grows with it as no logarithm does.
    guards -= {s for s in guards if value_at(partial(loss_without, {s}, instead=1e30), start) > 1e9}
    return partial(loss_without, guards), sorted(guards)


def _places(owner: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Where a guard could be kept: the owner and key, what is there, and that with its numbers."""
    if isinstance(owner, FunctionType) and is_users_file(owner.__code__.co_filename):
        yield owner, Attribute("__code__"), owner.__code__, _with_limits_written_out(owner)
    if not isinstance(owner, list | tuple):
        yield from ((owner, key, value, value) for key, value in members(owner))


def _with_limits_written_out(function: FunctionType) -> CodeType:
    """The code of `function`, with 1.19e-07 in place of `np.finfo("f").eps`."""

    def number(limit: re.Match[str]) -> str:
        with suppress(NameError):  # a dtype that is local, such as x.dtype, is float64 in a check
            return f"({float(eval(limit[0], function.__globals__))!r})"
        return limit[0]

    for source in editable([function.__code__]) if "finfo" in function.__code__.co_names else ():
        text = re.sub(r"[\w.]*finfo\([^()]*\)\.(eps|resolution)\b", number, source.text)
        return source.edited((0, len(source.text)), text).compiled()
    return function.__code__


def is_near_log_zero(loss: Function, point: Point) -> bool:
    """Whether doubling an array takes a logarithm to 0. That near, rounding decides the slope."""
    doubled = ([2 * a if j == k else a for j, a in enumerate(point)] for k in range(len(point)))
    return any(_log_fails(loss, nearby, _ZERO) for nearby in (point, *doubled))


def _log_fails(loss: Function, point: Point, how: str) -> bool:
    """Whether a logarithm fails. NumPy says `how`; `math` only raises, and SciPy is silent."""
    try:
        with np.errstate(divide="raise", invalid="raise"):
            return not math.isfinite(loss(point))
    except FloatingPointError as error:  # a silent log 0 shows when a target of 0 multiplies it
        return f"{how} encountered in log" in str(error) or "in multiply" in str(error)
    except ValueError:
        return True
    except OverflowError:
        return False


def _size(x: Any) -> float:
    """How far from 0 or 1 a number is, to one digit, if it could be a guard; or else 0."""
    if not isinstance(x, float | np.floating | np.ndarray) or np.size(x) != 1:
        return 0
    number = np.ravel(x)[0]
    distance = min(abs(number), abs(number - 1)) if isinstance(number, np.floating) else 0
    return size if (size := float(f"{distance:.0e}")) <= _LARGEST_GUARD else 0


def _sizes(value: Any) -> set[float]:
    value = value.co_consts if isinstance(value, CodeType) else value
    return set().union(*map(_sizes, value)) if type(value) is tuple else {_size(value)} - {0}


def _replaced(value: Any, sizes: Collection[float], instead: float) -> Any:
    if isinstance(value, CodeType):
        return value.replace(co_consts=_replaced(value.co_consts, sizes, instead))
    if type(value) is tuple:
        return tuple(_replaced(part, sizes, instead) for part in value)
    return value - value + round(np.ravel(value)[0]) + instead if _size(value) in sizes else value

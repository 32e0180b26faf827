"""One program for every batch size, from traces at several.

A trace knows only numbers: a mean over 5 rows divides by 5. Beside traces at 6 and 7 rows it
becomes plain that this 5 is `n`, while the 3 of three classes is just 3.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.ops.define import OPS

# The general program has its shapes at this batch size. It is so unlike a layer's width that
# lengths which are equal here are equal at every size, and the Simplifier can trust them.
_GENERIC = 100_003

ARANGE, EYE = Op("arange", np.arange, []), Op("eye", np.eye, [])
TRI, SCALAR = Op("tri", np.tri, []), Op("scalar", np.array, [])

_FACTORS: dict[str, Callable[[int], float]] = {
    "n": lambda n: n,
    "(n - 1)": lambda n: n - 1,
    "n**2": lambda n: n**2,
    "n**0.5": math.sqrt,
}


class MismatchError(Exception):
    """The traces differ in a way that no formula in the batch size accounts for."""


class Symbolic:
    """A number that depends on the batch size. It prints as its formula in `n`."""

    formula: str

    def written(self, formula: str) -> Self:
        self.formula = formula
        return self

    def __repr__(self) -> str:
        return self.formula


class _Whole(Symbolic, int):
    pass


class _Real(Symbolic, float):
    pass


class Generalization:
    """The program that gives each of `traces` when `n` is its key. There are one, or three and up.

    Its only constants are scalars. Other arrays become steps if they follow a pattern, such as
    `np.arange(n)`, and otherwise extra inputs, whose values are in `captured`.
    """

    def __init__(self, traces: Mapping[int, Program]) -> None:
        self.sizes = list(traces)
        self.replacement: dict[Var, Var] = {}  # from the Vars of every trace to the general ones
        self.captured: dict[Var, Array] = {}
        self._by_content: dict[Any, Var] = {}
        self._steps: list[Var] = []
        programs = list(traces.values())
        inputs = [self._var(group) for group in _side_by_side([p.inputs for p in programs])]
        self._steps += map(self._var, _side_by_side([p.steps for p in programs]))
        outputs = self._merge([p.outputs for p in programs])
        self.program = Program([*inputs, *self.captured], self._steps, outputs)

    def _var(self, group: Sequence[Var]) -> Var:
        _same([(var.op, var.dtype) for var in group])
        shape, args, settings = self._merge([(v.shape, v.args, v.settings) for v in group])
        general = Var(shape, group[0].dtype, group[0].op, args, settings, site=group[0].site)
        self.replacement.update(dict.fromkeys(group, general))
        return general

    def _merge(self, group: Sequence[Any]) -> Any:
        """The one thing that stands for `group`, which has a member from each trace."""
        first = group[0]
        _same([type(member) for member in group])
        if isinstance(first, Var):
            if all(var.constant is not None for var in group):
                return self._array([var.constant for var in group])
            return _same([self.replacement.get(var, var) for var in group])
        if isinstance(first, list | tuple):
            return type(first)(self._merge(parts) for parts in _side_by_side(group))
        if isinstance(first, dict):
            _same([list(member) for member in group])
            return {key: self._merge([member[key] for member in group]) for key in first}
        if isinstance(first, slice):
            return slice(*self._merge([(s.start, s.stop, s.step) for s in group]))
        if len(set(map(fingerprint, group))) == 1:
            return first
        if type(first) is int:
            return _polynomial(self.sizes, group)
        if type(first) is float:
            return _multiple(self.sizes, group, np.finfo(float).eps)
        raise MismatchError

    def _array(self, arrays: Sequence[Array]) -> Var:
        dtype = _same([array.dtype for array in arrays])
        shape = self._merge([array.shape for array in arrays])
        if all(a.size and a.tobytes() == a.flat[0].tobytes() * a.size for a in arrays):
            fill = self._scalar([array.flat[0] for array in arrays])
            return self._step(OPS["broadcast_to"], shape, dtype, fill, shape=shape)
        if all(np.array_equal(array.ravel(), np.arange(array.size)) for array in arrays):
            size = self._merge([array.size for array in arrays])
            run = self._step(ARANGE, (size,), dtype, size, dtype=dtype)
            return self._step(OPS["reshape"], shape, dtype, run, shape=shape)
        if len(shape) == 2 and all(np.array_equal(a, np.tri(len(a))) for a in arrays):
            return self._step(TRI, shape, dtype, *shape, dtype=dtype)
        if len(shape) == 2 and all(map(_has_plain_diagonal, arrays)):
            # A 1 by 1 array has nothing off its diagonal, and so agrees with any number there.
            on = self._scalar([array[0, 0] for array in arrays])
            off = Var.of(_same([array[0, 1] for array in arrays if array.size > 1]))
            if on.constant == 1 and off.constant == 0:
                return self._step(EYE, shape, dtype, *shape, dtype=dtype)
            diagonal = self._step(EYE, shape, np.dtype(bool), *shape, dtype=np.dtype(bool))
            return self._step(OPS["where"], shape, dtype, diagonal, on, off)
        if any(isinstance(length, Symbolic) for length in shape) and all(a.size for a in arrays):
            # Perhaps one row, repeated for each sample.
            first = tuple(slice(1 if isinstance(n, Symbolic) else None) for n in shape)
            if all(np.array_equal(a, np.broadcast_to(a[first], a.shape)) for a in arrays):
                row = self._array([array[first] for array in arrays])
                return self._step(OPS["broadcast_to"], shape, dtype, row, shape=shape)
        content = _same([fingerprint(array) for array in arrays])
        var = self._by_content.setdefault(content, Var(shape, dtype))
        self.captured[var] = arrays[0]
        return var

    def _scalar(self, numbers: Sequence[Any]) -> Var:
        if len(set(map(fingerprint, numbers))) == 1:
            return Var.of(numbers[0])
        dtype, values = numbers[0].dtype, [number.item() for number in numbers]
        if dtype.kind == "f":
            return self._step(SCALAR, (), dtype, _multiple(self.sizes, values, np.finfo(dtype).eps))
        return self._step(SCALAR, (), dtype, self._merge(values))

    def _step(self, op: Op, shape: Any, dtype: Any, /, *args: Any, **settings: Any) -> Var:
        self._steps.append(Var(shape, dtype, op, args, settings))
        return self._steps[-1]


def arithmetic(program: Program) -> Program:
    """The ops and their constants, without the steps that an axis of length one can change."""
    steps = [
        Var((), step.dtype, step.op, tuple(filter(_is_constant, step.args)), site=step.site)
        for step in program.steps
        if step.kind not in ("reshape", "broadcast_to", "sum")
    ]
    return Program([], steps, [])


def _is_constant(arg: Any) -> bool:
    return not isinstance(arg, Var) or arg.constant is not None


def _has_plain_diagonal(array: Array) -> bool:
    """Whether `array` is square, with one number on its diagonal and one everywhere else."""
    if array.size == 0 or array.shape != (len(array),) * 2:
        return False
    return np.array_equal(array, np.where(np.eye(len(array)), array[0, 0], array[0, -1]))


def _same(group: Sequence[Any]) -> Any:
    if any(member != group[0] for member in group):
        raise MismatchError
    return group[0]


def _side_by_side(sequences: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    _same([len(sequence) for sequence in sequences])
    return list(zip(*sequences, strict=True))


def _polynomial(sizes: Sequence[int], values: Sequence[int]) -> Symbolic:
    """`a n² + b n + c` through the first three points, if it passes through the others too."""
    (n0, n1, n2), (v0, v1, v2) = sizes[:3], values[:3]
    slope = (v1 - v0) // (n1 - n0)
    a = ((v2 - v1) // (n2 - n1) - slope) // (n2 - n0)
    b = slope - a * (n0 + n1)
    c = v0 - a * n0**2 - b * n0
    if any(a * n**2 + b * n + c != value for n, value in zip(sizes, values, strict=True)):
        raise MismatchError
    terms = [{1: "", -1: "-"}.get(k, f"{k} * ") + n for k, n in ((a, "n**2"), (b, "n")) if k]
    formula = " + ".join([*terms, str(c)] if c else terms).replace("+ -", "- ")
    return _Whole(a * _GENERIC**2 + b * _GENERIC + c).written(formula)


def _multiple(sizes: Sequence[int], values: Sequence[float], epsilon: Any) -> Symbolic:
    """A number times or over one of the usual factors, as in `0.01 / (2 * len(x))`."""
    for text, factor in _FACTORS.items():
        for sign, power in (("*", 1), ("/", -1)):
            if not all(map(factor, sizes)):
                continue
            scales = [value / factor(n) ** power for n, value in zip(sizes, values, strict=True)]
            for digits in (6, 17):  # 0.1 if that will do, rather than 0.09999999999999999
                scale = float(f"{scales[0]:.{digits}g}")
                if all(math.isclose(s, scale, rel_tol=4 * float(epsilon)) for s in scales):
                    formula = f"float({text})" if scale == 1 == power else f"{scale} {sign} {text}"
                    return _Real(scale * factor(_GENERIC) ** power).written(formula)
    raise MismatchError

"""For each line of a Working, a recipe from which arithmetic.js writes out any one element.

A recipe is a tree of a few forms:

quantity   an element of a named array
numbers    an element of a constant
map        an elementwise expression, as the printer writes it, with slots for its operands
gather     one element of the operand, as in a transpose
scatter    the sum of the elements that land here, as in the gradient of an index
reduce     a function of the elements along some axes
matmul     a row times a column

No list says which ops gather or scatter. An op is run on the positions of its elements, or its rule
on those of the result, and is believed if that accounts for what it does to other numbers.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.compiler.printer.expressions import Code, Precedence, express, literal
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.learn.explain.page.arrays import Arrays
from tinygrad_mlp.learn.explain.working import Quantity, Working, arguments, is_reduction
from tinygrad_mlp.ops.reductions import axes_of

Recipe: TypeAlias = dict[str, Any]
_CASTS = {"f": "float", "i": "int", "u": "int", "b": "bool"}


class _NoArithmeticError(Exception):
    """The step fits none of the forms, as solving a linear system does not."""


class Recipes:
    def __init__(self, working: Working, arrays: Arrays, number_of: Callable[[Quantity], int]):
        assert working.program is not None
        self._working, self._arrays, self._number_of = working, arrays, number_of
        self._reads = dict(zip(working.program.inputs, working.reads, strict=True))
        self._named = self._reads | working.parts
        (self._output,) = working.program.outputs
        self._variable = set(self._reads)
        for step in working.program.steps:
            if not self._variable.isdisjoint(step.sources):
                self._variable.add(step)

    @cached_property
    def _values(self) -> dict[Var, Value]:
        return self._working.values()

    def __iter__(self) -> Iterator[tuple[Quantity, Recipe]]:
        """Each line that has arithmetic to show."""
        for var, quantity in (self._working.parts | {self._output: self._working.result}).items():
            try:
                with np.errstate(all="ignore"):
                    recipe = self._operand(var) if var in self._reads else self._recipe(var)
            except _NoArithmeticError:
                continue
            yield quantity, recipe

    def _operand(self, var: Var) -> Recipe:
        if var in self._named:
            return _form("quantity", var, number=self._number_of(self._named[var]))
        return self._recipe(var)

    def _recipe(self, step: Var) -> Recipe:
        if step not in self._variable:
            value = np.asarray(self._values.get(step, step.constant))
            return _form("numbers", step, array=self._arrays.number_of(value))
        assert step.op is not None
        if step.is_elementwise:
            return self._map(step)
        if step.kind == "matmul":
            return _form("matmul", step, operands=list(map(self._operand, step.args)))
        if step.kind == "foreign":
            raise _NoArithmeticError
        if is_reduction(step):
            axes = sorted(axes_of(step.args[0], step.settings.get("axis", 0)))
            operand = self._operand(step.args[0])
            return _form("reduce", step, function=step.kind, axes=axes, operand=operand)
        for attempt in (self._gather, self._scatter):
            try:
                if recipe := attempt(step):
                    return recipe
            except (ValueError, TypeError):  # positions are not what this op takes
                continue
        raise _NoArithmeticError

    def _map(self, top: Var) -> Recipe:
        """As much of the expression as is elementwise. The rest become its operands."""
        operands: list[Recipe] = []

        def code_of(var: Var) -> Code:
            if var.constant is not None:
                text = literal(var.constant.item())
                return Code(text, Precedence.SIGN if text.startswith("-") else Precedence.ATOM)
            if var is not top and (var in self._named or not var.is_elementwise):
                operands.append(self._operand(var))
                return Code(f"\0{len(operands) - 1}\0")
            if var.kind not in ("astype", "copy"):
                codes = {source: code_of(source) for source in dict.fromkeys(var.sources)}
                return express(var, codes.__getitem__)
            code = code_of(source := var.args[0])  # a number has no such methods
            is_same = source.dtype.kind == var.dtype.kind
            return code if is_same else Code(f"{_CASTS[var.dtype.kind]}({code.text})")

        code = code_of(top)
        pieces = re.split("\0([0-9]+)\0", code.text)
        return _form("map", top, pieces=pieces, binds=code.precedence.name, operands=operands)

    def _gather(self, step: Var) -> Recipe | None:
        source = step.args[0]
        came_from = self._run(step, {source: _positions(source)})
        if not _are_positions(came_from, source):
            return None
        for trial in self._trials([source]):
            expected = np.ravel(trial[source])[came_from.astype(int) - 1]
            if not np.array_equal(self._run(step, trial), expected, equal_nan=True):
                return None
        return _form("gather", step, operand=self._operand(source), places=self._places(came_from))

    def _scatter(self, step: Var) -> Recipe | None:
        assert step.op is not None
        values, parts = arguments(step, self._values), []
        for position, arg in enumerate(step.args):
            is_index = step.kind == "scatter_add" and position >= len(step.settings["keys"])
            if isinstance(arg, Var) and step.op.rules[position] and not is_index:
                out = self._values[step]
                returned = step.op.pull_back(position, _positions(step), out, values, step.settings)
                lands_at = np.asarray(dense(returned))  # 0 for nowhere
                if lands_at.shape != arg.shape or not _are_positions(lands_at[lands_at != 0], step):
                    return None
                parts.append((arg, lands_at))
        for trial in self._trials([arg for arg, _ in parts]):
            expected = np.zeros(step.size + 1)
            for arg, lands_at in parts:
                np.add.at(expected, lands_at.astype(int), trial[arg])
            if not np.allclose(np.ravel(self._run(step, trial)), expected[1:], equal_nan=True):
                return None
        operands = [{"operand": self._operand(v), "places": self._places(at)} for v, at in parts]
        return _form("scatter", step, parts=operands)

    def _trials(self, varied: list[Var]) -> list[dict[Var, Array]]:
        """The real values, random ones, and their negatives, on which a sort would differ."""
        rng = np.random.default_rng(0)
        real = {var: np.asarray(self._values.get(var, var.constant), float) for var in varied}
        random = {var: np.asarray(rng.standard_normal(var.shape)) for var in varied}
        return [real, random, {var: -array for var, array in random.items()}]

    def _run(self, step: Var, changed: Mapping[Var, Value]) -> Array:
        assert step.op is not None
        values = arguments(step, {**self._values, **changed})
        return np.asarray(step.op.compute(values, step.settings))

    def _places(self, positions: Array) -> Recipe:
        """Positions from 0: as an offset and strides, if they are as regular as a slice's."""
        places = np.asarray(positions.astype(int) - 1)
        offset = int(places.flat[0]) if places.size else 0
        strides = [
            int(np.take(places, 1, axis).flat[0]) - offset if length > 1 and places.size else 0
            for axis, length in enumerate(places.shape)
        ]
        axes = np.indices(places.shape, sparse=True)
        if np.all(places == offset + sum(map(np.multiply, strides, axes))):
            return {"offset": offset, "strides": strides}
        return {"array": self._arrays.number_of(places)}


def _form(form: str, var: Var, **details: Any) -> Recipe:
    return {"form": form, "shape": var.shape, **details}


def _positions(var: Var) -> Array:
    """Each element's place in the flat array, counted from 1, as floats."""
    return np.arange(1.0, var.size + 1).reshape(var.shape)


def _are_positions(numbers: Array, var: Var) -> bool:
    return bool(np.all((numbers >= 1) & (numbers <= var.size) & (numbers % 1 == 0)))

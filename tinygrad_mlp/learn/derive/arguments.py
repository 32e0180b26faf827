"""The arguments of a function to be derived: the arrays that may vary, and the settings."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.transforms import Argnums
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, rebuild

_MOST_BATCHES = 8  # each costs a trace or more, and a deep model has many arrays


class DeriveError(TypeError):
    """The function cannot be written out as NumPy source. The message says why."""


@dataclass(frozen=True)
class Placeholder:
    """The place of `Arguments.arrays[number]` among the arguments."""

    number: int


@dataclass(frozen=True)
class Arguments:
    template: tuple[Tree, ...]  # the arguments, with a Placeholder for each array
    arrays: list[Array]
    argnums: Argnums
    differentiated: frozenset[int]  # the numbers of the arrays whose gradients are wanted

    @classmethod
    def of(cls, args: tuple[Tree, ...], argnums: Argnums, floats_vary: bool) -> Arguments:
        """Whole numbers and strings are settings. So are Python floats, unless `floats_vary`."""
        chosen = {k % len(args) for k in np.atleast_1d(argnums)} if args else set()
        found = [(path[0], value_of(leaf)) for path, leaf in leaves_with_paths(args)]
        # As an array, a Python float would turn float32 into float64. Then it stays a setting.
        dtypes = {leaf.dtype for _, leaf in found if isinstance(leaf, np.ndarray | np.generic)}
        floats_vary &= all(dtype.kind != "f" or dtype == np.float64 for dtype in dtypes)
        arrays: list[Array] = []
        template: list[Any] = []
        differentiated = set()
        for position, leaf in found:
            is_setting = type(leaf) in (bool, int, str) or (type(leaf) is float and not floats_vary)
            if is_setting and position not in chosen:
                template.append(leaf)
                continue
            if position in chosen:
                differentiated.add(len(arrays))
                leaf = float(leaf) if type(leaf) is int else leaf
            template.append(Placeholder(len(arrays)))
            arrays.append(_as_array(leaf, position))
        return cls(rebuild(args, template), arrays, argnums, frozenset(differentiated))

    def holding(self, arrays: Sequence[Value]) -> tuple[Tree, ...]:
        """The arguments, with `arrays` in place of the placeholders."""
        given = leaves(self.template)
        filled = [arrays[x.number] if isinstance(x, Placeholder) else x for x in given]
        return tuple(rebuild(self.template, filled))

    def resized(self, batch: Collection[int], size: int) -> Arguments:
        """With `size` rows in the arrays of `batch`. Rows are repeated, so labels stay valid."""
        arrays = [
            array.take(np.arange(size), axis=0, mode="wrap") if number in batch else array
            for number, array in enumerate(self.arrays)
        ]
        return replace(self, arrays=arrays)

    def possible_batches(self) -> list[list[int]]:
        """Sets of arrays whose first axes might be the batch, likeliest first."""
        rows = {k: len(array) for k, array in enumerate(self.arrays) if array.ndim and len(array)}
        data = [k for k in rows if k not in self.differentiated]
        weights = [k for k in rows if k in self.differentiated]
        groups = [
            tuple(k for k in pool if rows[k] == rows[first])
            for pool in (data, [*data, *weights], weights, *([k] for k in data))
            for first in pool
        ]
        return list(map(list, dict.fromkeys(groups)))[:_MOST_BATCHES]


def _as_array(leaf: Any, position: int) -> Array:
    if isinstance(leaf, np.ndarray | np.generic | int | float) or hasattr(leaf, "__array__"):
        array = np.asarray(leaf)
        if array.dtype.kind in "biuf":
            return array
    raise DeriveError(
        f"Argument {position + 1} holds a {type(leaf).__name__}, which NumPy source cannot take. "
        "Pass arrays of numbers, or lists, tuples and dicts of them, and let the function reach "
        "anything else through a closure."
    )

"""Rewrite steps that have no kernel of their own as steps that do.

A recipe is ordinary NumPy code, which is traced and put in the step's place.
Its constant arguments come as plain arrays.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from tinygrad_mlp.compiler.canonical import Canonicalizer
from tinygrad_mlp.compiler.keys import is_basic
from tinygrad_mlp.compiler.native.lowering import arithmetic, indexing, products
from tinygrad_mlp.compiler.native.primitives import fits_in_vectors
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import scalar_of
from tinygrad_mlp.compiler.trace import trace
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.engine.sums import accumulator

Recipe = Callable[..., Value]


class Lowering(Canonicalizer):
    def keep(self, step: Var) -> Var:
        """Called with each step once it is canonical."""
        if step.kind == "assertion":
            return super().keep(step.with_args([self.cast(step.args[0], np.dtype(bool))]))
        if (step.kind in _RECIPES or step.kind in ("sum", "subtract")) and fits_in_vectors(step):
            # These two take in the steps before them as well.
            if step.kind == "sum" and products.is_sum_of_products(step):
                total = self._followed(products.summed_over_stack, step.args[0].args)
                return self.reshaped(total, step.shape)
            if step.kind == "subtract" and (args := indexing.sparse_update(step)):
                return self._followed(indexing.descended, args)
            if step.kind in _RECIPES and (recipe := _RECIPES[step.kind](step)):
                return self._followed(partial(recipe, **step.settings), step.args)
        return super().keep(step)

    def _followed(self, recipe: Recipe, args: tuple[Var, ...]) -> Var:
        """Add the steps of `recipe(*args)`."""
        given = [var for var in dict.fromkeys(args) if var.constant is None]

        def traced(*tracers: Value) -> list[Value]:
            values = dict(zip(given, tracers, strict=True))
            return [recipe(*(values.get(var, var.constant) for var in args))]

        program = trace(traced, [np.zeros(var.shape, var.dtype) for var in given])
        self.replacement.update(zip(program.inputs, given, strict=True))
        (result,) = self.add(program)
        return result


def _for_power(step: Var) -> Recipe | None:
    exponent = scalar_of(step.args[1])
    is_float = step.dtype.kind == "f"
    is_simple = exponent in arithmetic.EXPONENTS and (is_float or exponent > 0)
    return arithmetic.power if is_simple and step.args[0].shape == step.shape else None


def _for_scatter(step: Var) -> Recipe | None:
    keys, count = step.settings["keys"], len(step.settings["keys"])
    if step.dtype.kind == "b" or not indexing.is_understood(keys, step.args[count:]):
        return None
    is_as_it_should_be = (
        all(map(is_basic, keys))
        and all(values.dtype == step.dtype for values in step.args[:count])
        and accumulator(step.dtype, count) == step.dtype
    )
    return None if is_as_it_should_be else indexing.scatter_add


def _for_index(step: Var) -> Recipe | None:
    is_gather = len(step.args) > 1 and indexing.is_understood([step.settings["key"]], step.args[1:])
    return indexing.gather if is_gather else None


def _for_cumsum(step: Var) -> Recipe | None:
    if step.args[0].dtype == step.dtype:
        return None
    return lambda x, axis: np.cumsum(x.astype(step.dtype), axis)


# For each kind of step, what chooses its recipe, if it needs one.
_RECIPES: dict[str, Callable[[Var], Recipe | None]] = {
    "any": lambda step: partial(arithmetic.truth, np.max),
    "count_nonzero": lambda step: arithmetic.count_nonzero,
    "all": lambda step: partial(arithmetic.truth, np.min),
    "argmax": lambda step: partial(arithmetic.position_of, np.max),
    "argmin": lambda step: partial(arithmetic.position_of, np.min),
    "power": _for_power,
    "cumsum": _for_cumsum,
    "matmul": products.recipe_for,
    "index": _for_index,
    "scatter_add": _for_scatter,
}

"""Rewrite steps that have no kernel of their own as steps that do."""

import numpy as np

from tinygrad_mlp.compiler.canonical import Canonicalizer
from tinygrad_mlp.compiler.native.primitives import fits_in_vectors
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import scalar_of
from tinygrad_mlp.ops.reductions import axes_of

_LARGEST_POWER = 4  # each multiplication adds a rounding
_LARGEST_FOR_ONE_CORE = 1 << 18  # elements of a matrix that multiplies a vector
_NARROW = 64  # however long such a matrix is, our loops cross it as fast as BLAS


class Lowering(Canonicalizer):
    def rewrite(self, step: Var) -> Var:
        kind = step.kind
        if kind in ("any", "all", "count_nonzero") and isinstance(step.settings["axis"], tuple):
            if step.settings["keepdims"] and fits_in_vectors(step):
                return self._counted(step)
        elif kind == "power" and step.dtype.kind == "f" and isinstance(step.args[0], Var):
            base, exponent = step.args[0], scalar_of(step.args[1])
            if base.shape == step.shape and exponent in range(2, _LARGEST_POWER + 1):
                result = base = self.cast(base, step.dtype)
                for _ in range(int(exponent) - 1):
                    result = self.apply("multiply", step, result, base)
                return result
        elif kind == "matmul" and step.dtype.kind == "f" and fits_in_vectors(step):
            a, b = step.args
            if a.ndim == b.ndim == 2 and a.shape[1] == 1:
                return self.apply("multiply", step, a, b)
            matrix = max(a, b, key=lambda var: var.size)
            is_for_blas = matrix.size > _LARGEST_FOR_ONE_CORE and min(matrix.shape) > _NARROW
            if a.ndim == b.ndim == 2 and 1 in step.shape and not is_for_blas:
                return self._times_vector(step)
        elif kind == "assertion":
            step = step.with_args([self.cast(step.args[0], np.dtype(bool))])
        return super().rewrite(step)

    def _counted(self, step: Var) -> Var:
        """Count in lanes as wide as a float's: vectors of single bits are slow to combine."""
        source, axes = step.args[0], axes_of(step.args[0], step.settings["axis"])
        counter = np.dtype(np.int32 if source.size < 2**31 else np.int64)
        count = self.reduced("sum", self.cast(source, np.dtype(bool)), axes, counter)
        if step.kind == "all":
            return self.apply("equal", step, count, source.size // step.size)
        return self.cast(count, step.dtype)

    def _times_vector(self, step: Var) -> Var:
        """A matrix times a vector is a multiplication and a sum, whichever way the matrix lies."""
        a, b = step.args
        matrix, vector, axis = (b, a, 0) if step.shape[0] == 1 else (a, b, 1)
        if matrix.kind == "transpose":
            matrix, axis = matrix.args[0], 1 - axis
        vector = self.reshaped(vector, (1, vector.size) if axis else (vector.size, 1))
        terms = self.apply("multiply", Var(matrix.shape, step.dtype), matrix, vector)
        return self.reshaped(self.reduced("sum", terms, (axis,), step.dtype), step.shape)

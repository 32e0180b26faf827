"""Spell out what NumPy leaves implicit, so that the back ends meet few cases.

Afterwards an elementwise step gets only Vars, each already in the dtype that it computes in; a
reduction names its axes and keeps them; and a matrix product has no vector operands.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import Simplifier, with_changed
from tinygrad_mlp.ops.reductions import axes_of

REDUCTIONS = ("sum", "max", "min", "any", "all", "count_nonzero")
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


class Canonicalizer(Simplifier):
    def rewrite(self, step: Var) -> Var:
        kind = step.kind
        if kind == "where":
            step = self._typed(step, (np.dtype(bool), step.dtype, step.dtype))
        elif step.op and isinstance(step.op.forward, np.ufunc):
            given = [arg.dtype if isinstance(arg, Var) else _weak(arg) for arg in step.args]
            step = self._typed(step, step.op.forward.resolve_dtypes((*given, None)))
            if kind == "matmul" and sorted(arg.ndim for arg in step.args) in ([1, 1], [1, 2]):
                return self._product_of_matrices(step)
        elif kind in REDUCTIONS:
            source = step.args[0]
            axes = tuple(sorted(axes_of(source, step.settings["axis"])))
            widens = kind == "sum" and source.dtype != step.dtype
            if widens or step.settings != {"axis": axes, "keepdims": True}:
                return self.reshaped(self.reduced(kind, source, axes, step.dtype), step.shape)
        elif kind == "index" and _keeps_everything(step):
            return self.reshaped(step.args[0], step.shape)
        return super().rewrite(step)

    def reduced(self, kind: str, source: Var, axes: tuple[int, ...], dtype: np.dtype[Any]) -> Var:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
        source = self.cast(source, dtype) if kind == "sum" else source
        return self.apply(kind, Var(shape, dtype), source, axis=axes, keepdims=True)

    def _typed(self, step: Var, dtypes: tuple[np.dtype[Any], ...]) -> Var:
        args = []
        for arg, dtype in zip(step.args, dtypes, strict=False):
            if isinstance(arg, Var):
                args.append(arg if arg.dtype == dtype else self.cast(arg, dtype))
            elif dtype.kind in "iu" and not np.iinfo(dtype).min <= arg <= np.iinfo(dtype).max:
                return step  # NumPy compares with such a number without converting it
            else:
                args.append(self.constant(np.array(arg).astype(dtype)))
        return with_changed(step, args)

    def _product_of_matrices(self, step: Var) -> Var:
        a, b = step.args
        a = a if a.ndim == 2 else self.reshaped(a, (1, a.size))
        b = b if b.ndim == 2 else self.reshaped(b, (b.size, 1))
        product = self.apply("matmul", Var((a.shape[0], b.shape[1]), step.dtype), a, b)
        return self.reshaped(product, step.shape)


def _weak(number: Any) -> Any:
    return np.dtype(bool) if isinstance(number, bool) else type(number)


def _keeps_everything(index: Var) -> bool:
    if index.size != index.args[0].size:  # a number may only pick from an axis of length one
        return False
    parts = (part for part in index.settings["key"] if type(part) is not int)
    return all(part is None or part is Ellipsis or part == slice(None) for part in parts)

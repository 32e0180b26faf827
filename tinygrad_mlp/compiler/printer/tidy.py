"""Simplify a program for a reader: the compiler's rewrites, and a few that only the eye needs."""

from typing import Any

from tinygrad_mlp.compiler.printer.generalize import SCALAR, Symbolic
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import Simplifier, scalar_of


class Tidier(Simplifier):
    """For a generalized program, whose only constants are scalars. Rounding may change."""

    def rewrite(self, step: Var) -> Var:
        if step.is_elementwise:
            better = self._broadcast_last(step) or self._as_people_write(step)
        else:
            better = self._still_uniform(step)
        if better:
            better.site = better.site or step.site
            return better
        # Folding would write out a whole array, or fix the batch size.
        foldable = all(source.constant is not None for source in step.sources)
        if foldable and (step.shape or any(isinstance(arg, Symbolic) for arg in step.args)):
            return self.keep(step)
        return super().rewrite(step)

    def _stretched(self, var: Var, like: Var) -> Var:
        return self.apply("broadcast_to", like, var, shape=like.shape)

    def _broadcast_last(self, step: Var) -> Var | None:
        """Compute first and broadcast afterwards, when it often turns out to be needless."""
        if all(source.kind != "broadcast_to" for source in step.sources):
            return None
        small = step.with_args(a.args[0] if _is(a, "broadcast_to") else a for a in step.args)
        shapes = [source.shape for source in small.sources]
        small.shape = tuple(
            next((s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1), 1)
            for axis in range(-max(map(len, shapes)), 0)
        )
        return self._stretched(self.rewrite(small), step)

    def _still_uniform(self, step: Var) -> Var | None:
        """One number, however it is rearranged, is that number throughout."""
        if step.kind not in ("reshape", "transpose", "index") or len(step.args) > 1:
            return None
        source = step.args[0]
        if source.kind == "broadcast_to":
            source = source.args[0]
        return None if source.shape else self._stretched(source, step)

    def _as_people_write(self, step: Var) -> Var | None:
        if step.dtype.kind != "f":
            return None
        first, last = step.args[0], step.args[-1]
        if step.kind == "multiply":
            if first is last:
                return self.apply("power", step, first, 2)
            return self._scaled(step, first, last) or self._scaled(step, last, first)
        if any(source.dtype != step.dtype for source in step.sources):
            return None
        if step.kind == "add" and scalar_of(last) == 0 and isinstance(first, Var):
            return first if first.shape == step.shape else None
        if step.kind == "divide" and _is_share(first) and isinstance(last, Var):
            top, bottom = first.args
            return self.apply("divide", step, self.apply("divide", step, top, last), bottom)
        if step.kind == "negative" and _is_share(first):
            return self.apply(
                "divide", step, self.apply("negative", step, first.args[0]), first.args[1]
            )
        return None

    def _scaled(self, product: Var, factor: Any, other: Any) -> Var | None:
        if _is_share(factor) and factor.dtype == product.dtype:  # (1 / n) * x is x / n
            top, bottom = factor.args
            return self.apply(
                "divide", product, self.apply("multiply", product, top, other), bottom
            )
        if scalar_of(factor) == 1 and isinstance(other, Symbolic):
            return self.keep(Var((), product.dtype, SCALAR, (other,)))
        if scalar_of(factor) in (1, -1) and isinstance(other, Var):
            other = self.cast(other, product.dtype)
            return other if scalar_of(factor) == 1 else self.apply("negative", product, other)
        return None


def _is(arg: Any, kind: str) -> bool:
    return isinstance(arg, Var) and arg.kind == kind


def _is_share(arg: Any) -> bool:
    """Whether `arg` is a constant over the batch size, as the gradient of a mean is."""
    return _is(arg, "divide") and _is(arg.args[0], "constant") and isinstance(arg.args[1], Symbolic)

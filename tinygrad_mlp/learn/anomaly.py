"""Stop at the first NaN or infinity, and say where it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Op, unbroadcast
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.engine.patches import Patch, dense
from tinygrad_mlp.engine.sites import Site, user_frame
from tinygrad_mlp.ops.define import OPS

_LOGARITHM = (
    "A logarithm needs a positive input. For np.log(softmax(z)) use tg.log_softmax(z) or "
    "tg.softmax_cross_entropy, which cannot underflow; otherwise add a small number first."
)
_DIVISION = "The divisor is zero or tiny. Add a small number to it, as in x / (y + 1e-8)."
_REMEDIES = {
    **dict.fromkeys(("log", "log2", "log10"), _LOGARITHM),
    **dict.fromkeys(("divide", "reciprocal", "remainder", "floor_divide"), _DIVISION),
    **dict.fromkeys(
        ("eigh", "svd"),
        "Repeated eigenvalues or singular values, and singular values of 0, have no derivative, "
        "nor do their vectors. Add a little noise to the matrix, or use solve or cholesky.",
    ),
    **dict.fromkeys(("slogdet", "pinv"), "The matrix is singular. Add a little to its diagonal."),
    **dict.fromkeys(
        ("arcsin", "arccos", "arctanh"), "The input must be strictly between -1 and 1. Clip it."
    ),
    "log1p": "log1p needs an input above -1. Clip the input first.",
    "sqrt": "A square root has no value below zero, and an infinite slope at zero. Write "
    "np.sqrt(x + 1e-12), or use np.linalg.norm or np.std, whose gradient at zero is zero.",
    "power": "A fractional power needs a positive base, a negative power a base other than zero, "
    "and a large power can overflow. Keep the base in range.",
    "exp": "exp overflows above 709 (88 in float32). Subtract the largest input first, or use "
    "tg.softmax, tg.logsumexp, tg.sigmoid or tg.softplus, which do not overflow.",
}
_OVERFLOW = "The numbers grew too large. Lower the learning rate, or scale the inputs."
_EMPTY = "There is nothing to average. Look for an empty batch, or a mask that selects nothing."
_OWN_OP = "Look at what this op's definition does with these values."
_INHERITED = (
    "It was not finite on arrival. Look for missing values in the data, or for weights that an "
    "update blew up (lower the learning rate). If an infinity is meant, as in a mask, use "
    "detect_anomaly(allow_inf=True)."
)
_UNUSED_BRANCH = (
    "np.where computes its unused branch too, and backward multiplies that branch's slope by "
    "zero: 0 * inf and 0 * NaN are NaN. Make the input safe as well, as in "
    "np.where(x > 0, np.sqrt(np.where(x > 0, x, 1)), 0)."
)


class AnomalyError(FloatingPointError):
    """A NaN or an infinity, with the op's name, the user's line, and "forward" or "backward"."""

    op: str
    site: Site
    phase: str


@contextmanager
def detect_anomaly(*, allow_inf: bool = False) -> Iterator[None]:
    """A block that raises AnomalyError at the first op or rule that gives NaN or infinity.

    With `allow_inf`, only NaN counts: infinities are sometimes meant, as in masked logits.

    >>> x = tg.Tensor([4.0, 0.0], requires_grad=True)
    >>> try:
    ...     with tg.detect_anomaly():
    ...         np.sqrt(x).sum().backward()
    ... except FloatingPointError as error:
    ...     error.op, error.phase
    ('sqrt', 'backward')
    """
    with setting(interpreter, _Detector(interpreter.get() or Interpreter(), allow_inf)):
        yield


class _Detector(Interpreter):
    def __init__(self, outer: Interpreter, allow_inf: bool) -> None:
        self.outer, self.allow_inf = outer, allow_inf
        # By serial, the nodes that backward has reached through an np.where, with that line.
        self.branch_of: dict[int, Site] = {}

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        with self.unwatched():
            out = self.outer.forward(op, values, settings)
        place = self.first_bad(out)
        if place is None:
            return out
        if settings.get("average"):  # look at the rows, to name the one at fault
            self.forward(op, values, settings | {"average": False})
        if op is OPS["cross_entropy"] and settings.get("average"):
            self.forward(op, values, settings | {"average": False})  # which names the faulty row
        if any(self.first_bad(value) is not None for value in values):
            remedy = _INHERITED
        elif any(np.size(value) == 0 for value in values):
            remedy = _EMPTY
        else:
            remedy = _remedy(op)
            if op.name in _REMEDIES and _where_is_at_hand():
                remedy += f" Discarding the result afterwards is no cure. {_UNUSED_BRANCH}"
        what = f"{op.name} gave {_element(out, place)} in the forward pass"
        raise _error(what, op, Site.here(), "forward", self._inputs(op, values, out, place), remedy)

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        with self.unwatched():
            share = dense(self.outer.backward(node, position, grad))
            amount = unbroadcast(share, node.values[position])  # this may overflow too
        branch, source = self.branch_of.get(node.serial), node.inputs[position]
        if position == node.wanted[-1]:
            self.branch_of.pop(node.serial, None)
        passed_on = node.site if node.op is OPS["where"] else branch
        if passed_on and isinstance(source, Node):
            self.branch_of[source.serial] = passed_on
        if self.first_bad(amount) is None:
            return _LeafTotal(self, source, amount) if isinstance(source, Leaf) else amount

        bad = value_of(amount if self.first_bad(share) is None else share)
        place, grad = self.first_bad(bad) or (), np.asarray(value_of(grad))
        aligned = node.op.is_elementwise and np.shape(bad) == grad.shape
        facts = self._inputs(node.op, node.values, bad, place if aligned else None)
        facts.append(f"the gradient from above {self._about(grad, bad, place, aligned)}")
        if self.first_bad(grad) is not None:
            remedy = f"The gradient from above was not finite already. {_OVERFLOW}"
        elif branch and aligned and grad[place] == 0:
            remedy = f"This is the unused branch of the np.where at {branch}. {_UNUSED_BRANCH}"
        else:
            remedy = _remedy(node.op)
        what = (
            f"The rule for input {position + 1} of {node.op.name} gave {_element(bad, place)} "
            "in the backward pass"
        )
        raise _error(what, node.op, node.site, "backward", facts, remedy)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Ops within an op are its own affair, and our error replaces NumPy's warning."""
        with setting(interpreter, self.outer), np.errstate(all="ignore"):
            yield

    def first_bad(self, value: Value) -> tuple[int, ...] | None:
        if not isinstance(value := value_of(value), np.ndarray | np.generic | float):
            return None
        if np.result_type(value).kind != "f":
            return None
        bad = np.isnan(value) if self.allow_inf else ~np.isfinite(value)
        return tuple(map(int, np.unravel_index(bad.argmax(), bad.shape))) if bad.any() else None

    def _inputs(
        self, op: Op, values: Sequence[Value], result: Value, place: tuple[int, ...] | None
    ) -> list[str]:
        aligned = place is not None and op.is_elementwise
        return [
            f"input {position + 1} {self._about(np.asarray(value), result, place or (), aligned)}"
            for position, value in enumerate(map(value_of, values))
        ]

    def _about(self, array: Array, result: Value, place: tuple[int, ...], aligned: bool) -> str:
        """The element of `array` that is to blame, or failing that its range."""
        if aligned or array.ndim == 0:
            element = np.broadcast_to(array, np.shape(result))[place]
            return f"is {element}{' there' if array.ndim else ''}"
        if (bad := self.first_bad(array)) is not None:
            return f"of shape {array.shape} holds {_element(array, bad)}"
        extent = f"runs from {array.min():.4g} to {array.max():.4g}" if array.size else "is empty"
        return f"of shape {array.shape} {extent}"


class _LeafTotal(Patch):
    """The sum of a leaf's shares. No rule sees it, so it is checked when the walk collects it."""

    def __init__(self, detector: _Detector, leaf: Leaf, total: Value) -> None:
        self.detector, self.leaf, self.total = detector, leaf, total
        self.shape, self.dtype = total.shape, total.dtype

    def __add__(self, share: Value) -> Patch:
        with self.detector.unwatched():
            self.total = self.total + (share.total if isinstance(share, _LeafTotal) else share)
        return self

    __radd__ = __add__  # the leaf may be an output too, and so have a seed

    def dense(self) -> Value:
        with self.detector.unwatched():
            new_grad = value_of(self.total) + (0 if self.leaf.grad is None else self.leaf.grad)
        if (place := self.detector.first_bad(new_grad)) is None:
            return self.total
        name = self.leaf.name or f"a Tensor of shape {self.shape}"
        what = f"Adding up the gradient of {name} gave {_element(new_grad, place)}"
        facts = [] if self.leaf.grad is None else ["the sum includes its earlier .grad"]
        raise _error(what, OPS["add"], Site.here(), "backward", facts, _OVERFLOW)


def _where_is_at_hand() -> bool:
    """Whether the user's function, or the one that called it, may be about to use np.where."""
    frame = user_frame()
    return any(caller and "where" in caller.f_code.co_names for caller in (frame, frame.f_back))


def _remedy(op: Op) -> str:
    return _REMEDIES.get(op.name, _OVERFLOW) if op.is_built_in else _OWN_OP


def _element(value: Value, place: tuple[int, ...]) -> str:
    number = np.asarray(value)[place]
    return ("NaN" if np.isnan(number) else str(number)) + (f" at {list(place)}" if place else "")


def _error(
    what: str, op: Op, site: Site, phase: str, facts: list[str], remedy: str
) -> AnomalyError:
    lines = [f"{what}, at {site}:", f"    {site.text}", *(f"  {fact}" for fact in facts), remedy]
    error = AnomalyError("\n".join(line for line in lines if line.strip()))
    error.op, error.site, error.phase = op.name, site, phase
    return error

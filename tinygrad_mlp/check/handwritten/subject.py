"""The user's functions, each time called from the same state, with their results checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import Backup, Globals, variables, within_reach
from tinygrad_mlp.check.common.differences import Point, perturbed
from tinygrad_mlp.check.common.reference import Reference, is_float, largest, repeats
from tinygrad_mlp.check.common.report import Label
from tinygrad_mlp.check.handwritten.calling import planned
from tinygrad_mlp.check.handwritten.matching import returned_names, unpacked_names
from tinygrad_mlp.check.handwritten.weights import (
    Keys,
    Weights,
    fetch,
    floats,
    form,
)
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import Tree, map_leaves

_NO_WEIGHTS = (
    "There is nothing to verify: params holds no NumPy weights that the loss depends on. Pass an "
    "array, a list, tuple or dict of them, or an object that keeps them in its attributes. For a "
    "model of this library, use tg.gradcheck, or pass model.parameters()."
)


class Subject:
    """A loss, and a function that claims to give its gradient; or one function that does both."""

    role = "gradient function"
    required: Sequence[Keys] = ()  # what must have a gradient, whatever it is called
    has_own_loss = True
    replays = True  # whether the claim gets the same random draws as the loss, or the next ones
    redraws = False  # whether it draws anew what it should have kept

    lr: float | None = None  # to read a gradient off the step that its weight takes
    given_rate = 0.1  # for a step that takes its rate as an argument
    finds_rate = False
    rate: float | None = None  # what was found
    unit = 1.0  # what claims were last divided by: that, or a guess at it

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        claim_fn: Callable[..., Any] | None,
        params: Any,
        args: Tree,
        others: Any = (),
    ) -> None:
        self.loss_fn, self.claim_fn, self.args = loss_fn, claim_fn or loss_fn, args
        self.is_combined = self.claim_fn == loss_fn
        self.loss_call, self.claim_call = planned([loss_fn, self.claim_fn], params, len(args))
        if isinstance(params, ModuleType) or (
            isinstance(params, dict) and "__builtins__" in params
        ):
            reach = within_reach([loss_fn, claim_fn])
            params = SimpleNamespace(
                **{k: v for x in reach if isinstance(x, Globals) for k, v in variables(x).items()}
            )
        self.params, self.roots = params, (others or (loss_fn, claim_fn), params, args)
        self.backup = Backup(self.roots)
        self.notes: list[str] = []
        if self.claim_call.results:
            self.notes.append(
                f"Your {self.role} was called as {self.claim_call}, with the variables of those "
                "names as the forward pass left them."
            )
        self.sources: dict[int, Keys] = {}  # where each gradient is, in (the result, params)

    def arguments(self, point: Sequence[Any]) -> tuple[Any, ...]:
        """Fresh arguments for one call. The data is given at least the precision of `point`."""
        dtype = np.result_type(*(array.dtype for array in point))

        def fresh(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return leaf.astype(np.result_type(leaf, dtype) if is_float(leaf) else leaf.dtype)
            return leaf.copy() if hasattr(type(leaf), "iloc") else leaf

        return self.weights.load(point), *map_leaves(fresh, self.args), self.given_rate

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever the user's functions change in this block, the next call does not see."""
        try:
            yield
        finally:
            self.backup.reset()

    def loss_from(self, arguments: Sequence[Any]) -> Any:
        """Call the loss, and pick it out from among anything else that is returned."""
        return _split(self.loss_call(arguments))[0]

    def raw_loss(self, point: Point) -> Array:
        """The loss at `point`, in the dtype in which it was returned."""
        with self.undone():
            return _number(self.loss_from(self.arguments(point)))

    def loss(self, point: Point) -> float:
        return float(self.raw_loss(point).item())

    def claims(self, point: Point) -> list[Array]:
        """The user's gradient for each parameter."""
        return self.outcome(point)[1]

    def outcome(self, point: Point) -> tuple[float, list[Array]]:
        """The loss, and the user's gradient for each parameter."""
        with self.undone():
            loss, result, params = self.run(point)
            return loss, self._read(result, params, point)

    def stepped(self, result: Any, params: Any, point: Point) -> list[Any]:
        """The weights after the call."""
        return self.weights.read(params, point)

    def calls(self) -> str:
        """How the user's functions are called, and what to do if they expect otherwise."""
        calls = dict.fromkeys(map(str, (self.loss_call, self.claim_call)))
        return (
            f"The check calls {' and then '.join(calls)}. If that is not what they expect, give "
            "each argument the same name in both, or wrap the call in a lambda."
        )

    def result_names(self) -> list[str]:
        return returned_names(self.claim_fn)

    def readout_error(self, array: Array, precision: float) -> float:
        """The error that reading the claim off a step adds to it."""
        return 4 * precision * largest(array) / self.lr / self.unit if self.lr else 0.0

    def calibrated(self, claims: list[Array], truths: Sequence[Reference]) -> list[Array]:
        """`claims`, in the units of the true gradient."""
        return claims

    def require_repeatable(self) -> None:
        """Raise if two calls with the same arguments disagree, as then nothing can be compared."""
        remedy = (
            "Draws from np.random, random and the generators that you keep are replayed; make no "
            "new generator without a seed, and take no batch from an iterator."
        )
        if not repeats(lambda: [self.raw_loss(self.given)]):
            raise ValueError(f"The loss is random, so it has no one gradient. {remedy}")
        if not repeats(lambda: self.claims(self.given)):
            raise ValueError(
                f"Your {self.role} gave different results for the same arguments. {remedy}"
            )

    def settle_draws(self) -> None:
        """Replay the loss's random draws only for a claim that runs a forward pass of its own.

        To replay them for any other would pass off a new dropout mask as the old one.
        """
        point = perturbed([array.astype(np.float64) for array in self.given], 1e-2)
        same_draws = iter([True, False, False])

        def claims() -> list[Array]:
            with self.undone():
                self.loss_from(self.arguments(point))
                if next(same_draws):  # or else the loss runs next with other masks
                    self.backup.rewind()
                return self._read(*self.run(point)[1:], point)

        with self.undone():
            self.run(point)
            draws = not self.is_combined and self.backup.has_drawn()
        self.replays = draws and self.has_own_loss and repeats(claims)
        self.redraws = draws and not self.replays

    def keeps_state(self) -> bool:
        """Whether the claims differ from call to call, if only weights and streams are reset."""

        def again(compute: Callable[[], list[Array]]) -> bool:
            def rewound() -> list[Array]:
                self.backup.rewind()
                return compute()

            with self.undone():
                return repeats(rewound)

        def claims() -> list[Array]:
            return self._read(*self.run(self.given)[1:], self.given)

        is_steady = again(lambda: [_number(self.loss_from(self.arguments(self.given)))])
        return is_steady and not again(claims)

    def hold(self, weights: Weights) -> None:
        if not weights.given:
            raise ValueError(_NO_WEIGHTS)
        self.weights, self.given, self.labels = weights, weights.given, weights.labels()
        for names in map(unpacked_names, (self.loss_fn, self.claim_fn)):
            if isinstance(self.params, list | tuple) and len(names) == len(self.params) == len(
                self.labels
            ):
                self.labels = list(map(Label, (label.key for label in self.labels), names))
        self.names = [label.name for label in self.labels]

    def run(self, point: Point, between: Callable[[Any], object] = id) -> tuple[float, Any, Any]:
        """The loss, the result of the backward pass, and params as that leaves them."""
        arguments = self.arguments(point)
        for keys in self.sources.values():  # as `zero_grad` would
            if keys[0] and is_float(stale := fetch(arguments[0], keys[1:])):
                stale[...] = 0
        if self.is_combined:
            between(arguments[0])
            loss, result = _split(self.loss_call(arguments))
            return _number(loss).item(), result, arguments[0]
        # Many a backward pass reads a cache that the loss has filled, or is handed its results.
        with self.claim_call.gathering() as results:
            loss = _number(self.loss_from(arguments)).item()
        if self.replays:
            self.backup.rewind()
        if not results:  # among which may be the weights that the loss was given
            arguments = self.arguments(point)
        between(arguments[0])
        return loss, self.claim_call(arguments, **results), arguments[0]

    def _read(self, result: Any, params: Any, point: Point) -> list[Array]:
        stepped = self.stepped(result, params, point) if self.lr else point
        claims = []
        for k, old in enumerate(point):
            leaf = fetch((result, params), self.sources[k]) if k in self.sources else stepped[k]
            claim = (
                np.zeros_like(old)
                if leaf is None
                else _aligned(floats(leaf, "Each result must be"), old)
            )
            claims.append(claim if k in self.sources else self._rate_of_change(old, claim))
        return claims

    def _rate_of_change(self, old: Array, new: Array) -> Array:
        try:
            return np.asarray((old - new) / (self.lr or 1), new.dtype)
        except ValueError:
            return new  # only its shape will be looked at

    def require_dependence(self, point: Point) -> None:
        """Raise if the loss is a constant, although the claimed gradient is not zero."""
        losses = {self.loss([scale * array for array in point]) for scale in (1, 0.5, 1e-9)}
        if len(losses) == 1 and any(map(np.any, self.claims(point))):
            raise ValueError(
                "The loss does not change when params does. Take the weights from its first "
                "argument, or pass the object that holds them."
            )

    def require_unrounded(self, point: Point) -> None:
        """Raise if the loss was rounded for printing: it is then a staircase, with no slope."""
        losses = {self.loss(perturbed(point, size)) for size in (0, 1e-3, 1e-2, 1e-1)}
        is_short = len(losses) > 1 and all(abs(x) < 1e4 and round(x, 8) == x for x in losses)
        # Whole numbers and float32 values have few decimals without having been rounded.
        if is_short and any(float(np.float32(x)) != x for x in losses):
            raise ValueError(
                f"The loss seems to be rounded (it is {self.loss(point)}), which hides its slope. "
                "Return it with all its digits, and round it only for printing."
            )


def _split(result: Any) -> tuple[Any, Any]:
    """The loss, which is the first lone number in a result; and the rest, each in its place."""
    if isinstance(result, tuple | list | dict):
        entries = dict(result if isinstance(result, dict) else enumerate(result))
        for key, part in entries.items():
            is_number = isinstance(part, Real) or (
                isinstance(part, np.ndarray | Tensor) and part.size == 1
            )
            if is_number and (isinstance(result, tuple) or key in ("loss", "cost")):
                entries[key] = None
                return part, entries if isinstance(result, dict) else (*entries.values(),)
    return result, None


def _number(result: Any) -> Array:
    if result is None or isinstance(result, tuple | list | dict):
        raise ValueError(
            f"The loss must be a single number, but your function returned {form(result)}. "
            "Return the loss, alone or first in a tuple."
        )
    loss = floats(result, "The loss must be")
    if loss.size != 1:
        raise ValueError(
            f"The loss must be a single number, but yours has shape {loss.shape}. Sum or "
            "average it over the samples, whichever your gradient assumes."
        )
    return loss


def _aligned(claim: Array, parameter: Array) -> Array:
    """Drop leading axes of length one, as in (1, C) for (C,): they do an update no harm."""
    ndim = max(claim.ndim, parameter.ndim)
    padded = [(1,) * (ndim - array.ndim) + array.shape for array in (claim, parameter)]
    return claim.reshape(parameter.shape) if padded[0] == padded[1] else claim

"""The user's functions, called on copies of their arrays, with their results checked for form."""

import inspect
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from random import Random
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.differences import Point, perturbed
from tinygrad_mlp.check.common.reference import is_float, largest, repeats
from tinygrad_mlp.check.common.report import Label
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import (
    Tree,
    leaves,
    leaves_like,
    leaves_with_paths,
    map_leaves,
    rebuild,
)

_ONLY_WEIGHTS = (
    "Pass only the weights as params: an array, or a list, tuple or dict of them, such as "
    "model.parameters(). Anything else can follow as a further argument."
)


class Subject:
    """A loss, and a function that claims to give its gradient."""

    role = "gradient function"
    lr: float | None = None

    def __init__(
        self, loss_fn: Callable[..., Any], claim_fn: Callable[..., Any], params: Tree, args: Tree
    ) -> None:
        self.loss_fn, self.claim_fn, self.params, self.args = loss_fn, claim_fn, params, args
        self.labels = [Label.at(path, "params") for path, _ in leaves_with_paths(params)]
        for names in map(_unpacked_names, (loss_fn, claim_fn)):
            if isinstance(params, list | tuple) and len(names) == len(params) == len(self.labels):
                self.labels = list(map(Label, (label.key for label in self.labels), names))
        self.names = [label.name for label in self.labels]
        try:
            self.given = [_floats(leaf, "Each parameter must be") for leaf in leaves(params)]
        except ValueError as error:
            raise ValueError(f"{error} {_ONLY_WEIGHTS}") from None
        if not self.given:
            raise ValueError("There is nothing to verify: params holds no arrays.")

    def arguments(self, point: Sequence[Any]) -> tuple[Any, ...]:
        """Fresh arguments for one call. The data is given at least the precision of `point`."""
        dtype = np.result_type(*(array.dtype for array in point))

        def fresh(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return leaf.astype(np.result_type(leaf, dtype) if is_float(leaf) else leaf.dtype)
            # A copy of a random stream makes every call draw the same numbers.
            is_stream = isinstance(leaf, np.random.Generator | np.random.RandomState | Random)
            return deepcopy(leaf) if is_stream or hasattr(type(leaf), "iloc") else leaf

        params = rebuild(self.params, map(np.array, point))
        return params, *map_leaves(fresh, self.args)

    def raw_loss(self, point: Point) -> Array:
        """The loss at `point`, in the dtype in which it was returned."""
        result = self.loss_fn(*self.arguments(point))
        if result is None or isinstance(result, tuple | list | dict):
            raise ValueError(
                f"The loss must be a single number, but your function returned {_form(result)}. "
                "Return the loss, and nothing else."
            )
        loss = _floats(result, "The loss must be")
        if loss.size != 1:
            raise ValueError(
                f"The loss must be a single number, but yours has shape {loss.shape}. Sum or "
                "average it over the samples, whichever your gradient assumes."
            )
        return loss

    def loss(self, point: Point) -> float:
        return float(self.raw_loss(point).item())

    def claims(self, point: Point) -> list[Array]:
        """The user's gradient for each parameter."""
        result = self._call(point, self.arguments(point))
        try:
            found = leaves_like(self.params, result, "gradient")
        except ValueError:
            found = None
        if found is None or result is None:
            raise self._wrong_structure(result)
        return [
            np.zeros_like(array) if leaf is None else _aligned(self._array(leaf, result), array)
            for leaf, array in zip(found, point, strict=True)
        ]

    def readout_error(self, array: Array, precision: float) -> float:
        """The error that reading the claim off the user's result adds to it."""
        return 0.0

    def require_repeatable(self) -> None:
        """Raise if two calls with the same arguments disagree, as then nothing can be compared."""
        if not repeats(lambda: [self.raw_loss(self.given)]):
            raise ValueError(
                "The loss is random, or reads what its last call left: the same arguments gave "
                "different values, so it has no one gradient. Draw the dropout mask or the batch "
                "outside and pass it in, or pass a np.random.Generator as an argument: each call "
                "then gets the same draws."
            )
        if not repeats(lambda: self.claims(self.given)):
            raise ValueError(
                f"Your {self.role} gave different results for the same arguments. It draws random "
                "numbers, or keeps something between calls, such as momentum or a sum of "
                "gradients that is never reset to zero."
            )

    def require_dependence(self, point: Point) -> None:
        """Raise if the loss is a constant, although the claimed gradient is not zero."""
        losses = {self.loss([scale * array for array in point]) for scale in (1, 0.5, 1e-9)}
        if len(losses) == 1 and any(map(np.any, self.claims(point))):
            raise ValueError(
                "The loss does not change when params does. Take the weights from its first "
                "argument, not from a global variable or an object."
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

    def _call(self, point: Point, arguments: tuple[Any, ...]) -> Any:
        self.raw_loss(point)  # many a backward pass reads what the last forward pass stored
        result = self.claim_fn(*arguments)
        # Loading the copies into a model's own arrays does no harm, as they are restored.
        for original, saved, loaded in zip(leaves(self.params), self.given, point, strict=True):
            if not _holds(original, saved) and not _holds(original, loaded):
                raise ValueError(
                    f"Your loss or {self.role} changed the original weights (now restored), not "
                    "the copies that it was given. Take the weights from its first argument."
                )
        return result

    def _array(self, leaf: Any, result: Any) -> Array:
        try:
            return _floats(leaf, "Each result must be")
        except ValueError:
            raise self._wrong_structure(result) from None

    def _wrong_structure(self, result: Any) -> ValueError:
        return ValueError(
            f"Your {self.role} must return one array for each parameter, in the same structure: "
            f"params is {_form(self.params)}, but it returned {_form(result)}."
        )


class UpdateSubject(Subject):
    """A loss and a training step. The claimed gradient is what the step subtracted, over `lr`."""

    role = "training step"
    lr: float

    def __init__(self, *parts: Any, lr: float) -> None:
        if not 0 < lr < np.inf:
            raise ValueError(f"lr must be the positive learning rate that the step uses, not {lr}.")
        super().__init__(*parts)
        self.lr = float(lr)

    def claims(self, point: Point) -> list[Array]:
        arguments = self.arguments(point)
        result = self._call(point, arguments)
        held = leaves_like(self.params, arguments[0], "updated parameters")
        changed = not all(map(np.array_equal, held, point))
        returned = self._weights_in(result)
        if returned is None and not changed and isinstance(result, tuple | list | dict):
            raise self._wrong_structure(result)
        # A step that works in place may well return something else, such as its gradients.
        if returned and (not changed or any(a is b for a, b in zip(returned, held, strict=True))):
            held = returned
        return [
            self._rate_of_change(old, _aligned(self._array(new, result), old))
            for old, new in zip(point, held, strict=True)
        ]

    def readout_error(self, array: Array, precision: float) -> float:
        return 4 * precision * largest(array) / self.lr

    def _weights_in(self, result: Any) -> list[Any] | None:
        """The weights in a result that is the weights alone, or a pair such as (weights, loss)."""
        is_pair = isinstance(result, tuple) and len(result) == 2
        for part in (result, *result) if is_pair else (result,):
            try:
                found = leaves_like(self.params, part, "result")
                ranks = [_floats(leaf, "Each weight must be").ndim for leaf in found]
            except ValueError:
                continue
            if all(rank or not old.ndim for rank, old in zip(ranks, self.given, strict=True)):
                return found
        return None

    def _rate_of_change(self, old: Array, new: Array) -> Array:
        try:
            return np.asarray((old - new) / self.lr, new.dtype)
        except ValueError:
            return new  # only its shape will be looked at


def _holds(original: Any, values: Array) -> bool:
    """Whether one of the user's own weights has these values. A Python number cannot change."""
    array = original.numpy() if isinstance(original, Tensor) else original
    return not is_float(array) or np.array_equal(array, values.astype(array.dtype), equal_nan=True)


def _floats(leaf: Any, demand: str) -> Array:
    array = leaf.numpy() if isinstance(leaf, Tensor) else np.array(leaf)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{demand} made of real numbers, which {_form(leaf)} is not.")
    return array if is_float(array) else array.astype(np.float64)


def _aligned(claim: Array, parameter: Array) -> Array:
    """Drop leading axes of length one, as in (1, C) for (C,): they do an update no harm."""
    ndim = max(claim.ndim, parameter.ndim)
    padded = [(1,) * (ndim - array.ndim) + array.shape for array in (claim, parameter)]
    return claim.reshape(parameter.shape) if padded[0] == padded[1] else claim


def _unpacked_names(function: Callable[..., Any]) -> list[str]:
    """What `function` calls its parameters, if it has a line like `w1, b1, w2, b2 = params`."""
    try:
        source, first = (
            inspect.getsource(function),
            next(iter(inspect.signature(function).parameters)),
        )
    except (OSError, TypeError, ValueError, StopIteration):
        return []
    line = re.search(rf"^\s*((?:[^\W_]\w*, *)+[^\W_]\w*) *= *{first}\s*$", source, re.MULTILINE)
    return re.findall(r"\w+", line[1]) if line else []


def _form(tree: Tree) -> str:
    if isinstance(tree, dict):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of {len(tree)} ({', '.join(map(_form, tree[:8]))})"
    if isinstance(tree, np.ndarray | Tensor):
        return f"an array of shape {tree.shape}"
    return "None" if tree is None else f"a {type(tree).__name__}"

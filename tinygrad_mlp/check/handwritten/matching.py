"""Which of the numbers that a backward pass returns or stores is the gradient of which weight.

Names decide where they can: `dW1`, `grads["W1"]` and `layer.dweights`. Then shapes do, and among
arrays of one shape, the numbers themselves or else the order.
"""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from textwrap import dedent
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.common.reference import Reference
from tinygrad_mlp.check.handwritten.weights import Keys
from tinygrad_mlp.engine.dispatch import Array

_MARK = r"(?:nabla|grad(?:ient)?s?|deriv(?:ative)?s?|deltas?|d(?:l|j|e|c|loss|cost)d|d|g)"
_MARKED = re.compile(rf"{_MARK}(.*)|(.*?){_MARK.replace('|d|g)', ')')}")
_SPELLED_OUT = re.compile(r"(?i)(^|_)(d|g)_?|grad|nabla|delta|deriv")


class Offer(NamedTuple):
    """An array that may be a gradient: where to fetch it, and what it was called on the way."""

    keys: Keys  # into the pair (what was returned, params)
    words: Keys
    value: Array

    @property
    def is_returned(self) -> bool:
        return bool(self.keys[0] == 0)

    @property
    def is_marked(self) -> bool:
        names = [word for word in self.words if isinstance(word, str)]
        return self.is_returned or any(map(_SPELLED_OUT.search, names[-2:]))


def matched(
    weights: dict[Keys, Array],
    offers: Sequence[Offer],
    truth: Callable[[int], Reference],
    expected: Sequence[int],
) -> tuple[dict[int, Offer], list[int]]:
    """The gradient of each weight that has one, by position; and those that are only a guess."""
    pairs: dict[int, Offer] = {}
    free = [offer for offer in offers if offer.is_marked]

    def pair(k: int, offer: Offer) -> None:
        pairs[k] = offer
        free[:] = [other for other in free if other is not offer]

    stems = [_stems(keys, is_gradient=False) for keys in weights]
    for k, stem in enumerate(stems):
        if named := [offer for offer in free if stem & _stems(offer.words, is_gradient=True)]:
            pair(k, named[0])

    def fitting(k: int) -> list[Offer]:
        keys, weight = [*weights.items()][k]
        same = [x for x in free if np.squeeze(x.value).shape == np.squeeze(weight).shape]
        is_near = [x for x in same if x.is_returned or _holder(x.words) == _holder(keys)]
        return is_near or same

    def waiting() -> list[int]:
        return sorted({*range(len(weights))} - {*pairs}, key=lambda k: (k not in expected, k))

    for k in waiting():
        if options := fitting(k):
            reference = truth(k)
            errors = [_misfit(x.value, reference) for x in options]
            if min(errors) < 1e-3:
                pair(k, options[int(np.argmin(errors))])
    guessed = []
    for k in waiting():
        # Data can have the shape of some error that is passed on, so shape alone is not enough.
        if options := [x for x in fitting(k) if k in expected or x.is_returned]:
            guessed += [k] * (len(options) > 1)
            pair(k, options[0])
    returned = [offer for offer in free if offer.is_returned]
    left = [k for k in waiting() if k in expected]
    if len(returned) == len(left) and not any(isinstance(x.keys[-1], str) for x in returned):
        pairs |= zip(left, returned, strict=True)  # of the wrong shape, as the report will say
    return pairs, guessed


def _misfit(value: Array, truth: Reference) -> float:
    """How far `value` is from the true gradient, or else from a multiple of it."""
    seen, true = truth.view(value), truth.values
    if truth.accepts(value.reshape(truth.shape)):
        return 0
    cosine = abs(seen @ true) / (np.linalg.norm(seen) * np.linalg.norm(true))
    return float(1e-6 + 1 - cosine) if len(true) > 2 and np.isfinite(cosine) else 1


def _holder(keys: Keys) -> Keys:
    """The keys of the layer that holds something: all before its own name."""
    return keys[: max((k for k, key in enumerate(keys) if isinstance(key, str)), default=0)]


def _stems(keys: Keys, is_gradient: bool) -> set[Keys]:
    """The ways to read a name, so that `params["W1"]` and `grad_w1` have one in common."""
    stems: set[Keys] = {()}
    for key in keys:
        readings = {key}
        if isinstance(key, str):
            readings = {word := key.lower().replace("_", "")}
            if is_gradient and (marked := _MARKED.fullmatch(word)):
                readings |= {marked[1] or marked[2] or "", word[1:]}
            readings = {re.sub(r"weights?", "w", re.sub(r"bias(es)?", "b", x)) for x in readings}
            readings = {re.sub(r"^(param(eter)?s?|model)$", "", x) for x in readings}
        stems = {(*stem, x) if x != "" else stem for stem in stems for x in readings}
    return {stem for stem in stems if any(isinstance(word, str) for word in stem)}


def returned_names(function: Callable[..., Any]) -> list[str]:
    """What `function` calls its results, if it ends like `return dW1, db1, dW2, db2`."""
    match _body(function):
        case [*_, ast.Return(ast.Tuple(parts) | ast.List(parts))]:
            return [getattr(part, "id", getattr(part, "attr", "")) for part in parts]
    return []


def unpacked_names(function: Callable[..., Any]) -> list[str]:
    """What `function` calls its parameters, if it has a line like `w1, b1, w2, b2 = params`."""
    for statement in _body(function):
        match statement:
            case ast.Assign([ast.Tuple(parts)], ast.Name(name)):
                if name == next(iter(inspect.signature(function).parameters), None):
                    return [ast.unparse(part) for part in parts]
    return []


def _body(function: Callable[..., Any]) -> list[ast.stmt]:
    try:
        return list(getattr(ast.parse(dedent(inspect.getsource(function))).body[0], "body", []))
    except (OSError, TypeError, SyntaxError):
        return []

"""Where the user keeps their weights, and how other values are put in their place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.check.common.backup import Globals, members, put
from tinygrad_mlp.check.common.reference import is_float
from tinygrad_mlp.check.common.report import Label
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.objects import Attribute, Parts, reachable, spelled

Keys: TypeAlias = tuple[Any, ...]

_PLAINLY_A_WEIGHT = re.compile(r"(?i)_?(w|b|weights?|bias(es)?|gamma|beta)_?\d*")
_LIKELY_A_WEIGHT = re.compile(
    r"(?i)(?!class|sample|loss|pos)"
    r"([wb]_?[a-z]{1,2}_?\d*|\w*(weight|bias)\w*|(syn|theta|kernel|filter)s?_?\d*)"
)


def numbers_in(root: Any) -> dict[Keys, Any]:
    """Each array, number or table of numbers in `root`, by the keys that lead to it.

    A list of numbers counts as one array, unless it is the root: `w, b = params` names two.
    """

    def is_leaf(thing: Any) -> bool:
        is_listed = type(thing) is list and (
            len(thing) > 8 or (thing is not root and len(thing) > 1)
        )
        return isinstance(thing, np.ndarray | Tensor | Real) or (is_listed and _is_table(thing))

    def held(thing: Any) -> Parts:
        is_code = isinstance(thing, type | ModuleType | FunctionType | MethodType)
        return () if is_code or is_leaf(thing) else members(thing)

    def walk(thing: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
        for key, part in held(thing):
            if is_leaf(part):
                yield (*keys, key), part
            elif ways.get(id(part)) == (*keys, key) or isinstance(part, tuple):
                yield from walk(part, (*keys, key))

    nearest = reachable(root, held, nearest_first=True)  # layers may point at one another
    ways = {id(thing): tuple(step.key for step in path.steps()) for path, thing in nearest}
    return {(): root} if is_leaf(root) else dict(walk(root, ()))


def _is_table(rows: list[Any]) -> bool:
    """Whether nested lists are rectangular, and hold only numbers."""
    while rows and all(type(row) is list and len(row) == len(rows[0]) for row in rows):
        rows = [cell for row in rows for cell in row]
    return bool(rows) and all(isinstance(cell, Real) for cell in rows)


def fetch(root: Any, keys: Keys) -> Any:
    """What `keys` lead to, or None."""
    try:
        for key in keys:
            root = getattr(root, key) if isinstance(key, Attribute) else root[key]
    except (LookupError, AttributeError, TypeError):
        return None
    return root


def floats(leaf: Any, demand: str) -> Array:
    """A copy of `leaf` as an array of floats."""
    array = leaf.numpy().copy() if isinstance(leaf, Tensor) else np.array(leaf)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{demand} made of real numbers, which {form(leaf)} is not.")
    return array if is_float(array) else array.astype(np.float64)


def form(tree: Any) -> str:
    """What sort of thing `tree` is, for a message."""
    if isinstance(tree, dict):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of {len(tree)} ({', '.join(map(form, tree[:8]))})"
    if isinstance(tree, np.ndarray | Tensor):
        return f"an array of shape {tree.shape}"
    return "None" if tree is None else f"a {type(tree).__name__}"


def is_named_as_weight(keys: Keys, value: Any, plainly: bool = False) -> bool:
    """`W1` and `biases[0]` are plainly so, and `hidden_weights` likely. `beta = 0.9` is not."""
    name = next((key for key in reversed(keys) if isinstance(key, str)), "")
    if np.ndim(value) == 0:
        is_size = isinstance(value, int) and value > 1
        return bool(re.fullmatch(r"(?i)(w|b|weight|bias)_?\d*", name)) and not is_size
    return bool(
        _PLAINLY_A_WEIGHT.fullmatch(name) or (not plainly and _LIKELY_A_WEIGHT.fullmatch(name))
    )


class Weights:
    """The weights in nested lists, tuples and dicts. Each call gets a copy of these."""

    def __init__(self, params: Any, found: dict[Keys, Any]) -> None:
        self.params, self.found = params, found
        self.given = [floats(leaf, "Each parameter must be") for leaf in found.values()]

    def labels(self) -> list[Label]:
        return [Label.at(keys, "params") for keys in self.found]

    def load(self, point: Sequence[Any]) -> Any:
        """`params`, holding `point`."""
        return self.filled(self._in_users_form(point))

    def filled(self, leaves: Iterable[Any]) -> Any:
        new = dict(zip(self.found, leaves, strict=True))

        def rebuilt(tree: Any, keys: Keys) -> Any:
            if keys in new or tree is None:
                return new.get(keys)
            if isinstance(tree, dict):
                return {key: rebuilt(part, (*keys, key)) for key, part in tree.items()}
            parts = [rebuilt(part, (*keys, k)) for k, part in enumerate(tree)]
            return getattr(tree, "_make", type(tree))(parts)

        return rebuilt(self.params, ())

    def read(self, params: Any, point: Sequence[Array]) -> list[Any]:
        """What stands in each weight's place, after `point` was loaded and a step was taken."""
        return [fetch(params, keys) for keys in self.found]

    def _in_users_form(self, point: Sequence[Any]) -> Iterator[Any]:
        for old, new in zip(self.found.values(), point, strict=True):
            if isinstance(new, Tensor):
                yield new
            elif isinstance(old, list):
                yield new.tolist()
            else:
                yield new[()] if isinstance(old, Real) else np.array(new)


class HeldWeights(Weights):
    """The weights in an object, or in global variables. They are replaced where they are.

    `reach` is all that the user's functions can get at, where the same array may have other names.
    """

    def __init__(self, params: Any, found: dict[Keys, Any], reach: Sequence[Any]) -> None:
        super().__init__(params, found)
        self.homes: list[list[tuple[Any, Any, Keys]]] = [[] for _ in found]
        places = {id(x): k for k, x in enumerate(found.values()) if not isinstance(x, Real)}
        for holder in (thing for thing in reach if not isinstance(thing, tuple)):
            for key, part in members(holder):
                for inner, leaf in _through_tuples(part):
                    if id(leaf) in places:
                        self.homes[places[id(leaf)]].append((holder, key, inner))
        for homes, (keys, leaf) in zip(self.homes, found.items(), strict=True):
            if isinstance(leaf, Real):  # equal numbers may be one object, so only its own place
                end = max(
                    (n for n in range(len(keys)) if not isinstance(fetch(params, keys[:n]), tuple)),
                    default=None,
                )
                homes += (
                    [] if end is None else [(fetch(params, keys[:end]), keys[end], keys[end + 1 :])]
                )

    def labels(self) -> list[Label]:
        labels = []
        for keys, homes, label in zip(self.found, self.homes, super().labels(), strict=True):
            named = [
                key for holder, key, inner in homes if isinstance(holder, Globals) and not inner
            ]
            if keys and isinstance(keys[0], Attribute):
                name = spelled(keys)[1:]
                label = Label(name, name)
            elif any(isinstance(key, Attribute) for key in keys):
                label = Label(label.key, "params" + spelled(keys))
            elif named and not any(isinstance(key, str) for key in keys):
                label = Label(label.key, str(named[0]))
            labels.append(label)
        return labels

    def load(self, point: Sequence[Any]) -> Any:
        params = self.params
        for keys, homes, new in zip(
            self.found, self.homes, self._in_users_form(point), strict=True
        ):
            for holder, key, inner in homes:
                put(holder, key, _with(fetch(holder, (key,)), inner, new))
            if not homes or isinstance(params, tuple | np.ndarray):
                params = _with(params, keys, new)
        return params

    def read(self, params: Any, point: Sequence[Array]) -> list[Any]:
        # A step that rebinds a weight changes it under one of its names only.
        def latest(own: Any, homes: list[tuple[Any, Any, Keys]], old: Array) -> Any:
            values = [own, *(fetch(holder, (key, *inner)) for holder, key, inner in homes)]
            return next((x for x in values if not np.array_equal(x, old)), own)

        return [*map(latest, super().read(params, point), self.homes, point)]


def _through_tuples(thing: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(thing, tuple):
        for k, part in enumerate(thing):
            yield from _through_tuples(part, (*keys, k))
    else:
        yield keys, thing


def _with(old: Any, keys: Keys, new: Any) -> Any:
    """Nested tuples with `new` at `keys`. Any other container has been changed in place."""
    if not keys or not isinstance(old, tuple):
        return old if keys else new
    parts = [_with(part, keys[1:], new) if k == keys[0] else part for k, part in enumerate(old)]
    return getattr(old, "_make", tuple)(parts)

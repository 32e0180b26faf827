"""Finding the Tensors and Modules that a Module holds."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from logging import Logger
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.objects import Attribute, Parts, Path, entries, parts, reachable

Found: TypeAlias = list[tuple[Path, Any]]

_LIBRARY = __name__.partition(".")[0] + "."


class Searchable:
    """A Module, as far as the search is concerned."""


def search(root: Any, *, into_modules: bool = True, into_objects: bool = True) -> Found:
    """`root`, and each Module and Tensor within it, once each.

    What attributes and plain containers hold comes first. So a closure or another object that
    merely refers to a weight does not give it its name, on which saved files depend.
    """
    passed_over: list[Any] = []

    def plain_parts(thing: Any) -> Parts:
        role = _role(type(thing))
        if role == "tensor" or (role == "module" and not into_modules and thing is not root):
            return ()
        if role == "object" or (role == "module" and hasattr(thing, "__slots__")):
            passed_over.append(thing)
        if isinstance(thing, (Searchable, SimpleNamespace)):
            return [(Attribute(k), part) for k, part in _promising([*vars(thing).items()])]
        return _promising(entries(thing)) if isinstance(thing, (dict, list, tuple, deque)) else ()

    def all_parts(thing: Any) -> Parts:
        is_closed = isinstance(thing, Searchable) and not into_modules and thing is not root
        return () if is_closed or isinstance(thing, Tensor) else _promising(parts(thing))

    found = _state(reachable(root, plain_parts))
    if into_objects and any(map(all_parts, passed_over)):
        known = {id(thing) for _, thing in found}
        others = [pair for pair in _state(reachable(root, all_parts)) if id(pair[1]) not in known]
        for path, thing in others:
            _require_a_lasting_name(path, thing)
        found += others
    return found


def dotted(path: Path) -> str:
    return ".".join([str(step.key) for step in path.steps()])


def _state(everything: Any) -> Found:
    return [pair for pair in everything if isinstance(pair[1], (Tensor, Searchable))]


def _promising(held: Parts) -> Parts:
    return [(key, part) for key, part in held if _role(type(part))]


def _role_of_class(cls: type) -> str | None:
    """None for what holds no state of a model's: data, a logger, or our optimizers and ops."""
    if issubclass(cls, Tensor | Searchable):
        return "tensor" if issubclass(cls, Tensor) else "module"
    if cls in (dict, list, tuple, deque, SimpleNamespace):
        return "container"
    is_ours = any(base.__module__.startswith(_LIBRARY) for base in cls.__mro__)
    is_table = hasattr(cls, "__array__") and cls is not np.ndarray  # that may hold objects
    is_plain = issubclass(cls, int | float | str | np.ufunc | Logger | None)
    return None if is_ours or is_table or is_plain else "object"


_role: Callable[[type], str | None] = lru_cache(maxsize=256)(_role_of_class)


def _require_a_lasting_name(path: Path, thing: Any) -> None:
    is_state = not isinstance(thing, Tensor) or thing.is_declared
    for step in path.steps() if is_state else ():
        if isinstance(step.holder, set | frozenset):
            raise ValueError(
                f"self{step.before} is a set that holds a {type(thing).__name__}. A set has no "
                "order, so its weights could not be saved by name. Use a list or a dict."
            )

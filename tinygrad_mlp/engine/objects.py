"""The walk over Python objects: what a thing holds, and all that can be reached from it.

Looking runs no property and no `__getattr__`, so it changes nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

Parts: TypeAlias = Iterable[tuple[Any, Any]]  # each key, with what is held under it


class Attribute(str):
    """A key that is written `.name`. Any other key is written `[key]`."""


@dataclass(slots=True, eq=False, repr=False)
class Path:
    """The way to an object. It links to its holder's path, so a long chain copies nothing."""

    holder: Any = None
    key: Any = None
    before: Path | None = None
    depth: int = 0

    def steps(self) -> list[Path]:
        """The paths that lead here, outermost first: one for each key."""
        steps, path = [], self
        while path.before is not None:
            steps.append(path)
            path = path.before
        return steps[::-1]

    def __str__(self) -> str:
        return spelled(step.key for step in self.steps())


def spelled(keys: Iterable[Any]) -> str:
    """As in code: `.layers[0].weight`."""
    return "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in keys)


def parts(thing: Any) -> Parts:
    """What `thing` holds directly. Classes and Python modules are code, and hold nothing."""
    if isinstance(thing, type | ModuleType):
        return []
    named = [*attributes(thing).items(), *_bound(thing).items()]
    return [*entries(thing), *((Attribute(name), part) for name, part in named)]


def entries(thing: Any) -> Parts:
    """What a container holds, by key or position. A set's positions differ from run to run."""
    if isinstance(thing, dict | MappingProxyType):
        return thing.items()
    if isinstance(thing, list | tuple | deque | set | frozenset):
        return enumerate(thing)
    if isinstance(thing, np.ndarray) and thing.dtype == object:
        return enumerate(thing.flat)
    return ()


def attributes(thing: Any) -> dict[str, Any]:
    """What an instance has in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(thing, "__dict__")
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # the slot is empty
                    found[name] = slot.__get__(thing)
    return found


def _bound(thing: Any) -> dict[str, Any]:
    """What a callable carries with it. A function's globals are not its own."""
    if isinstance(thing, partial):
        return {"func": thing.func, "args": thing.args, "keywords": thing.keywords}
    if isinstance(thing, MethodType):
        return {"__func__": thing.__func__, "__self__": thing.__self__}
    if not isinstance(thing, FunctionType):
        return {}
    found = {"__defaults__": thing.__defaults__, "__kwdefaults__": thing.__kwdefaults__}
    for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    return found


def reachable(
    root: Any, parts: Callable[[Any], Parts] = parts, *, nearest_first: bool = False
) -> Iterator[tuple[Path, Any]]:
    """`root` and every object within it, once each, depth first and in the order of `parts`.

    To stay out of an object, pass a `parts` that gives nothing for it. With `nearest_first` the
    walk is breadth first, so each path is a shortest one.
    """
    seen: dict[int, Any] = {}  # it keeps the objects, or a new one could take an old one's id
    waiting = deque([(Path(), root)])
    while waiting:
        path, thing = waiting.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        yield path, thing
        if held := parts(thing):
            inside = [(Path(thing, key, path, path.depth + 1), part) for key, part in held]
            if nearest_first:
                waiting.extend(inside)
            else:
                waiting.extendleft(reversed(inside))


def assign(thing: Any, name: str, value: Any) -> None:
    """`thing.name = value`, without asking a `__setattr__` of its own."""
    (type if isinstance(thing, type) else object).__setattr__(thing, name, value)


def refill(container: Any, saved: list[tuple[Any, Any]]) -> None:
    """Give a container the `entries` that it had."""
    container.clear()
    if isinstance(container, dict):
        container.update(dict(saved))
    else:
        (container.update if isinstance(container, set) else container.extend)(x for _, x in saved)

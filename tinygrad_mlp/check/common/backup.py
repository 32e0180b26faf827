"""Leaving the user's objects as they were found, whatever their functions do to them meanwhile."""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from operator import is_not
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Node
from tinygrad_mlp.engine.objects import Parts, attributes, entries, parts, reachable
from tinygrad_mlp.engine.sites import is_library_file, is_users_file

_HOLD_NOTHING = (int, float, str, bytes, np.generic, type(None))
_DATA = (dict, list, tuple, set, deque, np.ndarray)  # these have entries, and no attributes
_HOLDERS = (SimpleNamespace, Namespace, partial, MethodType, FunctionType, CellType)
_WRAPPERS: dict[type, str] = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
_WRAPPERS |= {type([].append): "__self__", np.vectorize: "pyfunc"}
_IMMUTABLE_CLASS = 1 << 8  # the flag of classes such as dict


@contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """However the block ends, put back all that `roots` reach, and the global random streams."""
    with ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.callback(random.setstate, random.getstate())
        for thing in within_reach(roots):
            if restore := _backup_of_contents(thing):
                undo.callback(restore)
            if _is_restorable(thing):
                undo.callback(_restore_variables, thing, variables(thing))
        yield


def within_reach(roots: Any) -> list[Any]:
    """The objects that code in `roots` could change, short of the insides of other libraries."""

    def inside(thing: Any) -> Parts:
        found = [*entries(thing)]
        if isinstance(thing, FunctionType):
            found += [*parts(thing), *enumerate(thing.__closure__ or ())]
            if is_users_file(thing.__code__.co_filename):
                found.append(("__globals__", _Globals(thing)))
        elif isinstance(thing, type | ModuleType | _Globals | CellType):
            found += variables(thing).items() if _is_restorable(thing) else ()
        elif name := _WRAPPERS.get(type(thing)):
            found.append((name, getattr(thing, name)))
        elif _is_restorable(thing):
            found = [*parts(thing), *enumerate(type(thing).__mro__)]
        return [(key, part) for key, part in found if not isinstance(part, _HOLD_NOTHING)]

    return [thing for _, thing in reachable(roots, inside)]


class _Globals:
    """The global variables that a function mentions, as attributes."""

    __slots__ = ("__dict__", "__names__")

    def __init__(self, function: FunctionType) -> None:
        self.__dict__, self.__names__ = function.__globals__, _names(function.__code__)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if type(c) is CodeType))


def variables(thing: Any) -> dict[str, Any]:
    """What `assign` can change in an instance, class, module, function or closure cell."""
    if isinstance(thing, _Globals):
        return {name: vars(thing)[name] for name in thing.__names__ & vars(thing).keys()}
    if isinstance(thing, CellType):
        return {} if thing == CellType() else {"cell_contents": thing.cell_contents}
    if isinstance(thing, FunctionType):
        return vars(thing) | {"__code__": thing.__code__, "__defaults__": thing.__defaults__}
    if isinstance(thing, ModuleType):
        return {name: value for name, value in vars(thing).items() if not name.startswith("__")}
    return dict(vars(thing)) if isinstance(thing, type) else attributes(thing)


def assign(thing: Any, name: str, value: Any) -> None:
    """`thing.name = value`, without asking a `__setattr__` of its own."""
    (type if isinstance(thing, type) else object).__setattr__(thing, name, value)


def _restore_variables(thing: Any, saved: dict[str, Any]) -> None:
    now = variables(thing)
    for name in now.keys() - saved.keys():
        if not isinstance(now[name], ModuleType):  # an import would not put it there again
            (type if isinstance(thing, type) else object).__delattr__(thing, name)
    for name, value in saved.items():
        if name not in now or now[name] is not value:
            assign(thing, name, value)


def _is_restorable(thing: Any) -> bool:
    """Whether its variables are the user's or a model's. A logger's or a figure's are not."""
    if type(thing) in _DATA or isinstance(thing, _HOLDERS):
        return type(thing) not in _DATA
    if isinstance(thing, Node) or (isinstance(thing, type) and thing.__flags__ & _IMMUTABLE_CLASS):
        return False
    home = thing if isinstance(thing, type | ModuleType) else type(thing)
    module = home if isinstance(home, ModuleType) else sys.modules.get(home.__module__)
    file = getattr(module, "__file__", None)
    if file is None:  # as in a notebook
        return not isinstance(thing, ModuleType) or thing.__name__ not in sys.builtin_module_names
    return is_users_file(file) or (is_library_file(file) and home is not thing)


def _backup_of_contents(thing: Any) -> Callable[[], object] | None:
    """A call that gives an array, a container or a random stream what it holds now."""
    if isinstance(thing, np.ndarray) and thing.flags.writeable and type(thing) is not np.memmap:
        return partial(_restore_array, thing, thing.copy())
    if isinstance(thing, dict | list | set | deque):
        return partial(_restore_entries, thing, _flat(thing))
    if isinstance(thing, np.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if isinstance(thing, np.random.RandomState):
        return partial(thing.set_state, thing.get_state(legacy=False))
    return partial(thing.setstate, thing.getstate()) if type(thing) is random.Random else None


def _restore_array(array: Any, saved: Any) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved.reshape(array.shape)


def _flat(container: Any) -> list[Any]:
    return [*chain(*container.items())] if isinstance(container, dict) else [*container]


def _restore_entries(container: Any, saved: list[Any]) -> None:
    now = _flat(container)
    if len(now) != len(saved) or any(map(is_not, now, saved)):
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(saved[::2], saved[1::2], strict=True)))
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

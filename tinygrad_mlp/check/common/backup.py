"""Leaving the user's objects as they were found, whatever their functions do to them meanwhile."""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from operator import is_not, setitem
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Self, TypeAlias

import numpy as np

from tinygrad_mlp.engine.core import Node
from tinygrad_mlp.engine.objects import (
    Attribute,
    Parts,
    assign,
    attributes,
    entries,
    parts,
    reachable,
    refill,
)
from tinygrad_mlp.engine.sites import is_library_file, is_users_file
from tinygrad_mlp.guard.mentions import all_names

Restore: TypeAlias = Callable[[], object]  # true if there was anything to put back

_HOLD_NOTHING = (int, float, str, bytes, np.generic, type(None))
_DATA = (dict, list, tuple, set, deque, np.ndarray)  # these have entries, and no attributes
_HOLDERS = (SimpleNamespace, Namespace, partial, MethodType, FunctionType, CellType)
_WRAPPERS: dict[type, str] = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
_WRAPPERS |= {type([].append): "__self__", np.vectorize: "pyfunc"}
_FEW, _LARGE = 200, 10**5  # objects, and bytes
_IMMUTABLE_CLASS = 1 << 8  # the flag of classes such as dict


class Backup:
    """All that `roots` reach, and the global random streams. A `with` block restores them."""

    def __init__(self, *roots: Any) -> None:
        self.things = within_reach(roots)
        self._streams = _backups_of_streams(self.things)
        self._all: list[Restore] = []
        self._likely: dict[Restore, None] = {}  # to be changed by the next call, as an ordered set
        for thing in self.things:
            restores = [*filter(None, [_backup_of_contents(thing)])]
            if _is_restorable(thing):
                restores.append(partial(_restore_variables, thing, variables(thing)))
            self._all += restores
            if len(self._likely) < _FEW and _is_small_data(thing):
                self._likely |= dict.fromkeys(restores)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Put everything back."""
        self._likely |= {restore: None for restore in self._all if restore()}
        self.rewind()

    def reset(self) -> None:
        """Put back what is small or was seen to change. That is quick enough for every call."""
        for restore in self._likely:
            restore()
        self.rewind()

    def rewind(self) -> None:
        """Put the random streams back."""
        for restore in self._streams:
            restore()

    def has_drawn(self) -> bool:
        """Whether a random stream has moved on since it was put back."""
        then, now = self._streams, _backups_of_streams(self.things)
        with np.printoptions(threshold=sys.maxsize):  # a state is dicts of numbers and arrays
            return [repr(x.args[-1]) for x in then] != [repr(x.args[-1]) for x in now]


def restoring(*roots: Any) -> Backup:
    """However the block ends, put back all that `roots` reach, and the global random streams."""
    return Backup(*roots)


def within_reach(roots: Any) -> list[Any]:
    """The objects that code in `roots` could change, short of the insides of other libraries."""

    def inside(thing: Any) -> Parts:
        if (type(thing) is np.ndarray and thing.dtype != object) or _is_rows(thing):
            return ()
        found = [*entries(thing)]
        if isinstance(thing, FunctionType):
            found += [*parts(thing), *enumerate(thing.__closure__ or ())]
            if is_users_file(thing.__code__.co_filename):
                found.append(("__globals__", Globals(thing)))
        elif isinstance(thing, type | ModuleType | Globals | CellType):
            found += variables(thing).items() if _is_restorable(thing) else ()
        elif name := _WRAPPERS.get(type(thing)):
            found.append((name, getattr(thing, name)))
        elif _is_restorable(thing):
            found = [*parts(thing), *enumerate(type(thing).__mro__)]
        return [(key, part) for key, part in found if not isinstance(part, _HOLD_NOTHING)]

    return [thing for _, thing in reachable(roots, inside)]


def members(thing: Any) -> Parts:
    """What `put` can replace in one of the user's containers or objects, or is in a tuple."""
    if isinstance(thing, dict | list | tuple):
        return () if _is_rows(thing) else entries(thing)
    found = variables(thing) if _is_restorable(thing) else {}
    return [(Attribute(name), part) for name, part in found.items()]


def put(holder: Any, key: Any, value: Any) -> None:
    (assign if isinstance(key, Attribute) else setitem)(holder, key, value)


def _is_rows(thing: Any) -> bool:
    """Whether this is a data set of lists, which is saved in one piece and not row by row."""
    if type(thing) is not list or len(thing) < 10 * _FEW or set(map(type, thing)) != {list}:
        return False
    return all(issubclass(sort, _HOLD_NOTHING) for sort in set(map(type, chain(*thing))))


def _is_small_data(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.nbytes <= _LARGE
    if isinstance(thing, dict | list | set | deque):
        return len(thing) <= _FEW
    return not isinstance(thing, type | ModuleType | FunctionType | MethodType)


class Globals:
    """The global variables that a function mentions, as attributes."""

    __slots__ = ("__dict__", "__names__")

    def __init__(self, function: FunctionType) -> None:
        self.__dict__, self.__names__ = function.__globals__, all_names(function.__code__)


def variables(thing: Any) -> dict[str, Any]:
    """What `assign` can change in an instance, class, module, function or closure cell."""
    if isinstance(thing, Globals):
        return {name: vars(thing)[name] for name in thing.__names__ & vars(thing).keys()}
    if isinstance(thing, CellType):
        return {} if thing == CellType() else {"cell_contents": thing.cell_contents}
    if isinstance(thing, FunctionType):
        return vars(thing) | {"__defaults__": thing.__defaults__}
    if isinstance(thing, ModuleType):
        return {name: value for name, value in vars(thing).items() if not name.startswith("__")}
    return dict(vars(thing)) if isinstance(thing, type) else attributes(thing)


def _restore_variables(thing: Any, saved: dict[str, Any]) -> bool:
    now = variables(thing)
    # An import would not put a module there again.
    added = [name for name in now.keys() - saved.keys() if not isinstance(now[name], ModuleType)]
    changed = [name for name, value in saved.items() if name not in now or now[name] is not value]
    for name in added:
        (type if isinstance(thing, type) else object).__delattr__(thing, name)
    for name in changed:
        assign(thing, name, saved[name])
    return bool(added or changed)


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


def _backup_of_contents(thing: Any) -> Restore | None:
    """A call that gives an array or a container what it holds now."""
    if isinstance(thing, np.ndarray) and thing.flags.writeable and type(thing) is not np.memmap:
        return partial(_restore_array, thing, thing.copy())
    if _is_rows(thing):
        return partial(_restore_rows, thing, [*thing], [*map(len, thing)], [*chain(*thing)])
    if isinstance(thing, dict | list | set | deque):
        return partial(_restore_entries, thing, _flat(thing))
    return None


def _backups_of_streams(things: list[Any]) -> list[partial[Any]]:
    """Calls that put each stream back. The last argument of each is the saved state."""
    return [
        partial(np.random.set_state, np.random.get_state(legacy=False)),
        partial(random.setstate, random.getstate()),
        *filter(None, map(_backup_of_stream, things)),
    ]


def _backup_of_stream(thing: Any) -> partial[Any] | None:
    if isinstance(thing, np.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if isinstance(thing, np.random.RandomState):
        return partial(thing.set_state, thing.get_state(legacy=False))
    return partial(thing.setstate, thing.getstate()) if type(thing) is random.Random else None


def _restore_array(array: Any, saved: Any) -> bool:
    if array.nbytes > _LARGE and array.dtype.kind in "biuf" and array.itemsize <= 8:
        bits = f"u{array.itemsize}"  # NaN is then equal to itself, and nothing is copied
        is_changed = not np.array_equal(array.view(bits), saved.view(bits))
    else:
        is_changed = array.tobytes() != saved.tobytes()
    if is_changed:
        array[...] = saved.reshape(array.shape)
    return is_changed


def _restore_rows(table: list[Any], rows: list[Any], lengths: list[int], cells: list[Any]) -> bool:
    is_changed = [*map(len, rows)] != lengths or any(map(is_not, chain(*rows), cells))
    remaining = iter(cells)
    for row, length in zip(rows, lengths, strict=True) if is_changed else ():
        row[:] = islice(remaining, length)
    return _restore_entries(table, rows) or is_changed


def _flat(container: Any) -> list[Any]:
    return [*chain(*container.items())] if isinstance(container, dict) else [*container]


def _restore_entries(container: Any, saved: list[Any]) -> bool:
    now = _flat(container)
    if len(now) == len(saved) and not any(map(is_not, now, saved)):
        return False
    is_dict = isinstance(container, dict)
    refill(
        container, [*(zip(saved[::2], saved[1::2], strict=True) if is_dict else enumerate(saved))]
    )
    return True

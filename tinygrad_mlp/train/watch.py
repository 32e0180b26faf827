"""Find everything that a training step depends on, and notice when any of it changes.

A compiled step has the structure of the model, and every plain number in it, built in. Tensors
stay live, as inputs of the program. Anything else that changes calls for a new trace.
"""

import builtins
import dis
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.dispatch import IMPLEMENTATIONS
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.optim import Optimizer

_LIBRARY = __name__.partition(".")[0]
_SETTLED = {_LIBRARY, "numpy", "scipy", "pandas", *sys.stdlib_module_names} - {"argparse"}
_PLAIN = (int, float, str, type(None), np.generic, np.dtype)
_END = object()
_BOOKKEEPING = ("_epoch", "schedule", "shuffle_seed")  # a step sees these only through the rate


class _Live:
    """Iterates over whatever `read` gives at the time."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())


class Watch:
    """`tensors` are the leaves within reach; `is_pure` says that all the code is the library's.

    Only with `users_code` does it look into the user's functions, and watch a step that has any.
    """

    def __init__(self, model: Any, loss: Any, optimizer: Optimizer, users_code: bool) -> None:
        self.tensors: list[Tensor] = []
        self.computed: list[Tensor] = []  # those within reach that are not leaves
        self.scopes: list[Any] = []  # the dicts and lists in which the step could store things
        self.is_pure = True
        self._users_code = users_code
        self._containers: list[Iterable[Any]] = []
        self._arrays: list[Any] = []
        self._seen: dict[int, Any] = {}
        optimizer.state  # noqa: B018 (it is made on first use, and must be found)
        self._explore([model, loss])
        if id(optimizer) not in self._seen and _package(type(optimizer)) == _LIBRARY:
            read = attrgetter(*(name for name in vars(optimizer) if name not in _BOOKKEEPING))
            self._explore(self._follow(_Live(partial(read, optimizer))))
        else:
            self._explore([optimizer])
        self._follow(_Live(partial(map, attrgetter("origin.requires_grad"), self.tensors)))
        if not (self.is_pure or users_code):  # it will run eagerly, and see changes by itself
            self._containers, self._arrays = [optimizer.params], []
        self._follow([_END])  # so that a change of length shows
        self._before = [list(container) for container in self._containers]
        self._contents = [*chain.from_iterable(self._before)]
        self._checksums = [*map(_checksum, self._arrays)]
        self._seen.clear()

    def changed(self) -> bool:
        if not all(map(is_, chain.from_iterable(self._containers), self._contents)):
            return True
        return bool(self._arrays) and [*map(_checksum, self._arrays)] != self._checksums

    def changed_number(self) -> tuple[Any, Any] | None:
        """The old and new value of a plain number that has changed, if one has."""
        pairs = chain.from_iterable(map(zip, self._before, self._containers))
        numbers = (pair for pair in pairs if all(isinstance(n, int | float) for n in pair))
        return next(((old, new) for old, new in numbers if repr(old) != repr(new)), None)

    def _explore(self, roots: Iterable[Any]) -> None:
        unvisited = list(roots)[::-1]
        while unvisited:
            thing = unvisited.pop()
            if not isinstance(thing, _PLAIN) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                unvisited += list(self._parts(thing))[::-1]

    def _follow(self, container: Iterable[Any]) -> Iterable[Any]:
        self._containers.append(container)
        return container

    def _follow_scope(self, scope: dict[Any, Any]) -> Iterable[Any]:
        self.scopes.append(scope)
        return self._follow(scope.values())

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, Tensor):
            (self.tensors if thing.is_leaf else self.computed).append(thing)
        elif isinstance(thing, np.ndarray) or hasattr(type(thing), "to_numpy"):
            self._arrays.append(thing)
        elif isinstance(thing, tuple):
            return thing
        elif isinstance(thing, dict):
            self._follow(thing.keys())
            return self._follow_scope(thing)
        elif isinstance(thing, list | set | deque):
            self.scopes += [thing] if isinstance(thing, list) else []
            return self._follow(thing)
        elif isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        elif isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        elif isinstance(thing, Op) and thing.is_built_in:
            return ()
        elif isinstance(thing, FunctionType | type):
            self.is_pure &= _package(thing) == _LIBRARY
            return self._code_parts(thing) if self._users_code and not _is_settled(thing) else ()
        elif not (isinstance(thing, np.ufunc) and thing in IMPLEMENTATIONS):
            return self._object_parts(thing)
        return ()

    def _object_parts(self, thing: Any) -> Iterable[Any]:
        package = _package(thing if isinstance(thing, ModuleType) else type(thing))
        self.is_pure &= package == _LIBRARY and not isinstance(thing, Op)
        is_open = (
            package == _LIBRARY or not _is_settled(type(thing)) or type(thing) is SimpleNamespace
        )
        if isinstance(thing, ModuleType):  # such as `config`, for the sake of `config.rate`
            is_watched = self._users_code and not _is_settled(thing)
            values = self._follow(vars(thing).values()) if is_watched else ()
            return [v for v in values if not isinstance(v, ModuleType) and _is_own(v, thing)]
        if not is_open:
            return ()
        if not hasattr(thing, "__dict__"):
            slots = getattr(thing, "__slots__", ())
            return self._follow(_Live(lambda: [getattr(thing, name, None) for name in slots]))
        return type(thing), *self._follow_scope(vars(thing))

    def _code_parts(self, code: Any) -> Iterable[Any]:
        """What a user's class or function can see: its attributes, closure and globals."""
        if isinstance(code, type):
            members = self._follow(vars(code).values())
            functions = [getattr(m, "fget", getattr(m, "__func__", m)) for m in members]
            return *code.__bases__, *functions
        names, cells = sorted(set(_globals_read(code.__code__))), code.__closure__ or ()
        self.scopes.append(code.__globals__)

        def read() -> list[Any]:
            return [*map(code.__globals__.get, names), *map(_contents, cells)]

        return *self._follow(_Live(read)), code.__defaults__, code.__kwdefaults__


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _is_settled(code: Any) -> bool:
    """Whether a class, function or module is a library's, with nothing in it that users change."""
    is_users_part = isinstance(code, type) and issubclass(code, Module | Optimizer)
    return _package(code) in ({_LIBRARY} if is_users_part else _SETTLED)


def _is_own(value: Any, module: ModuleType) -> bool:
    """Whether a module's entry is its data or its code, rather than something that it imported."""
    if callable(value):
        return getattr(value, "__module__", None) == module.__name__
    return isinstance(value, dict | list | tuple | np.ndarray | Tensor) and value is not vars(
        builtins
    )


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _checksum(array: Any) -> tuple[Any, ...]:
    """It takes no copy of a contiguous array, which might be the whole data set."""
    array = np.ascontiguousarray(array)
    content = array.tobytes() if array.dtype.hasobject else array.reshape(-1).view(np.uint8).data
    return array.shape, zlib.crc32(content)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return None

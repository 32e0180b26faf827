"""Find everything that a training step depends on, and notice when any of it changes.

A compiled step has the structure of the model, and every plain number in it, built in. Tensors
stay live, as inputs of the program. Anything else that changes calls for a new trace.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import IMPLEMENTATIONS, Array
from tinygrad_mlp.engine.op import Op
from tinygrad_mlp.engine.tensor import Tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.optim import Optimizer

_LIBRARY = __name__.partition(".")[0]
_SETTLED = {_LIBRARY, "numpy", "scipy", "pandas", *sys.stdlib_module_names} - {"argparse"}
_PLAIN = (int, float, str, type(None), np.generic, np.dtype)
_BOOKKEEPING = ("_epoch", "schedule", "shuffle_seed")  # a step sees these only through the rate


class _Live:
    """Iterates over whatever `read` gives at the time."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())


class Watch:
    """`tensors` are the Tensors within reach; `is_pure` says that all the code is the library's."""

    def __init__(self, model: Any, loss: Any, optimizer: Optimizer) -> None:
        self.tensors: list[Tensor] = []
        self.is_pure = True
        self._containers: list[Iterable[Any]] = []
        self._arrays: list[tuple[Array, bytes]] = []
        self._seen: dict[int, Any] = {}
        optimizer.state  # noqa: B018 (it is made on first use, and must be found)
        self._explore([model, loss])
        if id(optimizer) not in self._seen and _package(type(optimizer)) == _LIBRARY:
            read = attrgetter(*(name for name in vars(optimizer) if name not in _BOOKKEEPING))
            self._explore(self._follow(_Live(partial(read, optimizer))))
        else:
            self._explore([optimizer])
        self._containers.append(_Live(partial(map, attrgetter("_requires_grad"), self.tensors)))
        self._contents = [*chain.from_iterable(self._containers), self]
        self._containers.append([self])  # an end mark, so that a change of length shows

    def changed(self) -> bool:
        if not all(map(is_, chain.from_iterable(self._containers), self._contents)):
            return True
        return bool(self._arrays) and any(a.tobytes() != then for a, then in self._arrays)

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

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, Tensor):
            self.tensors += [thing] if thing._node is None else []
        elif isinstance(thing, np.ndarray):
            self._arrays.append((thing, thing.tobytes()))
        elif isinstance(thing, tuple):
            return thing
        elif isinstance(thing, list | dict | set | deque):
            return self._follow(thing.values() if isinstance(thing, dict) else thing)
        elif isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        elif isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        elif isinstance(thing, Op) and thing.is_built_in:
            return ()
        elif isinstance(thing, FunctionType | type):
            self.is_pure &= _package(thing) == _LIBRARY
            return () if _is_settled(thing) else self._code_parts(thing)
        elif not (isinstance(thing, np.ufunc) and thing in IMPLEMENTATIONS):
            return self._object_parts(thing)
        return ()

    def _object_parts(self, thing: Any) -> Iterable[Any]:
        package = _package(thing if isinstance(thing, ModuleType) else type(thing))
        self.is_pure &= package == _LIBRARY and not isinstance(thing, Op)
        is_open = (
            package == _LIBRARY or not _is_settled(type(thing)) or type(thing) is SimpleNamespace
        )
        if isinstance(thing, ModuleType) or not is_open:
            return ()
        if not hasattr(thing, "__dict__"):
            slots = getattr(thing, "__slots__", ())
            return self._follow(_Live(lambda: [getattr(thing, name, None) for name in slots]))
        return type(thing), *self._follow(vars(thing).values())

    def _code_parts(self, code: Any) -> Iterable[Any]:
        """What a user's class or function can see: its attributes, closure and globals."""
        if isinstance(code, type):
            members = self._follow(vars(code).values())
            functions = [getattr(m, "fget", getattr(m, "__func__", m)) for m in members]
            return *code.__bases__, *functions
        names = set(_names(code.__code__))
        scopes = [code.__globals__]
        scopes += [  # such as `config.rate`, after `import config`
            vars(module)
            for name, module in code.__globals__.items()
            if name in names and inspect.ismodule(module) and not _is_settled(module)
        ]
        visible = [(scope, name) for scope in scopes for name in sorted(names) if name in scope]
        cells = code.__closure__ or ()

        def read() -> list[Any]:
            return [scope.get(name) for scope, name in visible] + [*map(_contents, cells)]

        return *self._follow(_Live(read)), code.__defaults__, code.__kwdefaults__


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _is_settled(code: Any) -> bool:
    """Whether a class, function or module is a library's, with nothing in it that users change."""
    is_users_part = isinstance(code, type) and issubclass(code, Module | Optimizer)
    return _package(code) in ({_LIBRARY} if is_users_part else _SETTLED)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return None

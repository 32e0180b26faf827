"""Notice when something that a derived function takes from outside has changed."""

from __future__ import annotations

import sys
import sysconfig
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.sites import LIBRARY
from tinygrad_mlp.learn.derive.arguments import Arguments
from tinygrad_mlp.learn.derive.tracing import AnnotatedTracing

_MOST_NAMES = 4
_NOT_THE_USERS = (LIBRARY, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Captures:
    """What `fn` could reach when it gave `trace`."""

    def __init__(
        self, fn: Callable[..., Any], arguments: Arguments, trace: AnnotatedTracing
    ) -> None:
        self._fn, self._arguments, self._trace = fn, arguments, trace
        self._marks = _marks(fn)

    def require_unchanged(self) -> None:
        """Looking is quick, but sees changes that do not matter too. A new trace settles it."""
        marks = _marks(self._fn)
        if marks == self._marks:
            return
        if not self._traces_alike():
            names = sorted({name for name, _ in marks ^ self._marks})
            raise ValueError(
                "The function has changed since this code was derived: the code holds old values "
                f"(look at {', '.join(names[:_MOST_NAMES])}{', ...' * (len(names) > _MOST_NAMES)})."
                " Call derive again, or make what changes an argument of the function."
            )
        self._marks = _marks(self._fn)

    def _traces_alike(self) -> bool:
        try:
            program = AnnotatedTracing(self._fn, self._arguments, self._trace).program
        except Exception:  # whatever it raises, it did not before
            return False
        return program.structure() == self._trace.program.structure()


def _marks(fn: Callable[..., Any]) -> set[tuple[str, Hashable]]:
    """The name of each thing that `fn` can reach, with a mark that changes when it does."""
    found: list[tuple[str, Any]] = [("fn", fn)]
    seen: set[int] = set()
    for name, value in found:
        if id(value) not in seen:
            seen.add(id(value))
            found += _parts(name, value)
    return {(name, _mark(value)) for name, value in found}


def _mark(value: Any) -> Hashable:
    if isinstance(array := value_of(value), np.ndarray):
        return array.shape, array.dtype, zlib.crc32(array.tobytes())
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, FunctionType):
        return value.__code__
    return type(value) if isinstance(value, dict | list | tuple) else id(value)


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", part) for key, part in entries]
    if isinstance(value, FunctionType):
        return list(_variables(value))
    if isinstance(value, MethodType):
        return [("self", value.__self__), (name, value.__func__)]
    if isinstance(value, partial):
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if isinstance(value, property | staticmethod | classmethod):
        return [(name, value.fget if isinstance(value, property) else value.__func__)]
    is_foreign_class = isinstance(value, type) and not _is_users_class(value)
    if is_foreign_class or isinstance(value, ModuleType) or not hasattr(value, "__dict__"):
        return []
    parts = [(f"{name}.{key}", part) for key, part in vars(value).items()]
    classes = value.__bases__ if isinstance(value, type) else [type(value)]
    return parts + [(cls.__name__, cls) for cls in classes if _is_users_class(cls)]


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    if code.co_filename.startswith(_NOT_THE_USERS):
        return
    yield f"{function.__name__}.__defaults__", function.__defaults__
    yield from (function.__kwdefaults__ or {}).items()
    names = _names(code)
    for name in names & function.__globals__.keys():
        yield name, (value := function.__globals__[name])
        if isinstance(value, ModuleType) and _is_users_module(value):  # as in `config.DECAY`
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names & vars(value).keys())


def _names(code: CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _is_users_module(module: ModuleType | None) -> bool:
    # A notebook's module has no file, and neither has one that is built into Python.
    file = getattr(module, "__file__", None)
    if file is None:
        return getattr(module, "__name__", "") not in sys.builtin_module_names
    return not file.startswith(_NOT_THE_USERS)


def _is_users_class(cls: type) -> bool:
    return _is_users_module(sys.modules.get(cls.__module__))

"""What is known to be harmless: values that cannot change, and functions that keep no state."""

import abc
import argparse
import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import os
import sys
import types
import typing
import warnings
import weakref
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.engine import mode
from tinygrad_mlp.engine.sites import LIBRARY
from tinygrad_mlp.guard.classes import is_ours

Thing = TypeVar("Thing")

PLAIN = {int, float, complex, bool, str, bytes, range, slice, type(None), type(...)}

# Classes whose own methods read nothing but the instance's entries and attributes.
INERT_BASES = {
    *(object, dict, list, tuple, set, frozenset, int, float, str, functools.partial),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(types.SimpleNamespace, types.MappingProxyType, argparse.Namespace, abc.ABC),
    *(enum.Enum, enum.IntEnum, enum.StrEnum, enum.ReprEnum, enum.Flag, enum.IntFlag),
    *(typing.Generic, typing.Protocol, type, abc.ABCMeta, enum.EnumType),
}

# These take an attribute by a name that the bytecode need not show.
REFLECTIVE = {getattr, hasattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller}

TYPE_TESTS = (isinstance, callable, np.isscalar, np.iterable)

_PURE_BUILTINS = """abs all any bool bytes callable chr complex dict divmod enumerate filter float
    format frozenset int isinstance issubclass iter len list map max min next object ord pow range
    repr reversed round set slice sorted str sum super tuple type zip NotImplemented"""
_IMPURE_IN_NUMPY = """load loadtxt genfromtxt fromfile fromregex memmap save savetxt savez info test
    savez_compressed seterr geterr seterrcall geterrcall setbufsize set_printoptions datetime64"""
_PURE_FOLDERS = tuple(
    LIBRARY + name + os.sep for name in ("engine", "ops", "batching", "nn", "staging")
)
_PURE_PACKAGES = ("numpy.fft", "numpy.polynomial", "scipy.special", "scipy.linalg", "scipy.sparse")
_PLUMBING = ("collections", "_collections_abc", "contextlib", "dataclasses", "enum", "functools")
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

_vouched_for: dict[int, Any] = {}


def assume_pure(thing: Thing) -> Thing:
    """Vouch for a function, class, module or object that cannot be inspected, and return it.

    You promise that the same arguments give the same result, and that its side effects may stop.
    Whatever it reads that can be inspected is still watched.

    >>> import decimal
    >>> @tg.assume_pure
    ... def half():
    ...     return float(decimal.Decimal(1) / 2)
    >>> tg.jit(lambda x: half() * x)(np.ones(2))
    array([0.5, 0.5])
    """
    held = thing.__func__ if isinstance(thing, types.MethodType) else thing
    try:
        _vouched_for[id(held)] = weakref.finalize(held, _vouched_for.pop, id(held), None)
    except TypeError:  # it cannot say when it goes, so we keep it, or another might get its id
        _vouched_for[id(held)] = held
    return thing


def is_vouched_for(thing: Any) -> bool:
    return id(thing) in _vouched_for or id(type(thing)) in _vouched_for


def is_constant(thing: Any) -> bool:
    kind = type(thing)  # a np.void is a view of a row
    return kind in PLAIN or (isinstance(thing, (np.generic, np.dtype)) and kind is not np.void)


def is_pure(thing: Any) -> bool:
    """Whether `thing` is a function or class from Python, NumPy or SciPy that keeps no state."""
    if id(thing) in _pure_callables() or isinstance(thing, operator.itemgetter):
        return True
    if isinstance(thing, np.ufunc):  # np.frompyfunc makes one of any function
        return not all("O" in signature for signature in thing.types)
    if isinstance(thing, types.BuiltinFunctionType) and type(thing.__self__) is type:
        return thing.__self__ in INERT_BASES  # such as dict.fromkeys
    if isinstance(thing, _C_METHODS):
        return thing.__objclass__ in INERT_BASES or thing.__objclass__ is np.ndarray
    # Not by `__module__`, which `functools.wraps` copies.
    if isinstance(thing, types.FunctionType):
        return str(thing.__globals__.get("__name__")).startswith(_PURE_PACKAGES)
    return type(thing) is type(np.sum) and thing.__module__.startswith(_PURE_PACKAGES)


def has_pure_methods(cls: type) -> bool:
    return cls.__module__.startswith(_PURE_PACKAGES) or cls is np.errstate


def is_numpys_wrapper(function: types.FunctionType) -> bool:
    """What `@np.errstate(...)` makes of a function."""
    return function.__code__.co_qualname.startswith("errstate.")


def is_pure_in_library(function: types.FunctionType) -> bool:
    """`fit` and `save` are not. A private function is a part of whatever holds it."""
    code = function.__code__
    return code.co_filename.startswith(_PURE_FOLDERS) or code.co_name.startswith(("_", "<"))


def may_be_inspected(function: types.FunctionType) -> bool:
    """Most of Python's own library soon reaches the world outside, so we do not go in."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in sys.stdlib_module_names or package in _PLUMBING


def has_effects(thing: Any) -> bool:
    """Whether `thing` tells the world something, and tells the program nothing."""
    package = thing.__module__ if isinstance(thing, types.FunctionType) else type(thing).__module__
    return thing is print or package == "logging" or thing is warnings.warn


def is_written_in_python(cls: type) -> bool:
    """If so, an instance has all its state in `__dict__` and slots."""
    if is_ours(cls):
        return True
    return not any(
        (isinstance(member, _C_METHODS) and member.__objclass__ is cls)
        or (isinstance(member, types.BuiltinFunctionType) and member.__self__ is cls)
        for member in vars(cls).values()
    ) and bool(cls.__flags__ & 1 << 9)  # a heap type


@cache
def _pure_callables() -> dict[int, Any]:
    pure = [getattr(builtins, name) for name in _PURE_BUILTINS.split()]
    pure += [cls for cls in vars(builtins).values() if _is_exception(cls)]
    pure += [functools.reduce, np.newaxis, np.r_, np.c_, np.s_, np.ogrid, np.mgrid, *INERT_BASES]
    pure.append(mode.recording)  # as in `no_grad`; a call is traced anew for each mode
    for module in (math, operator, itertools, np, np.linalg, np.lib.stride_tricks):
        pure += [
            member
            for name, member in vars(module).items()
            if callable(member) and not name.startswith("_")
            if module is not np or name not in _IMPURE_IN_NUMPY.split()
        ]
    return {id(member): member for member in pure}


def _is_exception(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, BaseException)

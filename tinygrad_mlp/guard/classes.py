"""What a class gives its instances: where they keep things, and which methods run unnamed."""

from contextlib import contextmanager
from functools import cached_property, partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from tinygrad_mlp.engine.sites import Site

LIBRARY = __name__.partition(".")[0]

# What holds a function or an object, under which attributes.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(contextmanager(iter)(())): ("func", "args", "kwds"),  # such as a decorator `@no_grad()`
}
STORAGE = (
    MemberDescriptorType,
    GetSetDescriptorType,
    type(Site.file),
)  # the last: a tuple's field
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# Any other special method, such as `__call__` or `__getitem__`, runs without being named.
_NEVER_IMPLIED = {
    *("init", "new", "post_init", "del", "repr", "str", "dir", "copy", "deepcopy", "replace"),
    *("reduce", "reduce_ex", "getstate", "setstate", "getnewargs", "init_subclass", "set_name"),
    *("class_getitem", "subclasshook"),
}


def slots(cls: type) -> set[str]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return {name for items in members for name, m in items if type(m) is MemberDescriptorType}


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == LIBRARY


def is_implied(cls: type, name: str) -> bool:
    if not name.startswith("__") or name[2:-2] in _NEVER_IMPLIED:
        return False
    if cls.__module__.startswith("pathlib"):  # a path is harmless until a method is named
        return False
    member = vars(cls)[name]
    is_method = callable(member) or isinstance(member, property)
    return is_method and not (is_ours(cls) and is_generated(member))


def is_generated(member: Any) -> bool:
    """Whether `member` is a comparison or the like that `dataclass` wrote."""
    return type(member) is FunctionType and member.__code__.co_qualname.startswith("__create_fn__")

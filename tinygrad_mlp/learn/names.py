"""Finding out what the user calls things, and choosing names that do not collide."""

import dis
import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from tinygrad_mlp.nn.module import Module

_DEPTH = 2  # far enough for `layers[0].weight`
_LONGEST_CONTAINER = 1000  # anything longer is data


class Namer:
    """Hands out names, each once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._copies: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        """`wish`, or if that is taken `wish_2`, `wish_3`, ..."""
        name = wish
        while name in self.taken:
            self._copies[wish] = self._copies.get(wish, 1) + 1
            name = f"{wish}_{self._copies[wish]}"
        self.taken.add(name)
        return name


def identifier(text: str) -> str:
    """The nearest thing to `text` that can name a variable."""
    text = unicodedata.normalize("NFKC", text)  # as Python does, so equal names look equal
    name = "_".join("".join(c if f"_{c}".isidentifier() else " " for c in text).split())
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"v{name}"


def one_line(text: str) -> str:
    """`text` without line breaks or control characters, fit for a comment or a table."""
    return re.sub(" +", " ", "".join(c if c.isprintable() else " " for c in text))


def is_chosen(name: str) -> bool:
    """Whether a person chose `name`. A notebook makes up `_3` and `Out`, and pytest `@py_0`."""
    return name.isidentifier() and not re.fullmatch(r"_+\d*|__.*__|_oh|Out", name)


def reachable(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each variable, then what lies inside them, under names such as `params[0]` or `net.bias`."""
    level = [(k, v) for k, v in variables.items() if is_chosen(k)]
    yield from level
    for _ in range(_DEPTH):
        level = [(name + path, part) for name, value in level for path, part in _inside(value)]
        yield from level


def _inside(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) > _LONGEST_CONTAINER:
            return []
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in entries if isinstance(key, str | int)]
    if isinstance(value, ModuleType | type):
        return []
    parts = dict(getattr(value, "__dict__", {}))
    if isinstance(value, Module):
        parts.update(value.named_tensors())
    return [(f".{key}", part) for key, part in parts.items()]


def assignments(code: CodeType) -> dict[int, str]:
    """For each offset in `code` whose result goes straight into a variable, that variable."""
    stores = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
    names: dict[int, str] = {}
    start, previous = 0, ""
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(stores):
            target = instruction.argval  # newer Pythons fuse a store with the next instruction
            name: str = target[0] if isinstance(target, tuple) else target
            if is_chosen(name):
                names |= dict.fromkeys(range(start, instruction.offset), name)
        if instruction.opname != "EXTENDED_ARG" and previous != "PRECALL":  # 3.11 splits a call
            start = instruction.offset
        previous = instruction.opname
    return names

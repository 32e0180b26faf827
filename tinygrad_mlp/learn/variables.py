"""Finding out what the user calls things."""

import dis
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.objects import Attribute, Parts, parts, reachable
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.views import is_stale

_MOST_KEYS = 3  # in a name such as `layers[0].weight`
_MOST_PARTS = 1000  # of one container; anything longer is data
_PLAIN = (int, float, str)  # these need no name, and nested lists may hold millions


def is_chosen(name: str) -> bool:
    """Whether a person chose `name`. A notebook makes up `_3` and `Out`, and pytest `@py_0`."""
    return name.isidentifier() and not re.fullmatch(r"_+\d*|__.*__|_oh|Out", name)


def named_within(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each variable, then what lies inside them, under names such as `params[0]` or `net.bias`."""

    def inside(thing: Any) -> Parts:
        if thing is variables:
            return [(Attribute(name), value) for name, value in thing.items() if is_chosen(name)]
        if isinstance(thing, Tensor | FunctionType) or is_stale(thing):
            return ()
        weights = thing.named_tensors().items() if isinstance(thing, Module) else ()
        found = [*((Attribute(name), weight) for name, weight in weights), *parts(thing)]
        if len(found) > _MOST_PARTS:
            return ()
        return [(key, part) for key, part in found if not isinstance(part, _PLAIN)]

    for path, thing in islice(reachable(variables, inside, nearest_first=True), 1, None):
        if path.depth > _MOST_KEYS:
            return
        if not is_stale(thing):  # its values are not worked out yet, and may never be needed
            yield str(path).removeprefix("."), thing


@lru_cache(256)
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

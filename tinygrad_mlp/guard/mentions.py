"""The names that a function's bytecode uses. It can reach nothing without naming it."""

import dis
import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_TYPE_TESTS = ("isinstance", "issubclass", "super")
_MUTATORS = {*dir(deque), *dir(list), *dir(set), *dir(OrderedDict), *dir(operator)} - {
    *("copy", "count", "index", "get", "items", "keys", "values", "abs", "matmul")
} | {"fill", "put", "resize", "partition", "copyto", "place", "putmask", "fill_diagonal", "at"}


@dataclass
class Chain:
    """A variable and the attributes taken from it at once, as in `np.linalg.norm`."""

    variable: str
    line: int
    is_global: bool
    is_only_tested: bool  # as a class is in `isinstance(x, cls)`, which does not call it
    attributes: list[str] = field(default_factory=list)


@dataclass
class Mentions:
    chains: list[Chain] = field(default_factory=list)
    attributes: dict[str, int] = field(default_factory=dict)  # all others, each with a line
    assigned_globals: dict[str, int] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)  # variables and attributes
    mutates: bool = False  # whether it might change an array or a container
    strings: set[str] = field(default_factory=set)
    type_line: int | None = None  # of a `type(x)` that is used for more than an attribute
    import_line: int | None = None
    matches_classes: bool = False  # a class pattern reads attributes without naming them


@lru_cache(1024)
def mentions(code: CodeType) -> Mentions:
    """What `code` mentions, together with the functions and comprehensions inside it."""
    found = Mentions()
    found.mutates = any(name in _MUTATORS for name in all_names(code))
    for block in _blocks(code):
        found.strings.update(text for text in block.co_consts if isinstance(text, str))
        found.mutates |= any(type(c) is tuple and "out" in c for c in block.co_consts)  # keywords
        chain, in_type_test = None, False
        found.type_line = found.type_line or _line_of_bare_type(block)
        for step in dis.get_instructions(block):
            kind, name = step.opname, step.argval
            line = (step.positions and step.positions.lineno) or block.co_firstlineno
            if kind == "EXTENDED_ARG" and not step.is_jump_target:
                continue
            if chain and kind in _ATTRIBUTES and not step.is_jump_target:
                chain.attributes.append(name)
                continue
            chain = None
            if kind.startswith(("STORE_", "DELETE_")) and "FAST" not in kind:
                found.assigned.add("cell_contents" if kind.endswith("DEREF") else name)
            is_in_place = kind == "BINARY_OP" and step.argrepr.endswith("=")
            found.mutates |= is_in_place or kind in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
            if kind in _VARIABLES and (step.opcode in dis.hasname or name in code.co_freevars):
                chain = Chain(name, line, step.opcode in dis.hasname, in_type_test)
                found.chains.append(chain)
                in_type_test = in_type_test or name in _TYPE_TESTS
            elif kind.startswith("CALL"):
                in_type_test = False
            elif kind.endswith(("_ATTR", "_METHOD")):
                found.attributes.setdefault(name, line)
            elif kind.endswith("_GLOBAL"):
                found.assigned_globals.setdefault(name, line)
            elif kind == "IMPORT_NAME":
                found.import_line = line
            elif kind == "MATCH_CLASS":
                found.matches_classes = True
    return found


@lru_cache(1024)
def all_names(code: CodeType) -> frozenset[str]:
    """The same with no detail, and far sooner."""
    return frozenset(name for block in _blocks(code) for name in block.co_names)


def _line_of_bare_type(code: CodeType) -> int | None:
    steps = [*dis.get_instructions(code)] if "type" in code.co_names else []
    for k, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            after = (b for a, b in pairwise(steps[k:]) if a.opname == "CALL")
            if not next(after, step).opname.startswith((*_ATTRIBUTES, "FORMAT", "CONVERT")):
                return (step.positions and step.positions.lineno) or code.co_firstlineno
    return None


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)

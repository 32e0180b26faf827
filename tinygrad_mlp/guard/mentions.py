"""The names that a function's bytecode uses. It can reach nothing without naming it."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_TYPE_TESTS = ("isinstance", "issubclass", "super")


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
    assigned_attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    import_line: int | None = None
    matches_classes: bool = False  # a class pattern reads attributes without naming them


@lru_cache(1024)
def mentions(code: CodeType) -> Mentions:
    """What `code` mentions, together with the functions and comprehensions inside it."""
    found = Mentions()
    for block in _blocks(code):
        found.strings.update(text for text in block.co_consts if isinstance(text, str))
        chain, in_type_test = None, False
        for step in dis.get_instructions(block):
            kind, name = step.opname, step.argval
            line = (step.positions and step.positions.lineno) or block.co_firstlineno
            if kind == "EXTENDED_ARG" and not step.is_jump_target:
                continue
            if chain and kind in _ATTRIBUTES and not step.is_jump_target:
                chain.attributes.append(name)
                continue
            chain = None
            if kind in _VARIABLES and (step.opcode in dis.hasname or name in code.co_freevars):
                chain = Chain(name, line, step.opcode in dis.hasname, in_type_test)
                found.chains.append(chain)
                in_type_test = in_type_test or name in _TYPE_TESTS
            elif kind.startswith("CALL"):
                in_type_test = False
            elif kind.endswith(("_ATTR", "_METHOD")):
                found.attributes.setdefault(name, line)
                found.assigned_attributes.update([name] if kind == "STORE_ATTR" else [])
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


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)

"""Edits that give the right numbers in this call, and may still not be what the user meant."""

import ast
import re

from tinygrad_mlp.check.common.report import listing
from tinygrad_mlp.check.repair.edits.expression import Candidate
from tinygrad_mlp.check.repair.observation import Statement
from tinygrad_mlp.check.repair.source import Function

_VARIABLE = re.compile(r"(?<![\w.])[^\W\d][\w.]*")


def ambiguity(statement: Statement, edit: Candidate) -> str:
    """What to say if the edit brings in a setting, such as `stride`, that another one equals.

    Other weights and data cannot tell the two apart, since neither depends on them.
    """
    old = _VARIABLE.findall(statement.function.text[slice(*edit.span)])
    new, settings = _VARIABLE.findall(edit.text), _settings(statement)
    for name in (x for x in new if x in settings and new.count(x) > old.count(x)):
        twins = [
            f"`{other}`"
            for other, value in settings.items()
            if value == settings[name]
            and other.rpartition(".")[0] == name.rpartition(".")[0]
            and (other == name or (other not in old and _is_in_use(statement.function, other)))
        ]
        if len(twins) > 1:
            return (
                f" The fix is ambiguous, so there is no patch: {listing(twins)} equal "
                f"{settings[name]:g} in this call, and either may be meant. Check again with "
                "values that differ."
            )
    return ""


def ignores_argument(old: Function, edit: Candidate) -> bool:
    """Whether the edit has a function of one argument use other variables in place of that."""
    names = [name for name in old.code.co_varnames[: old.code.co_argcount] if name != "self"]
    if len(names) != 1 or not _VARIABLE.search(edit.text):
        return False
    return old.mentions(names[0]) > 1 and old.edited(edit.span, edit.text).mentions(names[0]) == 1


def _settings(statement: Statement) -> dict[str, float]:
    """The variables that hold one round number throughout."""
    settings = {}
    for name, glimpses in statement.variables.items():
        if all(not x.shape and x.sample.size for x in glimpses):
            first, *others = {float(x.sample[0]) for x in glimpses}
            if not others and first == float(f"{first:.4g}") and "[" not in name:
                settings[name] = first
    return settings


def _is_in_use(function: Function, name: str) -> bool:
    """Whether the code has it, and not just as the counter of a loop."""
    loops = (x for x in ast.walk(function.source.tree) if isinstance(x, ast.For))
    is_counter = any(name in _VARIABLE.findall(function.source.of(x.target)) for x in loops)
    return not is_counter and function.mentions(name, in_class=name.startswith("self.")) > 0

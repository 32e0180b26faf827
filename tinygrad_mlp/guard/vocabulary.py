"""The names that have been mentioned so far, and which members of an object they let code read."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from tinygrad_mlp.engine.sites import is_users_file
from tinygrad_mlp.guard import classes
from tinygrad_mlp.guard.mentions import Mentions
from tinygrad_mlp.guard.watch import Change, Lead

_LIBRARY_CALLS = ("forward", "rules", "_value_")  # from code that we do not read
_LISTS_STATE = {"search", "named_state"}  # what a Module's `parameters()` and its like come to


@dataclass
class Namespace:
    """An instance, a class or a module, and which of its members have yet to be mentioned."""

    holder: Any
    scope: Any  # where most of them are stored
    unmentioned: set[str]
    lead: Lead
    is_library: bool = False  # whether the library's own methods can read it
    implied: set[str] = field(default_factory=set)  # those that count without being mentioned


class Vocabulary:
    """The library's names count only for its own objects, and for the user's subclasses of them."""

    def __init__(self) -> None:
        self.users: dict[str, Lead] = {}
        self.library: set[str] = set(_LIBRARY_CALLS)
        self.strings: set[str] = set()
        self.assigned: set[str] = set()
        self.reads_by_strings = self.reads_anything = self.mutates = self.tests_types = False

    def __contains__(self, name: str) -> bool:
        return name in self.library or name in self.users

    def learn(self, found: Mentions) -> None:
        self.strings |= found.strings
        self.assigned |= found.assigned
        self.mutates |= found.mutates
        if found.matches_classes:
            self.reflect()

    def mention(self, name: str, lead: Lead) -> None:
        self.users.setdefault(name, lead)
        if name in ("__dict__", "__getattribute__", "_asdict"):
            self.reflect()

    def reflect(self, reads_values: bool = True) -> None:
        """Some code takes attributes by names that are strings, and may make them up."""
        self.reads_by_strings = True
        self.reads_anything |= reads_values

    def take_mentioned(self, namespace: Namespace) -> list[str]:
        """The members that count now, and did not before."""
        left, holder = namespace.unmentioned, namespace.holder
        names = left & self.users.keys() | left & namespace.implied
        if namespace.is_library or "_value_" in left:
            names |= left & self.library
            if self.library & _LISTS_STATE and not isinstance(holder, type):
                names |= left.intersection(getattr(holder, "attributes_with_state", set)())
        if self.reads_by_strings:
            names |= left & self.strings
        if self.reads_anything and is_users(holder):
            names |= {name for name in left if not name.startswith(("__", "_abc_"))}
        left -= names
        return sorted(names)

    def lead_to(self, name: str, namespace: Namespace) -> Lead:
        """The blame goes to the line that mentions `name`, or else to the one that led here."""
        holder, lead = namespace.holder, self.users.get(name, namespace.lead)
        is_ours = namespace.is_library and name in self.library
        is_only_vouched = lead.is_vouched and not is_ours and name not in namespace.implied
        path = holder.__name__ if isinstance(holder, type) else namespace.lead.name
        is_vouched = namespace.lead.is_vouched or is_only_vouched
        return Lead(f"{path}.{name}".lstrip("."), lead.site, is_vouched)

    def could_make(self, change: Change) -> bool:
        """Whether this code can have made `change`. If not, another thread did."""
        if change.variable is None:
            return self.mutates or self.reads_anything
        return self.reads_anything or change.variable in self.assigned | self.library


def is_users(holder: Any) -> bool:
    """Whether an object, a class or a module can hold anything of the user's."""
    if isinstance(holder, ModuleType):
        return is_users_file(vars(holder).get("__file__") or "")
    return not classes.is_ours(holder if isinstance(holder, type) else type(holder))

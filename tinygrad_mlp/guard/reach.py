"""Follow the names that code mentions to all that it can reach."""

import builtins
from collections import deque
from dataclasses import dataclass, field
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    ModuleType,
)
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import fingerprint
from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.objects import entries
from tinygrad_mlp.engine.sites import Site, is_library_file, is_users_file
from tinygrad_mlp.guard import classes, purity
from tinygrad_mlp.guard.mentions import Chain, all_names, mentions
from tinygrad_mlp.guard.watch import ABSENT, Lead, Watch

MOST_ENTRIES, MOST_BYTES = 200_000, 1 << 28  # to compare before each call

_LIBRARY_CALLS = ("forward", "rules", "_value_")  # from code that we do not read
_LISTS_STATE = {"search", "named_state"}  # what a Module's `parameters()` and its like come to


@dataclass
class _Namespace:
    """An instance, a class or a module, and which of its members have yet to be mentioned."""

    holder: Any
    scope: Any  # where most of them are stored
    unmentioned: set[str]
    lead: Lead
    is_library: bool = False  # whether the library's own methods can read it
    named: set[str] = field(default_factory=set)  # by a chain that ends here


class _RefusedError(Exception):
    pass


class Guard:
    """All that calling the `roots` could read or change.

    `tensors` are the Tensors among that. `obstacle` says what could not be inspected, if anything,
    and `effect` what would print or log. `key` is equal for two Guards only if the code does the
    same under both, each to its own Tensors.

    The library's own classes can steer it: `guard_reads` lists the only attributes that matter, and
    `guard_ignores` some that do not.
    """

    def __init__(self, *roots: Any, is_vouched: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.obstacle: str | None = None
        self.effect: str | None = None
        self.watch = Watch()
        self.changed = self.watch.has_changed
        self._tensor_leads: list[Lead] = []
        self._tokens: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        # What is not vouched for goes first, so that a thing reached both ways is judged strictly.
        self._waiting: tuple[deque[tuple[Any, Lead]], ...] = deque(), deque()
        self._namespaces: dict[int, _Namespace] = {}
        self._users_names: dict[str, Lead] = {}
        self._library_names: set[str] = set(_LIBRARY_CALLS)
        self._strings: set[str] = set()
        self._inspected: set[type] = set()
        self._reads_by_strings = self._reads_anything = False
        self._assigned: set[str] = set()
        self._setters: dict[Any, Lead] = {}  # the library's, which count only if assigned to
        site = Site.here()
        for root in roots:
            self._add(root, Lead(_name(root), site, is_vouched))
        try:
            self._explore()
        except _RefusedError as refusal:
            self.obstacle = str(refusal)
        self.key = tuple(self._tokens)

    def watch_values(self) -> None:
        """Watch what the Tensors hold too, for code that has made constants of them."""
        for tensor, lead in zip(self.tensors, self._tensor_leads, strict=True):
            self.watch.array(np.asarray(self.watch.variable(tensor, "value", lead)), lead)

    def reads(self, attribute: str) -> bool:
        return attribute in self._library_names or attribute in self._users_names

    def _add(self, thing: Any, lead: Lead) -> None:
        if not lead.is_vouched and purity.is_vouched_for(thing):
            lead = lead._replace(is_vouched=True)
        self._waiting[lead.is_vouched].append((thing, lead))

    def _explore(self) -> None:
        strict, vouched = self._waiting
        while strict or vouched:
            queue = strict or vouched
            while queue:
                self._visit(*queue.popleft())
            for namespace in list(self._namespaces.values()):
                self._follow_names(namespace)
            for setter in [f for f in self._setters if f.__name__ in self._assigned]:
                self._add(setter, self._setters.pop(setter))

    def _visit(self, thing: Any, lead: Lead) -> None:
        kind = type(thing)
        if thing is ABSENT or purity.is_constant(thing):
            self._tokens.append((kind, fingerprint(thing)))
            if kind is str:
                self._strings.add(thing)
            return
        if id(thing) in self._numbers:
            self._tokens.append(self._numbers[id(thing)][0])
            return
        self._numbers[id(thing)] = len(self._numbers), thing
        if isinstance(thing, Tensor):
            self._visit_tensor(thing, lead)
        elif (isinstance(thing, Op) and thing.is_built_in) or isinstance(thing, classes.STORAGE):
            self._tokens.append(thing)
        elif kind in (BuiltinFunctionType, type) and thing in purity.REFLECTIVE:
            self._tokens.append(thing)
            self._reads_by_strings = True
            self._reads_anything |= thing is not hasattr
        elif purity.is_pure(thing):
            self._tokens.append(thing)
        elif purity.has_effects(thing):
            self._tokens.append(kind)
            if not lead.is_vouched:
                self.effect = self.effect or _at(lead, "has a side effect, which would stop.")
        elif kind is FunctionType:
            self._visit_function(thing, lead)
        elif isinstance(thing, np.ndarray) or kind.__module__.startswith("pandas"):
            self._visit_array(thing, lead)
        elif kind is BuiltinFunctionType and type(thing.__self__) in purity.INERT_BASES - {type}:
            self._tokens.append(thing.__name__)
            self._add(thing.__self__, lead)
        elif isinstance(thing, ModuleType):
            self._tokens.append(thing)
            self._namespaces[id(thing)] = _Namespace(thing, vars(thing), set(vars(thing)), lead)
        elif isinstance(thing, type):
            self._visit_class(thing, lead, is_called=True)
        else:
            self._visit_instance(thing, lead)

    def _visit_tensor(self, tensor: Tensor, lead: Lead) -> None:
        if not isinstance(tensor.value, np.ndarray | np.generic):  # left over from a trace
            return
        self.tensors.append(tensor)
        self._tensor_leads.append(lead)
        needs_grad = self.watch.variable(tensor.origin, "requires_grad", lead)
        self._tokens.append((tensor.shape, tensor.dtype, needs_grad, type(tensor.origin)))
        self._tokens.append(type(tensor))
        if hasattr(tensor, "__dict__"):
            self._visit_instance(tensor, lead)

    def _visit_array(self, table: Any, lead: Lead) -> None:
        if not hasattr(table, "shape") or np.asarray(table).dtype.hasobject:
            self._refuse(lead, f"is a {type(table).__name__} of things that cannot be inspected.")
        elif self.watch.bytes + np.asarray(table).nbytes > MOST_BYTES:
            self._refuse(lead, "is too large to watch for changes. Pass it in, or as a Tensor.")
        else:
            self._tokens.append(self.watch.array(table, lead))

    def _visit_function(self, function: FunctionType, lead: Lead) -> None:
        code = function.__code__
        self._tokens.append(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = {name: cell for name, cell in cells.items() if cell != CellType()}
        cells.pop("__class__", None)  # for `super()`, which stays within the instance's classes
        if is_library_file(code.co_filename):
            if "." not in code.co_qualname and not purity.is_pure_in_library(function):
                self._refuse(lead, "cannot be a part of a compiled program.")
            self._library_names |= all_names(code)
            for name, cell in cells.items():
                part = cell.cell_contents
                self._add(part, lead._replace(name=_name(part)))
            return
        is_users = is_users_file(code.co_filename) and not classes.is_generated(function)
        if not is_users and not purity.may_be_inspected(function):
            self._refuse(lead, "is beyond what can be inspected.")
            return
        if classes.is_generated(function) and code.co_name != "__init__":  # it names every field
            lead = lead._replace(is_vouched=True)

        def lead_at(name: str, line: int) -> Lead:
            return Lead(name, Site(code.co_filename, line), lead.is_vouched) if is_users else lead

        found = mentions(code)
        self._strings |= found.strings
        self._assigned |= found.assigned_attributes
        self.watch.variable(function, "__code__", lead)
        for name in ("__defaults__", "__kwdefaults__"):
            self._add(self.watch.variable(function, name, lead), lead)
        self._namespaces[id(function)] = _Namespace(
            function, vars(function), {*vars(function)}, lead
        )
        self.watch.names_in(vars(function), lead)
        if found.import_line:
            self._refuse(
                lead_at("import", found.import_line), "runs at each call. Move it to the top."
            )
        if found.matches_classes:
            self._reads_by_strings = self._reads_anything = True
        for name, line in found.assigned_globals.items():
            self.watch.variable(function.__globals__, name, lead_at(name, line))
        for name, line in found.attributes.items():
            self._mention(name, lead_at(name, line))
        held = {name: self.watch.variable(cell, "cell_contents", lead._replace(name=name))
                for name, cell in cells.items()}  # fmt: skip
        for chain in found.chains:
            here = lead_at(chain.variable, chain.line)
            if not chain.is_global:
                thing = held.get(chain.variable, ABSENT)
            elif (
                thing := self.watch.variable(function.__globals__, chain.variable, here)
            ) is ABSENT:
                thing = vars(builtins).get(chain.variable, ABSENT)
            self._follow_chain(thing, chain, here)

    def _follow_chain(self, thing: Any, chain: Chain, lead: Lead) -> None:
        """`np.log` names just that function, and is no mention of anybody else's `log`."""
        rest = deque(chain.attributes)
        while rest and type(thing) is ModuleType:
            module, name = thing, rest.popleft()
            is_vouched = lead.is_vouched or purity.is_vouched_for(module)
            lead = Lead(f"{lead.name}.{name}", lead.site, is_vouched)
            if module.__name__.startswith(("numpy", "scipy", classes.LIBRARY)):
                thing = getattr(module, name, ABSENT)  # these load some of their parts on first use
                if name not in vars(module):
                    continue
            thing = self.watch.variable(vars(module), name, lead)
            if thing is ABSENT:
                thing = vars(module).get("__getattr__", ABSENT)
        for name in rest:
            self._mention(name, lead._replace(name=f"{lead.name}.{name}"))
        if isinstance(thing, type) and not purity.is_pure(thing) and (rest or chain.is_only_tested):
            self._visit_class(thing, lead, is_called=False)
        else:
            self._add(thing, lead)

    def _mention(self, name: str, lead: Lead) -> None:
        self._users_names.setdefault(name, lead)
        if name in ("__dict__", "__getattribute__", "_asdict"):
            self._reads_by_strings = self._reads_anything = True

    def _visit_class(self, cls: type, lead: Lead, is_called: bool) -> bool:
        """Whether its instances can be inspected."""
        self._tokens.append(cls)
        if cls in self._inspected and not is_called:
            return True
        if purity.is_vouched_for(cls):
            lead = lead._replace(is_vouched=True)
        bases = [base for base in cls.__mro__ if base not in purity.INERT_BASES]
        if issubclass(cls, BaseException) or issubclass(cls, Tensor):
            bases = [
                base
                for base in bases
                if base.__module__ != "builtins" and not classes.is_ours(base)
            ]
        if not all(map(purity.is_written_in_python, bases)):
            remedy = " Draw from a tg.Random." if "random" in cls.__module__ else ""
            self._refuse(lead, f"is a {cls.__name__}, which cannot be inspected.{remedy}")
            return False
        is_library = any(map(classes.is_ours, bases))
        for base in bases:
            if id(base) not in self._namespaces:
                members = {*vars(base)}.difference(getattr(base, "guard_ignores", ()))
                namespace = _Namespace(base, base, members, lead)
                namespace.named = {
                    m for m in members if m[-2:] == "__" and classes.is_implied(base, m)
                }
                self._namespaces[id(base)] = namespace
                if not classes.is_ours(base):
                    self.watch.names_in(base, lead)
            self._namespaces[id(base)].is_library |= is_library
            if is_called:
                self._namespaces[id(base)].named.update(classes.CONSTRUCTORS)
        self._inspected.add(cls)
        return True

    def _visit_instance(self, thing: Any, lead: Lead) -> None:
        kind = type(thing)
        held = next(
            (names for cls, names in classes.WRAPPERS.items() if isinstance(thing, cls)), ()
        )
        held = getattr(kind, "guard_reads", held)
        if kind is property and getattr(thing.fset, "__module__", "").startswith(classes.LIBRARY):
            held, self._setters[thing.fset] = ("fget",), lead
        for name in held:
            self._add(getattr(thing, name), lead)
        if kind in classes.WRAPPERS or hasattr(kind, "guard_reads"):
            self._tokens.append(kind)
            return
        is_table = kind.__module__.startswith("scipy.sparse")
        if not is_table and not self._visit_class(kind, lead, is_called=False):
            return
        is_library = any(map(classes.is_ours, kind.__mro__))
        if is_library and hasattr(kind, "initial_state"):
            thing.state  # noqa: B018 (an optimizer makes its Tensors on first use)
        if isinstance(thing, dict | list | set | deque | MappingProxyType):
            self.watch.container(thing, lead)
            if self.watch.entries > MOST_ENTRIES:
                self._refuse(lead, "is too long to watch for changes. Make it an array.")
                return
        if isinstance(thing, int | float | str):
            self._tokens.append(repr(thing))
        parts = [*entries(thing)]
        self._tokens.append(len(parts))
        for key, part in parts:
            if isinstance(thing, dict | MappingProxyType):
                self._add(key, lead)
            self._add(part, lead if type(part) in purity.PLAIN else lead.inside(key))
        if hasattr(kind, "default_factory"):
            self._add(thing.default_factory, lead)
        if kind.__dictoffset__ or kind not in purity.INERT_BASES:
            scope = object.__getattribute__(thing, "__dict__") if kind.__dictoffset__ else {}
            names = {*scope, *classes.slots(kind)}.difference(getattr(kind, "guard_ignores", ()))
            namespace = _Namespace(thing, scope, names, lead, is_library)
            namespace.named = set(names) if is_table else set()
            self._namespaces[id(thing)] = namespace
            self.watch.names_in(scope, lead)
            for name in (
                () if classes.is_ours(kind) else ("__class__", "__dict__")[: 1 + bool(scope)]
            ):
                self.watch.variable(thing, name, lead)

    def _follow_names(self, namespace: _Namespace) -> None:
        left, holder = namespace.unmentioned, namespace.holder
        if not left:
            return
        names = left & self._users_names.keys() | left & namespace.named
        if namespace.is_library or "_value_" in left:
            names |= left & self._library_names
            if self._library_names & _LISTS_STATE and not isinstance(holder, type):
                names |= left.intersection(getattr(holder, "attributes_with_state", set)())
        if self._reads_by_strings:
            names |= left & self._strings
        kind = holder if isinstance(holder, type) else type(holder)
        if self._reads_anything and kind is not ModuleType and not classes.is_ours(kind):
            names |= {name for name in left if not name.startswith(("__", "_abc_"))}
        left -= names
        for name in sorted(names):
            lead = self._lead_to(name, namespace)
            scope = namespace.scope
            is_slot = not isinstance(scope, type) and name not in scope
            self._tokens.append((self._numbers.get(id(holder), (holder,))[0], name))
            if isinstance(holder, type) and name.startswith("_") and classes.is_ours(holder):
                self._add(vars(holder)[name], lead)  # nobody's to replace
            else:
                self._add(self.watch.variable(holder if is_slot else scope, name, lead), lead)

    def _lead_to(self, name: str, namespace: _Namespace) -> Lead:
        """The blame goes to the line that mentions `name`, or else to the one that led here."""
        holder, lead = namespace.holder, self._users_names.get(name, namespace.lead)
        is_needed_anyway = name in namespace.named or (
            namespace.is_library and name in self._library_names
        )
        is_vouched = namespace.lead.is_vouched or (lead.is_vouched and not is_needed_anyway)
        path = holder.__name__ if isinstance(holder, type) else namespace.lead.name
        return Lead(f"{path}.{name}".lstrip("."), lead.site, is_vouched)

    def _refuse(self, lead: Lead, why: str) -> None:
        if not lead.is_vouched:
            raise _RefusedError(_at(lead, why))
        self._tokens.append(object())  # equal to no other


def _at(lead: Lead, why: str) -> str:
    line = f"\n    {lead.site.text}" if lead.site.text else ""
    return f"`{lead.name}` {why} See {lead.site}:{line}"


def _name(thing: Any) -> str:
    if classes.is_ours(type(thing)):
        return ""
    return (thing if type(thing) in (FunctionType, BuiltinFunctionType) else type(thing)).__name__

"""Follow the names that code mentions to all that it can reach."""

import builtins
from collections import deque
from dataclasses import replace
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    ModuleType,
)
from typing import Any
from weakref import ref

import numpy as np

from tinygrad_mlp.compiler.program import fingerprint
from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.objects import entries
from tinygrad_mlp.engine.sites import Site, is_library_file, is_users_file
from tinygrad_mlp.guard import classes, purity
from tinygrad_mlp.guard.mentions import Chain, all_names, mentions
from tinygrad_mlp.guard.vocabulary import Namespace, Vocabulary, is_users
from tinygrad_mlp.guard.watch import ABSENT, Lead, Watch

MOST_ENTRIES, MOST_BYTES = 200_000, 1 << 28  # to compare before each call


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
        self.watch, self.names = Watch(), Vocabulary()
        self.changed = self.watch.has_changed
        self._tensor_leads: list[Lead] = []
        self._tokens: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        # What is not vouched for goes first, so that a thing reached both ways is judged strictly.
        self._waiting: tuple[deque[tuple[Any, Lead]], ...] = deque(), deque()
        self._namespaces: dict[int, Namespace] = {}
        self._inspected: set[type] = set()
        self._tables: Lead | None = None  # the way to some pandas table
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
            for setter in [f for f in self._setters if f.__name__ in self.names.assigned]:
                self._add(setter, self._setters.pop(setter))
        if self._tables and "sample" in self.names.users:
            self._refuse(self.names.users["sample"], "may draw at random. Pass the rows in.")
        for tensor, lead in zip(self.tensors, self._tensor_leads, strict=True):
            if "name" in self.names.users:
                self._tokens.append(str(self.watch.variable(tensor.origin, "name", lead)))

    def _visit(self, thing: Any, lead: Lead) -> None:
        kind = type(thing)
        if thing is ABSENT or purity.is_constant(thing):
            self._tokens.append((kind, fingerprint(thing)))
            if kind is str:
                self.names.strings.add(thing)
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
            self.names.reflect(reads_values=thing is not hasattr)
            self.names.tests_types = True
        elif thing is id:  # what it tells apart is watched by identity, but has no equal elsewhere
            self._tokens.append(object())
        elif purity.is_pure(thing):
            self._tokens.append(thing)
            self.names.tests_types |= any(thing is test for test in purity.TYPE_TESTS)
            for method in ("__str__", "__repr__") if thing is str or thing is repr else ():
                self.names.mention(method, lead._replace(is_vouched=True))
        elif purity.has_effects(thing):
            self._tokens.append(ref(kind))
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
            self._tokens.append(ref(thing))
            self._open(thing, vars(thing), {*vars(thing)}, lead)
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
        if not isinstance(table, np.ndarray):
            self._tables = lead
        is_plain = type(table) in (np.ndarray, np.memmap) or not isinstance(table, np.ndarray)
        if not is_plain or not hasattr(table, "shape") or np.asarray(table).dtype.hasobject:
            self._refuse(lead, f"is a {type(table).__name__}, whose contents cannot be inspected.")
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
        if is_library_file(code.co_filename) or purity.is_numpys_wrapper(function):
            if vars(function):
                self._open(function, vars(function), {*vars(function)}, lead)
            if "." not in code.co_qualname and not purity.is_pure_in_library(function):
                self._refuse(lead, "cannot be a part of a compiled program.")
            self.names.library |= all_names(code)
            for part in (cell.cell_contents for cell in cells.values()):
                self._add(part, lead._replace(name=_name(part)))
            return
        has_lines = is_users_file(code.co_filename) and not classes.is_generated(function)
        if not has_lines and not purity.may_be_inspected(function):
            self._refuse(lead, "is beyond what can be inspected.")
            return
        if classes.is_generated(function) and code.co_name != "__init__":  # it names every field
            lead = lead._replace(is_vouched=True)

        def lead_at(name: str, line: int) -> Lead:
            return Lead(name, Site(code.co_filename, line), lead.is_vouched) if has_lines else lead

        found = mentions(code)
        self.names.learn(replace(found, mutates=False) if classes.is_generated(function) else found)
        self.watch.variable(function, "__code__", lead)
        for name in ("__defaults__", "__kwdefaults__"):
            self._add(self.watch.variable(function, name, lead), lead)
        self._open(function, vars(function), {*vars(function)}, lead)
        if found.import_line:
            self._refuse(
                lead_at("import", found.import_line), "runs at each call. Move it to the top."
            )
        if found.type_line and has_lines:
            self._refuse(
                lead_at("type", found.type_line), "tells a tracer from an array. Use isinstance."
            )
        for name, line in found.assigned_globals.items():
            self.watch.variable(function.__globals__, name, lead_at(name, line))
        for name, line in found.attributes.items():
            self.names.mention(name, lead_at(name, line))
        held = {name: self.watch.variable(cell, "cell_contents", lead._replace(name=name))
                for name, cell in cells.items()}  # fmt: skip
        for chain in found.chains:
            here = lead_at(chain.variable, chain.line)
            thing = held.get(chain.variable, ABSENT)
            if chain.is_global:
                thing = self.watch.variable(function.__globals__, chain.variable, here)
                thing = vars(builtins).get(chain.variable, ABSENT) if thing is ABSENT else thing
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
            self.names.mention(name, lead._replace(name=f"{lead.name}.{name}"))
        if isinstance(thing, type) and not purity.is_pure(thing) and (rest or chain.is_only_tested):
            self._visit_class(thing, lead, is_called=False)
        else:
            self._add(thing, lead)

    def _visit_class(self, cls: type, lead: Lead, is_called: bool) -> bool:
        """Whether its instances can be inspected."""
        self._tokens.append(ref(cls))  # weakly, since the key outlives the guard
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
                implied = {m for m in members if m[-2:] == "__" and classes.is_implied(base, m)}
                self._open(base, base, members, lead).implied = implied
            self._namespaces[id(base)].is_library |= is_library
            if is_called:
                self._namespaces[id(base)].implied.update(classes.CONSTRUCTORS)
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
            self._tokens.append(ref(kind))
            return
        is_table = purity.has_pure_methods(kind)  # which are not read, so all attributes count
        self._tokens.append(ref(kind))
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
        if isinstance(thing, int | float | str | PurePath):
            self._tokens.append(repr(thing))
        parts = [*entries(thing)]
        self._tokens.append(len(parts))
        for key, part in parts:
            if isinstance(thing, dict | MappingProxyType):
                self._add(key, lead)
            self._add(part, lead if type(part) in purity.PLAIN else lead.inside(key))
        if hasattr(kind, "default_factory"):
            self._add(thing.default_factory, lead)
            self.names.mutates = True  # merely by looking something up
        if kind.__dictoffset__ or kind not in purity.INERT_BASES:
            scope = object.__getattribute__(thing, "__dict__") if kind.__dictoffset__ else {}
            names = {*scope, *classes.slots(kind)}.difference(getattr(kind, "guard_ignores", ()))
            namespace = self._open(thing, scope, names, lead)
            namespace.is_library, namespace.implied = is_library, set(names if is_table else ())
            if not classes.is_ours(kind):
                for name in ("__class__", "__dict__") if kind.__dictoffset__ else ("__class__",):
                    self.watch.variable(thing, name, lead)

    def _follow_names(self, namespace: Namespace) -> None:
        holder, scope = namespace.holder, namespace.scope
        is_class = isinstance(holder, type)
        for name in self.names.take_mentioned(namespace) if namespace.unmentioned else ():
            lead = self.names.lead_to(name, namespace)
            self._tokens.append((ref(holder) if is_class else self._numbers[id(holder)][0], name))
            if is_class and name.startswith("_") and classes.is_ours(holder):
                self._add(vars(holder)[name], lead)  # nobody's to replace
            else:
                is_slot = not is_class and name not in scope
                self._add(self.watch.variable(holder if is_slot else scope, name, lead), lead)

    def _open(self, holder: Any, scope: Any, names: set[str], lead: Lead) -> Namespace:
        """From now on, follow those of the `names` in `holder` that are mentioned."""
        namespace = self._namespaces[id(holder)] = Namespace(holder, scope, names, lead)
        if is_users(holder) or not isinstance(holder, type | ModuleType):
            self.watch.names_in(scope, lead)
        return namespace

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

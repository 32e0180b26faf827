"""Notice that something has changed, and undo it if need be."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from tinygrad_mlp.compiler.program import fingerprint
from tinygrad_mlp.engine.objects import assign, refill
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.guard.purity import is_constant

ABSENT = object()
_LARGEST_COPY = 1 << 21  # bytes. A checksum is slower to compare, but takes no memory.
_LONGEST_SPELLED_OUT = 64  # entries of a container
_KNOWN_ATTRIBUTES = ("requires_grad", "cell_contents", "__code__", "__class__", "__defaults__")

Refer = Callable[[Any], str]  # gives an object a name in generated code


class Lead(NamedTuple):
    """How the guard came to something: through which name, on which of the user's lines."""

    name: str
    site: Site
    is_vouched: bool = False

    def inside(self, key: Any) -> "Lead":
        return self._replace(name=f"{self.name}[{key!r}]") if type(key) in (int, str) else self


class Change(NamedTuple):
    lead: Lead
    old: Any
    new: Any
    undo: Callable[[], object]
    variable: str | None = None  # None for a container or an array


@dataclass(slots=True)
class _Variable:
    """An entry of a dict, a member of a class, or an attribute that is stored as it is."""

    holder: Any
    name: str
    lead: Lead
    is_entry: bool  # of a dict, or of a class's
    value: Any = None

    def read(self) -> Any:
        if self.is_entry:
            scope = _scope(self.holder)
            return scope[self.name] if self.name in scope else ABSENT  # noqa: SIM401 (`get` may be data)
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            return object.__getattribute__(self.holder, self.name)
        return ABSENT

    def test(self, refer: Refer) -> str:
        if self.is_entry:
            name, scope = refer(self.name), refer(_scope(self.holder))
            if self.value is ABSENT:
                return f"{name} not in {scope}"
            return f"{scope}[{name}] is {refer(self.value)}"
        if self.name in _KNOWN_ATTRIBUTES:
            return f"{refer(self.holder)}.{self.name} is {refer(self.value)}"
        arguments = ", ".join(map(refer, (self.holder, self.name, ABSENT)))
        return f"getattr({arguments}) is {refer(self.value)}"

    def changes(self) -> Iterator[Change]:
        if _is_equal(self.value, new := self.read()):
            self.value = new
        else:
            undo = partial(_write, self.holder, self.name, self.value)
            yield Change(self.lead, self.value, new, undo, self.name)


@dataclass(slots=True)
class _Names:
    """The names in a `__dict__` or a class. A new one might hide an inherited one."""

    holder: Any
    lead: Lead
    names: list[str]

    def test(self, refer: Refer) -> str:
        return f"[*{refer(_scope(self.holder))}] == {refer(self.names)}"

    def changes(self) -> Iterator[Change]:
        scope = dict(_scope(self.holder))
        for name in (added := scope.keys() - self.names):
            undo = partial(_write, self.holder, name, ABSENT)
            yield Change(
                self.lead._replace(name=f"{self.lead.name}.{name}"), ABSENT, scope[name], undo, name
            )
        self.names = self.names if added else [*scope]


@dataclass(slots=True)
class _Container:
    container: Any
    lead: Lead
    contents: list[Any]  # a dict's keys, and then its values

    def test(self, refer: Refer) -> str:
        held, name = self.container, refer(self.container)
        keys = self.contents[: len(self.contents) // 2]
        if len(self.contents) <= _LONGEST_SPELLED_OUT and type(held) is list:
            entries = (f"{name}[{k}] is {refer(x)}" for k, x in enumerate(self.contents))
            return " and ".join([f"len({name}) == {len(self.contents)}", *entries])
        if type(held) is dict and all(type(key) is str for key in keys):
            values = f"all(map(is_, {name}.values(), {refer(self.contents[len(keys) :])}))"
            return f"[*{name}] == {refer(keys)} and {values}"
        return f"{refer(_is_identical)}({name}, {refer(self.contents)})"

    def changes(self) -> Iterator[Change]:
        old, new = self.contents, _contents(self.container)
        if len(new) == len(old) and all(map(_is_equal, old, new)):
            self.contents = new
            return
        half = len(old) // 2 if isinstance(self.container, dict) else 0
        saved = [*zip(old[:half], old[half:], strict=True)] if half else [*enumerate(old)]
        undo = partial(refill, self.container, saved)
        if len(new) == len(old):
            for (key, value), now in zip(saved, new[half:], strict=True):
                if not _is_equal(value, now):
                    yield Change(self.lead.inside(key), value, now, undo)
            if all(map(_is_equal, old[:half], new[:half])):
                return
        keys = {*old[:half]} ^ {*new[: len(new) // 2]} if isinstance(self.container, dict) else ()
        yield Change(self.lead.inside(next(iter(keys), None)), old, new, undo)


@dataclass(slots=True)
class _Array:
    """An ndarray or a pandas table."""

    table: Any
    lead: Lead
    layout: tuple[Any, ...]
    saved: bytearray | int  # its bytes, or their checksum

    def is_same(self) -> bool:
        layout, content = _layout_and_content(self.table)
        now = crc32(content) if type(self.saved) is int else content
        return layout == self.layout and self.saved == now

    def test(self, refer: Refer) -> str:
        return f"{refer(self.is_same)}()"

    def changes(self) -> Iterator[Change]:
        if not self.is_same():
            yield Change(self.lead, self.table, self.table, partial(self._overwrite, self.saved))

    def _overwrite(self, saved: bytearray | int) -> None:
        array = np.asarray(self.table)
        if isinstance(saved, bytearray) and len(saved) == array.nbytes:
            old = np.frombuffer(saved, array.dtype)
            old = old.reshape(array.shape, order="F" if array.flags.f_contiguous else "C")
            getattr(self.table, "iloc", self.table)[...] = old


class Watch:
    """Variables and containers are compared by identity, and arrays by their bytes."""

    def __init__(self) -> None:
        self.entries = self.bytes = self.bytes_to_checksum = 0
        self._watched: list[_Variable | _Names | _Container | _Array] = []
        self._is_same: Callable[[], bool] | None = None

    def variable(self, holder: Any, name: str, lead: Lead) -> Any:
        """Watch `holder[name]` in a dict, or else `holder.name`, and return it."""
        is_entry = isinstance(holder, dict | type) and name not in ("__class__", "__dict__")
        self._watched.append(variable := _Variable(holder, name, lead, is_entry))
        variable.value = variable.read()
        return variable.value

    def names_in(self, holder: dict[str, Any] | type, lead: Lead) -> None:
        self._watched.append(_Names(holder, lead, [*_scope(holder)]))

    def container(self, container: Any, lead: Lead) -> None:
        self._watched.append(_Container(container, lead, contents := _contents(container)))
        self.entries += len(contents)

    def array(self, table: Any, lead: Lead) -> Hashable:
        """Watch an array, and return what is equal only for an equal one."""
        layout, content = _layout_and_content(table)
        is_small = len(content) <= _LARGEST_COPY
        saved = bytearray(content) if is_small else crc32(content)
        self._watched.append(_Array(table, lead, layout, saved))
        self.bytes += len(content)
        self.bytes_to_checksum += 0 if is_small else len(content)
        return (layout, bytes(content)) if is_small and type(table) is np.ndarray else object()

    def has_changed(self) -> bool:
        """This comes before every compiled call, so it is one generated expression."""
        try:
            if (self._is_same or self._generated())():
                return False
        except (LookupError, AttributeError, ValueError, RuntimeError):  # something has gone
            pass
        return bool(self.changes())

    def changes(self) -> list[Change]:
        """All that differs. A number that has given way to an equal one does not."""
        self._is_same = None
        return [change for watched in self._watched for change in watched.changes()]

    def forget_changed(self) -> None:
        self._watched = [watched for watched in self._watched if not any(watched.changes())]
        self._is_same = None

    @property
    def arrays(self) -> list[Any]:
        return [watched.table for watched in self._watched if isinstance(watched, _Array)]

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """A block in which there is a copy of every array to go back to, however large."""
        large = [
            (w, w.saved) for w in self._watched if isinstance(w, _Array) and type(w.saved) is int
        ]
        try:
            for watched, _ in large:
                watched.saved = bytearray(_layout_and_content(watched.table)[1])
            yield
        finally:
            for watched, checksum in large:
                watched.saved = checksum

    def _generated(self) -> Callable[[], bool]:
        """Objects and names reach the code by number, so no text of the user's becomes code."""
        namespace: dict[str, Any] = {"is_": is_}

        def refer(thing: Any) -> str:
            namespace[name := f"v{len(namespace)}"] = thing
            return name

        tests = " and ".join([watched.test(refer) for watched in self._watched])
        self._is_same = is_same = eval(_compiled(f"lambda: {tests or True}"), namespace)
        return is_same  # type: ignore[no-any-return]


@lru_cache(64)
def _compiled(text: str) -> CodeType:
    return compile(text, "<guard>", "eval")


def _scope(holder: Any) -> Any:
    return vars(holder) if isinstance(holder, type) else holder


def _write(holder: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        with suppress(AttributeError, KeyError):
            (dict.pop if isinstance(holder, dict) else delattr)(holder, name)
    elif isinstance(holder, dict):
        holder[name] = value
    else:
        assign(holder, name, value)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict | MappingProxyType):
        return [*chain(container.keys(), container.values())]
    return [*container]


def _is_identical(container: Any, old: list[Any]) -> bool:
    return len(new := _contents(container)) == len(old) and all(map(is_, new, old))


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    return is_constant(old) and fingerprint(old) == fingerprint(new)


def _layout_and_content(table: Any) -> tuple[tuple[Any, ...], memoryview]:
    array = np.asarray(table)
    labels = [] if isinstance(table, np.ndarray) else [*map(id, getattr(table, "axes", ()))]
    content = np.ascontiguousarray(array.T if array.flags.f_contiguous else array)
    return (array.shape, array.dtype, array.strides, *labels), content.ravel().view(np.uint8).data

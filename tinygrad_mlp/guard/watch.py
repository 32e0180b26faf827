"""Notice that something has changed. This runs before every compiled call, so its loops are C's."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, repeat
from operator import is_
from types import MappingProxyType
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from tinygrad_mlp.compiler.program import fingerprint
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.objects import assign, refill
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.guard.purity import is_constant

ABSENT = object()
_LARGEST_COPY = 1 << 21  # bytes. A checksum is slower to compare, but takes no memory.


class Lead(NamedTuple):
    """How the guard came to something: through which name, on which of the user's lines."""

    name: str
    site: Site
    is_vouched: bool = False


class Change(NamedTuple):
    lead: Lead
    old: Any
    new: Any
    undo: Callable[[], object]


class _Variables:
    """Named places that are all read by `read(holder, name, ABSENT)`."""

    def __init__(self, read: Callable[..., Any], write: Callable[[Any, str, Any], object]) -> None:
        self.read, self.write = read, write
        self.holders: list[Any] = []
        self.names: list[str] = []

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, self.holders, self.names, repeat(ABSENT))


class Watch:
    """Variables and containers are compared by identity, and arrays by their bytes."""

    def __init__(self) -> None:
        self.size = 0  # in the entries of containers
        self.bytes = self.bytes_to_checksum = 0
        self._variables: list[tuple[_Variables, Any, str, Any, Lead]] = []
        self._containers: list[tuple[Any, list[Any], Lead]] = []
        self._scopes: list[tuple[Any, list[str], Lead]] = []
        self._arrays: list[tuple[Any, tuple[Any, ...], Any, Lead]] = []
        self._in_dicts = _Variables(dict.get, _set_entry)
        self._in_classes = _Variables(MappingProxyType.get, self._set_in_class)
        self._in_objects = _Variables(getattr, _set_attribute)
        self._class_of: dict[int, type] = {}
        self._live: list[Iterable[Any]] = []
        self._expected: list[Any] = []

    def variable(self, holder: Any, name: str, lead: Lead) -> Any:
        """Watch an entry of a dict, or an attribute that is stored as it is, and return it."""
        group = self._in_dicts if type(holder) is dict else self._in_objects
        if isinstance(holder, type):
            group, holder = self._in_classes, self._scope_of(holder)
        value = group.read(holder, name, ABSENT)
        self._variables.append((group, holder, name, value, lead))
        return value

    def names_in(self, holder: dict[str, Any] | type, lead: Lead) -> None:
        """Watch a `__dict__` or a class for a new attribute, which might hide an inherited one."""
        scope = self._scope_of(holder) if isinstance(holder, type) else holder
        self._scopes.append((scope, list(scope), lead))

    def _scope_of(self, cls: type) -> Any:
        self._class_of[id(scope := vars(cls))] = cls
        return scope

    def _set_in_class(self, scope: Any, name: str, value: Any) -> None:
        _set_attribute(self._class_of[id(scope)], name, value)

    def container(self, container: Any, lead: Lead) -> None:
        contents = [*chain(*_views(container))]
        self._containers.append((container, contents, lead))
        self.size += len(contents)

    def array(self, table: Any, lead: Lead) -> Hashable:
        """Watch an ndarray or a pandas table. Return what is equal only for an equal array."""
        layout, content = _layout_and_content(table)
        is_small = len(content) <= _LARGEST_COPY
        self._arrays.append(
            (table, layout, bytearray(content) if is_small else crc32(content), lead)
        )
        self.bytes += len(content)
        self.bytes_to_checksum += 0 if is_small else len(content)
        return (layout, bytes(content)) if is_small and type(table) is np.ndarray else object()

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """A block that cannot write to the arrays of which there is no copy to go back to."""
        with ExitStack() as stack:
            for table, _, saved, _ in self._arrays:
                if type(saved) is int and isinstance(table, np.ndarray) and table.flags.writeable:
                    stack.callback(table.setflags, write=True)
                    table.setflags(write=False)
            yield

    def begin(self) -> None:
        """Lay all that is watched end to end, to be compared in one pass."""
        groups: dict[_Variables, list[Any]] = {}
        for group, holder, name, value, _ in self._variables:
            if group not in groups:
                groups[group], group.holders, group.names = [], [], []
            group.holders.append(holder)
            group.names.append(name)
            groups[group].append(value)
        end = [ABSENT]  # after each container, so that a change of length shows
        self._live, self._expected = [*groups], [*chain(*groups.values())]
        for container, contents, _ in self._containers:
            self._live += [*_views(container), end]
            self._expected += contents + end
        for scope, names, _ in self._scopes:
            self._live += [scope, end]
            self._expected += names + end

    def has_changed(self) -> bool:
        try:
            is_same = all(map(is_, chain.from_iterable(self._live), self._expected))
        except (ValueError, RuntimeError):  # a closure's variable is gone, or a thread is busy
            return True
        if is_same:
            return bool(self._arrays) and any(True for _ in self._changed_arrays())
        return bool(self.changes())

    def changes(self, forget_vouched: bool = False) -> list[Change]:
        """All that differs. A number that has given way to an equal one does not."""
        found = [*self._changed_variables(), *self._changed_containers(), *self._changed_arrays()]
        if forget_vouched:
            leads = {change.lead for change in found if change.lead.is_vouched}
            for watched in (self._variables, self._containers, self._scopes, self._arrays):
                watched[:] = [entry for entry in watched if entry[-1] not in leads]  # type: ignore
            found = [change for change in found if not change.lead.is_vouched]
        self.begin()
        return found

    def _changed_variables(self) -> Iterator[Change]:
        for k, (group, holder, name, old, lead) in enumerate(self._variables):
            if _is_equal(old, new := group.read(holder, name, ABSENT)):
                self._variables[k] = group, holder, name, new, lead
            else:
                yield Change(lead, old, new, partial(group.write, holder, name, old))
        for scope, names, lead in self._scopes:
            for name in scope.keys() - names:
                write = _set_entry if isinstance(scope, dict) else self._set_in_class
                undo = partial(write, scope, name, ABSENT)
                yield Change(lead._replace(name=name), ABSENT, scope[name], undo)

    def _changed_containers(self) -> Iterator[Change]:
        for container, old, lead in self._containers:
            new = [*chain(*_views(container))]
            if len(new) == len(old) and all(map(_is_equal, old, new)):
                old[:] = new
                continue
            pair = next(((a, b) for a, b in zip(old, new, strict=False) if a is not b), (old, new))
            half = len(old) // 2
            is_dict = isinstance(container, dict | MappingProxyType)
            entries = zip(old[:half], old[half:], strict=True) if is_dict else enumerate(old)
            yield Change(lead, pair[0], pair[1], partial(refill, container, [*entries]))

    def _changed_arrays(self) -> Iterator[Change]:
        for array, layout, saved, lead in self._arrays:
            now, content = _layout_and_content(array)
            if now != layout or saved != (crc32(content) if type(saved) is int else content):
                yield Change(lead, array, array, partial(_overwrite, array, saved))


def _views(container: Any) -> list[Iterable[Any]]:
    """What a container holds, as it will be at any later time. No subclass's code runs."""
    if isinstance(container, dict):
        return [dict.keys(container), dict.values(container)]
    if isinstance(container, MappingProxyType):
        return [container.keys(), container.values()]
    assert isinstance(container, list | set | deque)
    return [container]


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    is_comparable = is_constant(old) and type(old) is type(new)
    return old is new or (is_comparable and fingerprint(old) == fingerprint(new))


def _layout_and_content(table: Any) -> tuple[tuple[Any, ...], memoryview]:
    array: Array = np.asarray(table)
    labels = [] if isinstance(table, np.ndarray) else [*map(id, getattr(table, "axes", ()))]
    content = np.ascontiguousarray(array.T if array.flags.f_contiguous else array)
    return (array.shape, array.dtype, array.strides, *labels), content.ravel().view(np.uint8).data


def _overwrite(array: Any, saved: Any) -> None:
    if type(saved) is int or not isinstance(array, np.ndarray):
        return
    in_order = array.T if array.flags.f_contiguous else array
    in_order[...] = np.frombuffer(saved, array.dtype).reshape(in_order.shape)


def _set_entry(scope: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        scope.pop(name, None)
    else:
        scope[name] = value


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        with suppress(AttributeError):
            delattr(holder, name)
    else:
        assign(holder, name, value)

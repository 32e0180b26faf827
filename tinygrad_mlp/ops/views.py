"""Which Tensors NumPy would keep in one piece of memory, so that an assignment reaches them all.

A Tensor, like a tracer, is a handle on values that never change. An assignment is noted in a Draft
and makes each handle on that memory *stale*; a stale handle takes its new values when it is next
used. Until something is assigned, all that is paid is a note for each view.

Whether a reshape is a view depends on how NumPy would have laid the array out, which we cannot
know. So it starts a *branch*, and elements that another branch has since written cannot be read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor, serials, wrap
from tinygrad_mlp.engine.dispatch import Array, NotRecordableError, NumpyLike, Value
from tinygrad_mlp.engine.mode import recording, setting
from tinygrad_mlp.engine.ownership import is_scalar
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.ops.define import BuiltInOp
from tinygrad_mlp.ops.drafts import Draft

set_class = vars(object)["__class__"].__set__  # a tracer has a `__class__` of its own
_fresh_classes: dict[type, type] = {}  # by the class that a handle has while it is stale


class Memory:
    """What an array and its views have in common. It is the `place` of that array, the root."""

    branch = 0
    draft: Draft | None = None
    site: Site | None = None  # of the latest assignment

    def __init__(self, root: Value) -> None:
        self.shape, self.dtype = root.shape, root.dtype
        self.views: dict[int, ref[Any]] = {}  # those not stale, by id, so new ones replace the dead

    @cached_property
    def positions(self) -> Array:
        return np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape)

    @cached_property
    def last_writes(self) -> tuple[Array, Array]:
        """For each position, when it was written, and by which branch."""
        return np.zeros(self.positions.size, int), np.zeros(self.positions.size, int)

    @cached_property
    def loans(self) -> WeakValueDictionary[int, Array]:
        """The plain ndarrays on this memory that are still in use, by id."""
        return WeakValueDictionary()


@dataclass(slots=True, eq=False)
class View:
    """The `place` of a view."""

    root: Value
    parent: View | Memory
    recipe: Callable[[Value], Value]  # makes this view of any array like its parent
    branch: int  # the serial number at which it began
    is_recorded: bool
    known: Value = None

    @property
    def positions(self) -> Value:
        """Where its elements are in the root. They are traced if an index was."""
        unknown, place = [], self
        while isinstance(place, View) and place.known is None:
            unknown.append(place)
            place = place.parent  # type: ignore[assignment]
        for view in reversed(unknown):
            view.known = view.recipe(view.parent.positions)
        return self.known


def place_of(x: Value) -> View | Memory:
    if (place := getattr(x, "place", None)) is None:
        place = x.place = Memory(x)
    return place


def root_of(x: Value) -> Value:
    return getattr(getattr(x, "place", None), "root", x)


def as_view(out: Value, x: Value, recipe: Callable[[Value], Value], is_sure: bool = True) -> Value:
    """Note that NumPy's `out` is a view of `x`, or may be."""
    if isinstance(x, NumpyLike) and isinstance(out, NumpyLike) and not is_scalar(x):
        parent, is_recorded = place_of(x), recording.get()
        root: Value = x
        branch = parent.branch if is_sure else next(serials)
        if isinstance(parent, View):
            root, is_recorded = parent.root, is_recorded and parent.is_recorded
        out.place = View(root, parent, recipe, branch, is_recorded)  # type: ignore[attr-defined]
        root.place.views[id(out)] = ref(out)
    return out


def scalar_if_0d(out: Value) -> Value:
    """For a result that NumPy gives as a scalar. Left a 0-d view, `+=` would change it in place."""
    return out if out.shape else out.copy()


class ViewOp(BuiltInOp):
    """An op for which NumPy gives a view."""

    is_sure = True

    def __call__(self, x: Value, **settings: Any) -> Any:
        out = super().__call__(x, **settings)
        return as_view(out, x, lambda array: self.forward(array, **settings), self.is_sure)


class MaybeViewOp(ViewOp):
    is_sure = False


def is_traced(x: Value) -> bool:
    return isinstance(value_of(x), NumpyLike)


def is_stale(x: Value) -> bool:
    return type(x) in _fresh_classes


def note_write(x: Value, positions: Value) -> None:
    """`x` writes at these positions, or with None anywhere. That makes all views stale."""
    memory = root_of(x).place
    when, by = memory.last_writes
    where = ... if positions is None else positions
    when[where], by[where], memory.site = next(serials), x.place.branch, Site.here()
    while memory.views:
        if (view := memory.views.popitem()[1]()) is not None:
            make_stale(view)


def make_stale(x: Value) -> None:
    if not is_stale(x):
        set_class(x, _stale_class(type(x)))  # type: ignore[arg-type]


def picked(x: Value, recipe: Callable[[Value], Value], is_view: bool) -> Value:
    """`recipe(x)` for a stale `x`, at a cost that does not grow with the rest of it."""
    if not is_view:
        return _read(x, recipe(x.place.positions))
    view = as_view(object.__new__(type(x)), x, recipe)
    view.place.known = recipe(x.place.positions)  # a bad index fails here, and not later
    return view


def _read(x: Value, positions: Value) -> Value:
    root, branch = root_of(x), x.place.branch
    memory = root.place
    when, by = memory.last_writes
    where = ... if is_traced(positions) else positions
    if ((when[where] > branch) & (by[where] != branch)).any():
        raise NotRecordableError(
            "This array is related by a reshape to one that has been assigned to (last at "
            f"{memory.site}), and NumPy may or may not have changed both. Use the one that was "
            "assigned to, or call .copy() after the reshape."
        )
    with setting(recording, True):
        if is_traced(positions) or not (root.shape or memory.draft):
            values = root.reshape(-1)[positions]
        elif memory.draft:
            values = memory.draft.read(np.asarray(positions))
        else:
            values = root[np.unravel_index(positions, root.shape)]
    if not isinstance(values, Tensor):
        return values.unshared()
    keeps_graph = getattr(x.place, "is_recorded", True)
    return wrap(values.value, values.origin if keeps_graph else None)


def refreshed(x: Value) -> Value:
    """`x`, with all that has been assigned since it was last used."""
    values = _read(x, x.place.positions)
    set_class(x, _fresh_classes[type(x)])
    if isinstance(x.place, View):
        x.place.root.place.views[id(x)] = ref(x)
        for name in x.contents:
            setattr(x, name, getattr(values, name))
    else:
        x.place.draft = None
        x.become(values)
    return x


@cache
def _stale_class(cls: Any) -> type:
    """A subclass, so that Tensors that are never assigned to need not ask if they are stale."""

    def on_demand(name: str) -> property:
        return property(
            lambda x: getattr(refreshed(x), name), lambda x, new: setattr(refreshed(x), name, new)
        )

    members = {
        **{name: on_demand(name) for name in cls.contents},
        "shape": property(lambda x: x.place.positions.shape),
        "dtype": property(lambda x: root_of(x).place.dtype),
        "__reduce__": lambda x: refreshed(x).__reduce__(),
    }
    stale = type(cls.__name__, (cls,), {"__slots__": (), **members})
    _fresh_classes[stale] = cls
    return stale

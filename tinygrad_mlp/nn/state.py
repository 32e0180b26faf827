"""A Module's state, and keeping it whole under assignment.

State is declared: it is the Tensors made with `tg.Tensor` or `tg.Buffer`. The result of an op is
not state, so putting one in a declared Tensor's place must not make that place vanish:

    in place of a     the result
    Buffer            gives its values to the Buffer
    constant          stays as it is, graph and all, and is saved in the constant's stead
    weight            is refused, since no optimizer would update it

`__setattr__` sees to attributes. A list or a dict cannot, so the Module notes what those hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import wraps
from types import MemberDescriptorType
from typing import Any, TypeAlias, TypeGuard
from zlib import crc32

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import transform
from tinygrad_mlp.engine.objects import Attribute, Path, spelled
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.nn.buffer import Buffer
from tinygrad_mlp.nn.config import LAYERS
from tinygrad_mlp.nn.search import Found, Searchable, dotted, search

Place: TypeAlias = tuple[Any, ...]  # the keys that lead from a Module to a Tensor

_ARRAYS = (np.ndarray, np.generic, float, int)
_HOW_TO_TIE = (
    "To tie weights, compute in forward, as in `h @ self.encoder.weight.T` or "
    "`tg.Sequential(encoder, lambda h: h @ encoder.weight.T)`."
)


@dataclass(frozen=True, eq=False)
class Notes:
    """What a Module remembers about places that can change without its knowing."""

    declared: dict[Place, Tensor] = field(default_factory=dict)
    computed_in_init: dict[Place, Tensor] = field(default_factory=dict)
    arrays_as_built: dict[str, int] = field(default_factory=dict)  # checksums, by attribute
    is_listed: bool = False  # whether anyone has asked for the weights, as an optimizer does


class Stateful(Searchable):
    """The part of a Module that keeps its state whole."""

    state_notes: Notes | None = None  # most Modules need none

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The built-in layers keep their Tensors in attributes, and compute none while being built.
        if "__init__" in vars(cls) and not cls.__module__.startswith(f"{__package__}."):
            cls.__init__ = _then_take_notes(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, new: Any) -> None:
        old: Any = vars(self).get(name)
        if old is None and isinstance(getattr(type(self), name, None), MemberDescriptorType):
            old = getattr(self, name, None)  # a slot
        if isinstance(old, Buffer) and _is_update(old, new):
            if new is not old:
                old.hold(old.conforming(new, f"new values for {name!r}"))
            return
        if _is_declared(new) and not new.requires_grad and new is not old:
            new = _lent(self, new)
        elif _is_constant_like(old, new) and (old.is_declared or (name,) in _notes(self).declared):
            new = Tensor(new, dtype=np.result_type(old.dtype, new))
        super().__setattr__(name, new)
        if _is_declared(old) and _is_result(new) and not _holds(self, old):
            place = (Attribute(name),)
            # One without a graph has until the next call to be declared, by requires_grad = True.
            if not new.is_leaf and _is_weight(self, place, old):
                super().__setattr__(name, old)
                raise _displaced(self, place, old)
            _note(self, declared={**_notes(self).declared, place: old})

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if notes := self.state_notes:
            _note(self, declared={p: t for p, t in notes.declared.items() if p[0] != name})


def named_state(root: Stateful) -> tuple[dict[str, Tensor], list[str]]:
    """The Tensors that `root` saves, by name; and the constants that arrays have displaced."""
    found = search(root)
    stand_ins: dict[int, list[str]] = defaultdict(list)
    lost = []
    for path, module in found:
        if isinstance(module, Stateful) and (notes := module.state_notes):
            for place, constant, now in _replaced_constants(module, notes):
                name = ".".join([*([dotted(path)] if path.depth else []), *map(str, place)])
                if isinstance(now, Tensor):
                    stand_ins[id(now)].append(name)
                elif _is_constant_like(constant, now):
                    lost.append(name)
            if notes.computed_in_init and not notes.is_listed:
                _note(module, is_listed=True)
    _note_declared(found)

    pairs = [
        (name, part)
        for path, part in found
        for name in ([dotted(path)] if _is_declared(part) else stand_ins.get(id(part), ()))
    ]
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError("Two weights have the same dotted name. Rename the keys that hold them.")
    return named, lost


def changed_arrays(module: Stateful) -> dict[str, Array]:
    """The ndarray attributes that a constructor would not give back, such as a running mean."""
    changed = {}
    for name, checksum in _notes(module).arrays_as_built.items():
        now = vars(module).get(name)
        now = now.numpy() if isinstance(now, Tensor) and not now.is_declared else now
        if _is_numeric_array(now) and _checksum(now) != checksum:
            changed[name] = now
    return changed


def _is_numeric_array(thing: Any) -> TypeGuard[Array]:
    return type(thing) is np.ndarray and thing.dtype.kind in "biuf"


def _checksum(array: Array) -> int:
    return crc32(array.tobytes(), crc32(f"{array.shape} {array.dtype}".encode()))


def check_call(module: Stateful, notes: Notes, outputs: Any) -> None:
    """Raise if this call lost a weight or a Buffer, or used a weight that can never move."""
    for place, tensor in notes.declared.items():
        if _at(module, place) is not tensor:
            _require_kept(module, place, tensor, may_be_redeclared=not isinstance(tensor, Buffer))
    # A Module that is built inside a loss, around computed weights, is never asked for them.
    for place, tensor in notes.computed_in_init.items() if notes.is_listed else ():
        if tensor.requires_grad and _at(module, place) is tensor:
            results = [out.origin for out in leaves(outputs) if isinstance(out, Tensor)]
            if tensor.origin in ancestors(results):
                raise ValueError(
                    f"{_spelled(module, place)} was computed from another Tensor "
                    f"({tensor.origin.site}), so it cannot be trained and keeps its first values. "
                    "Do that arithmetic on the array, and then make a Tensor of the result with "
                    f"requires_grad=True. {_HOW_TO_TIE}"
                )


def _lent(module: Stateful, tensor: Tensor) -> Tensor:
    """What `self.b = self.a` puts in b. A Buffer or a constant stays a's, whatever b does next."""
    owner = next((name for name, held in vars(module).items() if held is tensor), None)
    if owner is None:
        return tensor
    if isinstance(tensor, Buffer):
        return tensor.detach()
    _note(module, declared={**_notes(module).declared, (Attribute(owner),): tensor})
    return tensor


def _then_take_notes(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def init_then_take_notes(self: Stateful, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        found = search(self, into_modules=False)
        _note_declared(found)
        with_graph = [(path, t) for path, t in found if _is_result(t) and not t.is_leaf]
        if with_graph:
            _note(self, computed_in_init={_owner(path)[1]: t for path, t in with_graph})
        if arrays := {name: x for name, x in vars(self).items() if _is_numeric_array(x)}:
            _note(self, arrays_as_built={name: _checksum(x) for name, x in arrays.items()})

    return init_then_take_notes


def _note_declared(found: Found) -> None:
    news: dict[int, tuple[Stateful, dict[Place, Tensor]]] = {}
    for path, part in found:
        if not isinstance(path.holder, Stateful) and _is_declared(part):
            module, place = _owner(path)
            if _notes(module).declared.get(place) is not part and _at(module, place) is part:
                news.setdefault(id(module), (module, {}))[1][place] = part
    for module, places in news.values():
        _note(module, declared=_notes(module).declared | places)


def _replaced_constants(module: Stateful, notes: Notes) -> Iterator[tuple[Place, Tensor, Any]]:
    """Each noted constant that has given way to something undeclared, and that thing."""
    for place, tensor in notes.declared.items():
        if not _is_declared(now := _at(module, place)):
            _require_kept(module, place, tensor, may_be_redeclared=True)
            is_lent = len(place) > 1 and _holds(module, tensor)  # as in `self.hs = [self.h0]`
            if not (tensor.requires_grad or is_lent):
                yield place, tensor, now


def _require_kept(module: Stateful, place: Place, old: Tensor, may_be_redeclared: bool) -> None:
    now = _at(module, place)
    if isinstance(old, Buffer):
        is_lost = _is_update(old, now) and not (may_be_redeclared and _is_declared(now))
    else:
        is_lost = _is_result(now) and _is_weight(module, place, old)
    if is_lost and not _holds(module, old):
        raise _displaced(module, place, old)


def _displaced(module: Stateful, place: Place, old: Tensor) -> ValueError:
    name = _spelled(module, place)
    if isinstance(old, Buffer):
        return ValueError(
            f"The Buffer at {name} was replaced, so it would not be saved or rolled back. Only a "
            "Module's own attribute can turn `=` into an update: here, write `.data = ...` or `+=`."
        )
    return ValueError(
        f"{name} is a weight, and a Tensor that was computed from others cannot take its place: it "
        f"would never be trained or saved. {_HOW_TO_TIE} To set a weight's values, assign to its "
        ".data; to give it up, `del` the attribute first."
    )


def _is_declared(thing: Any) -> bool:
    return isinstance(thing, Tensor) and thing.is_declared


def _is_result(thing: Any) -> bool:
    return isinstance(thing, Tensor) and not thing.is_declared


def _is_weight(module: Any, place: Place, tensor: Tensor) -> bool:
    """Whether `place` is closed to results. Inside a transform, the argument may borrow it."""
    is_built_in = type(module) in LAYERS.values()  # only there can a frozen weight be told apart
    is_weight = tensor.requires_grad or (is_built_in and place[0] in module.config())
    return is_weight and not transform.get()


def _is_constant_like(old: Any, new: Any) -> bool:
    """Whether `new` is plain numbers that could be the next values of the constant `old`."""
    is_constant = isinstance(old, Tensor) and not (old.is_declared and old.requires_grad)
    return is_constant and isinstance(new, _ARRAYS) and np.shape(new) == old.shape


def _is_update(buffer: Buffer, new: Any) -> bool:
    """None, a weight, or a Buffer of another shape or dtype declares something else instead."""
    if isinstance(new, Buffer):
        return (new.shape, new.dtype) == (buffer.shape, buffer.dtype)
    return new is not None and not (_is_declared(new) and new.requires_grad)


def _holds(module: Stateful, tensor: Any) -> bool:
    return any(part is tensor for _, part in search(module))


def _owner(path: Path) -> tuple[Stateful, Place]:
    """The innermost Module on `path`, and the way on from there."""
    steps = path.steps()
    start = max(k for k, step in enumerate(steps) if isinstance(step.holder, Stateful))
    return steps[start].holder, tuple(step.key for step in steps[start:])


def _at(thing: Any, place: Place) -> Any:
    try:
        for key in place:
            if type(key) is Attribute:
                thing = getattr(thing, key)
            else:
                thing = thing.get(key) if isinstance(thing, dict) else thing[key]
    except (AttributeError, LookupError, TypeError):  # there is no such place any more
        return None
    return thing


def _spelled(module: Stateful, place: Place) -> str:
    return type(module).__name__ + spelled(place)


def _notes(module: Stateful) -> Notes:
    return module.state_notes or Notes()


def _note(module: Stateful, **changes: Any) -> None:
    """New Notes each time, since a shallow copy of the Module shares the old ones."""
    vars(module)["state_notes"] = replace(_notes(module), **changes)

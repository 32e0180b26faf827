"""Put tracers in the user's Tensors, without any other thread seeing them.

For as long as a trace takes, each Tensor belongs to a subclass whose insides are those of a shadow
in the tracing thread, and its own in all others. So there is nothing to put back afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import RLock
from typing import Any

from tinygrad_mlp.engine.core import Leaf, Tensor, wrap
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.engine.mode import setting

_shadows: ContextVar[dict[int, Tensor]] = ContextVar("shadows")
_in_progress: dict[int, dict[int, Tensor]] = {}  # the shadows of each thread that is tracing
_changing_classes = RLock()
_UNTOUCHED = object()


class ShadowLeaf(Leaf):
    """Notes whether the traced code reads the gradient that a weight came with, or sets one."""

    def __init__(self, real: Leaf, traced: Callable[[Value], Value]) -> None:
        super().__init__(real.serial, real.requires_grad, real.name, real.declared)
        self.real, self._traced, self._grad = real, traced, _UNTOUCHED
        self.had_grad: bool | None = None  # None if it was not asked
        self.incoming: Value = None

    @property
    def is_touched(self) -> bool:
        return self._grad is not _UNTOUCHED

    @property
    def grad(self) -> Value:
        if not self.is_touched:
            self.had_grad = self.real.grad is not None
            self.incoming = self._traced(self.real.grad) if self.had_grad else None
            self._grad = self.incoming.unshared() if self.had_grad else None
        return self._grad

    @grad.setter
    def grad(self, grad: Value) -> None:
        self._grad = grad


@contextmanager
def shadowed(tensors: Sequence[Tensor], traced: Callable[[Value], Value]) -> Iterator[list[Tensor]]:
    """The shadows of `tensors`. `traced` makes an array an input of the program."""
    shadows = [
        wrap(traced(t.value), ShadowLeaf(t.origin, traced) if t.is_leaf else t.origin)
        for t in tensors
    ]
    by_id = dict(zip(map(id, tensors), shadows, strict=True))
    try:
        with _changing_classes:
            _in_progress[id(by_id)] = by_id
            for tensor in tensors:
                tensor.__class__ = _with_shadow(_own_class(tensor))
        with setting(_shadows, by_id):
            yield shadows
    finally:
        with _changing_classes:
            _in_progress.pop(id(by_id), None)
            for tensor in tensors:
                if not any(id(tensor) in others for others in _in_progress.values()):
                    tensor.__class__ = _own_class(tensor)


def _own_class(tensor: Tensor) -> Any:
    return vars(type(tensor)).get("own_class", type(tensor))


@cache
def _with_shadow(cls: type[Tensor]) -> Any:
    insides = {name: _redirected(getattr(Tensor, name)) for name in ("value", "writer", "origin")}
    members = {"__slots__": (), "__module__": cls.__module__, "own_class": cls, **insides}
    return type(cls.__name__, (cls,), members)


def _redirected(slot: Any) -> property:
    def meant(tensor: Tensor) -> Tensor:
        return _shadows.get({}).get(id(tensor), tensor)

    return property(lambda t: slot.__get__(meant(t)), lambda t, new: slot.__set__(meant(t), new))

"""`np.zeros_like(tensor)` and its relatives, which serve two kinds of program.

One fills the result with Tensors, so it must be a Tensor. The other keeps a velocity in it, and
needs an ndarray. So it is a Blank: an array in all that it does, until a gradient enters it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor, wrap
from tinygrad_mlp.engine.dispatch import (
    Array,
    NotRecordableError,
    NumpyLike,
    Value,
    as_value,
    implements,
)
from tinygrad_mlp.engine.mode import recording
from tinygrad_mlp.engine.ownership import USER
from tinygrad_mlp.engine.trees import leaves, map_leaves
from tinygrad_mlp.ops import views
from tinygrad_mlp.ops.masks import Selection

_TO_BE_FILLED = ("zeros_like", "ones_like", "empty_like", "full_like", "copy")


class Blank(NDArrayOperatorsMixin, Tensor):
    """Hands all that it is asked to its array. Its views are Blanks on the same memory."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        target, *_ = kwargs.get("out", [None])
        if isinstance(target, Blank) and any(map(_needs_tensor, args)):  # as in `blank += tensor`
            target[...] = getattr(ufunc, method)(*map(_plain, args))
            return target
        unwrap = _plain if target is None else value_of
        return self._handed_on(getattr(ufunc, method), *map(unwrap, args), **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._handed_on(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array: Array = np.array(self.value, dtype, copy=copy)
        if array is self.value:
            # Views of this one keep it alive, where those of a plain view would skip to the owner.
            array = np.lib.stride_tricks.as_strided(array)
            _memory_of(self).loans[id(array)] = array
        return array

    @property
    def flat(self) -> Any:
        return np.asarray(self).flat

    def __getitem__(self, key: Any) -> Any:
        if any(map(_needs_tensor, leaves(key))):
            self._become_tensor()
            return self[key]
        return self._handed_on(self.value.__getitem__, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if any(map(_needs_tensor, leaves((key, value)))):
            self._become_tensor()
            self[key] = value
        else:
            self._handed_on(self.value.__setitem__, key, value)

    def __reduce__(self) -> Any:
        return self.value.__reduce__()

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy()

    def __repr__(self) -> str:
        return repr(self.value)

    def __str__(self) -> str:
        return str(self.value)

    __hash__ = Tensor.__hash__

    def _handed_on(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(_plain, (args, kwargs))
        result = function(*args, **kwargs)
        if getattr(function, "__name__", None) in _TO_BE_FILLED and result.dtype.kind in "fbiu":
            return _blank(np.array(result, order="C"))
        return map_leaves(self._kept_track_of, result)

    def _kept_track_of(self, result: Any) -> Any:
        root = views.root_of(self)
        whole: Array = root.value
        if result is self.value:
            return self
        is_view = isinstance(result, np.ndarray) and id(result.base) == id(whole)
        if not is_view or result.dtype != whole.dtype:
            return result

        def same_view(positions: Array) -> Array:
            start = (result.ctypes.data - whole.ctypes.data) // whole.itemsize
            steps = [stride // whole.itemsize * positions.itemsize for stride in result.strides]
            first = positions.ravel()[start:]
            return np.lib.stride_tricks.as_strided(
                first, result.shape, steps, writeable=result.flags.writeable
            )

        return views.as_view(_blank(result), root, same_view)

    def _become_tensor(self) -> None:
        memory = _memory_of(self)
        if memory.loans:
            raise NotRecordableError(
                "np.asarray has made an ndarray of this array, and an ndarray cannot follow it "
                "once it holds Tensors. Leave out np.asarray, or take a copy with np.array."
            )
        for blank in [views.root_of(self), *(view() for view in memory.views.values())]:
            if blank is not None:
                blank.hold(blank.value.copy())
                views.set_class(blank, Tensor)


def _handed_to_array(name: str) -> property:
    def attribute(self: Blank) -> Any:
        found = getattr(self.value, name)
        if callable(found):
            return lambda *args, **kwargs: self._handed_on(found, *args, **kwargs)
        return self._kept_track_of(found)

    return property(attribute)


for _name in {*dir(np.ndarray)} - {"data", "shape", "dtype", "base", "flat"}:
    if not _name.startswith("_"):
        setattr(Blank, _name, _handed_to_array(_name))


def _memory_of(blank: Blank) -> Any:
    return views.place_of(views.root_of(blank))


def _plain(thing: Any) -> Any:
    return thing.value if isinstance(thing, Blank) else thing


def _needs_tensor(thing: Any) -> bool:
    if isinstance(thing, Tensor):
        return views.is_traced(thing) or (thing.requires_grad and recording.get())
    return isinstance(thing, NumpyLike | Selection)


def _blank(array: Array) -> Value:
    blank = wrap(array)
    blank.hold(array, USER)
    views.set_class(blank, Blank)
    return blank


def _like(a: Value, array: Array) -> Value:
    if array.dtype.kind not in "fbiu":
        return array
    like = _blank(array) if isinstance(a, Tensor) else a.constant(array)
    if not array.shape:
        views.place_of(like)  # which tells it from a scalar
    return like


def _filled_with(number: int) -> Callable[..., Value]:
    def filled(
        a: Value, dtype: Any = None, order: Any = "K", subok: Any = True, shape: Any = None
    ) -> Value:
        shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
        return _like(a, np.full(shape, number, dtype))

    return filled


implements(np.zeros_like, np.empty_like)(_filled_with(0))
implements(np.ones_like)(_filled_with(1))


@implements(np.full_like)
def _full_like(a: Value, fill_value: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = as_value(fill_value).astype(a.dtype if dtype is None else dtype)
    full = np.broadcast_to(fill, a.shape if shape is None else shape).copy()
    return full if isinstance(full, NumpyLike) else _like(a, full)

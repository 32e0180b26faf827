"""Who may write to an array. Usually nobody, and then Tensors and graphs share it without a copy.

The user may write to their own arrays and to a Tensor's `.data`, and compiled code to the weights
that it is training. A graph takes snapshots of those, so `backward` sees the forward pass's values.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, Detached, NumpyLike, Value

# A writer is a lock. Whoever holds it finds the array whole, and not halfway through an update.
Writer: TypeAlias = AbstractContextManager[Any]
USER: Writer = nullcontext()
_CHANGEABLE = (np.ndarray, NumpyLike)
_CHEAPER_TO_COPY = 4096  # bytes

# The last copy of each array, for as long as some graph holds that copy.
_latest: WeakValueDictionary[object, Array] = WeakValueDictionary()


class Holder(NumpyLike):
    """The part of a Tensor that holds its array."""

    __slots__ = ("__weakref__", "place", "value", "writer")
    value: Value
    writer: Writer | None
    place: Any  # among the arrays that NumPy would keep in one memory; unset until it has any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype  # type: ignore[no-any-return]

    def hold(self, value: Value, writer: Writer | None = None) -> None:
        """Hold `value` from now on. The old array is left as it is, for graphs that share it."""
        self.value, self.writer = value, writer

    def _hand_to_user(self) -> Value:
        """The array, after swapping it for a copy that the user may write to."""
        while self.writer is not USER:
            seen = self.value
            with self.writer or USER:
                copy = private_copy(seen)
                if self.value is seen:  # or another thread has trained on, and must not lose that
                    self.value, self.writer = copy, USER
                    return copy
        return self.value


def is_scalar(x: Value) -> bool:
    """Whether `x` stands for a NumPy scalar, which never changes. Only arrays have a place."""
    return not x.shape and not hasattr(x, "place")


def private_copy(value: Value) -> Value:
    """An ndarray that shares no memory."""
    if type(value) is np.ndarray:
        return value.copy()
    return value.unshared() if isinstance(value, NumpyLike) else np.array(value)


def protect(
    out: Value, values: list[Value], args: Sequence[Any], keeps_values: bool, skips_first: bool
) -> Value:
    """`out`, safe from writes to an op's `args`. If a Node `keeps_values`, they are made so too."""
    is_view = getattr(out, "base", None) is not None
    for position, arg in enumerate(args):
        value = values[position]
        if isinstance(value, _CHANGEABLE) and not (isinstance(arg, Holder) and arg.writer is None):
            if keeps_values and type(value) is Detached:
                value.refuse()
            if is_view or out is value:
                out, is_view = snapshot(out), False
            if keeps_values and (position or not skips_first):
                values[position] = snapshot(value)
    return out


def snapshot(array: Value) -> Value:
    """A copy that nobody will write to. An array that has not changed is copied only once."""
    if not isinstance(array, np.ndarray):
        return array.unshared() if isinstance(array, NumpyLike) and array.shape else array
    if array.nbytes <= _CHEAPER_TO_COPY or array.dtype.hasobject:
        return array.copy("K")
    # `w.T` is a new object each time, so an array is known by its owner and its first numbers.
    key = id(array if array.base is None else array.base), array.shape, array.flat[:8].tobytes()
    copy = _latest.get(key)
    if copy is None or not _same_bits(copy, array):
        copy = _latest[key] = array.copy("K")
    return copy


def _same_bits(a: Array, b: Array) -> bool:
    # Compared as numbers, NaN would differ from itself, and -0.0 would pass for 0.0.
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))

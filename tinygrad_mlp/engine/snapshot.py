"""Copies that keep the forward pass's values safe from whatever the user writes later."""

from weakref import WeakValueDictionary

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, Value

_CHEAPER_TO_COPY = 4096  # bytes

# The last copy of each array, for as long as some graph holds that copy.
_latest: WeakValueDictionary[object, Array] = WeakValueDictionary()


def snapshot(array: Value) -> Value:
    """A copy that nobody will write to. An array that has not changed is copied only once."""
    if not isinstance(array, np.ndarray):
        return array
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

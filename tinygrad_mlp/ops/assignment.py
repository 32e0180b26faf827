"""`x[key] = value`, for Tensors and tracers. Nothing is overwritten: `x` gets new values.

So whatever used `x` before keeps its values and gradients. drafts.py keeps a loop of assignments
cheap, and views.py passes them on to the arrays that NumPy would change too.
"""

import operator
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor, wrap
from tinygrad_mlp.engine.dispatch import NotRecordableError, NumpyLike, Value, implements, unmasked
from tinygrad_mlp.engine.mode import recording, setting
from tinygrad_mlp.ops import views
from tinygrad_mlp.ops.drafts import Draft
from tinygrad_mlp.ops.indexing import Key, Picked, Slot, parsed, positions_at
from tinygrad_mlp.ops.masks import Selection, lined_up


@implements(operator.setitem)
def _setitem(x: Value, key: Any, value: Any) -> None:
    root = views.root_of(x)
    if _is_weight(root) and recording.get():
        raise NotRecordableError(
            "A leaf Tensor that needs a gradient cannot be assigned to while ops are recorded, "
            "nor can a view of it. Assign to a .copy(), or to its .data to edit a weight."
        )
    key, arrays = parsed(key)
    if not isinstance(value, Selection):
        value = _own_copy(value, x)
    with setting(recording, True):  # the other elements keep their graph, also under `no_grad`
        if len(arrays) == 1 and arrays[0].dtype == bool:
            key, arrays, value = _without_mask(x, key, arrays[0], value)
        if isinstance(value, Selection):
            value.refuse()
        _write(x, key, arrays, value)


def _is_weight(x: Value) -> bool:
    return isinstance(x, Tensor) and not views.is_stale(x) and x.is_declared and x.requires_grad


def _own_copy(value: Any, x: Value) -> Value:
    """`value` in the dtype of `x`, and a Tensor just if that is one."""
    if not isinstance(value, NumpyLike):
        value = np.array(unmasked(value), x.dtype)
    elif isinstance(value, Tensor) and not isinstance(x, Tensor):
        value = value.as_plain_values().astype(x.dtype)
    elif isinstance(value, Tensor) or value.dtype != x.dtype:
        value = value.astype(x.dtype)
    else:
        value = value.unshared()
    if isinstance(x, Tensor):
        return value if isinstance(value, Tensor) else wrap(value)
    return value if isinstance(value, NumpyLike) else x.constant(value)


def _without_mask(x: Value, key: Key, mask: Value, value: Any) -> tuple[Key, list[Value], Any]:
    """The same assignment by `np.where`, if its effect does not depend on how many are chosen."""
    at = key.index(Slot.ARRAY)
    if len(key) == 1 and isinstance(value, Selection) and value.whole.shape == x.shape:
        value = _own_copy(value.under(mask), x)
    elif isinstance(value, Selection) or any(isinstance(part, bool) for part in key):
        return key, [mask], value
    elif value.size == 1 and value.ndim <= 1:
        value = value[0] if value.ndim else value
    elif len(key) > 1 or value.ndim > x.ndim - mask.ndim:
        return key, [mask], value

    basic = (*key[:at], *(slice(None),) * mask.ndim, *key[at + 1 :])
    old = x if len(key) == 1 else x[basic]
    before, after = ([p for p in side if type(p) is not int] for side in (key[:at], key[at + 1 :]))
    start = old.ndim - len(after) - mask.ndim if Ellipsis in before else len(before)
    if old.shape[start : start + mask.ndim] != mask.shape:
        raise IndexError(f"A mask of shape {mask.shape} does not fit there in shape {x.shape}.")
    return basic, [], np.where(lined_up(mask, old.ndim - start), _fitted(value, old.shape), old)


def _fitted(value: Value, shape: tuple[int, ...]) -> Value:
    """`value`, if it broadcasts to `shape`. NumPy lets it have further axes of length one."""
    given = value.shape
    while value.ndim > len(shape) and len(value) == 1:
        value = value[0]
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(length not in (1, wanted) for length, wanted in pairs):
        raise ValueError(f"Cannot assign values of shape {given} to a part of shape {shape}.")
    return value


def _stretched(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else np.broadcast_to(_fitted(value, shape), shape)


def _write(x: Value, key: Key, arrays: list[Value], value: Value) -> None:
    root = views.root_of(x)
    is_whole = key == (...,) or (len(key) <= x.ndim and all(part == slice(None) for part in key))
    if x is root and is_whole and not views.is_stale(x):
        x.become(_stretched(value, x.shape))
        if hasattr(x, "place"):
            views.note_write(x, None)
        return

    place, memory = views.place_of(x), root.place
    if isinstance(place.positions, np.ndarray) and not place.positions.flags.writeable:
        raise ValueError("In NumPy this view is read-only. Assign to a .copy() of it.")
    # A weight or a Buffer must be whole at all times, for optimizers and for compiled code.
    is_state = isinstance(root, Tensor) and not views.is_stale(root)
    is_state = is_state and (type(root) is not Tensor or _is_weight(root))
    if is_state and place.branch:
        raise NotRecordableError(
            "NumPy may or may not write through a reshape. Assign to a .copy()."
        )
    positions = positions_at(place.positions, key, arrays)
    value, is_single = _stretched(value, positions.shape), value.size == 1
    if views.is_traced(positions):
        root.become(_put(root, positions.ravel(), value.ravel(), is_single))
        views.note_write(x, None)
    elif is_state:
        draft = Draft(root.copy())
        draft.write(np.asarray(positions), value)
        root.become(draft.read(memory.positions))
        views.note_write(x, positions)
    else:
        memory.draft = memory.draft or Draft(root.copy())
        memory.draft.write(np.asarray(positions), value)
        views.note_write(x, positions)
        views.make_stale(root)


def _put(root: Value, positions: Value, values: Value, all_alike: bool) -> Value:
    """`root` with `values` at traced `positions`. Of a repeated one, the last wins."""
    count = len(positions)
    if not count:
        return root.copy()

    def scattered(numbers: Value, places: Value) -> Value:
        return Picked(numbers, (Slot.ARRAY,), [places], (root.size,)).dense().reshape(root.shape)

    if all_alike:
        return np.where(scattered(np.ones(count, int), positions) > 0, values[0], root)
    order = np.argsort(positions * count + np.arange(count))
    in_order = positions[order]
    is_last = np.concatenate([in_order[1:] != in_order[:-1], [True]])
    winners = scattered(np.where(is_last, order + 1, 0), in_order)
    return np.where(winners > 0, values[winners - 1], root)

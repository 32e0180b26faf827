"""What the key of `x[key]` does to the axes of `x`."""

from tinygrad_mlp.ops.indexing import Key, Slot

WHOLE = slice(None)
Ints = tuple[int, ...]


def is_basic(key: Key) -> bool:
    """Whether `x[key]` is a view of `x`."""
    return not any(part is Slot.ARRAY or isinstance(part, bool) for part in key)


def spelled_out(key: Key, ndim: int) -> Key:
    """`key` with a part for every axis, and so with no Ellipsis."""
    key = key if Ellipsis in key else (*key, Ellipsis)
    at, used = key.index(Ellipsis), sum(part is not None for part in key) - 1
    return (*key[:at], *[WHOLE] * (ndim - used), *key[at + 1 :])


def whole_axes(key: Key, ndim: int) -> dict[int, int]:
    """For each axis of `x` that a basic key leaves whole, the axis of `x[key]` that it becomes."""
    axes, before, after = {}, 0, 0
    for part in spelled_out(key, ndim):
        if part == WHOLE:
            axes[before] = after
        before, after = before + (part is not None), after + (not isinstance(part, int))
    return axes


def indexed(shape: Ints, strides: Ints, key: Key) -> tuple[int, Ints, Ints]:
    """Where `x[key]` starts within `x`, and its shape and strides, for a basic key."""
    offset, lengths, steps = 0, [], []
    axes = zip(shape, strides, strict=True)
    for part in spelled_out(key, len(shape)):
        length, stride = (1, 0) if part is None else next(axes)
        picked = range(length)[WHOLE if part is None else part]
        offset += stride * (picked.start if isinstance(picked, range) else picked)
        if isinstance(picked, range):
            lengths.append(len(picked))
            steps.append(stride * picked.step if len(picked) > 1 else 0)
    return offset, tuple(lengths), tuple(steps)

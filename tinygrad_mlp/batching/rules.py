"""How a step for one example runs on a batch of them, whose axis comes first.

A rule is given the step, its arguments, and which of them are mapped, that is, have the batch's
axis. It answers with ordinary ops, and those know their own derivatives.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.compiler.keys import is_basic
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.ops.define import OPS
from tinygrad_mlp.ops.indexing import Key, Slot, index, scatter_add
from tinygrad_mlp.ops.reductions import axes_of

Rule: TypeAlias = Callable[[Var, list[Value], list[bool], int], Value]
_RULES: dict[str, Rule] = {}


def rule_for(step: Var) -> Rule | None:
    return _by_broadcasting if step.is_elementwise else _RULES.get(step.kind)


def _rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def _apply(step: Var, *args: Value, **changed_settings: Any) -> Value:
    assert step.op is not None
    return step.op(*args, **step.settings | changed_settings)


def _shaped(x: Value, shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else x.reshape(shape)


def _padded(x: Value, ndim: int) -> Value:
    """Broadcasting adds axes in front, but an example's must come after the batch's."""
    return _shaped(x, (len(x), *(1,) * (ndim + 1 - x.ndim), *x.shape[1:]))


def repeated(x: Value, is_mapped: bool, size: int) -> Value:
    """`x` with the batch's axis, which it may have already."""
    return x if is_mapped else np.broadcast_to(x, (size, *np.shape(x)))


@_rule("solve inv det pinv cholesky slogdet qr eigh_factors svd_factors convolve")
def _by_broadcasting(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    ndim = max(source.ndim for source in step.sources)
    return _apply(step, *(_padded(x, ndim) if m else x for x, m in zip(args, mapped, strict=True)))


@_rule("reshape")
def _reshape(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    return _apply(step, *args, shape=(size, *step.shape))


@_rule("broadcast_to")
def _broadcast_to(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    return _apply(step, _padded(args[0], step.ndim), shape=(size, *step.shape))


@_rule("transpose")
def _transpose(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    return _apply(step, *args, axes=(0, *(axis + 1 for axis in step.settings["axes"])))


@_rule("concatenate stack")
def _join(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    parts = (repeated(x, m, size) for x, m in zip(args, mapped, strict=True))
    return _apply(step, *parts, axis=step.settings["axis"] + 1)


@_rule("sum mean max min any all count_nonzero")
def _reduce(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    axes = axes_of(step.args[0], step.settings["axis"])
    return _apply(step, *args, axis=tuple(axis + 1 for axis in axes))


@_rule("argmax argmin argsort cumsum cumprod")
def _along_one_axis(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    (x,), example, axis = args, step.args[0], step.settings["axis"]
    if axis is None or not example.ndim:
        x, axis = x.reshape(size, example.size), 0
    return _shaped(_apply(step, x, axis=axis + (axis >= 0)), (size, *step.shape))


@_rule("matmul")
def _matmul(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    (a, b), (left, right) = args, step.args
    depth = left.shape[-1]
    if not mapped[1] and right.ndim <= 2:  # one large product, rather than many small ones
        product = _shaped(a, (math.prod(a.shape[:-1]), depth)) @ b
    elif not mapped[0] and left.ndim <= 2 and right.ndim == 1:
        product = b @ a.T
    elif left.ndim == right.ndim == 1:
        product = (a * b).sum(axis=-1, dtype=step.dtype)
    else:
        a, b = a[..., None, :] if left.ndim == 1 else a, b[..., None] if right.ndim == 1 else b
        ndim = max(left.ndim, right.ndim, 2)
        a, b = (_padded(x, ndim) if m else x for x, m in zip((a, b), mapped, strict=True))
        product = a * b if depth == 1 else a @ b
    return _shaped(product, (size, *step.shape))


@_rule("index")
def _index(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    (x, *arrays), key = args, step.settings["key"]
    if is_basic(key):
        return index(x, key=(slice(None), *key))
    x = x if mapped[0] else x[None]
    arrays, in_front, in_place = _with_example_index(key, arrays, mapped[1:], len(x), step.ndim)
    return np.moveaxis(index(x, *arrays, key=(Slot.ARRAY, *key)), in_front, in_place)


@_rule("scatter_add")
def _scatter_add(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    parts, keys, indices, edges = [], [], [], step.settings["edges"]
    for k, key in enumerate(step.settings["keys"]):
        part, own = repeated(args[k], mapped[k], size), slice(edges[k], edges[k + 1])
        arrays: list[Value] = []
        if not is_basic(key):
            arrays, in_front, in_place = _with_example_index(
                key, args[own], mapped[own], size, part.ndim - 1
            )
            part = np.moveaxis(part, in_place, in_front)
        parts.append(part)
        keys.append((Slot.ARRAY if arrays else slice(None), *key))
        indices.append(arrays)
    edges = tuple(accumulate(map(len, indices), initial=len(keys)))
    arrays = [array for own_arrays in indices for array in own_arrays]
    return scatter_add(*parts, *arrays, keys=tuple(keys), edges=edges, shape=(size, *step.shape))


def _with_example_index(
    key: Key, arrays: Sequence[Value], mapped: Sequence[bool], size: int, picked_ndim: int
) -> tuple[list[Value], range, range]:
    """The key's index arrays, after one that picks the example.

    With that one first, NumPy puts all the arrays' axes in front. The ranges say where they are
    then, and where they would have been: in the arrays' place, if those are side by side.
    """
    pairs = list(zip(arrays, mapped, strict=True))
    ndims = [1 if x.dtype == bool else x.ndim - m for x, m in pairs]
    ndim = max(ndims + [1 for part in key if isinstance(part, bool)])
    places = [k for k, part in enumerate(key) if part is Slot.ARRAY or isinstance(part, int)]
    start = places[0]
    if places[-1] - start >= len(places):
        start = 0
    elif Ellipsis in key[:start]:
        start = picked_ndim - ndim - len(key[places[-1] + 1 :])
    arrays = [_padded(x, ndim) if m else x for x, m in [(np.arange(size), True), *pairs]]
    return arrays, range(1, 1 + ndim), range(1 + start, 1 + start + ndim)


class FailedCheckError(Exception):
    """A check on values, such as that labels are in range, fails for some example."""


@_rule("assertion")
def _assertion(step: Var, args: list[Value], mapped: list[bool], size: int) -> Value:
    if not OPS["assertion"](np.all(args[0])):
        raise FailedCheckError

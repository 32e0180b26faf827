"""The backward walk: the chain rule, applied to every node of a graph once."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_mlp.engine.dispatch import HAS_SHAPE, Value
from tinygrad_mlp.engine.graph import Node
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.engine.patches import Patch, accumulate

if TYPE_CHECKING:
    from tinygrad_mlp.engine.tensor import Tensor


def walk(
    seeds: dict[Tensor, Value],
    only: Container[Tensor] | None = None,
    operands: Callable[[Tensor, Node], tuple[Value, Sequence[Value]]] | None = None,
) -> Iterator[tuple[Tensor, Value]]:
    """Given the gradients of some results, yield each Tensor behind them with its own.

    A Tensor's gradient is the sum of what all its consumers send it, so it must wait for them.
    Every consumer was made after the Tensor that it consumes: it is enough to take the newest
    Tensor each time. Leaves pass nothing on, so they simply come last.

    `only` limits the walk to those Tensors. `operands` can give the rules something other than
    the recorded arrays: with Tensors in their place, the walk is itself recorded.
    """
    tool = interpreter.get()
    totals = dict(seeds)
    waiting = sorted([(-t._serial, t) for t in seeds if t._node])  # a heap, newest first

    while waiting:
        _, tensor = heappop(waiting)
        grad = totals.pop(tensor)
        if isinstance(grad, Patch):
            grad = grad.dense()
        yield tensor, grad

        node = tensor._node
        assert node is not None
        out, values = operands(tensor, node) if operands else (node.out, node.values)
        for position in node.wanted:
            source = node.inputs[position]
            if only is not None and source not in only:
                continue
            if tool:
                share = tool.backward(node, position, grad, out, values)
            else:
                share = node.op.pull_back(position, grad, out, values, node.settings)
            share = conform(share, node, position)
            if source in totals:
                totals[source] = accumulate(totals[source], share)
            else:
                totals[source] = share
                if source._node:
                    heappush(waiting, (-source._serial, source))

    for leaf, grad in totals.items():
        yield leaf, grad.dense() if isinstance(grad, Patch) else grad


def conform(share: Value, node: Node, position: int) -> Value:
    """Give what a rule returned the shape and dtype of the input that it is for."""
    value = node.values[position]
    if not isinstance(share, HAS_SHAPE):
        if isinstance(share, Patch):
            return share
        if not isinstance(share, int | float):
            raise _bad_rule(node, position, f"{type(share).__name__}, not an array")
        share = np.asarray(share)
    if share.shape != value.shape:
        summed = unbroadcast(share, value.shape)
        if summed.shape != value.shape:
            raise _bad_rule(node, position, f"shape {share.shape} for an input of {value.shape}")
        share = summed
    return share if share.dtype == value.dtype else share.astype(value.dtype)


def unbroadcast(grad: Value, shape: tuple[int, ...]) -> Value:
    """Undo broadcasting. An element that was used in many places gets the sum from them all."""
    added = grad.ndim - len(shape)
    if added > 0:
        grad = _sum_of_rows(grad) if added == 1 else grad.sum(axis=tuple(range(added)))
    if added >= 0 and grad.shape != shape:
        stretched = tuple(axis for axis, n in enumerate(shape) if n == 1 != grad.shape[axis])
        grad = grad.sum(axis=stretched, keepdims=True)
    return grad


def _sum_of_rows(grad: Value) -> Value:
    """`grad.sum(axis=0)`. On a small matrix, a product with ones is several times quicker."""
    is_small_matrix = type(grad) is np.ndarray and grad.ndim == 2 and grad.size <= 1 << 14
    if is_small_matrix and grad.dtype.char in "fd":
        return _ones(len(grad), grad.dtype).dot(grad)
    return grad.sum(axis=0)


@lru_cache(8)
def _ones(length: int, dtype: np.dtype[Any]) -> Value:
    return np.ones(length, dtype)


def _bad_rule(node: Node, position: int, result: str) -> ValueError:
    return ValueError(
        f"The rule for argument {position + 1} of {node.op.name} ({node.site}) returned {result}. "
        "A rule returns the gradient of its input, in that input's shape or a broadcast of it."
    )

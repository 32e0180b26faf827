"""Every partial derivative. A backward walk gives one row, and `vmap` of it gives many."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.batching.vmap import vmap
from tinygrad_mlp.compiler.trace import Tracing
from tinygrad_mlp.engine.dispatch import NumpyLike, Value
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.engine.transforms import Argnums, Tape, select
from tinygrad_mlp.engine.trees import Tree, rebuild

_WORTH_MAPPING = 12  # rows. Tracing a walk takes about as long as that many walks.
_ELEMENTS_AT_ONCE = 1 << 18  # in the largest array of a mapped walk, so that it stays in cache


def jacobian(
    fn: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Tree]:
    """The function that gives every partial derivative, shaped `output.shape + input.shape`.

    >>> tg.jacobian(np.square)(np.array([1.0, 2.0]))
    array([[2., 0.],
           [0., 4.]])
    """

    def differentiated(*args: Any, **kwargs: Any) -> Tree:
        tape = Tape(*select(fn, argnums, args, kwargs), has_aux)
        blocks = _by_columns(tape) if _is_tall(tape) else _by_rows(tape)
        return tape.with_aux(rebuild(tape.result, [rebuild(tape.argument, row) for row in blocks]))

    return differentiated


def hessian(
    fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Tree]:
    """The function that gives every second derivative: the Jacobian of the Jacobian.

    >>> tg.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux)


def _by_rows(tape: Tape) -> list[list[Value]]:
    """The Jacobian of each output by each input, from a gradient of 1 at each output element."""
    blocks = []
    for k, out in enumerate(tape.outputs):
        count = _rows_at_once(tape, out.size)
        groups = [_rows(tape, k, n, count) for n in range(0, out.size, count)]
        blocks.append(
            [
                _joined([group[j] for group in groups], count > 1, x).reshape(out.shape + x.shape)
                for j, x in enumerate(tape.inputs)
            ]
        )
    return blocks


def _rows_at_once(tape: Tape, rows: int) -> int:
    fewest = 2 if isinstance(interpreter.get(), Tracing) else _WORTH_MAPPING
    if rows < fewest or not _works_on_tensors(tape):
        return 1
    sizes = [x.size for x in tape.inputs] + [node.out.size for node in tape.recorded]
    most = _ELEMENTS_AT_ONCE // max([1, *sizes])
    return rows if rows <= most else most if most >= 4 * _WORTH_MAPPING else 1


def _rows(tape: Tape, k: int, first: int, count: int) -> list[Value]:
    out = tape.outputs[k]
    if count == 1:
        unit = np.zeros(out.shape, out.dtype)
        unit.flat[first] = 1
        return tape.pull({k: unit})
    units = np.eye(min(count, out.size - first), out.size, first, out.dtype).reshape(-1, *out.shape)
    return vmap(lambda unit: tape.pull({k: unit}))(units)  # type: ignore[no-any-return]


def _joined(parts: list[Value], are_groups: bool, x: Value) -> Value:
    if are_groups:
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    is_plain = not any(isinstance(part, NumpyLike) for part in parts)
    return np.array(parts, x.dtype) if is_plain else np.stack(parts)


def _works_on_tensors(tape: Tape) -> bool:
    """A user's rule may work on plain arrays only."""
    return all(node.op.is_built_in for node in tape.recorded)


def _is_tall(tape: Tape) -> bool:
    """Whether going by columns is less work."""
    rows, columns = (sum(t.size for t in tensors) for tensors in (tape.outputs, tape.inputs))
    return rows > 2 * columns + 4 and _works_on_tensors(tape)


def _by_columns(tape: Tape) -> list[list[Value]]:
    """The same as `_by_rows`, as the transposed Jacobian of the backward pass; compare `jvp`."""
    anywhere = [np.ones(out.shape, out.dtype) for out in tape.outputs]
    transposed = _by_rows(Tape(lambda seeds: tape.pull(dict(enumerate(seeds))), anywhere))
    return [
        [
            np.moveaxis(column[k], range(x.ndim), range(-x.ndim, 0)).astype(x.dtype)
            for column, x in zip(transposed, tape.inputs, strict=True)
        ]
        for k in range(len(tape.outputs))
    ]

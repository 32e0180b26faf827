"""Functions that differentiate functions. Each is built on one backward walk.

They take and return arrays, or trees of arrays. Where a result is still being differentiated (by
an enclosing transform, or with respect to a model's weights) it is a Tensor, and so they nest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.backward import walk
from tinygrad_mlp.engine.dispatch import NumpyLike, Value, as_value
from tinygrad_mlp.engine.graph import Node
from tinygrad_mlp.engine.mode import recording
from tinygrad_mlp.engine.tensor import Argument, Tensor, serials, wrap
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_like, map_leaves, rebuild

Argnums: TypeAlias = int | Sequence[int]


def grad(fn: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives the gradient of `fn`, which must return a single number.

    >>> tg.grad(lambda p: np.sum(p["w"] ** 2))({"w": np.array([1.0, 3.0])})
    {'w': array([2., 6.])}
    """
    return lambda *args, **kwargs: _Tape(*_select(fn, argnums, args, kwargs)).gradient()


def value_and_grad(fn: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., tuple[Any, Tree]]:
    """Like `grad`, but the function returns `(value, gradient)`."""

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        tape = _Tape(*_select(fn, argnums, args, kwargs))
        return tape.value(), tape.gradient()

    return differentiated


def vjp(fn: Callable[..., Tree], *args: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """`fn(*args)`, and a function from a gradient at the output to the gradients of `args`.

    >>> value, pull_back = tg.vjp(np.square, np.array([1.0, 2.0]))
    >>> pull_back(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    tape = _Tape(lambda args: fn(*args), args)

    def pull_back(cotangent: Tree) -> tuple[Tree, ...]:
        seeds = _matching(tape.result, cotangent)
        return tuple(rebuild(args, tape.pull(dict(enumerate(seeds)))))

    return tape.value(), pull_back


def jvp(
    fn: Callable[..., Tree], args: Sequence[Tree], tangents: Sequence[Tree]
) -> tuple[Tree, Tree]:
    """`fn(*args)`, and how fast it changes as `args` move along `tangents`.

    The backward pass is a linear map, the transposed Jacobian. Its own backward pass is
    therefore the Jacobian, so forward mode needs no rules of its own.

    >>> tg.jvp(np.square, (3.0,), (0.5,))
    (array(9.), array(3.))
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes its arguments and their tangents as tuples: jvp(f, (x,), (v,)).")
    value, pull_back = vjp(fn, *args)
    anywhere = map_leaves(lambda out: np.ones(out.shape, out.dtype), value)
    _, push_forward = vjp(pull_back, anywhere)
    return value, push_forward(tuple(tangents))[0]


def jacobian(fn: Callable[..., Tree], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives every partial derivative, shaped `output.shape + input.shape`.

    >>> tg.jacobian(np.square)(np.array([1.0, 2.0]))
    array([[2., 0.],
           [0., 4.]])
    """

    def differentiated(*args: Any, **kwargs: Any) -> Tree:
        tape = _Tape(*_select(fn, argnums, args, kwargs))
        blocks = _by_columns(tape) if _is_tall(tape) else _by_rows(tape)
        return rebuild(tape.result, [rebuild(tape.argument, row) for row in blocks])

    return differentiated


def hessian(fn: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives every second derivative: the Jacobian of the Jacobian.

    >>> tg.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(fn, argnums), argnums)


class _Tape:
    """One recorded call of a function of one tree."""

    def __init__(self, fn: Callable[[Tree], Tree], argument: Tree) -> None:
        began = next(serials)
        outer_recording, token = recording.get(), recording.set(True)
        try:
            self.argument = map_leaves(_fresh_input, argument)
            self.result = map_leaves(_as_output, fn(self.argument))
        finally:
            recording.reset(token)
        self.inputs: list[Tensor] = leaves(self.argument)
        self.outputs: list[Tensor] = leaves(self.result)
        self.recorded, strangers = _survey(self.inputs, self.outputs, began)
        # Other Tensors that need gradients may feed in. The walk must not stray toward them.
        reaches_back = any(x._node for x in self.inputs)
        self.between = (
            _downstream(self.inputs, self.recorded) if strangers or reaches_back else None
        )
        # They are still being differentiated, unless they were an inner transform's arguments.
        is_live = [not isinstance(t, Argument) or t._serial < began for t in strangers]
        self.nested = outer_recording and (reaches_back or any(is_live))

    def value(self) -> Tree:
        return self.result if self.nested else map_leaves(_release, self.result)

    def gradient(self) -> Tree:
        if not isinstance(self.result, Tensor) or self.result._value.size != 1:
            raise ValueError(
                "A gradient needs a function that returns a single number, but this one returned "
                f"{map_leaves(lambda out: f'shape {out.shape}', self.result)}. "
                "Sum it, or use tg.jacobian."
            )
        return rebuild(self.argument, self.pull({0: _unit(self.result._value, 0)}))

    def pull(self, seeds: dict[int, Value]) -> list[Value]:
        """The gradient of each input, given the gradients of some outputs."""
        nested = recording.get() and (self.nested or any(map(_is_live, seeds.values())))
        roots: dict[Tensor, Value] = {}
        for k, seed in seeds.items():
            out = self.outputs[k]
            seed = seed._value if isinstance(seed, Tensor) and not nested else seed
            roots[out] = roots[out] + seed if out in roots else seed
        totals: dict[Tensor, Value] = dict.fromkeys(self.inputs)
        operands = connected_operands if nested and self.nested else None
        for tensor, total in walk(roots, self.between, operands):
            if tensor in totals:
                totals[tensor] = total
        finish = _as_output if nested else _release
        return [finish(np.zeros(x.shape, x.dtype) if g is None else g) for x, g in totals.items()]


def _fresh_input(leaf: Any) -> Tensor:
    if callable(leaf):
        raise TypeError(
            f"Transforms differentiate by arrays, not by a {type(leaf).__name__}. For a model's "
            "weights, call loss.backward() and read their .grad."
        )
    # A new Tensor even for a Tensor: otherwise an inner gradient could not tell its own
    # argument from an outer variable that happens to be the same object.
    return leaf.copy() if _is_live(leaf) else Argument(leaf, requires_grad=True)


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _as_output(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else Tensor(leaf)


def _release(value: Value) -> Value:
    value = value._value if isinstance(value, Tensor) else value
    return value if isinstance(value, NumpyLike) else np.array(value)


def _survey(
    inputs: list[Tensor], outputs: list[Tensor], began: int
) -> tuple[list[Tensor], list[Tensor]]:
    """What `outputs` need besides `inputs`: results made since `began`, and any other Tensors."""
    seen, recorded, strangers = set(inputs), [], []
    unvisited = [out for out in outputs if out._requires_grad]
    for tensor in unvisited:
        if tensor not in seen:
            seen.add(tensor)
            if (node := tensor._node) is None or tensor._serial < began:
                strangers.append(tensor)
            else:
                recorded.append(tensor)
                unvisited += map(node.inputs.__getitem__, node.wanted)
    return recorded, strangers


def _downstream(inputs: list[Tensor], recorded: list[Tensor]) -> set[Tensor]:
    """`inputs`, and those of `recorded` that depend on them."""
    found = set(inputs)
    for tensor in sorted(recorded, key=attrgetter("_serial")):
        node = tensor._node
        if node and not found.isdisjoint(map(node.inputs.__getitem__, node.wanted)):
            found.add(tensor)
    return found


def connected_operands(tensor: Tensor, node: Node) -> tuple[Value, Sequence[Value]]:
    """A node's output and inputs as Tensors, so that what its rules do to them is recorded."""
    values = list(node.values)
    for position in node.wanted:
        values[position] = _holding(node.inputs[position], values[position])
    return _holding(tensor, node.out), values


def _holding(tensor: Tensor, value: Value) -> Tensor:
    """`tensor`, or if its data has changed since, a stand-in with the recorded `value`."""
    return tensor if tensor._value is value else wrap(value, tensor.copy()._node)


def _select(
    fn: Callable[..., Any], argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Tree], Tree], Tree]:
    """`fn` as a function of the chosen arguments alone, and those arguments."""
    if isinstance(argnums, int | np.integer):
        if not 0 <= (k := argnums + len(args) * (argnums < 0)) < len(args):
            raise ValueError(
                f"argnums={argnums} is not among the {len(args)} positional arguments."
            )
        return lambda chosen: fn(*args[:k], chosen, *args[k + 1 :], **kwargs), args[k]

    asked = list(argnums)
    positions = [k % len(args) for k in asked if -len(args) <= k < len(args)]
    if len(set(positions)) != len(asked):
        raise ValueError(
            f"argnums={argnums} must name different positional arguments among the {len(args)} "
            "that were given."
        )

    def of_chosen(chosen: Tree) -> Tree:
        replaced = dict(zip(positions, chosen, strict=True))
        return fn(*(replaced.get(k, arg) for k, arg in enumerate(args)), **kwargs)

    return of_chosen, tuple(args[k] for k in positions)


def _matching(outputs: Tree, tree: Tree) -> list[Value]:
    role = "tangent or cotangent"  # what `jvp` is given ends up as a cotangent
    seeds = []
    for out, leaf in zip(leaves(outputs), leaves_like(outputs, tree, role), strict=True):
        seed = as_value(leaf)
        if seed.shape != out.shape:
            raise ValueError(f"A {role} must have shape {out.shape}, not {seed.shape}.")
        seeds.append(seed.astype(out.dtype))
    return seeds


def _by_rows(tape: _Tape) -> list[list[Value]]:
    """The Jacobian of each output by each input, from a backward walk per output element."""
    blocks = []
    for k, out in enumerate(tape.outputs):
        rows = [tape.pull({k: _unit(out._value, element)}) for element in range(out.size)]
        blocks.append(
            [_stacked([row[j] for row in rows], out, x) for j, x in enumerate(tape.inputs)]
        )
    return blocks


def _unit(like: Value, element: int) -> Value:
    unit = np.zeros(like.shape, like.dtype)
    unit.flat[element] = 1
    return unit


def _stacked(rows: list[Value], out: Tensor, x: Tensor) -> Value:
    is_plain = not any(isinstance(row, NumpyLike) for row in rows)
    return (np.array(rows, x.dtype) if is_plain else np.stack(rows)).reshape(out.shape + x.shape)


def _is_tall(tape: _Tape) -> bool:
    """Whether going by columns takes fewer walks. A user's rule may not work on Tensors."""
    rows, columns = (sum(t.size for t in tensors) for tensors in (tape.outputs, tape.inputs))
    return rows > 2 * columns + 4 and all(t._node and t._node.op.is_built_in for t in tape.recorded)


def _by_columns(tape: _Tape) -> list[list[Value]]:
    """The same as `_by_rows`, as the transposed Jacobian of the backward pass; compare `jvp`."""
    anywhere = [np.ones(out.shape, out.dtype) for out in tape.outputs]
    transposed = _by_rows(_Tape(lambda seeds: tape.pull(dict(enumerate(seeds))), anywhere))
    return [
        [
            np.moveaxis(column[k], range(x.ndim), range(-x.ndim, 0)).astype(x.dtype)
            for column, x in zip(transposed, tape.inputs, strict=True)
        ]
        for k in range(len(tape.outputs))
    ]

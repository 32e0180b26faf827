"""`vmap`: trace the function on one example, then run each step on the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_mlp.batching.rules import FailedCheckError, repeated, rule_for
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.trace import Tracer, Tracing
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Leaf, Node, Op, Origin, Tensor, serials, unbroadcast, wrap
from tinygrad_mlp.engine.dispatch import Settings, Value, as_value
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import Transform, in_vmap, interpreter, setting, transform
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.engine.patches import dense
from tinygrad_mlp.engine.transforms import is_live
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves, rebuild


def vmap(fn: Callable[..., Tree], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., Tree]:
    """Turn a function of one example into a function of a batch, with no loop over it.

    `in_axes` says along which axis each positional argument lists the examples; None marks one
    that they share. `out_axes` says where that axis goes in the results. A single entry serves for
    a whole container. Keyword arguments are mapped along their first axis.

    >>> slopes = tg.vmap(tg.grad(lambda w, x: np.sum(w * x) ** 2), in_axes=(None, 0))
    >>> slopes(np.ones(2), np.array([[1.0, 0.0], [1.0, 2.0]]))
    array([[ 2.,  0.],
           [ 6., 12.]])
    """
    if not callable(fn):
        raise TypeError(f"vmap takes a function, not {fn!r}.")

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Tree:
        given = leaves((args, kwargs))
        axes = _axis_of_each(args, in_axes, "in_axes") + [0] * len(leaves(kwargs))
        pairs = zip(given, axes, strict=True)
        batch = [x if axis is None else _in_front(x, axis) for x, axis in pairs]

        def of_leaves(*example: Any) -> Tree:
            positional, keywords = rebuild((args, kwargs), example)
            return fn(*positional, **keywords)

        result, is_mapped, size = _on_batch(of_leaves, batch, [axis is not None for axis in axes])
        axes = _axis_of_each(result, out_axes, "out_axes")
        outputs = zip(leaves(result), is_mapped, axes, strict=True)
        return rebuild(result, [_placed(*output, size) for output in outputs])

    return mapped


def _axis_of_each(tree: Tree, axes: Tree, role: str) -> list[int | None]:
    """An axis for each leaf. `axes` is shaped like `tree`, but may end sooner."""
    if axes is None or isinstance(axes, int | np.integer):
        return [None if axes is None else int(axes)] * len(leaves(tree))
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(tree[key], axes[key]) for key in tree]
    elif all(isinstance(x, list | tuple) for x in (axes, tree)) and len(axes) == len(tree):
        pairs = list(zip(tree, axes, strict=True))
    else:
        raise ValueError(
            f"{role} has {axes!r} for {map_leaves(lambda x: type(x).__name__, tree)}. "
            "Give a whole number, None, or a container with one of those for each entry."
        )
    return [axis for pair in pairs for axis in _axis_of_each(*pair, role)]


def _in_front(leaf: Any, axis: int) -> Value:
    x = leaf if isinstance(leaf, Tensor | Tracer | np.ndarray) else np.asarray(leaf)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"vmap cannot map a {type(leaf).__name__} of shape {x.shape} along axis {axis}. Put "
            "None in in_axes for what all examples share. A list is a container of arguments."
        )
    return np.moveaxis(as_value(x), axis, 0) if axis else as_value(x)


def _placed(out: Value, is_mapped: bool, axis: int | None, size: int) -> Value:
    if axis is not None:
        out = repeated(out, is_mapped, size)
        out = np.moveaxis(out, 0, normalize_axis_index(axis, out.ndim)) if axis else out
    elif is_mapped:
        raise ValueError("out_axes is None for a result that differs from example to example.")
    return out.copy() if is_live(out) else private_copy(value_of(out))


def _on_batch(
    fn: Callable[..., Tree], args: Sequence[Any], mapped: Sequence[bool]
) -> tuple[Tree, list[bool], int]:
    """The result, which of its leaves have the batch's axis, and that axis's length."""
    sizes = sorted({len(x) for x, m in zip(args, mapped, strict=True) if m})
    if len(sizes) != 1:
        raise ValueError(
            f"vmap needs arguments to map, all with the same number of examples, not {sizes}. "
            "Put None in in_axes for what all examples share."
        )
    try:
        return *_Example(fn, args, mapped).on_batch(sizes[0]), sizes[0]
    except FailedCheckError:  # the example that fails will say why
        result = _one_by_one(fn, args, mapped)
        return result, [True] * len(leaves(result)), sizes[0]


def _one_by_one(fn: Callable[..., Tree], args: Sequence[Any], mapped: Sequence[bool]) -> Tree:
    results = [
        fn(*(x[k].copy() if m else x for x, m in zip(args, mapped, strict=True)))
        for k in range(len(args[mapped.index(True)]))
    ]
    return rebuild(results[0], map(np.stack, zip(*map(leaves, results), strict=True)))


class _Example(Tracing):
    """The trace of one example. Ops stay whole, so that each keeps its own derivative.

    Only what depends on the example becomes a step. The rest goes to whoever watched before.
    """

    def __init__(self, fn: Callable[..., Tree], args: Sequence[Any], mapped: Sequence[bool]):
        super().__init__()
        self.outer = interpreter.get()
        self._began = next(serials)
        self._values: dict[Var, Value] = {}  # for the whole batch, or shared by all of it
        self._origins: dict[Origin, Origin] = {}  # the batch's graph, by the example's
        self._shared: set[Var] = set()
        example = [self._stand_in(x) if m else x for x, m in zip(args, mapped, strict=True)]

        def call() -> list[Value]:
            self._result = map_leaves(as_value, fn(*example))
            return [out for out in leaves(self._result) if self._is_mine(value_of(out))]

        call_in_progress = transform.get() or Transform(self._began, [])
        with setting(transform, call_in_progress), setting(in_vmap, True):
            self._program = self.run(call, [])

    def _stand_in(self, batch: Value) -> Value:
        value = value_of(batch)
        rows = value.example if isinstance(value, Tracer) else value
        tracer = self.input(np.asarray(rows[0] if len(rows) else _any_example(rows)))
        self._values[tracer.symbol] = value
        if not isinstance(batch, Tensor):
            return tracer
        if batch.writer is not None:
            self._values[tracer.symbol] = private_copy(value)
        stand_in = wrap(tracer, Leaf(next(serials), batch.requires_grad))
        self._origins[stand_in.origin] = batch.origin
        return stand_in

    def _is_mine(self, value: Value) -> bool:
        return isinstance(value, Tracer) and value.tracing is self

    def forward(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        if any(map(self._is_mine, values)):
            self.check_settings(op, settings)
            return self.note(op, values, settings)
        with setting(interpreter, self.outer):
            outer = self.outer
            return outer.forward(op, values, settings) if outer else op.compute(values, settings)

    def _example(self, tracer: Tracer) -> Value:
        # A Python number of jit's must not widen the dtype of the array that it meets.
        return tracer.example if tracer.shape or self._is_mine(tracer) else tracer.number

    def _argument(self, value: Value) -> Any:
        if isinstance(value, Tracer) and value.tracing is not self:  # of a trace around this one
            shared = Var(value.shape, value.dtype)
            self._values[shared] = value.unshared()
            self._shared.add(shared)
            return shared
        return super()._argument(value)

    def on_batch(self, size: int) -> tuple[Tree, list[bool]]:
        """The result for the whole batch, and which of its leaves have the batch's axis."""
        outputs, values, origins = leaves(self._result), self._values, self._origins
        graph = ancestors([out.origin for out in outputs if is_live(out)], since=self._began)
        nodes = {n.out.symbol: n for n in graph if isinstance(n, Node) and self._is_mine(n.out)}
        last_use = {var: step for step in self._program.steps for var in step.sources}
        last_use |= {var: var for var in self._program.outputs}

        for step in self._program.steps:
            args, mapped = [*map(self._value, step.args)], [*map(self._is_mapped, step.args)]
            if node := nodes.get(step):  # gradients flow just where they did for the example
                for k in node.wanted:
                    if not self._is_mine(node.values[k]):
                        args[k] = wrap(node.values[k], node.inputs[k])
                    elif node.inputs[k] in origins:  # unlike the argument of a finished `grad`
                        args[k] = wrap(args[k], origins[node.inputs[k]])
            assert step.op is not None
            if not any(mapped):
                out = step.op(*args, **step.settings)
                self._shared.add(step)
            elif rule := rule_for(step):
                out = rule(step, args, mapped, size)
            else:
                out = _MappedOp(step.op, mapped)(*args, **step.settings)
            values[step] = value_of(out)
            if node and is_live(out):
                origins[node] = out.origin
            for source in step.sources:
                if last_use[source] is step:
                    values.pop(source, None)

        def for_batch(out: Value) -> Value:
            if not self._is_mine(tracer := value_of(out)):
                return out
            value = self._value(tracer.symbol)
            return wrap(value, origins.get(out.origin)) if is_live(out) else value

        mapped = [self._is_mine(x) and self._is_mapped(x.symbol) for x in map(value_of, outputs)]
        return map_leaves(for_batch, self._result), mapped

    def _value(self, arg: Any) -> Value:
        return self._values.get(arg, arg.constant) if isinstance(arg, Var) else arg

    def _is_mapped(self, arg: Any) -> bool:
        return isinstance(arg, Var) and arg.constant is None and arg not in self._shared


def _any_example(no_rows: Value) -> Value:
    """For an empty batch. Zero is an index of anything, and an identity matrix has an inverse."""
    shape = no_rows.shape[1:]
    is_matrix = len(shape) >= 2 and no_rows.dtype.kind == "f"
    return np.broadcast_to(np.eye(*shape[-2:]) if is_matrix else 0, shape).astype(no_rows.dtype)


class _MappedOp(Op):
    """An op with no rule for batches. Its function is mapped instead, and so are its own rules."""

    def __init__(self, op: Op, mapped: list[bool]) -> None:
        super().__init__(f"vmap_{op.name}", self._forward, op.rules)
        self.op, self.mapped, self.is_built_in = op, mapped, op.is_built_in

    def _forward(self, *values: Value, **settings: Any) -> Value:
        if self.op.is_primitive:  # a foreign ufunc, which has no insides to trace
            return _one_by_one(lambda *args: self.op(*args, **settings), values, self.mapped)
        return self._map(lambda *args: self.op.compute(args, settings), values, self.mapped)

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        def share(grad: Value, out: Value, *args: Value) -> Value:
            pulled = self.op.pull_back(position, grad, out, args, settings)
            return unbroadcast(dense(pulled), args[position])

        # If all examples use this argument, the engine sums their shares as it does a bias's.
        return self._map(share, [grad, out, *values], [True, True, *self.mapped])

    def _map(self, fn: Callable[..., Value], args: Sequence[Value], mapped: list[bool]) -> Value:
        try:
            out, (is_mapped,), size = _on_batch(fn, args, mapped)
        except Exception:
            if self.is_built_in:
                raise
            return _one_by_one(fn, args, mapped)  # a user's op may do anything with its arrays
        return repeated(out, is_mapped, size)

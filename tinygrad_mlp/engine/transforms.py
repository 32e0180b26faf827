"""Functions that differentiate functions. Each is built on one backward walk.

They take and return arrays, or trees of arrays. Where a result is still being differentiated (by
an enclosing transform, or with respect to a model's weights) it is a Tensor, and so they nest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.conversions import real_array, value_of
from tinygrad_mlp.engine.core import Leaf, Node, Origin, Tensor, serials, walk, wrap
from tinygrad_mlp.engine.dispatch import NotRecordableError, Value, as_value
from tinygrad_mlp.engine.graph import ancestors, connected, restricted, sources
from tinygrad_mlp.engine.mode import Transform, recording, transform
from tinygrad_mlp.engine.ownership import private_copy
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_like, map_leaves, rebuild

Argnums: TypeAlias = int | Sequence[int]


def grad(
    fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Tree]:
    """The function that gives the gradient of `fn`, which must return a single number.

    With `has_aux`, `fn` returns `(number, anything)`, and the result is `(gradient, anything)`.

    >>> tg.grad(lambda p: np.sum(p["w"] ** 2))({"w": np.array([1.0, 3.0])})
    {'w': array([2., 6.])}
    """

    def differentiated(*args: Any, **kwargs: Any) -> Tree:
        tape = Tape(*select(fn, argnums, args, kwargs), has_aux)
        return tape.with_aux(tape.gradient())

    return differentiated


def value_and_grad(
    fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Tree]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        tape = Tape(*select(fn, argnums, args, kwargs), has_aux)
        return tape.with_aux(tape.value()), tape.gradient()

    return differentiated


def vjp(fn: Callable[..., Tree], *args: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*args)`, and a function from a gradient at the output to the gradients of `args`.

    With `has_aux`, the second part of what `fn` returns comes third.

    >>> value, pull_back = tg.vjp(np.square, np.array([1.0, 2.0]))
    >>> pull_back(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    tape = Tape(lambda args: fn(*args), args, has_aux)

    def pull_back(cotangent: Tree) -> tuple[Tree, ...]:
        seeds = _matching(tape.result, cotangent)
        return tuple(rebuild(args, tape.pull(dict(enumerate(seeds)))))

    return (tape.value(), pull_back, tape.aux) if has_aux else (tape.value(), pull_back)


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


class Tape:
    """One recorded call of a function of one tree."""

    def __init__(self, fn: Callable[[Tree], Tree], argument: Tree, has_aux: bool = False) -> None:
        outer_recording, call = recording.get(), transform.get() or Transform(next(serials), [])
        tokens = recording.set(True), transform.set(call)
        try:
            self.argument, self.inputs = argument, [*map(_fresh_input, leaves(argument))]
            began = next(serials)
            # The function gets Tensors of its own, since it may assign to them.
            result = fn(rebuild(argument, [wrap(x.value, x.origin) for x in self.inputs]))
            result, aux = _pair(result) if has_aux else (result, None)
            self.result = map_leaves(_as_output, result)
        finally:
            recording.reset(tokens[0])
            transform.reset(tokens[1])
        self.outputs: list[Tensor] = leaves(self.result)
        self.starts = {x.origin for x in self.inputs}

        roots = [out.origin for out in self.outputs if out.origin.requires_grad]
        behind = ancestors(roots, since=began)
        self.recorded = [n for n in behind if isinstance(n, Node) and n.serial > began]
        # Other Tensors that need gradients may feed in. The walk must not stray toward them.
        outside = set(behind).difference(self.recorded, self.starts)
        self.between = self._downstream() if outside else None
        self._refuse_lost_gradients(behind, outside, call)
        self.reaches_back = any(isinstance(start, Node) for start in self.starts)
        self.nested = outer_recording and (self.reaches_back or _any_live(outside, began))
        self.has_aux = has_aux
        self.aux = aux if aux is None else map_leaves(lambda x: self._handed_out(x, began), aux)

    def _handed_out(self, aux: Any, began: int) -> Any:
        """An array, unless something outside this call still needs its gradient."""
        if is_live(aux) and recording.get():
            used = set(ancestors([aux.origin], since=began)) - self.starts
            if self.reaches_back or _any_live(used, began):
                return aux
        return _release(aux) if isinstance(aux, Tensor) else aux

    def with_aux(self, result: Tree) -> Tree:
        return (result, self.aux) if self.has_aux else result

    def value(self) -> Tree:
        return map_leaves(_as_output if self.nested else _release, self.result)

    def gradient(self) -> Tree:
        if not isinstance(self.result, Tensor) or self.result.value.size != 1:
            raise ValueError(
                "A gradient needs a function that returns a single number, but this one returned "
                f"{map_leaves(lambda out: f'shape {out.shape}', self.result)}. "
                "Sum it, or use tg.jacobian."
            )
        return rebuild(self.argument, self.pull({0: np.ones(self.result.shape, self.result.dtype)}))

    def pull(self, seeds: dict[int, Value]) -> list[Value]:
        """The gradient of each input, given the gradients of some outputs."""
        nested = recording.get() and (self.nested or any(map(is_live, seeds.values())))
        roots: dict[Origin, Value] = {}
        for k, seed in seeds.items():
            out, seed = self.outputs[k].origin, seed if nested else value_of(seed)
            roots[out] = roots[out] + seed if out in roots else seed
        found: dict[Any, Value] = {}

        def shares(node: Node, grad: Value) -> Iterable[tuple[Origin, Value]]:
            if node in self.starts:  # what lies behind is the business of an outer transform
                found[node] = grad
                return ()
            if nested and self.nested:
                return connected(node, self.between).shares(grad)
            return (node if self.between is None else restricted(node, self.between)).shares(grad)

        is_plain = self.between is None and not self.reaches_back
        found |= walk(roots) if is_plain else walk(roots, shares)
        finish = _as_output if nested else _release
        return [
            finish(found[x.origin] if x.origin in found else np.zeros(x.shape, x.dtype))
            for x in self.inputs
        ]

    def _downstream(self) -> set[Origin]:
        """The inputs, and all that depends on them."""
        found = set(self.starts)
        for node in self.recorded:
            if not found.isdisjoint(sources(node)):
                found.add(node)
        return found

    def _refuse_lost_gradients(
        self, behind: list[Origin], outside: set[Origin], call: Transform
    ) -> None:
        """Two ways in which a function depends on an argument, and yet its graph does not."""
        # A lone Tensor may be both the argument and a constant, as in grad(lambda x: w * x)(w).
        is_lone = isinstance(self.argument, Tensor) and not self.starts.isdisjoint(behind)
        for given in leaves(self.argument) if outside and not is_lone else ():
            if isinstance(given, Tensor) and given.is_declared and given.origin in outside:
                raise NotRecordableError(
                    "The function uses a weight directly, and not through the argument that stands "
                    "for it, so that use would get no gradient. For a model's weights, call "
                    "loss.backward() and read their .grad; if this is meant, pass weight.copy()."
                )
        if call.released and (unused := self.starts.difference(behind)):
            for origin, site in call.released:
                if not unused.isdisjoint(ancestors([origin], min(x.serial for x in unused))):
                    raise NotRecordableError(
                        f"An argument is used only as plain numbers, at {site}, so its gradient "
                        "would be zero. Leave out the .item(), .numpy(), .tolist() or .data there; "
                        "or, if it is meant to be a constant, call .detach() first."
                    )


def _fresh_input(leaf: Any) -> Tensor:
    if callable(leaf):
        raise TypeError(
            f"Transforms differentiate by arrays, not by a {type(leaf).__name__}. For a model's "
            "weights, call loss.backward() and read their .grad."
        )
    # A new origin even for a Tensor: otherwise an inner gradient could not tell its own
    # argument from an outer variable that happens to be the same object.
    if is_live(leaf):
        return leaf.copy()  # type: ignore[no-any-return]
    return wrap(real_array(leaf, None, True), Leaf(next(serials), requires_grad=True))


def _pair(result: Any) -> tuple[Tree, Tree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("With has_aux=True, the function must return a pair: (result, aux).")
    return result[0], result[1]


def _any_live(origins: Iterable[Origin], began: int) -> bool:
    """Whether any is still being differentiated, unlike the arguments of an inner transform."""
    return any(origin.serial < began or getattr(origin, "declared", False) for origin in origins)


def is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.origin.requires_grad


def _as_output(leaf: Any) -> Tensor:
    """A Tensor of our own, which no assignment to `leaf` can change."""
    if not isinstance(leaf, Tensor):
        return wrap(real_array(leaf, None, False))
    return wrap(leaf.value if leaf.writer is None else private_copy(leaf.value), leaf.origin)


def _release(value: Value) -> Value:
    return private_copy(value_of(value))


def select(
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

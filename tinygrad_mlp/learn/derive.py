"""`derive`: the backprop of a function, written out as plain NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.engine.transforms import Argnums, value_and_grad
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.learn.annotate import AnnotatedTracing
from tinygrad_mlp.learn.arguments import Arguments, DeriveError
from tinygrad_mlp.learn.arrays import plain
from tinygrad_mlp.learn.batch import find_batch
from tinygrad_mlp.learn.captures import Captures
from tinygrad_mlp.learn.source import Writer

_REPEATS = 8  # two draws of a small random mask are too often the same


class Backprop:
    """Derived code. `source` is its text; a call runs that text and gives `(value, gradient)`.

    The text cannot see the values that were copied into it change, so a call looks at them first.
    """

    def __init__(self, source: str, name: str, captures: Captures) -> None:
        self.source, self.name, self._captures = source, name, captures
        module: dict[str, Any] = {}
        exec(compile(source, f"<{name}>", "exec"), module)
        self._function: Callable[..., tuple[Any, Tree]] = module[name]

    def __call__(self, *args: Tree) -> tuple[Any, Tree]:
        self._captures.require_unchanged()
        return self._function(*map_leaves(_as_numpy, args))

    def __repr__(self) -> str:
        return self.source


def derive(fn: Callable[..., Any], *args: Tree, argnums: Argnums = 0) -> Backprop:
    """Write out `value_and_grad(fn, argnums)` as a function that needs only NumPy.

    `args` are examples. The code takes other values, and other batch sizes if `fn` does. Whatever
    it cannot take (another shape or dtype, the other side of an `if`) it checks for and refuses.

    >>> def loss(w, x):
    ...     hidden = np.tanh(x @ w)
    ...     return hidden.mean()
    >>> backprop = tg.derive(loss, np.zeros(2), np.ones((5, 2)))
    >>> "hidden = np.tanh(x @ w)" in backprop.source
    True
    >>> backprop(np.zeros(2), np.array([[1.0, 2.0], [3.0, 4.0]]))[1]
    array([2., 3.])
    """
    expected = _eager(fn, args, argnums)  # first, so that a plain mistake gets its usual error
    arguments, trace = _trace(fn, args, argnums)
    _require_repeatable(fn, arguments, trace)
    batch = find_batch(fn, arguments, trace)

    def written() -> Backprop:
        writer = Writer(fn, arguments, trace, batch)
        return Backprop(writer.source, writer.name, Captures(fn, arguments, trace))

    backprop = written()
    if batch and batch.least == 1:
        one_row = arguments.resized(batch.members, 1)
        row = one_row.holding(one_row.arrays)
        if not _agrees(backprop, row, _eager(fn, row, argnums)):
            has_one_row = len(arguments.arrays[min(batch.members)]) == 1
            batch = None if has_one_row else replace(batch, least=2)
            backprop = written()
    cases = [(args, expected), *_other_cases(fn, backprop, args, argnums)]
    if not all(_agrees(backprop, *case) for case in cases):
        raise DeriveError(
            "The derived code does not reproduce the function on or near these arguments. It "
            "may change from call to call, or treat traced arrays differently from real ones."
        )
    return backprop


def _trace(
    fn: Callable[..., Any], args: tuple[Tree, ...], argnums: Argnums
) -> tuple[Arguments, AnnotatedTracing]:
    """With Python floats free to vary, unless the function needs them as they are."""
    for floats_vary in (True, False):
        arguments = Arguments.of(args, argnums, floats_vary)
        try:
            return arguments, AnnotatedTracing(fn, arguments)
        except (TypeError, AttributeError) as error:  # it ran on arrays, so tracers are the cause
            failure = error
    raise DeriveError(f"The function cannot be written out. {failure}") from failure


def _require_repeatable(
    fn: Callable[..., Any], arguments: Arguments, trace: AnnotatedTracing
) -> None:
    repeats = (AnnotatedTracing(fn, arguments, trace).program for _ in range(_REPEATS))
    first = trace.program.structure()
    if any(repeat.structure() != first for repeat in repeats):
        raise DeriveError(
            "The function does something different each time it is called, as a random draw, a "
            "counter or Dropout does, and derived code would repeat one call forever. Pass the "
            "random numbers in as an argument, or call model.eval()."
        )


def _eager(fn: Callable[..., Any], args: tuple[Tree, ...], argnums: Argnums) -> Tree:
    copies = map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, args)
    with no_grad(), np.errstate(all="ignore"):
        return value_and_grad(fn, argnums)(*copies)


def _other_cases(
    fn: Callable[..., Any], backprop: Backprop, args: tuple[Tree, ...], argnums: Argnums
) -> Iterator[tuple[tuple[Tree, ...], Tree]]:
    """Other values for each argument, and eager's result. Zeros and ones hide too much."""
    rng = np.random.default_rng(0)

    def moved(leaf: Any) -> Any:
        if type(leaf) is float:
            return leaf + rng.uniform(0.05, 0.1)
        array = np.asarray(plain(leaf))
        if array.dtype.kind != "f":
            return leaf
        return array + rng.uniform(0.05, 0.1, array.shape).astype(array.dtype)

    for position, arg in enumerate(args):
        others = (*args[:position], map_leaves(moved, arg), *args[position + 1 :])
        try:
            expected = _eager(fn, others, argnums)
            with np.errstate(all="ignore"):
                backprop(*others)
        except Exception:  # out of the function's domain, or refused by a check: no evidence
            continue
        if all(np.isfinite(array).all() for array in leaves(expected)):
            yield others, expected


def _agrees(backprop: Backprop, args: tuple[Tree, ...], expected: Tree) -> bool:
    try:
        with np.errstate(all="ignore"):
            results = backprop(*args)
    except (ValueError, IndexError):
        return False
    wanted = leaves(expected)
    largest = max(np.abs(array[np.isfinite(array)]).max(initial=0) for array in wanted)
    rounding = max(np.finfo(np.result_type(array, 1.0)).eps for array in wanted) ** 0.5
    return all(
        got.shape == want.shape and np.allclose(got, want, rounding, rounding * largest, True)
        for got, want in zip(leaves(results), wanted, strict=True)
    )


def _as_numpy(leaf: Any) -> Any:
    return np.asarray(plain(leaf)) if hasattr(leaf, "__array__") else leaf

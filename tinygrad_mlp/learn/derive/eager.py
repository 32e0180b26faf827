"""What derived code must reproduce: the engine's own value and gradient."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.mode import recording, setting, transform
from tinygrad_mlp.engine.sites import Site, is_users_file
from tinygrad_mlp.engine.transforms import Argnums, value_and_grad
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.learn.derive.arguments import DeriveError


def eager(fn: Callable[..., Any], args: tuple[Tree, ...], argnums: Argnums) -> Tree:
    """`value_and_grad(fn, argnums)` on copies of `args`."""
    args, differentiated = map_leaves(value_of, args), value_and_grad(fn, argnums)
    # Captured weights are constants, unless an enclosing transform needs their gradient.
    is_nested = recording.get() and transform.get() is not None
    with setting(recording, is_nested), np.errstate(all="ignore"):
        try:
            return differentiated(*_copies(args))
        except (TypeError, AttributeError, ValueError) as error:
            if type(error) is ValueError and not isinstance(error.__cause__, NotRecordableError):
                raise
        try:  # an ndarray's `x.dot(w)` cannot be recorded, but a Tensor's can
            value, gradient = differentiated(*map_leaves(_as_tensor, args))
        except Exception as error:
            fn(*_copies(args))  # a mistake of its own raises here
            raise DeriveError(f"The function cannot be written out. {_cited(error)}") from error
        with suppress(AttributeError):  # as it is on arrays, unless it needs a Tensor's methods
            plain = value_of(fn(*_copies(args)))
            value = value if isinstance(value, Tensor) else np.asarray(plain)
        return value, gradient


def _copies(args: tuple[Tree, ...]) -> Tree:
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, args)


def _as_tensor(leaf: Any) -> Any:
    return Tensor(leaf) if np.ndim(leaf) else leaf


def _cited(error: Exception) -> str:
    """The error's message, after the user's line that caused it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames[::-1] if is_users_file(f.filename)), frames[-1])
    site = Site(frame.filename, frame.lineno or 0)
    return f"It stops at {site}:\n    {site.text}\n{error.__cause__ or error}"


def nearby_cases(
    fn: Callable[..., Any], backprop: Callable[..., Tree], args: tuple[Tree, ...], argnums: Argnums
) -> Iterator[tuple[tuple[Tree, ...], Tree]]:
    """Other values for each argument, and eager's result. Zeros and ones hide too much."""
    rng = np.random.default_rng(0)

    def moved(leaf: Any) -> Any:
        if type(leaf) is float:
            return leaf + rng.uniform(0.05, 0.1)
        array = np.asarray(value_of(leaf))
        if array.dtype.kind != "f":
            return leaf
        return array + rng.uniform(0.05, 0.1, array.shape).astype(array.dtype)

    for position, arg in enumerate(args):
        others = (*args[:position], map_leaves(moved, arg), *args[position + 1 :])
        try:
            expected = eager(fn, others, argnums)
            with np.errstate(all="ignore"):
                backprop(*others)
        except Exception:  # out of the function's domain, or refused by a check: no evidence
            continue
        if all(np.isfinite(array).all() for array in leaves(expected)):
            yield others, expected


def agrees(backprop: Callable[..., Tree], args: tuple[Tree, ...], expected: Tree) -> bool:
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

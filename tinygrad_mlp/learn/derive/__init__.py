"""`derive`: the backprop of a function, written out as plain NumPy.

tracing.py traces the function on its arguments.py, batch.py frees that trace from its batch size,
and source.py writes it out under the names of naming.py. captures.py watches what was copied in.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.mode import recording, setting, transform
from tinygrad_mlp.engine.sites import Site, is_library_file
from tinygrad_mlp.engine.transforms import Argnums, value_and_grad
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.learn.derive.arguments import Arguments, DeriveError, Placeholder
from tinygrad_mlp.learn.derive.batch import Batch, find_batch
from tinygrad_mlp.learn.derive.captures import Captures
from tinygrad_mlp.learn.derive.source import Writer
from tinygrad_mlp.learn.derive.tracing import AnnotatedTracing

_REPEATS = 8  # two draws of a small random mask are too often the same
_PLAIN = (
    "Derived code is plain NumPy, so no gradient flows through it. Differentiate the function "
    "itself, or tg.value_and_grad of it; for the values alone, use .numpy()."
)


class Backprop:
    """Derived code. `source` is its text; a call runs that text and gives `(value, gradient)`.

    A call also checks what the text cannot: that the values copied into it have not changed, and,
    at the first call with each batch size, that the function treats that size like the others.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        trace: AnnotatedTracing,
        batch: Batch | None,
    ) -> None:
        writer = Writer(fn, arguments, trace, batch)
        self.source, self.name = writer.source, writer.name
        self._arguments, self._batch = arguments, batch
        self._captures = Captures(fn, arguments, trace)
        module: dict[str, Any] = {}
        exec(compile(self.source, f"<{self.name}>", "exec"), module)
        self._function: Callable[..., tuple[Any, Tree]] = module[self.name]

    def __call__(self, *args: Tree) -> tuple[Any, Tree]:
        self._captures.require_unchanged()
        result = self._function(*map_leaves(_as_numpy, args))  # which checks the shapes
        if self._batch:
            place = leaves(self._arguments.template).index(Placeholder(self._batch.members[0]))
            if not self._batch.fits(size := len(leaves(args)[place])):
                raise ValueError(
                    f"Derived for other batch sizes: with {size} rows the function does something "
                    "else. Call derive again on an example of this size."
                )
        return result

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
    arguments = Arguments.of(args, argnums, floats_vary=True)
    expected = _eager(fn, args, argnums)  # before tracing, so that a mistake gets its usual error
    if any(isinstance(result, Tensor) for result in leaves(expected)):
        raise DeriveError(f"The function captures a Tensor that is being differentiated. {_PLAIN}")
    try:
        trace = _trace(fn, arguments)
    except DeriveError:  # it may need its Python floats as they are
        arguments = Arguments.of(args, argnums, floats_vary=False)
        trace = _trace(fn, arguments)
    _require_repeatable(fn, arguments, trace)
    batch = find_batch(fn, arguments)
    if batch and batch.least == 2 and (wider := batch.with_one_row()):
        one_row = arguments.resized(batch.members, 1)
        row = one_row.holding(one_row.arrays)
        if _agrees(Backprop(fn, arguments, trace, wider), row, _eager(fn, row, argnums)):
            batch = wider
    if batch and batch.rows < batch.least:
        batch = None
    backprop = Backprop(fn, arguments, trace, batch)
    cases = [(args, expected), *_other_cases(fn, backprop, args, argnums)]
    if not all(_agrees(backprop, *case) for case in cases):
        raise DeriveError(
            "The derived code does not reproduce the function on or near these arguments. It "
            "may change from call to call, or treat traced arrays differently from real ones."
        )
    return backprop


def _trace(fn: Callable[..., Any], arguments: Arguments) -> AnnotatedTracing:
    try:
        return AnnotatedTracing(fn, arguments)
    except Exception as error:  # it ran eagerly, so tracers are the cause
        raise DeriveError(f"The function cannot be written out. {error}") from error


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
    """The value and the gradient that derived code must reproduce."""

    def with_arrays(convert: Callable[..., Any]) -> Tree:
        return map_leaves(lambda x: convert(x) if isinstance(x, np.ndarray) else x, plain)

    plain, differentiated = map_leaves(value_of, args), value_and_grad(fn, argnums)
    # Captured weights are constants, unless an enclosing transform needs their gradient.
    is_nested = recording.get() and transform.get() is not None
    with setting(recording, is_nested), np.errstate(all="ignore"):
        try:
            return differentiated(*with_arrays(np.copy))
        except (TypeError, AttributeError, ValueError) as error:
            if type(error) is ValueError and not isinstance(error.__cause__, NotRecordableError):
                raise
        value = np.asarray(value_of(fn(*with_arrays(np.copy))))  # a mistake of its own raises here
        try:  # an ndarray's `x.dot(w)` cannot be recorded, but a Tensor's can
            return value, differentiated(*with_arrays(Tensor))[1]
        except Exception as error:
            raise DeriveError(f"The function cannot be written out. {_cited(error)}") from error


def _cited(error: Exception) -> str:
    """The error's message, after the user's line that caused it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames[::-1] if not is_library_file(f.filename)), frames[-1])
    site = Site(frame.filename, frame.lineno or 0)
    return f"It stops at {site}:\n    {site.text}\n{error.__cause__ or error}"


def _other_cases(
    fn: Callable[..., Any], backprop: Backprop, args: tuple[Tree, ...], argnums: Argnums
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
    if isinstance(leaf, Tensor) and leaf.requires_grad and recording.get():
        raise NotRecordableError(_PLAIN)
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf

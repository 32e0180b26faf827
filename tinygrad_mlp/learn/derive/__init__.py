"""`derive`: the backprop of a function, written out as plain NumPy.

arguments.py  sort the arguments into arrays, which may vary, and settings
tracing.py    trace the value and the gradient, noting names, lines and branches
batch.py      free the trace from its batch size
source.py     write it out, under the names that naming.py chooses
eager.py      test the result against the engine
captures.py   notice when a value that was copied into it changes
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.mode import recording
from tinygrad_mlp.engine.transforms import Argnums
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.learn.derive.arguments import Arguments, DeriveError, Placeholder
from tinygrad_mlp.learn.derive.batch import find_batch
from tinygrad_mlp.learn.derive.captures import Captures
from tinygrad_mlp.learn.derive.eager import agrees, eager, nearby_cases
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

    def __init__(self, writer: Writer, captures: Captures) -> None:
        self.source, self.name, self._captures = writer.source, writer.name, captures
        self._arguments, self._batch = writer.arguments, writer.batch
        module: dict[str, Any] = {}
        exec(compile(self.source, f"<{self.name}>", "exec"), module)
        self._function: Callable[..., tuple[Any, Tree]] = module[self.name]

    def __call__(self, *args: Tree) -> tuple[Any, Tree]:
        if self._captures.have_moved() and self._batch:
            self._batch.checked.clear()  # a threshold on the size may have moved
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
    expected = eager(fn, args, argnums)  # before tracing, so that a mistake gets its usual error
    if any(isinstance(result, Tensor) for result in leaves(expected)):
        raise DeriveError(f"The function captures a Tensor that is being differentiated. {_PLAIN}")
    try:
        trace = _trace(fn, arguments)
    except DeriveError:  # it may need its Python floats as they are
        arguments = Arguments.of(args, argnums, floats_vary=False)
        trace = _trace(fn, arguments)
    _require_repeatable(fn, arguments, trace)
    batch, captures = find_batch(fn, arguments), Captures(fn, arguments, trace)
    if batch and batch.least == 2 and (wider := batch.with_one_row()):
        one_row = arguments.resized(batch.members, 1)
        row = one_row.holding(one_row.arrays)
        backprop = Backprop(Writer(fn, arguments, trace, wider), captures)
        if agrees(backprop, row, eager(fn, row, argnums)):
            batch = wider
    if batch and batch.rows < batch.least:
        batch = None
    backprop = Backprop(Writer(fn, arguments, trace, batch), captures)
    cases = [(args, expected), *nearby_cases(fn, backprop, args, argnums)]
    if not all(agrees(backprop, *case) for case in cases):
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


def _as_numpy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.requires_grad and recording.get():
        raise NotRecordableError(_PLAIN)
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf

"""The NumPy back end: a Python function of one call per step, each into a ready-made array.

On small arrays nearly all of NumPy's time goes into allocating results, making views and parsing
arguments. Here views are made once, and each step takes the call that has the least to parse.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from types import CodeType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.batch_axis import row_wise
from tinygrad_mlp.compiler.canonical import COMBINERS
from tinygrad_mlp.compiler.memory import Place, Plan
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sums import accumulator, is_long_product, long_product, sum_over

_NARROW = 12  # rows shorter than this leave NumPy's loops more overhead than work
_SMALL_PRODUCT = 1 << 18  # multiplications; np.dot starts sooner, but first zeroes its result


def narrow_matrices(program: Program, batch: list[Var]) -> set[Var]:
    """The matrices that NumPy handles faster column by column."""
    matrices = (var for var in row_wise(program, batch) if var.ndim == 2)
    return {var for var in matrices if var.shape[1] < min(_NARROW, var.shape[0])}


class Source:
    """A function that runs a plan's tasks, and returns True if one of its checks fails.

    Arrays, functions and settings reach it by name, so no text of the user's becomes code.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lines: list[str] = []
        self._places: dict[Place, str] = {}
        self._names: dict[Hashable, str] = {}
        self._objects: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "\n    ".join(["def run():", *self._lines, "return False\n"])

    @cached_property
    def _code(self) -> CodeType:
        return compile(self.text, "<compiled step>", "exec")

    def bind(self, arena: Array) -> Callable[[], bool]:
        """The function, working on this arena."""
        namespace: dict[str, Any] = {
            name: place.view(arena) for place, name in self._places.items()
        }
        namespace |= self._objects
        exec(self._code, namespace)
        run: Callable[[], bool] = namespace.pop("run")  # or the two would form a cycle
        return np.errstate(all="ignore")(run)

    def add_step(self, step: Var) -> None:
        assert step.op is not None
        forward, out = step.op.forward, self._plan[step]
        args = [self._plan[arg] if isinstance(arg, Var) else arg for arg in step.args]
        if step.kind == "assertion":
            self._lines.append(f"if not {self._name(args[0])}: return True")
        elif step.kind in ("astype", "copy"):
            self._lines.append(f"{self._name(out)}[...] = {self._name(args[0])}")
        elif step.kind == "matmul" and all(arg.ndim == 2 for arg in step.args):
            if is_long_product(*step.args):
                self._call(long_product, *args, into=out)
            else:
                self._add_product(args[0], args[1], out)
        elif step.kind == "sum" and _needs_wider_total(step):
            self._call(sum_over, args[0], step.settings["axis"], True, into=out)
        elif step.kind == "sum" and step.dtype.kind == "f" and _is_small_matrix(args[0]):
            self._add_sum(args[0], out)
        elif step.kind in COMBINERS:
            reduce = getattr(np, COMBINERS[step.kind]).reduce
            self._call(reduce, args[0], step.settings["axis"], None, out, True)
        elif step.kind == "where" and _is_zero(step.args[2]) and step.dtype.char in "fd":
            # Bits times 0 or 1 choose exactly, without the branch on which np.where stumbles.
            bits = np.dtype(f"i{step.dtype.itemsize}")
            self._call(np.multiply, args[1]._replace(dtype=bits), args[0], out._replace(dtype=bits))
        elif step.kind in ("maximum", "minimum"):  # these two want `out` by name
            self._call(forward, *args, out=out)
        elif isinstance(forward, np.ufunc):
            self._call(forward, *args, out, **step.settings)
        elif step.kind == "count_nonzero" and step.size == 1:
            self._call(forward, args[0], into=out)
        elif step.kind == "foreign":
            self._call(_run_foreign, step.op, step.settings, out, *args)
        else:
            self._call(forward, *args, into=out, **step.settings)

    def _add_product(self, a: Place, b: Place, out: Place) -> None:
        if out.strides[1] > 1:  # the transpose of a product is the reversed product of transposes
            a, b, out = b.transposed(), a.transposed(), out.transposed()
        is_small = 1 < a.shape[0] * a.shape[1] * b.shape[1] <= _SMALL_PRODUCT
        # np.dot treats a 1 x 1 operand as a scale, and BLAS scales even NaN by 0 to 0.
        takes_dot = is_small and a.shape[1] > 1 and out.dtype.kind == "f"
        self._call(np.ndarray.dot if takes_dot else np.matmul, a, b, out)

    def _add_sum(self, source: Place, out: Place) -> None:
        """A product with a vector of ones starts several times sooner than np.add.reduce."""
        if source.shape[-1] == out.shape[-1] > 1:
            source, out = source.transposed(), out.transposed()
        if source.shape[:-1] != out.shape[:-1] or source.shape[-1] == 1:
            self._call(np.add.reduce, source, None, None, out, True)
            return
        ones = np.ones(source.shape[-1], source.dtype)
        flat = out._replace(shape=out.shape[:-1], strides=out.strides[:-1])
        self._call(np.ndarray.dot, source, ones, flat)

    def _call(self, function: Any, *args: Any, into: Place | None = None, **settings: Any) -> None:
        words = [*map(self._name, args)]
        if "out" in settings:
            words.append(f"out={self._name(settings.pop('out'))}")
        if settings:
            words.append(f"**{self._object(settings, 'settings')}")
        call = f"{self._object(function, 'call')}({', '.join(words)})"
        self._lines.append(call if into is None else f"{self._name(into)}[...] = {call}")

    def _name(self, value: Any) -> str:
        if isinstance(value, Place):
            return self._places.setdefault(value, f"v{len(self._places)}")
        return self._object(value, "k")

    def _object(self, value: Any, prefix: str) -> str:
        if id(value) not in self._names:
            is_numpy = isinstance(value, np.ufunc) and getattr(np, value.__name__, None) is value
            name = value.__name__ if is_numpy else f"{prefix}{len(self._names)}"
            self._names[id(value)], self._objects[name] = name, value
        return self._names[id(value)]


def _is_zero(arg: Any) -> bool:
    return isinstance(arg, Var) and arg.constant is not None and not any(arg.constant.tobytes())


def _needs_wider_total(step: Var) -> bool:
    return accumulator(step.dtype, step.sources[0].size // max(step.size, 1)) != step.dtype


def _is_small_matrix(place: Place) -> bool:
    return len(place.shape) in (1, 2) and 1 < math.prod(place.shape) <= 1 << 14


class ShapeChangedError(ValueError):
    """The shape of what a user's op returns turns out to depend on values."""


def _run_foreign(op: Any, settings: dict[str, Any], out: Array, *args: Any) -> None:
    """Run a user's op that could not be traced through. It gets copies, which it may keep."""
    result = op.forward(*(a.copy() if isinstance(a, np.ndarray) else a for a in args), **settings)
    if np.shape(result) != out.shape:
        raise ShapeChangedError(
            f"{op.name} returned shape {np.shape(result)} now, and {out.shape} when it was traced. "
            'A compiled program has fixed shapes; use backend="eager".'
        )
    out[...] = result

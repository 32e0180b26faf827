"""Running an expression with a class of which little is known, and with our own Tensor."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.own_engine.cases import MATRIX, Shape
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import is_users_file
from tinygrad_mlp.ops.activations import leaky_relu, relu, sigmoid, softplus
from tinygrad_mlp.ops.softmax import log_softmax, softmax

_OUR_FUNCTIONS = vars(np) | {"relu": relu, "leaky_relu": leaky_relu, "sigmoid": sigmoid}
_OUR_FUNCTIONS |= {"softplus": softplus, "softmax": softmax, "log_softmax": log_softmax}
_MOST_LINES = 100_000
_STARTS = ("sum", "array of ones", "instance of ones", "implicit ones")
_SWITCHES = ("requires_grad", "require_grad", "needs_grad", "autograd")
_SIGNS_OF_ARRAYS = ("shape", "sum", "mean", "__matmul__", "matmul", "dot")


class Engine(NamedTuple):
    """One way to use a class: what its constructor is given, and how backward is started."""

    constructor: Callable[..., Any]
    options: dict[str, bool]
    shape: Shape
    takes_lists: bool  # or floats, and not ndarrays
    start: str  # one of _STARTS

    def leaf(self, array: Array) -> Any:
        leaf = self.constructor(
            array.tolist() if self.takes_lists else array.copy(), **self.options
        )
        if getattr(leaf, "requires_grad", None) is False:
            leaf.requires_grad = True
        return leaf

    def forward(self, text: str, inputs: dict[str, Array]) -> tuple[Any, dict[str, Any]]:
        """The result of the statements in `text`, and the leaves that they began with."""
        leaves = {name: self.leaf(array) for name, array in inputs.items() if name != "w"}
        variables = dict(leaves)
        for statement in text.split("; "):
            if statement == "h * w":  # their h may keep axes of length 1 that ours drops
                shape = numbers(variables["h"]).shape
                leaves["w"] = variables["w"] = self.leaf(np.resize(inputs["w"], shape))
            exec(_compiled(statement if " = " in statement else f"out = {statement}"), variables)
        return variables["out"], leaves

    def backward(self, out: Any) -> Any:
        """Find the gradients of the sum of `out`. Returns the node at which that began."""
        ones = np.ones(numbers(out).shape)
        root = out.sum() if self.start == "sum" and ones.size > 1 else out
        if self.start in ("sum", "implicit ones"):
            root.backward()
        else:
            root.backward(ones if self.start == "array of ones" else self.leaf(ones))
        return root


@contextmanager
def watching() -> Iterator[set[CodeType]]:
    """Collects the user's functions that run, and ends an endless loop with an error."""
    called, lines, debugger = set[CodeType](), count(), sys.gettrace()

    def trace(frame: FrameType, event: str, arg: Any) -> Any:
        if not is_users_file(frame.f_code.co_filename):
            return None
        if next(lines) > _MOST_LINES:
            raise TimeoutError(f"still running after {_MOST_LINES} lines: an endless loop?")
        called.add(frame.f_code)
        return trace

    sys.settrace(trace)
    try:
        yield called
    finally:
        sys.settrace(debugger)


def readings(constructor: Callable[..., Any]) -> Iterator[Engine]:
    """The ways in which the class can be used: with arrays if it is meant for them, else floats."""
    options = {}
    with suppress(ValueError):  # a class with no signature
        options = {k: True for k in inspect.signature(constructor).parameters if k in _SWITCHES}
    scalar = Engine(constructor, options, (), True, "implicit ones")
    if _is_for_arrays(scalar):
        for start in _STARTS:
            for takes_lists in (False, True):
                engine = Engine(constructor, options, MATRIX, takes_lists, start)
                if _can_start(engine):
                    yield engine
    yield scalar


def _is_for_arrays(scalar: Engine) -> bool:
    """A micrograd happens to accept arrays too, but must not be blamed for what it does to them."""
    try:
        leaf = scalar.leaf(np.array(1.5))
        return not np.isscalar(leaf.data) or any(hasattr(leaf, x) for x in _SIGNS_OF_ARRAYS)
    except Exception:
        return True


def _can_start(engine: Engine) -> bool:
    inputs = dict.fromkeys("ab", np.ones(MATRIX))
    if engine.start == "sum":  # whether its backward works is for the cases to tell
        with suppress(Exception), watching():
            total, _ = engine.forward("a.sum()", inputs)
            return numbers(total).size == 1 and hasattr(total, "backward")
        return False
    for text in ("a + b", "a * b"):
        with suppress(Exception), watching():
            engine.backward(out := engine.forward(text, inputs)[0])
            return numbers(out.grad).size > 1 or engine.start != "implicit ones"
    return False


def numbers(thing: Any) -> Array:
    """A number, a list, an array or an instance of their class, as an array. None counts as 0."""
    if hasattr(thing, "data") and not isinstance(thing, np.ndarray | np.generic):
        inner, shape = numbers(thing.data), getattr(thing, "shape", None)
        return inner.reshape(shape) if isinstance(shape, tuple) and inner.ndim == 1 else inner
    if isinstance(thing, list | tuple):
        return np.array([numbers(part) for part in thing])
    return np.array(0 if thing is None else thing, float)


def ours(text: str, inputs: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """The true value, and the gradients of its sum."""
    leaves = {name: Tensor(array, requires_grad=True) for name, array in inputs.items()}
    variables: dict[str, Any] = _OUR_FUNCTIONS | leaves
    *steps, last = re.sub(r"(\w)\.([a-z_]+)\(", r"\2(\1, ", text).split("; ")  # a.f() is f(a)
    exec(_compiled("; ".join([*steps, f"out = {last}"])), variables)
    variables["out"].sum().backward()
    return variables["out"].data, {name: numbers(leaf.grad) for name, leaf in leaves.items()}


@cache
def _compiled(statements: str) -> CodeType:
    return compile(statements, __file__, "exec")  # so that it is not taken for the user's code

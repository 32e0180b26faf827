"""Recognizing activations by what they do, however they were spelled.

`1 / (1 + np.exp(-z))` is four steps on the tape, and `z * (z > 0)` is two. But the person who
wrote them thinks of one function with one derivative, and makes their mistakes with that. So we
fuse each run of elementwise steps into a single op, and name it by trying it on a few numbers.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tinygrad_mlp.check.tape import Step, Tape, consumers, evaluate
from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.transforms import grad
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.ops.softmax import softmax, softmax_op

UNNAMED = "the activation"

_PROBE = np.linspace(-5, 5, 12)
_SYMBOLS = {"add": "+", "subtract": "-", "greater": ">", "multiply": "*", "divide": "/"}


class Activation(Op):
    """The elementwise function that leads from `source` through the steps of `body`."""

    def __init__(self, source: Step, body: Sequence[Step]) -> None:
        # The last step is about to be rewritten to use this op, so we keep a copy.
        self.source, self.body = source, [*body[:-1], replace(body[-1])]
        super().__init__(UNNAMED, self._apply, [self._rule])
        self._latest: tuple[Array, Array] | None = None
        self.curve = self._apply(_PROBE)
        self.name = next((name for name in ACTIVATIONS if self._is(_curve(name))), UNNAMED)

    def slope(self, z: Array) -> Array:
        """The derivative at `z`, from the rules of the ops inside."""
        slope: Array = grad(lambda z: np.sum(self._apply(z)))(z)
        if np.isfinite(slope).all():
            return slope
        # Far out, exp(-z) overflows and the chain rule meets 0 * inf. The curve itself is fine.
        step = 1e-6 * np.maximum(abs(z), 1)
        measured = (self._apply(z + step) - self._apply(z - step)) / (2 * step)
        return np.where(np.isfinite(slope), slope, measured)

    @property
    def is_straight(self) -> bool:
        return self._is(np.linspace(self.curve[0], self.curve[-1], len(_PROBE)))

    def _apply(self, z: Value) -> Value:
        return evaluate(self.body, {self.source: z})[self.body[-1]]

    def _rule(self, grad: Array, out: Array, z: Array) -> Value:
        if self._latest is None or not np.array_equal(self._latest[0], z):
            self._latest = z, self.slope(z)  # every replay will ask for the same z
        return grad * self._latest[1]

    def _is(self, curve: Array) -> bool:
        return bool(np.all(abs(self.curve - curve) <= 1e-9 * abs(curve)))


def fuse_activations(steps: Sequence[Step], hidden: Container[Step]) -> None:
    """Rewrite the last step of each activation to be all of it.

    A function that we have no name for counts only among the `hidden` steps. After the last
    layer it is more likely a part of the loss, such as a square or a logarithm.
    """
    users = consumers(steps)
    runs: dict[Step, list[Step]] = {}  # the steps that are elementwise functions of each source
    source_of: dict[Step, Step] = {}
    for step in steps:
        sources = {source_of.get(source, source) for source in step.sources}
        if len(sources) == 1 and _is_elementwise(step):
            step.inputs = [x if isinstance(x, Step) else np.ravel(x)[0] for x in step.inputs]
            source_of[step] = sources.pop()
            runs.setdefault(source_of[step], []).append(step)

    for source, run in runs.items():
        while options := [Activation(source, run[:end]) for end in _ends(source, run, users)]:
            chosen = next((option for option in options if option.name != UNNAMED), options[-1])
            last, run = run[len(chosen.body) - 1], run[len(chosen.body) :]
            if chosen.name != UNNAMED or (last in hidden and not chosen.is_straight):
                last.op, last.inputs, last.settings = chosen, [source], {}
            source = last


def _is_elementwise(step: Step) -> bool:
    """Whether the step treats each element by itself, and all of them alike."""
    if any(source.out.shape != step.out.shape for source in step.sources) or not step.out.size:
        return False
    if any(np.size(x) == 0 or np.any(x != np.ravel(x)[0]) for x in step.constants):
        return False
    if isinstance(step.op.forward, np.ufunc):
        return step.op.forward.signature is None

    def on(probe: Array) -> Array:
        inputs = [
            probe.astype(x.out.dtype) if isinstance(x, Step) else np.ravel(x)[0]
            for x in step.inputs
        ]
        return np.asarray(step.op.forward(*inputs, **step.settings))

    try:
        whole, pieces = on(_PROBE), np.concatenate([on(_PROBE[:5]), on(_PROBE[5:])])
        return whole.shape == _PROBE.shape and np.allclose(whole, pieces, equal_nan=True)
    except Exception:  # an op that insists on its own shapes is not elementwise
        return False


def _ends(source: Step, run: Sequence[Step], users: dict[Step, list[Step]]) -> Iterator[int]:
    """Each length at which `run` can be cut, with nothing but its last step needed later."""
    awaited = set(users[source]) & set(run)
    for length, step in enumerate(run, 1):
        awaited.discard(step)
        if not awaited and step.out.dtype.kind == "f":
            yield length
        awaited.update(users[step])


def fuse_softmax(logits: Step, users: dict[Step, list[Step]]) -> None:
    """Rewrite the step that holds the softmax of `logits`, if there is one, to be a single op."""
    axes = [axis for axis, length in enumerate(logits.out.shape) if length > 1]
    expected = {axis: softmax(logits.out, axis) for axis in axes}
    nearby = list(users[logits])
    for step in nearby:
        if step.out.shape != logits.out.shape:
            continue
        for axis, probabilities in expected.items():
            if np.allclose(step.out, probabilities, rtol=1e-12, atol=0):
                step.op, step.inputs, step.settings = softmax_op, [logits], {"axis": axis}
                return
        nearby += [user for user in users[step] if user not in nearby]


@cache
def _curve(name: str) -> Array:
    return np.asarray(ACTIVATIONS[name](_PROBE))


def textbook_slope(name: str, z: Value, a: Value) -> Value:
    """The library's rule for the activation `name`, told that the input was z and the output a."""
    node = ACTIVATIONS[name](Tensor(0.0, requires_grad=True)).origin
    return node.op.pull_back(0, 1, a, [z], node.settings)


@cache
def formula(name: str) -> str:
    """That rule as NumPy source, such as "1 - a**2": run it on a tape, and read the tape back."""
    tape = Tape([_PROBE, _PROBE])
    root = tape.run(lambda tensors: textbook_slope(name, *tensors))
    variables = dict(zip(tape.parameters, "za", strict=True))

    def source(x: Any, bracketed: bool = False) -> str:
        if not isinstance(x, Step):
            return f"{x:.4g}"
        if x in variables:
            return variables[x]
        symbol = _SYMBOLS.get(x.op.name)
        if symbol is None:
            return f"{x.op.name}({', '.join(map(source, x.inputs))})"
        if symbol == "*" and not isinstance(x.inputs[0], Step) and x.inputs[0] == 1:
            return source(x.inputs[1], bracketed)
        left, right = (source(part, x.op.name in ("multiply", "divide")) for part in x.inputs)
        if symbol == "*" and left == right:
            return f"{left}**2"
        return f"({left} {symbol} {right})" if bracketed else f"{left} {symbol} {right}"

    return source(root)

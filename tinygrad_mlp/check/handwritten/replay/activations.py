"""Recognizing activations by what they do, however they were spelled.

`1 / (1 + np.exp(-z))` is four recorded steps, and `z * (z > 0)` is two. But the person who
wrote them thinks of one function with one derivative, which may be saturated or rounded. So we
fuse each run of elementwise steps into a single op, and name it by trying it on a few numbers.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.transforms import grad
from tinygrad_mlp.ops.activations import ACTIVATIONS

UNNAMED = "the activation"

_PROBE = np.linspace(-5, 5, 12)


class Activation(Op):
    """The elementwise function that leads from `source` through the steps of `body`."""

    def __init__(self, source: Var, body: Sequence[Var]) -> None:
        # The last step is about to be rewritten to use this op, so we keep a copy.
        last = replace(body[-1])
        self.program = Program([source], [*body[:-1], last], [last])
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
        return self.program.evaluate(z)[self.program.outputs[0]]

    def _rule(self, grad: Array, out: Array, z: Array) -> Value:
        if self._latest is None or not np.array_equal(self._latest[0], z):
            self._latest = z, self.slope(z)  # every replay will ask for the same z
        return grad * self._latest[1]

    def _is(self, curve: Array) -> bool:
        return bool(np.all(abs(self.curve - curve) <= 1e-9 * abs(curve)))


def fuse_activations(program: Program, hidden: Container[Var]) -> None:
    """Rewrite the last step of each activation to be all of it.

    A function that we have no name for counts only among the `hidden` steps. After the last
    layer it is more likely a part of the loss, such as a square or a logarithm.
    """
    users = program.consumers()
    runs: dict[Var, list[Var]] = {}  # the steps that are elementwise functions of each source
    source_of: dict[Var, Var] = {}
    for step in program.steps:
        sources = {source_of.get(source, source) for source in step.sources}
        if len(sources) == 1 and _treats_all_alike(step):
            step.args = tuple(x if isinstance(x, Var) else np.ravel(x)[0] for x in step.args)
            source_of[step] = sources.pop()
            runs.setdefault(source_of[step], []).append(step)

    for source, run in runs.items():
        while options := [Activation(source, run[:end]) for end in _ends(source, run, users)]:
            chosen = next((option for option in options if option.name != UNNAMED), options[-1])
            last, *run = run[len(chosen.program.steps) - 1 :]
            if chosen.name != UNNAMED or (last in hidden and not chosen.is_straight):
                last.redefine(chosen, (source,), {})
            source = last


def _treats_all_alike(step: Var) -> bool:
    """Whether the step applies one and the same function to each element."""
    if not step.is_elementwise or not step.size or any(x.shape != step.shape for x in step.sources):
        return False
    return all(isinstance(x, Var) or np.all(x == np.ravel(x)[0]) for x in step.args)


def _ends(source: Var, run: Sequence[Var], users: dict[Var, list[Var]]) -> Iterator[int]:
    """Each length at which `run` can be cut, with nothing but its last step needed later."""
    awaited = set(users[source]) & set(run)
    for length, step in enumerate(run, 1):
        awaited.discard(step)
        if not awaited and step.dtype.kind == "f":
            yield length
        awaited.update(users[step])


@cache
def _curve(name: str) -> Array:
    return np.asarray(ACTIVATIONS[name](_PROBE))

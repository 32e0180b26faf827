"""The mistakes that show no simple pattern. Each is a hook to plant in a replay.

A hook is called as `hook(node, rule, error, inputs)` in place of the right `rule`. No hook
knows any derivative: it only misuses the right one, as a person would.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.common.patterns import Clue, Counts
from tinygrad_mlp.check.common.report import listing
from tinygrad_mlp.check.handwritten.replay.activations import UNNAMED, formula, textbook_slope
from tinygrad_mlp.check.handwritten.replay.network import (
    Edge,
    Hook,
    Hooks,
    Inputs,
    Network,
    Replay,
    Rule,
    constants,
    edges,
)
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Node
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.ops.elementwise import divide, multiply
from tinygrad_mlp.ops.indexing import index
from tinygrad_mlp.ops.softmax import softmax, softmax_op

_LEGEND = {"z": "z is its input", "a": "a is its output"}
_FEW = 4  # up to this many places are also tried one at a time


class Mistake(NamedTuple):
    """What to say, and what to plant to find out whether it is true."""

    clue: Clue
    hooks: Hooks


@dataclass
class WrongLayer:
    """A layer whose gradient is wrong, and the `steps` from it up to the next layer."""

    replay: Replay
    parameters: list[int]
    steps: list[Var]
    names: list[str]
    counts: Counts
    claims: list[Array]
    rate: Callable[[Callable[[float], Hooks]], float]  # the learning rate: known, fitted, or 0

    @property
    def network(self) -> Network:
        return self.replay.network

    def suspects(self) -> list[Mistake]:
        """Every mistake that could have been made here."""
        found = [mistake for family in _FAMILIES for mistake in family(self)]
        # There are dozens of ways to get an argument wrong, so it is quicker to try those last.
        return sorted(found, key=lambda mistake: mistake.clue.kind == "wrong_derivative_argument")

    def incoming(self) -> list[Edge]:
        """The edges by which the error arrives at these steps."""
        own = set(self.steps)
        return [(s, k) for s, k in edges(self.network.steps) if s.args[k] in own]


def _mistake(kind: str, story: str, where: str, hooks: Hooks) -> Mistake:
    return Mistake(Clue(kind, f"Your gradient is what results when {story}", where, 2), hooks)


def _at(steps: Sequence[Var], hook: Hook) -> Hooks:
    return dict.fromkeys(edges(steps), hook)


def _lines(steps: Sequence[Var]) -> str:
    return listing(str(step.site) for step in steps)


def _groups(steps: Sequence[Var], alike: Callable[[Var], Hashable]) -> list[list[Var]]:
    """The sets of steps that one slip could affect: all that are alike, one line's, or just one."""
    keys = [alike, lambda step: (alike(step), step.site)] + [id] * (len(steps) <= _FEW)
    groups: dict[Hashable, list[Var]] = {}
    for key, step in product(keys, steps):
        groups.setdefault((key, key(step)), []).append(step)
    return [list(group) for group in dict.fromkeys(map(tuple, groups.values()))]


def _skip(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
    return error


def _twice(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
    return rule(rule(error, inputs), inputs)


def _drop(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
    return rule(np.zeros_like(error), inputs)


def _activations(layer: WrongLayer) -> Iterator[Mistake]:
    """An activation's derivative left out, repeated, or given the wrong argument."""
    found = [step for step in layer.network.activations if step in layer.steps]
    for steps in _groups(found, _name):
        name = _name(steps[0])
        where, remedy = f"{name} ({_lines(steps)})", _remedy(name)
        aside = " A mask of `a >= 0` does this too: it lets everything through." * (name == "relu")
        story = f"the derivative of {{}} is left out: {remedy}{aside}"
        yield _mistake("missing_derivative", story, where, _at(steps, _skip))

        story = "the error is multiplied by the derivative of {} once too often."
        if not layer.network.depth[steps[0]]:
            story += " With cross-entropy, output minus target already includes it."
        yield _mistake("extra_derivative", story, where, _at(steps, _twice))

        for slip, hook in _wrong_arguments(name, layer.counts):
            story = f"the derivative of {{}} {slip}. Instead, {remedy}"
            yield _mistake("wrong_derivative_argument", story, where, _at(steps, hook))


def _name(step: Var) -> str:
    return step.op.name if step.op else ""


def _remedy(name: str) -> str:
    if name == UNNAMED or not (factor := formula(name)):
        return "multiply the error there by its derivative at its own input."
    legend = [text for x, text in _LEGEND.items() if re.search(rf"\b{x}\b", factor)]
    return f"multiply the error by {factor} there, where {listing(legend)}."


def _wrong_arguments(name: str, counts: Counts) -> Iterator[tuple[str, Hook]]:
    """The ways to misuse a derivative, be it written in terms of the input z or the output a."""

    def in_z(node: Any, x: Array) -> Value:
        return node.op.slope(x)

    def in_a(node: Node, x: Array) -> Value:
        return textbook_slope(name, x, x)

    def given_a(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
        return error * in_z(node, node.out)

    def given_z(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
        return error * in_a(node, inputs[0])

    def given_error(slope: Callable[[Node, Array], Value], unit: float, as_factor: bool) -> Hook:
        def hook(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
            return slope(node, unit * error) * (error if as_factor else 1 / unit)

        return hook

    yield "is given the activation's output where it expects its input", given_a
    if name != UNNAMED:
        yield "is given the activation's input where it expects its output", given_z
    # The user's error may be a multiple of ours: they may divide by N last, or negate it.
    n, c = counts.batch or 1, counts.outputs or 1
    units = dict.fromkeys(a * b for a in (1, -1, 0.5, -0.5) for b in (1, n, n * c))
    slopes = [in_z] if name == UNNAMED else [in_z, in_a]
    for unit, slope, as_factor in product(units, slopes, (False, True)):
        yield "is applied to the error, as in f'(error)", given_error(slope, unit, as_factor)


def _softmax(layer: WrongLayer) -> Iterator[Mistake]:
    """Y - T taken for the error at the logits, under a loss that is not cross-entropy."""
    if steps := [step for step in layer.steps if step.op is softmax_op]:
        story = (
            "the derivative of softmax ({}) is left out. Only with cross-entropy does it cancel; "
            "with any other loss, the error has to pass back through softmax."
        )
        yield _mistake("missing_derivative", story, _lines(steps), _at(steps, _skip))


def _outputs(layer: WrongLayer) -> Iterator[Mistake]:
    """The error at the last layer multiplied by a derivative that it does not need."""
    steps = [step for step in layer.network.outputs if step in layer.steps]
    if not steps:
        return

    def extra(name: str, change: Callable[[Array, Array], Array], remedy: str) -> Mistake:
        story = f"the error at the output ({{}}) is multiplied by the derivative of {name}. "
        hooks = _at(steps, lambda node, rule, error, inputs: rule(change(error, node.out), inputs))
        return _mistake("extra_derivative", story + remedy, _lines(steps), hooks)

    def diagonal(axis: int, error: Array, z: Array) -> Value:
        # Taken element by element, softmax has the same formula for its slope as the sigmoid.
        return error * textbook_slope("sigmoid", z, softmax(z, axis))

    def jacobian(axis: int, error: Array, z: Array) -> Value:
        return softmax_op.pull_back(0, error, softmax(z, axis), [z], {"axis": axis})

    def elementwise(name: str, error: Array, z: Array) -> Value:
        return error * textbook_slope(name, z, ACTIVATIONS[name](z))

    included = "With cross-entropy, output minus target already includes it: remove that factor."
    for axis, change in product(range(min(s.ndim for s in steps)), (diagonal, jacobian)):
        yield extra("softmax", partial(change, axis), included)
    for name in ACTIVATIONS:
        remedy = included if name == "sigmoid" else "That is for the hidden layers only."
        yield extra(name, partial(elementwise, name), remedy)


def _dropout(layer: WrongLayer) -> Iterator[Mistake]:
    """A mask that the forward pass applies and the backward pass forgets."""

    def is_rescaling(step: Var) -> bool:
        return step.op in (multiply, divide) and [np.size(x) for x in constants(step)] == [1]

    network = layer.network
    masked = [step for step in network.masks if step in layer.steps]
    story = "the mask at {} is left out of the backward pass: multiply the error by it there too."
    for steps in _groups(masked, lambda _: None):
        beside = [x for step in steps for x in (*step.sources, *network.users[step])]
        for skipped in (steps, steps + list(filter(is_rescaling, beside))):
            yield _mistake("missing_derivative", story, _lines(steps), _at(skipped, _skip))


def _early_updates(layer: WrongLayer) -> Iterator[Mistake]:
    """The error sent back through weights that have already taken their step."""
    network, point = layer.network, layer.replay.point
    places = [
        (step, position)
        for step, position in layer.incoming()
        if step.args[position] not in network.weights
        and len(step.sources) == 2
        and step.args[1 - position] in network.weights
        and step.kind in ("matmul", "multiply")
    ]
    weights = {step.args[1 - position] for step, position in places}
    moved = {k for weight in weights for k in network.behind[weight]}
    if not moved or any(layer.claims[k].shape != point[k].shape for k in moved):
        return
    recipe = Program(network.parameters, network.steps, [*weights]).pruned()

    def hooks(rate: float) -> Hooks:
        updated = (w - rate * layer.claims[k] if k in moved else w for k, w in enumerate(point))
        values = recipe.evaluate(*updated)

        def hook(step: Var, node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
            pairs = zip(step.args, inputs, strict=True)
            return rule(error, [values[x] if x in weights else old for x, old in pairs])

        return {(step, position): partial(hook, step) for step, position in places}

    story = (
        "the error passes back through {} after the update, not before. Compute all the "
        "gradients first, and only then change the weights."
    )
    names = listing(layer.names[k] for k in sorted(moved))
    where = f"{names} (used at {_lines([step for step, _ in places])})"
    if (rate := layer.rate(hooks)) > 0:
        yield _mistake("updated_too_early", story, where, hooks(rate))


def _overwrites(layer: WrongLayer) -> Iterator[Mistake]:
    """`=` for `+=`: of the uses of a weight or a hidden value, only one sends its share back."""
    network = layer.network
    story = (
        "only one use of {} counts. Whatever is used more than once gets the sum of the "
        "gradients from all its uses: write += instead of =."
    )

    def keeping(choice: int, shared: Sequence[Sequence[Edge]]) -> Hooks:
        return {edge: _drop for uses in shared for edge in uses if edge != uses[choice]}

    reused = [k for k in layer.parameters if len(network.uses[k]) > 1]
    for group in [reused] * bool(reused) + [[k] for k in reused] * (len(reused) > 1):
        shared = [network.uses[k] for k in group]
        count = min(map(len, shared))
        for choice in (0, -1, *(range(1, count - 1) if count <= _FEW else ())):
            lines = _lines([uses[choice][0] for uses in shared])
            where = f"a reused weight ({lines})"
            yield _mistake("not_accumulated", story, where, keeping(choice, shared))

    forks = [
        step
        for step in layer.steps
        if len(network.users[step]) > 1 and network.depth[step] and step not in network.weights
    ]
    for steps, choice in product(_groups(forks, lambda _: None), (0, -1)):
        shared = [[(u, k) for u, k in edges(network.users[s]) if u.args[k] is s] for s in steps]
        where = f"the value made at {_lines(steps)}"
        yield _mistake("not_accumulated", story, where, keeping(choice, shared))


def _repeats(layer: WrongLayer) -> Iterator[Mistake]:
    """`grad[rows] += error`, which keeps only the last error for a row that comes up twice."""

    def last_only(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
        whole, *indices = inputs
        picked = index(np.arange(whole.size).reshape(whole.shape), *indices, **node.settings)
        _, from_the_end = np.unique(picked.ravel()[::-1], return_index=True)
        keep = np.zeros(picked.shape)
        keep.flat[picked.size - 1 - from_the_end] = 1
        return rule(error * keep, inputs)

    story = (
        "a repeated index at {} counts only once. `grad[rows] += error` does not add up "
        "repeats; np.add.at(grad, rows, error) does."
    )
    lookups = [step for step in layer.steps if step.op is index and len(step.args) > 1]
    for steps in _groups([s for s in lookups if isinstance(s.args[0], Var)], lambda _: None):
        yield _mistake("not_accumulated", story, _lines(steps), _at(steps, last_only))


def _last_sample(layer: WrongLayer) -> Iterator[Mistake]:
    """`=` for `+=` in a loop over the samples, beside a loss that takes them all at once."""

    def last_only(axis: int, node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
        kept = np.zeros_like(error)
        np.moveaxis(kept, axis, 0)[-1] = np.moveaxis(error, axis, 0)[-1]
        return rule(kept, inputs)

    story = (
        "only the last of the {} samples counts. The gradient of a batch is the sum over its "
        "samples: in the loop, write += instead of =."
    )
    batch = layer.counts.batch
    for step in layer.network.outputs:
        for axis, length in enumerate(step.shape):
            if step in layer.steps and length == batch > 1:
                hooks = _at([step], partial(last_only, axis))
                yield _mistake("not_accumulated", story, str(batch), hooks)


_FAMILIES = (
    _activations,
    _softmax,
    _outputs,
    _dropout,
    _early_updates,
    _overwrites,
    _repeats,
    _last_sample,
)

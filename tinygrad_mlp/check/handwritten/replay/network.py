"""A recorded loss read as a network of layers, and its backward pass replayed with hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tinygrad_mlp.check.common.differences import Point
from tinygrad_mlp.check.common.reference import largest
from tinygrad_mlp.check.handwritten.replay.activations import (
    Activation,
    fuse_activations,
)
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Node, Origin, Tensor, unbroadcast, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.ops.elementwise import multiply
from tinygrad_mlp.ops.essentials import matmul

Edge: TypeAlias = tuple[Var, int]  # a step, and the position of one of its inputs
Inputs: TypeAlias = Sequence[Value]
Rule: TypeAlias = Callable[[Array, Inputs], Value]  # from the error to one input's share of it
Hook: TypeAlias = Callable[[Node, Rule, Array, Inputs], Value]  # what runs in a Rule's place
Hooks: TypeAlias = Mapping[Edge, Hook]


class Network:
    """A recorded loss with its `values`, activations fused and layers told apart."""

    def __init__(self, program: Program, values: Mapping[Var, Array]) -> None:
        self.program, self.values, self.parameters = program, values, program.inputs
        self._survey()
        fuse_activations(self.program, {step for step in self.steps if self.depth[step]})
        self._survey()

    def _survey(self) -> None:
        self.program = self.program.pruned()
        self.steps, self.users = self.program.steps, self.program.consumers()

        # The parameters behind each step. A "weight" is one of them that has met no data yet.
        self.behind = {step: frozenset([k]) for k, step in enumerate(self.parameters)}
        self.weights = set(self.parameters)
        for step in self.steps:
            self.behind[step] = frozenset().union(*(self.behind[s] for s in step.sources))
            alone = len(self.behind[step]) == 1 and all(np.size(x) == 1 for x in constants(step))
            if alone and self.weights.issuperset(step.sources) and step.op is not matmul:
                self.weights.add(step)

        # The number of matrix products between each step and the loss.
        self.depth: dict[Var, int] = {}
        for step in reversed(self.steps):
            onward = (self.depth[user] + (user.op is matmul) for user in self.users[step])
            self.depth[step] = min(onward, default=0)

        # Where each parameter enters the network. A penalty is added as a scalar, and is no use.
        self.uses: list[list[Edge]] = [[] for _ in self.parameters]
        for step, position in edges(self.steps):
            source = step.args[position]
            is_penalty = source.ndim == step.ndim == 0 and source not in self.parameters
            if source in self.weights and step not in self.weights and not is_penalty:
                self.uses[min(self.behind[source])].append((step, position))

        # The outputs of the last layer: the steps after which no parameter enters.
        entries = {step for uses in self.uses for step, _ in uses}
        inner: set[Var] = set()
        for step in reversed(self.steps):
            if step in entries or step in inner:
                inner.update(step.sources)
        self.outputs = [step for step in self.steps if step in entries and step not in inner]

    @property
    def layers(self) -> list[list[int]]:
        """The parameters of each layer, starting from the loss."""
        depths = [min((self.depth[step] for step, _ in uses), default=0) for uses in self.uses]
        return [[k for k, d in enumerate(depths) if d == depth] for depth in sorted(set(depths))]

    def counts(self) -> tuple[int, int]:
        """The number of samples, and of outputs for each."""
        if not self.outputs:
            return 0, 0
        # The outputs that one weight makes are samples; another weight makes another output.
        samples: Counter[bytes] = Counter()
        for output in self.outputs:
            # A bias may be one number for all the outputs, so a product before it knows better.
            products = (s for s in output.sources if s.op is matmul and self.weights & {*s.sources})
            step = next(products, output)
            position, weight = next(
                (k, x) for _, k in edges([step]) if (x := step.args[k]) in self.weights
            )
            width = max(weight.size, 1)
            if step.op is matmul:
                width = max(weight.shape[-1 if position else -2], 1) if weight.ndim > 1 else 1
            samples[self.values[weight].tobytes()] += output.size // width
        return max(samples.values()), width * len(samples)

    @property
    def activations(self) -> list[Var]:
        """Except for a ReLU in the loss that changes nothing: that is np.clip(p, 0, 1)."""
        fused = [step for step in self.steps if isinstance(step.op, Activation)]
        at = self.values
        return [s for s in fused if self.depth[s] or not np.array_equal(at[s], at[s.args[0]])]

    def saturated(self) -> list[str]:
        """The activations that are flat at nearly all of their inputs."""
        return [name for name, slope in self._slopes() if np.mean(abs(slope) < 1e-3) > 0.9]

    def idle(self) -> list[str]:
        """The activations that pass the error back unchanged, as tanh does near 0."""
        slopes = self._slopes()
        busy = {name for name, slope in slopes if largest(slope - 1) > 1e-4}
        return [name for name, _ in slopes if name not in busy]

    def _slopes(self) -> list[tuple[str, Array]]:
        return [
            (f"{step.op.name} ({step.site})", step.op.slope(self.values[step.args[0]]))
            for step in self.activations
            if isinstance(step.op, Activation)
        ]

    @property
    def masks(self) -> list[Var]:
        """The steps that multiply a hidden layer by zeros and one other number, as dropout does."""

        def is_mask(x: Value) -> bool:
            return np.size(x) > 1 and not np.all(x) and len(np.unique(x)) == 2

        products = [step for step in self.steps if step.op is multiply and self.depth[step]]
        return [step for step in products if any(map(is_mask, constants(step)))]


def edges(steps: Iterable[Var]) -> list[Edge]:
    """The edges along which `steps` send their error back."""
    return [(s, k) for s in steps for k, given in enumerate(s.args) if isinstance(given, Var)]


def constants(step: Var) -> list[Value]:
    """The arguments that depend on no parameter."""
    return [arg for arg in step.args if not isinstance(arg, Var)]


class Replay:
    """One forward pass of a network, whose backward pass can be run again and again."""

    def __init__(self, network: Network, point: Point) -> None:
        self.network, self.point = network, point
        self._leaves = [Tensor(array, requires_grad=True) for array in point]
        tensors = network.program.evaluate(*self._leaves)
        self._loss: Tensor = tensors[network.program.outputs[0]]
        self._step_of = {tensor.origin: step for step, tensor in tensors.items()}

    def gradients(
        self, planted: Sequence[Hooks] = (), wanted: Iterable[int] | None = None
    ) -> dict[int, Array]:
        """The gradient of the `wanted` parameters, with the `planted` hooks in force."""
        wanted = frozenset(range(len(self.point)) if wanted is None else wanted)

        def shares(node: Node, grad: Value) -> Iterator[tuple[Origin, Value]]:
            step = self._step_of[node]
            for position in node.wanted:
                if self.network.behind[step.args[position]] & wanted:
                    rule: Rule = partial(_true_rule, node, position)
                    for hooks in planted:
                        if hook := hooks.get((step, position)):
                            rule = partial(hook, node, rule)
                    share = unbroadcast(rule(grad, node.values), node.values[position])
                    yield node.inputs[position], share

        found = walk({self._loss.origin: np.ones(self._loss.shape, self._loss.dtype)}, shares)
        return {
            k: np.asarray(found.get(self._leaves[k].origin, np.zeros(self.point[k].shape)))
            for k in sorted(wanted)
        }

    def sensitivity(self, exact: Mapping[int, Array]) -> list[float]:
        """How much each gradient moves per unit of rounding error in a hand-written backward pass.

        This is what tells rounding from a bug in a saturated network: `1 - a**2` and `Y - T` are
        only ever right to the last digit of 1, however tiny their true values are.
        """
        rng, size = np.random.default_rng(0), 1e-6

        def noise(like: Array) -> Array:
            return rng.uniform(-size, size, np.shape(like))

        def anywhere(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
            return rule(error + error * noise(error), inputs)

        def in_slope(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
            return rule(error, inputs) + error * noise(error)

        def in_output(node: Node, rule: Rule, error: Array, inputs: Inputs) -> Value:
            return rule(error + noise(error), inputs)

        network = self.network
        places = {
            anywhere: network.steps,
            in_slope: network.activations,
            in_output: network.outputs,
        }
        noisy = self.gradients([dict.fromkeys(edges(at), hook) for hook, at in places.items()])
        return [largest(noisy[k] - exact[k]) / size for k in exact]


def _true_rule(node: Node, position: int, error: Array, inputs: Inputs) -> Value:
    return node.op.pull_back(position, error, node.out, inputs, node.settings)

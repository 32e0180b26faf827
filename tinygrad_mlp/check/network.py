"""A recorded loss read as a network of layers, and its backward pass replayed with a twist."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tinygrad_mlp.check.activations import Activation, fuse_activations, fuse_softmax
from tinygrad_mlp.check.differences import Point
from tinygrad_mlp.check.reference import largest
from tinygrad_mlp.check.tape import Step, consumers, evaluate, leading_to
from tinygrad_mlp.engine.core import Node, Tensor, walk
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import restricted
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting
from tinygrad_mlp.ops.elementwise import multiply
from tinygrad_mlp.ops.essentials import matmul

Edge: TypeAlias = tuple[Step, int]  # a step, and the position of one of its inputs
Inputs: TypeAlias = Sequence[Value]
Pull: TypeAlias = Callable[[Array, Inputs], Value]  # from the error to one input's share of it
Twist: TypeAlias = Callable[[Step, Pull, Array, Inputs], Value]  # what happens in a Pull's place
Twists: TypeAlias = Mapping[Edge, Twist]


class Network:
    """The steps from `parameters` to `root`, with activations fused and layers told apart."""

    def __init__(self, parameters: list[Step], steps: list[Step], root: Step) -> None:
        self.parameters, self.root = parameters, root
        self._survey(steps)
        for output in self.outputs:
            fuse_softmax(output, self.users)
        self._survey(steps)
        fuse_activations(self.steps, {step for step in self.steps if self.depth[step]})
        self._survey(steps)

    def _survey(self, steps: list[Step]) -> None:
        self.steps = leading_to(self.root, steps)
        self.users = consumers(self.steps)

        # The parameters behind each step. A "weight" is one of them that has met no data yet.
        self.behind = {step: frozenset([k]) for k, step in enumerate(self.parameters)}
        self.weights = set(self.parameters)
        for step in self.steps:
            if step.sources:
                self.behind[step] = frozenset().union(*(self.behind[s] for s in step.sources))
                alone = len(self.behind[step]) == 1 and all(np.size(x) == 1 for x in step.constants)
                if alone and self.weights.issuperset(step.sources) and step.op is not matmul:
                    self.weights.add(step)

        # The number of matrix products between each step and the loss.
        self.depth: dict[Step, int] = {}
        for step in reversed(self.steps):
            onward = (self.depth[user] + (user.op is matmul) for user in self.users[step])
            self.depth[step] = min(onward, default=0)

        # Where each parameter enters the network. A penalty is added as a scalar, and is no use.
        self.uses: list[list[Edge]] = [[] for _ in self.parameters]
        for step, position in edges(self.steps):
            source = step.inputs[position]
            is_penalty = source.out.ndim == step.out.ndim == 0 and source not in self.parameters
            if source in self.weights and step not in self.weights and not is_penalty:
                self.uses[min(self.behind[source])].append((step, position))

        # The outputs of the last layer: the steps after which no parameter enters.
        entries = {step for uses in self.uses for step, _ in uses}
        inner: set[Step] = set()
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
        step = self.outputs[0]
        position, weight = next(
            (k, x.out) for _, k in edges([step]) if (x := step.inputs[k]) in self.weights
        )
        width = weight.size
        if step.op is matmul:
            width = weight.shape[-1 if position else -2] if weight.ndim > 1 else 1
        return sum(output.out.size for output in self.outputs) // max(width, 1), width

    @property
    def activations(self) -> list[Step]:
        """Except for a ReLU in the loss that changes nothing: that is np.clip(p, 0, 1)."""
        fused = [step for step in self.steps if isinstance(step.op, Activation)]
        return [s for s in fused if self.depth[s] or not np.array_equal(s.out, s.inputs[0].out)]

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
            (f"{step.op.name} ({step.site})", step.op.slope(step.inputs[0].out))
            for step in self.activations
            if isinstance(step.op, Activation)
        ]

    @property
    def masks(self) -> list[Step]:
        """The steps that multiply a hidden layer by zeros and one other number, as dropout does."""

        def is_mask(x: Value) -> bool:
            return np.size(x) > 1 and not np.all(x) and len(np.unique(x)) == 2

        products = [step for step in self.steps if step.op is multiply and self.depth[step]]
        return [step for step in products if any(map(is_mask, step.constants))]


def edges(steps: Iterable[Step]) -> list[Edge]:
    """The edges along which `steps` send their error back."""
    return [(s, k) for s in steps for k, given in enumerate(s.inputs) if isinstance(given, Step)]


class Replay(Interpreter):
    """One forward pass of a network, whose backward pass can be run again and again."""

    def __init__(self, network: Network, point: Point) -> None:
        self.network, self.point = network, point
        self._leaves = [Tensor(array, requires_grad=True) for array in point]
        known = dict(zip(network.parameters, self._leaves, strict=True))
        self._tensors: dict[Step, Tensor] = evaluate(network.steps, known)
        self._step_of = {tensor.origin.serial: step for step, tensor in self._tensors.items()}
        self._planted: Sequence[Twists] = ()

    def gradients(
        self, planted: Sequence[Twists] = (), wanted: Iterable[int] | None = None
    ) -> dict[int, Array]:
        """The gradient of the `wanted` parameters, with the `planted` twists in force."""
        wanted = frozenset(range(len(self.point)) if wanted is None else wanted)
        only = {t.origin for step, t in self._tensors.items() if self.network.behind[step] & wanted}
        root = self._tensors[self.network.root]
        self._planted = planted
        with setting(interpreter, self):
            found = walk(
                {root.origin: np.ones(root.shape, root.dtype)},
                lambda node, grad: restricted(node, only).shares(grad),
            )
        return {
            k: np.asarray(found.get(self._leaves[k].origin, np.zeros(self.point[k].shape)))
            for k in sorted(wanted)
        }

    def backward(self, node: Node, position: int, grad: Value) -> Value:
        def rule(error: Array, inputs: Inputs) -> Value:
            return node.op.pull_back(position, error, node.out, inputs, node.settings)

        pull: Pull = rule
        if step := self._step_of.get(node.serial):
            for twists in self._planted:
                if twist := twists.get((step, position)):
                    pull = partial(twist, step, pull)
        return pull(grad, node.values)

    def sensitivity(self, exact: Mapping[int, Array]) -> list[float]:
        """How much each gradient moves per unit of rounding error in a hand-written backward pass.

        This is what tells rounding from a bug in a saturated network: `1 - a**2` and `Y - T` are
        only ever right to the last digit of 1, however tiny their true values are.
        """
        rng, size = np.random.default_rng(0), 1e-6

        def noise(like: Array) -> Array:
            return rng.uniform(-size, size, np.shape(like))

        def anywhere(step: Step, pull: Pull, error: Array, inputs: Inputs) -> Value:
            return pull(error + error * noise(error), inputs)

        def in_slope(step: Step, pull: Pull, error: Array, inputs: Inputs) -> Value:
            return pull(error, inputs) + error * noise(error)

        def in_output(step: Step, pull: Pull, error: Array, inputs: Inputs) -> Value:
            return pull(error + noise(error), inputs)

        network = self.network
        places = {
            anywhere: network.steps,
            in_slope: network.activations,
            in_output: network.outputs,
        }
        noisy = self.gradients([dict.fromkeys(edges(at), twist) for twist, at in places.items()])
        return [largest(noisy[k] - exact[k]) / size for k in exact]

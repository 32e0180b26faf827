"""Reverse-mode automatic differentiation, from top to bottom.

Going forward, each `Op` computes its result and leaves a `Node` that points to its inputs. Going
backward, `walk` follows those pointers and applies the chain rule at every Node once.

"The gradient at x" means d loss / d x, an array shaped like x. Each use of x sends back a *share*
of it, and the shares add up: from `x * x`, x gets one for each side. The ops that make an MLP, with
their derivatives, are in ops/essentials.py.

Whatever is imported below can wait. On a first reading a Value is an ndarray, `recording` is on,
no `tool` is watching, `plus` is +, and `protect`, `real` and `dense` return what they are given.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, TypeAlias

from tinygrad_mlp.engine.conversions import Conversions, as_operand, real, real_array
from tinygrad_mlp.engine.dispatch import Settings, Value
from tinygrad_mlp.engine.mode import interpreter, recording
from tinygrad_mlp.engine.ownership import private_copy, protect
from tinygrad_mlp.engine.patches import dense, plus
from tinygrad_mlp.engine.sites import Caller, Site, users_call
from tinygrad_mlp.engine.sums import sum_over

serials = itertools.count()  # whatever is made later gets a higher number


class Tensor(Conversions):
    """An array that remembers where it came from, so that `backward` can find gradients.

    `data` is copied. Integers that need a gradient become floats.

    >>> x = tg.Tensor([1, 2, 3], requires_grad=True)
    >>> np.sum(x * x).backward()
    >>> x.grad
    array([2., 4., 6.])
    """

    __slots__ = ()
    value: Value  # the array; Conversions adds `.data`, `.item()`, and `.grad` for `origin.grad`
    origin: Any  # its place in the graph: a Leaf or a Node
    writer: Any  # whoever else can change the array; usually None

    def __init__(
        self, data: Any, requires_grad: bool = False, dtype: Any = None, name: str | None = None
    ) -> None:
        self.value, self.writer = real_array(data, dtype, requires_grad), None
        self.origin = Leaf(next(serials), bool(requires_grad), name, declared=True)

    def backward(self, grad: Any = None) -> None:
        """Add to the `.grad` of each leaf behind this Tensor, which is usually the loss.

        `grad` is the gradient at this Tensor itself. For a single number it is 1 by default.
        """
        for leaf, total in walk({self.origin: self._starting_gradient(grad)}).items():
            leaf.grad = private_copy(total if leaf.grad is None else leaf.grad + total)

    def detach(self) -> Tensor:
        """The same values in a Tensor through which no gradient flows."""
        return wrap(self.value if self.writer is None else private_copy(self.value))


@dataclass(slots=True, eq=False, repr=False)
class Leaf:
    """Where the graph ends: the origin of a weight, or of data. Gradients collect here."""

    serial: int
    requires_grad: bool = False
    name: str | None = None
    declared: bool = False  # made by a call of Tensor(...), and not on the way by the library
    grad: Value = None


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """The origin of a result: one application of an op, with all that its rules will need.

    It points back to its inputs and never forward. With no cycles, a graph is freed the moment
    its last Tensor goes.
    """

    serial: int
    op: Op
    inputs: Sequence[Any]  # the origin of each argument; a plain array or number stands for itself
    wanted: Sequence[int]  # the positions of the arguments that need a gradient
    values: list[Value]  # what each argument held at the time
    settings: Settings  # the op's keyword arguments, such as axis=
    out: Value
    caller: Caller  # the user's line, for messages
    name: str | None = None
    requires_grad = True

    @property
    def site(self) -> Site:
        return Site.at(self.caller)

    def shares(self, grad: Value) -> Iterable[tuple[Origin, Value]]:
        """The chain rule: given the gradient at the output, what is sent back to each input."""
        tool = interpreter.get()  # such as detect_anomaly
        op, values, shares = self.op, self.values, []
        for position in self.wanted:
            if tool:
                share = tool.backward(self, position, grad)
            else:
                share = op.pull_back(position, grad, self.out, values, self.settings)
            shares.append((self.inputs[position], unbroadcast(share, values[position])))
        return shares


Origin: TypeAlias = Leaf | Node
Rule: TypeAlias = Callable[..., Value]


class Op:
    """A NumPy function, and for each argument a rule: `rule(grad, out, *arguments, **settings)`.

    A rule turns the gradient at the output into that argument's share of it. None in its place
    says that no gradient flows there. Given only arrays an op returns an array, else a Tensor.
    """

    # The engine does without these. They are for tools, and ops/define.py explains them.
    is_built_in = is_elementwise = is_primitive = picks_elements = False

    def __init__(self, name: str, forward: Callable[..., Value], rules: Sequence[Rule | None]):
        self.name, self.forward, self.rules = name, forward, rules

    def compute(self, values: Sequence[Value], settings: Settings) -> Value:
        return self.forward(*values, **settings)

    def pull_back(
        self, position: int, grad: Value, out: Value, values: Sequence[Value], settings: Settings
    ) -> Value:
        return self.rules[position](grad, out, *values, **settings)  # type: ignore[misc]

    def __call__(self, *args: Any, **settings: Any) -> Any:
        """Apply the op. `x @ w` and `np.tanh(x)` look their op up in a table, and come here."""
        # 1. Take the arrays out of the Tensors, and note which of them need a gradient.
        inputs, values, wanted = [*args], [*args], []
        any_tensor = is_writable = False
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor):
                any_tensor, is_writable = True, is_writable or arg.writer is not None
                inputs[position], values[position] = arg.origin, arg.value
                if arg.origin.requires_grad and recording.get() and self.rules[position]:
                    wanted.append(position)
            else:
                values[position], is_writable = as_operand(arg), True  # the user's own array

        # 2. Compute.
        tool = interpreter.get()
        out = tool.forward(self, values, settings) if tool else self.compute(values, settings)
        if not any_tensor:
            return out

        # 3. Record. What the user could overwrite before `backward` is copied first.
        if is_writable:
            out = protect(out, values, args, bool(wanted), self.picks_elements)
        if not wanted or out.dtype.kind != "f":  # masks and positions have no gradient
            return wrap(real(out))
        node = Node(next(serials), self, inputs, wanted, values, settings, out, users_call())
        return wrap(out, node)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def wrap(value: Value, origin: Origin | None = None) -> Tensor:
    """A Tensor around `value` itself, with no copy and no checks. With no origin, a constant."""
    tensor = object.__new__(Tensor)
    tensor.value, tensor.writer, tensor.origin = value, None, origin or Leaf(next(serials))
    return tensor


def walk(
    seeds: dict[Origin, Value],
    shares_of: Callable[[Node, Value], Iterable[tuple[Origin, Value]]] = Node.shares,
) -> dict[Leaf, Value]:
    """From the gradients at some results, the gradient at every leaf behind them.

    A value that is used several times gets the sum of the shares from all its uses, so its own
    Node must wait for them. Every use came later than the value, so it is enough to take the
    newest Node each time. Leaves pass nothing on: they are what is left at the end.
    """
    totals: dict[Any, Value] = dict(seeds)  # for each origin reached, the sum of its shares so far
    waiting = sorted([(-node.serial, node) for node in seeds if isinstance(node, Node)])

    while waiting:
        _, node = heappop(waiting)  # a heap gives its smallest, hence the minus: the newest
        for source, share in shares_of(node, dense(totals.pop(node))):
            if source in totals:
                totals[source] = plus(totals[source], share)
            else:
                totals[source] = share
                if isinstance(source, Node):
                    heappush(waiting, (-source.serial, source))

    return {leaf: dense(total) for leaf, total in totals.items()}


def unbroadcast(share: Value, value: Value) -> Value:
    """`share` in the shape and dtype of `value`, which NumPy may have stretched to fit an op.

    In `z + bias`, each element of the bias is used once per row. So, like any value that is used
    several times, it gets the sum of its shares.
    """
    if share.shape != value.shape:
        while share.ndim > value.ndim:  # broadcasting adds axes in front,
            share = sum_over(share, (0,))
        if share.shape != value.shape:  # and stretches those of length one
            stretched = tuple(axis for axis, length in enumerate(value.shape) if length == 1)
            share = sum_over(share, stretched, keepdims=True)
    return share if share.dtype == value.dtype else share.astype(value.dtype)

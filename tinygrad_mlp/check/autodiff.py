"""Checking autodiff itself against finite differences, and finding the op that is to blame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.check.differences import CLEAR_OF_KINKS, Gauge, Point, nudged
from tinygrad_mlp.check.patterns import Counts, match
from tinygrad_mlp.check.reference import Reference, precision_of
from tinygrad_mlp.check.report import Finding, Label, Report, are
from tinygrad_mlp.check.subject import is_float, repeats
from tinygrad_mlp.check.truth import rounding_rtol
from tinygrad_mlp.engine.core import Node, Tensor, walk
from tinygrad_mlp.engine.dispatch import Array, NotRecordableError
from tinygrad_mlp.engine.graph import ancestors, connected
from tinygrad_mlp.engine.mode import interpreter, recording, setting
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, map_leaves
from tinygrad_mlp.nn.module import Module

Function: TypeAlias = Callable[[], Tree]  # of some Tensors, whose values we change between calls

_MOST_ELEMENTS = 200  # to measure one by one
_KINK = (
    "The function has a kink, a jump or an edge at these inputs, where it has no one derivative. "
    "A finite gradient is checked right beside such a place instead."
)
_DETACHED = (
    "Every op's rule is right, so the function itself drops part of the gradient. Look for "
    ".detach(), .item(), .numpy(), .data or no_grad()."
)


def gradcheck(fn: Callable[..., Tree], *args: Tree, params: Any = (), order: int = 1) -> Report:
    """Check the derivatives that autodiff gives for `fn(*args)` against finite differences.

    Every float in `args` is checked, and so is each Tensor in `params` that needs a gradient:
    a model, or the weights that `fn` closes over. A model that is `fn` itself or one of `args`
    need not be named again. With `order=2`, second derivatives are checked too. The work is done
    in float64, and the weights are left as they were.

    >>> cube = tg.define_op("cube", lambda x: x**3, lambda grad, out, x: grad * x**2)
    >>> report = tg.gradcheck(lambda x: np.tanh(cube(x)), np.array([0.5, 1.0, -0.3]))
    >>> report.ok, "cube" in report.findings[0].message
    (False, True)
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    args = map_leaves(_variable, args)
    variables = _variables(fn, args, params)
    labels, tensors = list(variables.values()), list(variables)

    def function() -> Tree:
        return fn(*args)

    with np.errstate(all="ignore"), setting(recording, True), _in_float64(tensors):
        _require_checkable(function)
        with setting(interpreter, None):  # a trial step may leave the domain: that is no anomaly
            for level in range(1, order + 1):
                trial = _Trial.run(function, tensors, level)
                if trial.wrong:
                    break
            findings = [_blame(function, tensors, labels, trial, level)] if trial.wrong else []

    parts = zip(trial.references, labels, trial.claims, strict=True)
    rows = [reference.row(label.name, claim) for reference, label, claim in parts]
    notes = [_KINK] if trial.met_kink else []
    if level == 2:
        notes.append("The first derivatives are right; the table is for the second.")
    elif not findings and all(reference.is_faint for reference in trial.references):
        notes.append("This pass is weak: all gradients are near zero. Try other inputs.")
    return Report(rows, findings, notes, "finite differences")


def _require_checkable(function: Function) -> None:
    def values() -> list[Array]:
        return [out.numpy() for out in _outputs(function)]

    if any(np.isnan(value).any() for value in values()):
        raise ValueError(
            "The function gives NaN at these inputs, so it has no derivative there. Choose inputs "
            "inside its domain; tg.detect_anomaly() shows where the NaN arises."
        )
    if not repeats(values):
        raise ValueError(
            "The function is random: calls with the same arguments gave different values. "
            "Call model.eval() to switch dropout off, or fix the seed inside the function."
        )


@dataclass
class _Trial:
    """Autodiff's gradient for each Tensor, beside the measured one."""

    claims: list[Array]
    references: list[Reference]
    met_kink: bool

    @property
    def wrong(self) -> list[int]:
        return [k for k, claim in enumerate(self.claims) if not self.references[k].accepts(claim)]

    @classmethod
    def run(cls, function: Function, tensors: Sequence[Tensor], order: int) -> "_Trial":
        """Leaves `tensors` at the point where the comparison was made."""
        function = function if order == 1 else _derivative(function, tensors)
        point = [tensor.value for tensor in tensors]
        trial = cls._at(point, function, tensors)
        if trial.met_kink and all(np.isfinite(claim).all() for claim in trial.claims):
            trial = cls._at(_beside(point, function, tensors), function, tensors)
            trial.met_kink = True
        return trial

    @classmethod
    def _at(cls, point: Point, function: Function, tensors: Sequence[Tensor]) -> "_Trial":
        _assign(tensors, point)
        outputs = _outputs(function)
        weights = _weights(outputs)

        def total(moved: Point) -> float:
            _assign(tensors, moved)
            pairs = zip(weights, _outputs(function), strict=True)
            return sum(float(np.vdot(weight, _finite(out.value))) for weight, out in pairs)

        claims = _gradients(outputs, weights, tensors)
        precision = precision_of(*(out.value for out in outputs))
        terms = np.sqrt(sum(weight.size for weight in weights) or 1)
        gauge = Gauge(total, point, precision, terms)
        references = gauge.gradient(rounding_rtol(precision), _MOST_ELEMENTS)
        _assign(tensors, point)
        return cls([np.asarray(claim) for claim in claims], references, gauge.met_kink)


def _beside(point: Point, function: Function, tensors: Sequence[Tensor]) -> Point:
    """A point clear of kinks. An array that the function needs as it is, like labels, stays."""
    for k, array in enumerate(nudged(point, CLEAR_OF_KINKS)):
        moved = [*point[:k], array, *point[k + 1 :]]
        _assign(tensors, moved)
        with suppress(ValueError):
            function()
            point = moved
    return point


def _finite(values: Array) -> Array:
    """Infinite outputs, such as the logits of masked classes, have no slope to measure."""
    return np.where(np.isinf(values), 0, values)


def _outputs(function: Function) -> list[Tensor]:
    results = [out if isinstance(out, Tensor) else Tensor(out) for out in leaves(function())]
    outputs = [out for out in results if out.dtype.kind == "f"]
    if not outputs:
        raise ValueError("The function must return floats: nothing else has a derivative.")
    return outputs


def _weights(outputs: Sequence[Tensor]) -> list[Array]:
    """Random weights that make one number of the outputs, in which no large one drowns the rest.

    A plain sum would hide errors that cancel: the gradient of softmax's sum is zero, right or not.
    """
    rng = np.random.default_rng(1)
    signed = [rng.uniform(0.5, 1.5, out.shape) * rng.choice([-1, 1], out.shape) for out in outputs]
    return [
        np.asarray(w / np.fmax(abs(out.value), 1)) for w, out in zip(signed, outputs, strict=True)
    ]


def _gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Any], tensors: Sequence[Tensor], record: bool = False
) -> list[Any]:
    """The gradient of each of `tensors`, given that of each output. No `.grad` is touched."""
    totals: dict[Any, Any] = {tensor.origin: np.zeros(tensor.shape) for tensor in tensors}
    shares = (lambda node, grad: connected(node).shares(grad)) if record else Node.shares
    for out, seed in zip(outputs, seeds, strict=True):
        for leaf, share in walk({out.origin: seed}, shares).items():
            if leaf in totals:
                totals[leaf] = totals[leaf] + share
    return list(totals.values())


def _derivative(function: Function, tensors: Sequence[Tensor]) -> Function:
    """A function whose first derivatives are right only if the second ones of `function` are."""
    start = [out.detach() for out in _outputs(function)]
    weights = _weights(start)

    def derivative() -> Tree:
        # The seeds vary with the outputs, to catch a rule that detaches its `grad` argument.
        outputs = _outputs(function)
        moves = (
            np.where(np.isfinite(a), a - b.value, 0) for a, b in zip(outputs, start, strict=True)
        )
        seeds = [weight * (1 + weight * move) for weight, move in zip(weights, moves, strict=True)]
        try:
            return _gradients(outputs, seeds, tensors, record=True)
        except NotRecordableError:  # a rule that refuses Tensors fails like one that detaches them
            return _gradients(outputs, [seed.numpy() for seed in seeds], tensors)

    return derivative


def _blame(
    function: Function, tensors: list[Tensor], labels: list[Label], trial: _Trial, order: int
) -> Finding:
    """Try each op by itself on the inputs that it had, until one fails."""
    first = trial.wrong[0]
    verdict = are([labels[k].name for k in trial.wrong], "wrong")
    nodes = [
        n for n in ancestors(out.origin for out in _outputs(function))[::-1] if isinstance(n, Node)
    ]
    for node in sorted(nodes, key=lambda node: node.op.is_built_in):
        if fault := _fault(node, order):
            return Finding(labels[first].key, fault[0], f"{verdict}. {fault[1]}")
    if not np.isfinite(trial.claims[first]).all():
        return Finding(labels[first].key, "nonfinite", f"{verdict}. The gradient overflows.")
    facts = trial.references[first].contrast(labels[first].name, trial.claims[first])
    return Finding(labels[first].key, "unknown", f"{verdict}. {_DETACHED} {facts}")


def _fault(node: Node, order: int) -> tuple[str, str] | None:
    """The kind and the description of what is wrong with this one use of an op, if anything."""
    inputs = list(node.values)
    for position in node.wanted:
        inputs[position] = Tensor(inputs[position], requires_grad=True, dtype=np.float64)
    tensors = [inputs[position] for position in node.wanted]
    trial = _Trial.run(lambda: node.op(*inputs, **node.settings), tensors, order)
    if not trial.wrong:
        return None
    k = trial.wrong[0]
    claim, reference = trial.claims[k], trial.references[k]
    place = f"{node.op.name} ({node.site})"
    rule = f"The rule for argument {node.wanted[k] + 1} of {place}"
    if not np.isfinite(claim).all():
        return "nonfinite", f"{rule} gives NaN or infinity at the inputs that it had there."
    if order == 2:
        return "unknown", (
            f"The rules of {place} give the right values, but their own derivative is wrong. Does "
            "one leave the graph, as np.asarray and .detach() do, or call an op with a wrong rule?"
        )
    found = match(claim, reference, np.zeros(claim.shape), Counts())
    clue = found.clues[0] if found else None
    if clue is None or clue.kind not in _SYMPTOMS:
        return "unknown", f"{rule} is wrong. {reference.contrast('its input', claim)}"
    return clue.kind, f"{rule} {_SYMPTOMS[clue.kind].format(clue.detail)}."


_SYMPTOMS = {
    "sign": "has the wrong sign",
    "scale": "gives {} times the true gradient",
    "transposed": "gives the transpose of the true gradient",
    "zero": "gives zero, and the true gradient is not",
}


def _variable(leaf: Any) -> Any:
    value = leaf.numpy() if isinstance(leaf, Tensor) else leaf
    if is_float(value) or isinstance(value, float | np.floating):
        return Tensor(value, requires_grad=True, dtype=np.float64)
    return leaf


def _variables(fn: Callable[..., Tree], args: Tree, params: Any) -> dict[Tensor, Label]:
    """The Tensors to check, each once."""

    def weights(leaf: Any) -> Any:
        return leaf.named_parameters() if isinstance(leaf, Module) else leaf

    params = list(params) if isinstance(params, Iterator) else params
    params = map_leaves(weights, fn if isinstance(fn, Module) and not leaves(params) else params)
    if not all(isinstance(leaf, Tensor) for leaf in leaves(params)):
        raise TypeError("params must be a model or its Tensors. Pass arrays as arguments of fn.")
    variables = {
        leaf: Label.at(path, container)
        for container, tree in (("args", map_leaves(weights, args)), ("params", params))
        for path, leaf in leaves_with_paths(tree)
        if isinstance(leaf, Tensor) and leaf.requires_grad
    }
    if not variables:
        raise ValueError("There is nothing to check: pass floats as arguments, or give params.")
    return variables


def _assign(tensors: Sequence[Tensor], point: Point) -> None:
    for tensor, array in zip(tensors, point, strict=True):
        tensor.hold(array)


@contextmanager
def _in_float64(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [(tensor.value, tensor.writer) for tensor in tensors]
    try:
        _assign(tensors, [np.array(value, np.float64) for value, _ in saved])
        yield
    finally:
        for tensor, (value, writer) in zip(tensors, saved, strict=True):
            tensor.hold(value, writer)

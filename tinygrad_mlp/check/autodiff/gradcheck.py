"""Checking autodiff itself against finite differences, and finding the op that is to blame."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.autodiff.comparison import Comparison, Function, assign, outputs_of
from tinygrad_mlp.check.common.backup import restoring
from tinygrad_mlp.check.common.patterns import Counts, match
from tinygrad_mlp.check.common.reference import is_float, repeats
from tinygrad_mlp.check.common.report import Finding, Label, Report, are
from tinygrad_mlp.engine.core import Node, Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.graph import ancestors
from tinygrad_mlp.engine.mode import interpreter, recording, setting
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, map_leaves
from tinygrad_mlp.nn.module import Module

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
    in float64, and the weights, like all else that `fn` changes, are left as they were.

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
    function = partial(fn, *args)
    with np.errstate(all="ignore"), setting(recording, True), restoring(function, params, tensors):
        assign(tensors, [np.array(tensor.value, np.float64) for tensor in tensors])
        _require_checkable(function)
        with setting(interpreter, None):  # a trial step may leave the domain: that is no anomaly
            for level in range(1, order + 1):
                if (comparison := Comparison(function, tensors, level)).wrong:
                    break
            findings = [_blame(function, labels, comparison, level)] if comparison.wrong else []

    rows = [comparison.row(k, label.name) for k, label in enumerate(labels)]
    notes = [_KINK] if comparison.met_kink else []
    if level == 2:
        notes.append("The first derivatives are right; the table is for the second.")
    elif not findings and all(
        reference.is_negligible for reference, _ in comparison.measured.values()
    ):
        notes.append("This pass is weak: all gradients are near zero. Try other inputs.")
    return Report(rows, findings, notes, "finite differences")


def _require_checkable(function: Function) -> None:
    def values() -> list[Array]:
        return [out.numpy() for out in outputs_of(function)]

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


def _blame(function: Function, labels: list[Label], comparison: Comparison, order: int) -> Finding:
    """Try each op by itself on the inputs that it had, until one fails."""
    first = comparison.wrong[0]
    verdict = are([labels[k].name for k in comparison.wrong], "wrong")
    origins = ancestors(out.origin for out in outputs_of(function))
    nodes = [origin for origin in reversed(origins) if isinstance(origin, Node)]
    for node in sorted(nodes, key=lambda node: node.op.is_built_in):
        if fault := _fault(node, order):
            return Finding(labels[first].key, fault[0], f"{verdict}. {fault[1]}")
    reference, claim = comparison.measured[first]
    if not np.isfinite(claim).all():
        return Finding(labels[first].key, "nonfinite", f"{verdict}. The gradient overflows.")
    facts = reference.contrast(labels[first].name, claim)
    return Finding(labels[first].key, "unknown", f"{verdict}. {_DETACHED} {facts}")


def _fault(node: Node, order: int) -> tuple[str, str] | None:
    """The kind and the description of what is wrong with this one use of an op, if anything."""
    inputs = list(node.values)
    for position in node.wanted:
        inputs[position] = Tensor(inputs[position], requires_grad=True, dtype=np.float64)
    tensors = [inputs[position] for position in node.wanted]
    comparison = Comparison(lambda: node.op(*inputs, **node.settings), tensors, order)
    if not comparison.wrong:
        return None
    k = comparison.wrong[0]
    reference, claim = comparison.measured[k]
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

"""What to call the mistake that an edit undoes, and how to tell a learner.

An edit only knows its own form: a variable was replaced, a factor dropped. Whether that happened
inside a derivative is told from the values, so it does not matter how the derivative was spelled.
"""

import re
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.check.repair.edits.derivatives import recognized
from tinygrad_mlp.check.repair.edits.expression import Candidate, grouped
from tinygrad_mlp.check.repair.observation import Statement
from tinygrad_mlp.check.repair.source import Span

_WHY = {
    "sign": "The sign is the wrong way round.",
    "scale": "A constant factor is missing or wrong.",
    "transposed": "A matrix is the wrong way round. When it is square, NumPy cannot complain.",
    "shape": "What was broadcast in the forward pass must be summed in the backward pass.",
    "missing_derivative": "The derivative of {} is left out: on its way back, the error must be "
    "multiplied by it.",
    "wrong_derivative": "This is not the derivative of {}.",
    "wrong_derivative_argument": "The derivative of {} is taken at the wrong value. A formula is "
    "written for the activation's input or for its output, and must be given that one.",
    "derivative_of_error": "The derivative is applied to the error, as in f'(error). It must be "
    "taken at the activation's input, and multiply the error.",
    "extra_derivative": "The error is multiplied by a derivative that it does not need. With "
    "cross-entropy, output minus target already includes that of softmax or the sigmoid.",
    "updated_too_early": "The error passes back through weights that have already been updated. "
    "Send it back first, and only then change them.",
    "not_accumulated": "Only one share of the gradient is kept. Whatever is used more than once, "
    "by several samples, steps or paths, gets the sum of the gradients from all its uses.",
    "repeated_index": "An index that comes up twice counts only once: `grad[rows] += error` does "
    "not add up repeats, and np.add.at does.",
    "wrong_variable": "This uses the wrong variable. The shapes fit, so nothing complains.",
    "wrong_index": "An index or a bound is off, so the wrong element, layer or step is used.",
    "wrong_axis": "This works along the wrong axis, or puts the elements in the wrong order.",
    "wrong_operator": "This uses the wrong operator.",
    "wrong_condition": "This tests the wrong thing.",
    "wrong_key": "This asks for the wrong thing by name.",
    "wrong_helper": "This calls the wrong one of your functions.",
    "wrong_function": "This calls the wrong function.",
    "wrong_constant": "A constant is wrong.",
    "wrong_order": "This runs at the wrong time, so it meets values that are too old or too new.",
    "overwritten": "{} is changed in place while its old value is still needed.",
    "missing_factor": "The chain rule has one more factor here: {}.",
    "missing_term": "A term is left out, the one with {}. Each path to the loss adds its own.",
    "missing_function": "A step of the formula is left out: {}.",
    "missing_statement": "A line is missing after this one: nothing updates {}.",
    "extra_factor": "There is a factor here that the chain rule does not call for.",
    "extra_term": "There is a term here that does not belong in the gradient.",
    "extra_function": "{} should not be applied here.",
    "extra_statement": "This line spoils a value that was right.",
}
# Several edits undo what is one kind of mistake to a person.
_KINDS = {"derivative_of_error": "wrong_derivative_argument", "repeated_index": "not_accumulated"}
_KINDS |= {"overwritten": "wrong_order", "missing_statement": "missing_term"}
_KINDS |= dict.fromkeys(["extra_factor", "extra_statement"], "extra_term")
_KINDS |= {"missing_factor": "missing_term", "wrong_key": "wrong_variable"}
_KINDS |= dict.fromkeys(["wrong_condition", "wrong_helper"], "wrong_formula")
_KINDS |= dict.fromkeys(
    ["wrong_operator", "wrong_function", "wrong_constant", "missing_function", "extra_function"],
    "wrong_formula",
)
_OF_AN_ARGUMENT = ("wrong_variable", "missing_function", "extra_function")
_WEIGHT = r"(?<![\w.])(?!d|grad|nabla)[\w.]*?(\b|_)(w|syn|theta|param|p\[)"
_UPDATE = re.compile(rf"(?im)^\s*{_WEIGHT}[^=\n]*([-+]=|=\s*{_WEIGHT}[^=\n]*?[-+])|update|step\(")


def named(
    edit: Candidate, before: Statement, after: Sequence[Statement], span: Span
) -> tuple[str, str]:
    """The kind and the reason. `after` is the mended function, in which `span` is what changed."""
    slip, subject = _slip(edit, before, after, span)
    return _KINDS.get(slip, slip), _WHY[slip].replace("{}", str(subject))


def _slip(
    edit: Candidate, before: Statement, after: Sequence[Statement], span: Span
) -> tuple[str, str]:
    slip, text = edit.kind, before.function.source.of(before.node)
    old = _derivative_around([before], edit.span)
    if slip in ("wrong_order", "extra_statement") and _UPDATE.search(
        edit.subject or text * (slip != "wrong_order")
    ):
        return "updated_too_early", ""
    if slip == "wrong_variable" and edit.subject:  # worked out in good time, and again too late
        code = before.function.text
        _, is_there, since = code[: edit.span[0]].partition(
            f"{edit.subject} = {code[slice(*edit.span)]}\n"
        )
        if is_there and _UPDATE.search(since):
            return "updated_too_early", ""
    if slip == "overwritten" and re.match(_WEIGHT, edit.subject, re.IGNORECASE):
        return "updated_too_early", ""
    is_reapplied = slip == "extra_statement" and re.fullmatch(r"(\w+) *= *[\w.]+\(\1\)", text)
    if is_reapplied and (new := _derivative_around(after, (span[0], span[0] + len(text) * 4))):
        return "wrong_derivative_argument", new[0]
    if slip in ("extra_factor", "extra_statement"):
        dropped = edit.subject or before.expressions
        pair = len(edit.subject) == 2 and re.search(r"\(1\S* *- *\S+\)", text)
        if pair or any(recognized(before, node) for node in dropped):
            return "extra_derivative", ""
    if slip in ("missing_derivative", "derivative_of_error", "scale", "not_accumulated"):
        return slip, edit.subject
    if slip == "missing_factor" and edit.subject in before.variables:
        if before.variables[edit.subject][0].is_mask:
            return "missing_derivative", f"the mask {edit.subject}"
        if new := _derivative_around(after, span, edit.subject):
            return "missing_derivative", new[0]
    is_plain_sum = slip == "missing_term" and f"+ {grouped(edit.subject)}" in edit.text
    if is_plain_sum and edit.subject in before.variables:
        return "not_accumulated", ""
    if slip not in ("wrong_index", "transposed", "wrong_order") and (
        new := _derivative_around(after, span)
    ):
        spans = {node: before.function.source.span(node) for node in before.expressions}
        around = [node for node, (a, b) in spans.items() if a <= edit.span[0] and edit.span[1] <= b]
        # A factor of 1, or a mask that lets everything through, is no derivative at all.
        idle = (0, 1) if slip == "wrong_condition" else (1,)
        samples = [value.sample for node in around[:1] for value in before.values(node) if value]
        was_constant = any(np.unique(np.concatenate([[], *samples])).tolist() == [x] for x in idle)
        if was_constant:
            return "missing_derivative", new[0]
        if old and old[0] == new[0] and (slip in _OF_AN_ARGUMENT or slip == "wrong_derivative"):
            return "wrong_derivative_argument", new[0]
        return "wrong_derivative", new[0]
    return slip, edit.subject


def _derivative_around(
    statements: Sequence[Statement], span: Span, text: str = ""
) -> tuple[str, str] | None:
    """The textbook derivative that these characters are a part of, if any."""
    for statement in statements:
        source = statement.function.source
        for node in statement.expressions:
            start, end = source.span(node)
            is_there = start < span[1] and span[0] < end and text in ("", source.of(node))
            if is_there and (found := recognized(statement, node)):
                return found
    return None

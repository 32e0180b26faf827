"""`verify_engine`: find the first case that a learner's class gets wrong, and say why."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import restoring
from tinygrad_mlp.check.common.report import Finding, Report, Row, listing
from tinygrad_mlp.check.own_engine.adapter import Engine, ours, readings, watching
from tinygrad_mlp.check.own_engine.cases import BASICS, Case, Shape, cases
from tinygrad_mlp.check.own_engine.trial import TOLERANCE, Question, Trial, attempt, distance
from tinygrad_mlp.check.repair import Answer, Repair, find_repair
from tinygrad_mlp.check.repair.sandbox import silence
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import Site, is_library_file

_MOST_FINDINGS = 3
_RETRIES = 20
_DEPTH = 4000  # beyond the recursion limit of Python, and of IPython

# For each fault: its kind, and what to tell the learner.
_CAUSES = {
    "value": ("wrong_rule", "The forward pass of `{}` is wrong."),
    "rule": ("wrong_rule", "The rule for `{}` does not give its derivative."),
    "no rule": ("wrong_rule", "No gradient arrives. The result of `{}` must be given its rule, "
        "and backward must set the gradient at the last result to 1, and then run the rules."),
    "chain": ("missing_chain_rule", "The rule for `{}` gives only the local derivative. It must "
        "multiply that by the gradient at its result."),
    "link": ("missing_chain_rule", "The gradient is not passed on from the inputs of `{}` to what "
        "they were made from. A result must record all its inputs, so that backward finds them."),
    "sum": ("not_accumulated", "A value that is used more than once gets the sum of the shares "
        "from all its uses. Here a share is lost or spoilt: add each one, and overwrite none."),
    "order": ("wrong_order", "A node passes its gradient on too early, or twice. It must do so "
        "once, after all its uses have added their shares: in reverse topological order."),
    "walk": ("wrong_order", "The gradient does not get back to the inputs. Backward must run the "
        "rule of every node, from the last result towards the inputs."),
    "broadcast": ("broadcasting", "An input of `{}` was stretched to fit, so each of its elements "
        "was used several times. Sum its gradient over the added and the stretched axes."),
}  # fmt: skip


def verify_engine(engine: Callable[..., Any]) -> Report:
    """Check an autograd class of your own, with `.data`, `.grad` and `.backward()`, against ours.

    It may hold scalars or arrays. Whatever operators and methods it has so far are run through
    small expressions. The report gives the simplest one that fails and the cause; and if a small
    edit mends it, the line. What is not written yet is only noted. If the constructor needs more
    than the data and `requires_grad`, pass a function: `lambda data: Value(data, track=True)`.
    """
    if not callable(engine):
        raise TypeError(
            f"verify_engine takes the class itself, not an instance of {type(engine).__name__}. "
            "Write verify_engine(Value)."
        )
    with restoring(engine), silence(), np.errstate(all="ignore"):
        reading, trials = _best_reading(engine)
        rows, notes = [*_rows(trials)], [*_notes(trials)]
        if not rows:
            return Report([], [_nothing_checked(trials[0])], [], "inspection", heading="op")
        causes = [*islice(_causes(reading, trials), _MOST_FINDINGS)]
        if not causes:
            return Report(rows, [], notes + _depth_notes(reading), "autodiff", heading="op")
        findings = [_finding(reading, trial, trials) for trial in causes]
        repair = _repair(reading, causes[0].question.case, findings[0].kind, trials)
    if repair.patch:
        findings[:1] = [
            replace(findings[0], file=e.file, line=e.line, before=e.before, after=e.after)
            for e in repair.edits
        ]
    if sum(row.verdict == "WRONG" for row in rows) > len(causes):
        notes.insert(0, "The other wrong rows may follow from this. Mend it, and check again.")
    return Report(rows, findings, notes, "autodiff", repair.patch, heading="op")


@cache
def _questions(shape: Shape) -> list[Question]:
    return [Question(case, seed) for case in cases(shape) for seed in (0, 1)]


def _best_reading(constructor: Callable[..., Any]) -> tuple[Engine, list[Trial]]:
    """The way of using the class that gets the most right, so that our misuse is not its fault."""
    tried: list[tuple[Engine, list[Trial]]] = []
    for engine in readings(constructor):
        if engine.shape or not tried:
            with restoring(constructor):  # it may keep a tape
                tried.append((engine, [_watched(engine, q) for q in _questions(engine.shape)]))
            if _verdicts(tried[-1][1]) & {"right", "wrong"} == {"right"}:
                break
    return max(tried, key=lambda pair: sum(trial.verdict == "right" for trial in pair[1]))


def _watched(engine: Engine, question: Question) -> Trial:
    with watching():
        return attempt(engine, question)


def _verdicts(trials: Sequence[Trial]) -> set[str]:
    return {trial.verdict for trial in trials}


def _causes(engine: Engine, trials: Sequence[Trial]) -> Iterator[Trial]:
    """The first failure of each op that is not built from one that has failed already."""
    blamed: list[set[CodeType]] = []
    wrong = [trial for trial in trials if trial.verdict == "wrong"]
    stretched = [trial for trial in wrong if trial.question.case.fault == "broadcast"]
    for trial in wrong:
        case = trial.question.case
        if case.fault != "broadcast" or trial is stretched[0]:  # ops share their way of summing
            alone = next(t.question for t in trials if t.question.case.text == case.op)
            with suppress(Exception), watching() as called:
                engine.forward(case.op, alone.inputs)
            if not any(functions <= called for functions in blamed):
                blamed.append(called)
                yield trial
                if case.op in BASICS and case.fault != "broadcast":
                    return  # every later case relies on it


def _fault(engine: Engine, trial: Trial, trials: Sequence[Trial]) -> str:
    case = trial.question.case
    if trial.value is not None:
        return "value"
    if any(_watched(engine, trial.question).verdict == "right" for _ in range(_RETRIES)):
        return "order"  # it depends on where the nodes happen to lie in a set

    def is_deep(trial: Trial) -> bool:
        """Whether the gradient has two steps to take, of which a final sum can be one."""
        is_summed = engine.start == "sum" and trial.question.truth[0].size > 1
        return is_summed or trial.question.case.fault in ("chain", "link")

    if trial.is_starved or trial.error:  # if that is so for every op, the walk is at fault
        basics = [t for t in trials if t.question.case.op in BASICS]
        if is_deep(trial) and "right" not in _verdicts([*filter(is_deep, basics)]):
            return "walk"
        if trial.is_seeded and "right" not in _verdicts(basics):
            return "walk"
    if trial.wrong and (case.fault == "chain" or case.text.endswith("; h + h")):
        alone = ours(case.op, trial.question.inputs)[1]  # as if the gradient at h were 1
        if all(distance(trial.gradients[x], alone[x]) <= TOLERANCE for x in trial.wrong):
            return "chain" if case.fault == "chain" else "sum"
    if engine.shape and re.search(r"^3 | [-+*/] 3", case.op) and "broadcast" in str(trial.error):
        return "broadcast"
    if case.fault == "chain" or (case.fault == "sum" and trial.error):
        return "link" if trial.is_starved else "rule"
    return "no rule" if case.fault == "rule" and trial.is_starved else case.fault


def _finding(engine: Engine, trial: Trial, trials: Sequence[Trial]) -> Finding:
    question, case = trial.question, trial.question.case
    (true_value, true), text = question.truth, case.text
    if trial.value is not None:
        seen = f"its value is {_shown(trial.value)}, but should be {_shown(true_value)}"
    elif trial.error:
        seen = f"backward raises {_described(trial.error)}"
    else:
        x = trial.wrong[0]
        seen = f"{x}.grad is {_shown(trial.gradients[x])}, but should be {_shown(true[x])}"
    where = listing(f"{name} = {_shown(array)}" for name, array in question.inputs.items())
    kind, cause = _CAUSES[_fault(engine, trial, trials)]
    subject = f"the sum of `{text}`" if true_value.size > 1 and trial.value is None else f"`{text}`"
    return Finding(text, kind, f"For {subject} with {where}, {seen}. {cause.format(case.op)}")


def _repair(engine: Engine, case: Case, kind: str, trials: Sequence[Trial]) -> Repair:
    """An edit must right this op's failures, at new numbers too, and spoil no right case."""
    own_first = sorted(trials, key=lambda trial: trial.question.case.op != case.op)
    right = [trial.question for trial in own_first if trial.verdict == "right"]
    own = [trial for trial in trials if trial.question.case.op == case.op]
    if any(isinstance(trial.error, TimeoutError) for trial in own):
        return Repair()  # the search begins by running the code to its end
    if kind == "wrong_order":
        judged = [trial.question for trial in own if trial.verdict in ("right", "wrong")]
        asked = [question for question in judged if question.case.fault in ("link", "order")]
    else:
        wrong = [trial.question for trial in own if trial.verdict == "wrong"]
        asked = [q for q in wrong if q.case.fault in (case.fault, "rule", "chain")][:8]

    def judge(questions: Sequence[Question], kept: Sequence[Question] = ()) -> list[Answer] | None:
        if any(attempt(engine, question).verdict != "right" for question in kept):
            return None
        now = [attempt(engine, question) for question in questions]
        if kind == "wrong_order":  # which of them fail can differ from run to run
            return [Answer(float(_verdicts(now) == {"right"}), 1.0, 0)]
        return [answer for trial in now for answer in _answers(trial)]

    fresh = [Question(question.case, question.seed + 2) for question in asked]
    return find_repair(partial(judge, asked), [partial(judge, fresh, right)])


def _answers(trial: Trial) -> Iterator[Answer]:
    """The rounding of a right gradient is left out, as it can depend on the order of a set."""
    for name, true in trial.question.truth[1].items():
        is_right = name in trial.gradients and name not in trial.wrong
        yield Answer(true if is_right else trial.gradients.get(name, []), true, 1e-6)


def _rows(trials: Sequence[Trial]) -> Iterator[Row]:
    judged = [trial for trial in trials if trial.verdict in ("right", "wrong")]
    for op in dict.fromkeys(trial.question.case.op for trial in judged):
        own = [trial for trial in judged if trial.question.case.op == op]
        worst = max((error for trial in own for error in trial.errors.values()), default=None)
        verdict = "WRONG" if "wrong" in _verdicts(own) else "ok"
        yield Row(op, own[0].question.case.shapes["a"], worst, verdict)


def _notes(trials: Sequence[Trial]) -> Iterator[str]:
    """What went unchecked: for each op, the first case that could not be judged."""
    unwritten, refused, unlike = (dict[str, str]() for _ in range(3))
    for trial in trials:
        case, error = trial.question.case, trial.error
        if case.op in unwritten | refused | unlike or trial.verdict in ("right", "wrong"):
            continue
        if trial.verdict == "unlike":
            unlike[case.op] = f"`{case.op}`"
        elif error and not is_library_file(Site.of(error).file):
            shapes = f" on shapes {listing(map(str, case.shapes.values()))}"
            is_uneven = len(set(case.shapes.values())) > 1
            refused[case.op] = f"`{case.text}`{shapes * is_uneven} ({type(error).__name__})"
        elif case.text == case.op:
            unwritten[case.op] = f"`{case.op}`"
    if unwritten:
        yield f"Not written yet: {listing(unwritten.values(), 10)}."
    if refused:
        yield f"Not checked, because your code raises an error: {listing(refused.values())}."
    if unlike:
        yield f"Not checked, because yours computes something else: {listing(unlike.values())}."


def _depth_notes(engine: Engine) -> list[str]:
    with suppress(Exception):  # such as having no +
        try:
            out = engine.leaf(ones := np.ones(engine.shape))
            for _ in range(_DEPTH):
                out = out + engine.leaf(ones)
            engine.backward(out)
        except RecursionError:
            return [
                f"A chain of {_DEPTH} additions exceeds Python's recursion limit of "
                f"{sys.getrecursionlimit()}. For deep graphs, walk with a loop."
            ]
    return []


def _nothing_checked(trial: Trial) -> Finding:
    text = trial.question.case.text
    seen = f"`{text}` raises {_described(trial.error)}. " if trial.error else ""
    return Finding(
        text,
        "unchecked",
        f"No expression could be checked. {seen}The class must be made from a number or an array, "
        "and have .data, .grad, .backward() and an operator such as +.",
    )


def _described(error: Exception) -> str:
    site = Site.of(error)
    place = "" if is_library_file(site.file) else f", at {site}"
    return f"{type(error).__name__} ({str(error).strip()}){place}"


def _shown(array: Array) -> str:
    return f"[{', '.join(map(_shown, array))}]" if array.ndim else f"{array + 0:.4g}"

"""The checker against generated and student-style programs. The benchmark runs the whole corpus."""

from collections import Counter
from itertools import combinations, islice
from pathlib import Path
from types import SimpleNamespace

import corpus
import numpy as np
import pytest
import students
from cells import typed

import tinygrad_mlp as tg

BY_NUMBERS = ("sign", "scale", "transposed", "shape", "penalty", "zero", "nonfinite")
ONE_SLIP = list(corpus.with_one_slip())


def sample_of(slip):
    programs = [program for program in ONE_SLIP if program.slips[0][0] == slip]
    return [
        programs[k]
        for k in np.random.default_rng(len(slip)).choice(len(programs), 16, replace=False)
    ]


def outcome(program):
    return corpus.outcome(program, program.check(tg))


@pytest.mark.usefixtures("no_search")
@pytest.mark.parametrize("slip", corpus.SLIPS)
def test_each_slip_is_caught_and_not_misnamed_by_the_numbers_alone(slip):
    outcomes = Counter(map(outcome, sample_of(slip)))
    assert set(outcomes) <= {"named", "unknown", "passed"}
    assert outcomes["named"] or (outcomes["unknown"] and corpus.SLIPS[slip] not in BY_NUMBERS)


@pytest.mark.parametrize("slip", [slip for slip in corpus.SLIPS if slip != "overflow"])
@pytest.mark.usefixtures("search")
def test_each_slip_is_named_and_mended(slip):
    harmful = (program for program in sample_of(slip) if program.depth < 4 and program.is_wrong())
    for program in islice(harmful, 2):
        report = program.check(tg)
        assert corpus.outcome(program, report) == "named"
        assert report.patch


def test_a_slip_behind_dead_units_is_found_at_other_weights():
    (program,) = (program for program in ONE_SLIP if program.seed == 142277)
    assert not program.is_wrong()
    assert outcome(program) == "named"


@pytest.mark.usefixtures("search")
def test_of_two_slips_the_one_nearer_the_loss_comes_first():
    programs = (program for program in corpus.with_two_slips(60) if program.depth == 3)
    assert {*map(outcome, islice(programs, 6))} == {"named"}


def test_no_false_alarm_on_a_thousand_correct_networks():
    assert [program for program in corpus.correct(1000) if not program.check(tg)] == []


def test_no_false_alarm_where_finite_differences_must_cope_with_kinks_and_guards():
    def blinded(check):
        def on_arrays(loss, *rest, **options):
            return check(
                lambda p, *data: loss({k: np.asarray(p[k]) for k in p}, *data), *rest, **options
            )

        return on_arrays

    library = SimpleNamespace(
        verify=blinded(tg.verify),
        verify_update=blinded(tg.verify_update),
        softmax_cross_entropy=tg.softmax_cross_entropy,
    )
    reports = [p.check(library) for p in corpus.correct(400) if p.kinks and p.activation == "relu"]
    assert {(report.ok, report.method) for report in reports} == {(True, "finite differences")}


@pytest.mark.usefixtures("search")
@pytest.mark.parametrize(
    ("program", "slip"),
    [(program, slip) for program, slips in students.SLIPS.items() for slip in (None, *slips)],
)
def test_student_programs(program, slip):
    check = tg.verify_update if program.__name__.endswith("_step") else tg.verify
    report = check(*students.written_out(program, slip))
    assert {finding.kind for finding in report.findings} == {slip} - {None}
    assert bool(report.patch) == (slip not in (None, "zero"))
    unrecordable = program in (students.scalars_and_math, students.assigning_step)
    assert report.method == ("finite differences" if unrecordable else "autodiff")


EXAMPLE = (Path(__file__).parents[2] / "examples" / "find_the_slips.py").read_text("utf-8")
UPDATE = 'params[f"w{k}"] -= LR * inputs[k].T @ error\n        '
ONWARD = 'onward = error @ params[f"w{k}"].T\n        '
FIXES = {
    "extra_derivative": [(" * y * (1 - y)", "")],
    "updated_too_early": [(ONWARD, ""), (UPDATE, ONWARD + UPDATE)],
    "wrong_derivative_argument": [("tanh_derivative(onward)", "onward * (1 - inputs[k]**2)")],
}


@pytest.mark.usefixtures("search")
@pytest.mark.parametrize("slips", [c for n in range(4) for c in combinations(FIXES, n)])
def test_the_three_slips_of_a_per_sample_network_alone_and_together(slips):
    source, row = EXAMPLE, 45 * len(slips)
    for old, new in (fix for slip in FIXES if slip not in slips for fix in FIXES[slip]):
        source = source.replace(old, new)
    example, (x, labels) = typed(source, {"__name__": "example"}), tg.datasets.iris()
    functions = example["loss"], example["train_step"], example["initial_params"]()
    report = tg.verify_update(*functions, x[[row]] / 4, np.eye(3)[labels[[row]]], lr=example["LR"])
    assert tuple(finding.kind for finding in report.findings) == slips
    assert bool(report.patch) == bool(slips)

"""The line and the fix: what the search finds, and what it must leave alone."""

import logging
import os
import pickle
import runpy
import sys
from traceback import walk_stack
from unittest.mock import Mock

import numpy as np
import pytest
from cells import typed

import tinygrad_mlp as tg
from tinygrad_mlp.check.common.backup import Backup
from tinygrad_mlp.check.handwritten import mending

pytestmark = pytest.mark.usefixtures("search")

RECURRENT = """\
import numpy as np

def run(p, xs, targets):  # één functie: columns count bytes, and text counts characters
    hs, ys = {-1: np.zeros(3)}, {}
    for t in range(len(xs)):
        hs[t] = np.tanh(p["U"] @ xs[t] + p["W"] @ hs[t - 1])
        ys[t] = p["V"] @ hs[t]
    loss = sum(np.sum((ys[t] - targets[t]) ** 2) for t in ys) / 2
    dU, dW, dV = (np.zeros_like(p[name]) for name in "UWV")
    carried = np.zeros(3)
    for t in reversed(range(len(xs))):
        dy = ys[t] - targets[t]
        dV += np.outer(dy, hs[t])
        dh = p["V"].T @ dy + carried
        raw = dh * (1 - hs[t] ** 2)
        dU += np.outer(raw, xs[t])
        dW += np.outer(raw, hs[t - 1])
        carried = p["W"].T @ raw
    return loss, {"dU": dU, "dW": dW, "dV": dV}

rng = np.random.default_rng(0)
p = {"U": rng.normal(size=(3, 2)), "W": rng.normal(size=(3, 3)) / 2, "V": rng.normal(size=(2, 3))}
CHECK = "verify", run, None, p, rng.normal(size=(4, 2)), rng.normal(size=(4, 2))
"""
NORMALIZATION = """\
import numpy as np

def forward(x, gain):
    spread = np.sqrt(x.var(axis=0) + 1e-5)
    unit = (x - x.mean(axis=0)) / spread
    return gain * unit, (unit, spread, gain)

def backward(d_out, cache):
    unit, spread, gain = cache
    d_gain = np.sum(d_out * unit, axis=0)
    d_unit = d_out * gain
    d_x = (d_unit - d_unit.mean(axis=0) - unit * (d_unit * unit).mean(axis=0)) / spread
    return d_x, d_gain

CHECK = "verify_layer", forward, backward, np.random.default_rng(0).normal(size=(4, 4)), np.ones(4)
"""
SOFTMAX = """\
import numpy as np

def loss(w, x, t):
    z = x @ w
    y = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    return -np.sum(t * np.log(y))

def gradient(w, x, t):
    e = np.exp(x @ w)
    error = e / e.sum(1)[:, None] - t
    return x.T @ error

rng = np.random.default_rng(0)
w, x = rng.normal(size=(2, 3)), rng.normal(size=(6, 2))
CHECK = "verify", loss, gradient, w, x, np.eye(3)[[0, 1, 2] * 2]
"""
PURE_PYTHON = """\
import math

class Net:
    def __init__(self):
        self.first = [[0.3, -0.8], [0.5, 0.1], [-0.4, 0.9]]
        self.second = [0.7, -0.2, 0.6]

    def loss(self, x, target):
        self.h = [math.tanh(row[0] * x[0] + row[1] * x[1]) for row in self.first]
        self.miss = sum(w * h for w, h in zip(self.second, self.h)) - target
        return self.miss**2 / 2

    def train(self, x):
        for i in range(3):
            blame = self.miss * self.second[i] * (1 - self.h[i] ** 2)
            self.second[i] -= 0.1 * self.miss * self.h[i]
            for j in range(2):
                self.first[i][j] -= 0.1 * blame * x[j]

net = Net()
CHECK = "verify_update", net.loss, net.train, net, [0.6, -1.1], 0.25
"""


def check(namespace):
    name, *arguments = namespace["CHECK"]
    return getattr(tg, name)(*arguments)


def patched(source, patch):
    """Applies a unified diff of one file, and insists that its context fits."""
    old, new, at = source.splitlines(keepends=True), [], 0
    for line in patch.splitlines(keepends=True)[2:]:
        if line.startswith("@@"):
            start = int(line.split()[1][1:].split(",")[0]) - 1
            new, at = new + old[at:start], start
            continue
        if line[0] in " -":
            assert old[at] == line[1:]
            at += 1
        new += [line[1:]] * (line[0] in " +")
    return "".join(new + old[at:])


@pytest.mark.parametrize(
    ("source", "right", "wrong", "kind"),
    [
        (RECURRENT, "raw, hs[t - 1]", "raw, hs[t - 0]", "wrong_index"),
        (RECURRENT, 'p["W"].T @ raw', 'p["W"] @ raw', "transposed"),
        (RECURRENT, 'p["W"].T @ raw', 'p["W"].T @ dh', "wrong_variable"),
        (RECURRENT, "dy + carried", "dy", "not_accumulated"),
        (RECURRENT, "(1 - hs[t] ** 2)", "(1 - hs[t])", "wrong_derivative"),
        (RECURRENT, "reversed(range(len(xs)))", "range(len(xs))", "wrong_order"),
        (NORMALIZATION, "d_unit - d_unit.mean(axis=0)", "d_unit", "missing_term"),
        (NORMALIZATION, "d_unit = d_out * gain", "d_unit = d_out", "missing_term"),
        (NORMALIZATION, "d_out * unit, axis=0", "d_out * unit, axis=1", "wrong_axis"),
        (SOFTMAX, "np.exp(z).sum(axis=1", "np.exp(z).sum(axis=0", "wrong_loss"),
        (SOFTMAX, "-np.sum(t *", "np.sum(t *", "sign"),
        (SOFTMAX, "x.T @ error", "x.T @ (error + t * e)", "extra_term"),
        (PURE_PYTHON, "blame * x[j]", "blame * x[0]", "wrong_index"),
        (PURE_PYTHON, "* (1 - self.h[i] ** 2)", "", "missing_derivative"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_the_line_and_a_patch_that_works(tmp_path, source, right, wrong, kind):
    file, faulty = tmp_path / "net.py", source.replace(right, wrong)
    file.write_text(faulty, "utf-8")
    report = check(runpy.run_path(str(file)))
    (finding,) = report.findings
    line = source[: source.index(right)].count("\n") + 1
    assert (finding.kind, finding.file, finding.line) == (kind, str(file), line)
    assert f"net.py, line {line}:\n    - {finding.before}\n    + {finding.after}" in str(report)
    assert file.read_text("utf-8") == faulty
    assert check(typed(patched(faulty, report.patch)))


def test_two_slips_get_one_patch_and_the_lines_of_the_file_as_it_is():
    faulty = RECURRENT.replace("dV +=", "dV =").replace("dW +=", "dW -=")
    report = check(typed(faulty))
    assert {(f.kind, f.line) for f in report.findings} == {("not_accumulated", 13), ("sign", 17)}
    assert patched(faulty, report.patch) == RECURRENT


def test_a_factor_may_be_mended_in_the_loss_too_and_the_finding_says_so():
    (finding,) = check(typed(SOFTMAX.replace("-np.sum(t", "-np.mean(t"))).findings
    assert finding.kind == "scale" and finding.line in (10, 11)
    assert "line 6 to `return -np.sum(t * np.log(y))` does as well" in finding.message


def test_an_edit_that_works_by_coincidence_is_not_believed():
    def loss(w, x):
        return np.sum(np.sin(w) * x)

    def gradient(w, x):
        same = np.array([0.5, 1.0, 2.0, 3.0])  # as x, until it is given other data
        return np.cos(w) + 0 * same

    report = tg.verify(loss, gradient, np.arange(4.0), np.array([0.5, 1.0, 2.0, 3.0]))
    assert "x" in report.findings[0].after.removeprefix("return np.cos(w)")


def test_with_no_fix_the_slip_is_narrowed_down(monkeypatch):
    monkeypatch.setattr(mending, "SECONDS", 1)
    report = check(
        typed(RECURRENT.replace("dh * (1 - hs[t] ** 2)", "np.cumsum(dh) ** 3 + np.sort(dh)"))
    )
    (finding,) = report.findings
    assert (finding.kind, finding.line, report.patch) == ("unknown", None, "")
    assert "line 16 computes is wrong" in finding.message
    assert "line 13 computes still gives right" in finding.message


def test_without_source_the_numbers_still_speak():
    namespace = {}
    exec(SOFTMAX.replace("x.T @ error", "-x.T @ error"), namespace)
    report = check(namespace)
    assert (report.findings[0].kind, report.patch) == ("sign", "")
    assert "source" in report.notes[-1]


def test_source_that_has_changed_since_it_ran_is_not_edited(tmp_path):
    file = tmp_path / "net.py"
    file.write_text(SOFTMAX.replace("x.T @ error", "np.sin(x.T @ error)"))
    namespace = runpy.run_path(str(file))
    file.write_text(SOFTMAX.replace("x.T @ error", "-x.T @ error"))
    assert check(namespace).patch == ""


def with_lines(lines):
    return SOFTMAX.replace("return x.T @ error", f"{lines}\n    return x.T @ (error + t)")


def test_a_right_gradient_pays_for_no_search(monkeypatch):
    monkeypatch.setattr(mending, "find_repair", None)
    assert check(typed(SOFTMAX))


@pytest.mark.parametrize("write", ["open(PATH, 'a').close()", "print(error.sum(), file=LOG)"])
def test_code_that_writes_to_a_file_is_not_edited(tmp_path, write):
    with open(tmp_path / "log", "w") as log:
        report = check(typed(with_lines(write), {"PATH": tmp_path / "log", "LOG": log}))
    assert not report and not report.patch
    assert "No edit was tried" in report.notes[-1] and "writing" in report.notes[-1]


def test_an_edit_that_would_write_a_file_is_stopped(tmp_path):
    lines = "if len(x) < 0:\n        np.save(PATH, error)"
    report = check(
        typed(with_lines(lines).replace("error + t", "np.sin(error)"), {"PATH": tmp_path / "x"})
    )
    assert report.patch and not list(tmp_path.iterdir())


def test_an_edit_cannot_loop_for_ever():
    lines = "k = 3\n    while k != 0:\n        k -= 1"
    assert check(typed(with_lines(lines).replace("error + t", "np.sin(error)"))).patch


def test_an_edit_cannot_call_itself_ever_deeper(monkeypatch):
    monkeypatch.setattr(mending, "SECONDS", 1)
    source = """
def slope(w):
    probe()
    return np.cos(w) ** 3 + np.sort(w)

CHECK = "verify", lambda w: np.sum(np.sin(w)), slope, np.arange(3.0)
"""
    depths = Mock()
    probe = eval("lambda: seen(len([*walk(None)]))", {"seen": depths, "walk": walk_stack})
    check(typed(source, {"np": np, "probe": probe}))
    assert max(call.args[0] for call in depths.mock_calls) < len([*walk_stack(None)]) + 40


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_an_edit_cannot_fill_the_memory(monkeypatch):
    import resource

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    granted = Mock()
    grab = eval("lambda: granted(np.empty(2**32, np.int8).size)", {"granted": granted, "np": np})
    source = with_lines("if len(x) < 0:\n        grab()").replace("error + t", "np.sin(error)")
    before = resource.getrlimit(resource.RLIMIT_AS)
    assert check(typed(source, {"grab": grab})).patch
    assert not granted.called and resource.getrlimit(resource.RLIMIT_AS) == before


def test_nothing_is_printed_or_logged(capsys, caplog):
    assert check(typed(with_lines("print(error); logging.error('x')"), {"logging": logging})).patch
    assert capsys.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize("interrupt", [False, True])
def test_functions_objects_and_streams_end_as_they_began(monkeypatch, interrupt):
    namespace = typed(PURE_PYTHON.replace("blame * x[j]", "blame * x[0]"))
    net = namespace["net"]

    def look():
        state = pickle.dumps((vars(net), np.random.get_state()))
        return state, net.train.__code__, [*namespace], sys.stdout, sys.gettrace()

    # The search edits whatever source it finds, so the interruption comes from code without any.
    names = {
        "reset": Backup.reset,
        "sys": sys,
        "alarm": Mock(side_effect=[*range(20), KeyboardInterrupt]),
    }
    if interrupt:
        monkeypatch.setattr(
            Backup, "reset", eval("lambda b: (reset(b), sys.gettrace() and alarm())", names)
        )
    before = look()
    if interrupt:
        with pytest.raises(KeyboardInterrupt):
            check(namespace)
    else:
        assert check(namespace).patch
    assert look() == before


def test_source_lines_stay_text_in_html():
    report = check(typed(with_lines("").replace("(error + t)", "(error + t)  # <script>")))
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_a_lost_mask_is_not_mended_by_drawing_another():
    source = """
class Thinning:
    def forward(self, x):
        self.kept = 2.0 * np.random.randint(2, size=x.shape)
        return x * self.kept

    def backward(self, error):
        return error

CHECK = "verify_layer", Thinning(), np.arange(1.0, 31).reshape(5, 6)
"""
    np.random.seed(0)
    assert check(typed(source, {"np": np})).findings[0].after == "return error * self.kept"


@pytest.mark.parametrize("gain", [1, 3])
def test_a_choice_between_equal_settings_is_no_patch(gain):
    source = f"""
def forward(x, gain, margin):
    return np.pad(x, margin) * gain, (len(x), gain, margin)

def backward(d_out, cache):
    n, gain, margin = cache
    d_padded = np.outer(d_out * gain, [1])
    return d_padded[:n, 0]

CHECK = "verify_layer", forward, backward, np.arange(1.0, 7), {gain}, 1
"""
    report = check(typed(source, {"np": np}))
    (finding,) = report.findings
    if gain == 1:
        assert "`gain` and `margin` equal 1" in finding.message and not report.patch
    else:
        assert "d_padded[margin:margin + n, 0]" in report.patch


def test_a_function_is_not_mended_by_ignoring_its_argument():
    source = """
class Unit:
    def slope(self, z):
        return np.exp(z) / (1 + np.exp(z) ** 2)

    def forward(self, z):
        self.z, self.a = z, 1 / (1 + np.exp(-z))
        return self.a

    def backward(self, error):
        return error * self.slope(self.z)

CHECK = "verify_layer", Unit(), np.linspace(-2, 1, 7)
"""
    (finding,) = check(typed(source, {"np": np})).findings
    assert finding.after == "return np.exp(z) / ((1 + np.exp(z)) ** 2)"

"""verify_engine on two engines written for these tests, as they are and with slips planted."""

import random
import runpy
import sys
from functools import partial

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.check.own_engine import verify
from tinygrad_mlp.check.repair import Repair, find_repair

SCALAR = """
import math, random

class Value:
    def __init__(self, data, parents=()):
        self.data, self.grad, self.parents, self.push = data, 0.0, set(parents), lambda: None

    def __add__(self, other):
        out = Value(self.data + other.data, (self, other))
        def push():
            self.grad += out.grad
            other.grad += out.grad
        out.push = push
        return out

    def __mul__(self, other):
        out = Value(self.data * other.data, [self, other])
        def push():
            self.grad += other.data * out.grad
            other.grad += self.data * out.grad
        out.push = push
        return out

    def __pow__(self, n):
        out = Value(self.data ** n, [self])
        def push():
            self.grad += n * self.data ** (n - 1) * out.grad
        out.push = push
        return out

    def __truediv__(self, other):
        return self * other ** -1

    def __rsub__(self, number):
        return Value(number) + self * Value(-1)

    def log(self):
        out = Value(math.log(self.data), {self})
        def push():
            self.grad += out.grad / self.data
        out.push = push
        return out

    def relu(self):
        out = Value(max(self.data, 0.0), (self,))
        def push():
            self.grad += (self.data > 0) * out.grad
        out.push = push
        return out

    def backward(self):
        order, seen = [], set()
        def visit(value):
            if value not in seen:
                seen.add(value)
                for parent in value.parents:
                    visit(parent)
                order.append(value)
        visit(self)
        self.grad = 1.0
        for value in reversed(order):
            value.push()
"""
ARRAY = """
import numpy as np

TAPE = []

def shrink(grad, shape):
    while grad.ndim > len(shape):
        grad = grad.sum(axis=0)
    return grad.sum(tuple(k for k, n in enumerate(shape) if n == 1), keepdims=True)

class Value:
    def __init__(self, data, requires_grad=False, rules=()):
        self.data, self.grad = np.array(data, np.float64), None
        self.wanted, self.rules = requires_grad or bool(rules), rules
        TAPE.append(self)

    def __add__(self, other):
        return Value(self.data + other.data, rules=[(self, lambda g: g), (other, lambda g: g)])

    def __mul__(self, other):
        rules = [(self, lambda g: g * other.data), (other, lambda g: g * self.data)]
        return Value(self.data * other.data, rules=rules)

    def __matmul__(self, other):
        rules = [(self, lambda g: g @ other.data.T), (other, lambda g: self.data.T @ g)]
        return Value(self.data @ other.data, rules=rules)

    def tanh(self):
        y = np.tanh(self.data)
        return Value(y, rules=[(self, lambda g: g * (1 - y * y))])

    def sum(self):
        return Value(self.data.sum(), rules=[(self, lambda g: g + 0 * self.data)])

    def backward(self):
        assert self.data.size == 1
        grads = {self: np.ones_like(self.data)}
        while TAPE:
            value = TAPE.pop()
            if value in grads and value.wanted:
                value.grad = grads[value]
                for source, rule in value.rules:
                    share = shrink(rule(grads[value]), source.data.shape)
                    grads[source] = grads.get(source, 0) + share
"""
ADD = "        return Value(self.data + other.data, rules"
CHILDREN_FIRST = """for parent in value.parents:
                    visit(parent)
                order.append(value)"""
PARENTS_FIRST = """order.insert(0, value)
                for parent in value.parents:
                    visit(parent)"""


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.fixture
def load(tmp_path):
    def load(source, *changes):
        for old, new in changes:
            assert old in source
            source = source.replace(old, new, 1)
        (tmp_path / "mine.py").write_text(source)
        return runpy.run_path(str(tmp_path / "mine.py"))["Value"]

    return load


@pytest.fixture
def kinds_only(monkeypatch):
    """The kind does not depend on the search for the line, which takes most of the time."""
    monkeypatch.setattr(verify, "find_repair", lambda *args: Repair())


@pytest.fixture
def patient(monkeypatch):
    """Time enough for the search on the slowest machine."""
    monkeypatch.setattr(verify, "find_repair", partial(find_repair, seconds=60))


SLIPS = [
    (SCALAR, "other.grad += self.data", "other.grad += other.data", "wrong_rule", "a * b"),
    (SCALAR, "(n - 1)", "n", "wrong_rule", "a ** 3"),
    (SCALAR, "(self.data > 0) * ", "", "wrong_rule", "a.relu()"),
    (SCALAR, "self.grad = 1.0", "pass", "wrong_rule", "a + b"),
    (SCALAR, "out.grad / self.data", "out.grad / self.dta", "wrong_rule", "a.log()"),
    (SCALAR, "Value(number) + self * Value(-1)", "self + Value(-number)", "wrong_rule", "3 - a"),
    (SCALAR, "(n - 1) * out.grad", "(n - 1)", "missing_chain_rule", "h = a ** 3; h * w"),
    (SCALAR, "+= out.grad", "+= 1", "missing_chain_rule", "h = a + b; h * w"),
    (SCALAR, "0.0), (self,))", "0.0))", "missing_chain_rule", "h = a + a; h.relu()"),
    (SCALAR, ", [self, other])", ")", "missing_chain_rule", "h = a * b; h * w"),
    (SCALAR, "other.grad += out", "other.grad = out", "not_accumulated", "a + a"),
    (SCALAR, "+= n *", "= n *", "not_accumulated", "h = a ** 3; k = a ** 3; h + k"),
    (SCALAR, "reversed(order)", "order", "wrong_order", "a + b + c"),
    (SCALAR, "reversed(order)", "random.sample(order, len(order))", "wrong_order", None),
    (SCALAR, "seen.add(value)", "pass", "wrong_order", None),
    (SCALAR, CHILDREN_FIRST, PARENTS_FIRST, "wrong_order", None),
    (ARRAY, "other.data.T", "other.data", "wrong_rule", "a @ b"),
    (ARRAY, "y * y", "y", "wrong_rule", "a.tanh()"),
    (ARRAY, "g * (1 - y * y)", "1 - y * y", "missing_chain_rule", "h = a.tanh(); h * w"),
    (ARRAY, "g + 0 *", "1 + 0 *", "missing_chain_rule", "h = a.sum(); h * w"),
    (ARRAY, "grads.get(source, 0) + share", "share", "not_accumulated", "a + a"),
    (ARRAY, "TAPE.pop()", "TAPE.pop(0)", "wrong_order", None),
    (ARRAY, "grad.sum(axis=0)", "grad.mean(axis=0)", "broadcasting", "a + b"),
    (ARRAY, "if n == 1", "if n == 0", "broadcasting", "a + b"),
]


@pytest.mark.parametrize(("source", "old", "new", "kind", "text"), SLIPS, ids=range(len(SLIPS)))
def test_a_slip_is_named_once(load, kinds_only, source, old, new, kind, text):
    report = tg.verify_engine(load(source, (old, new)))
    assert [finding.kind for finding in report.findings] == [kind]
    assert text in (None, report.findings[0].parameter)


VARIANTS = {
    "scalar": (SCALAR,),
    "slope 1 at the kink": (SCALAR, ("self.data > 0", "self.data >= 0")),
    "a guard in log": (SCALAR, ("log(self.data)", "log(self.data + 1e-6)")),
    "one backward only": (SCALAR, ("value.push()", "value.push(); value.push = None")),
    "array": (ARRAY,),
    "float32": (ARRAY, ("float64", "float32")),
    "grad is a list": (ARRAY, ("= grads[value]\n", "= grads[value].tolist()\n")),
    "grad is a Value": (ARRAY, ("= grads[value]\n", "= Value(grads[value])\n")),
    "lists only": (ARRAY, ("TAPE.app", "assert rules or type(data) in (list, float); TAPE.app")),
    "no broadcasting": (ARRAY, (ADD, "        assert self.data.shape == other.data.shape\n" + ADD)),
    "a seed and no sum": (
        ARRAY,
        ("def sum", "def total"),
        ("backward(self)", "backward(self, seed)"),
        ("assert self.data.size == 1", "pass"),
        ("np.ones_like(self.data)}", "seed}"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", VARIANTS)
def test_a_right_engine_passes(load, name):
    report = tg.verify_engine(load(*VARIANTS[name]))
    assert report.ok
    last = "a.tanh()" if VARIANTS[name][0] is ARRAY else "a.log()"
    assert {"a + b", "a * b", last} <= {row.name for row in report.rows}


def test_our_own_tensor_passes():
    report = tg.verify_engine(tg.Tensor)
    assert report.ok
    assert len(report.rows) > 30
    assert "recursion" not in str(report)


def test_the_report_has_both_gradients_and_the_line(load, patient):
    right, wrong = "other.grad += out.grad", "other.grad = out.grad"
    report = tg.verify_engine(load(SCALAR, (right, wrong)))
    (finding,) = report.findings
    assert "a.grad is 1, but should be 2" in finding.message
    assert finding.file.endswith("mine.py")
    assert SCALAR.split("\n")[finding.line - 1].strip() == finding.after.strip() == right
    assert finding.before.strip() == wrong
    assert f"+            {right}" in report.patch


@pytest.mark.parametrize(
    ("right", "wrong"), [("reversed(order)", "order"), ("other.data * out.grad", "other.data")]
)
def test_the_fix_that_is_shown_mends_the_engine(load, patient, right, wrong):
    (finding,) = tg.verify_engine(load(SCALAR, (right, wrong))).findings
    assert right in SCALAR.split("\n")[finding.line - 1]
    value = load(SCALAR, (right, wrong), (finding.before, finding.after))
    a = value(2.0)
    (a**3 * value(5.0)).backward()
    assert a.grad == 60


def test_an_endless_loop_is_a_finding(load):
    slip = ("self.grad += (self.data > 0) * out.grad", "while out.grad: self.grad += 1")
    (finding,) = tg.verify_engine(load(SCALAR, slip)).findings
    assert finding.parameter == "a.relu()"
    assert "endless loop" in finding.message


def test_separate_slips_are_all_reported(load, kinds_only):
    report = tg.verify_engine(load(SCALAR, ("(n - 1)", "n"), ("+= (self.data", "= (self.data")))
    assert [finding.kind for finding in report.findings] == ["wrong_rule", "not_accumulated"]


def test_what_is_missing_or_different_is_a_note(load):
    report = tg.verify_engine(load(SCALAR, ("math.log(", "math.log10(")))
    notes = " ".join(report.notes)
    assert report.ok
    assert "Not written yet: `a.exp()`" in notes
    assert "something else: `a.log()`" in notes
    assert f"recursion limit of {sys.getrecursionlimit()}" in notes


@pytest.mark.parametrize(("name", "other"), [("backward", "back"), ("data", "number")])
def test_an_engine_that_cannot_be_checked_does_not_pass(load, name, other):
    report = tg.verify_engine(load(SCALAR.replace(name, other)))
    assert [finding.kind for finding in report.findings] == ["unchecked"]
    assert f"no attribute {name!r}" in report.findings[0].message
    assert str(report).startswith("The gradient could not be checked.\n\n  op  shape")


def test_a_function_stands_in_for_an_unusual_constructor(load):
    value = load(ARRAY, ("requires_grad=", "track="), ("= requires_grad", "= track"))
    assert tg.verify_engine(lambda data: value(data, track=True))


def test_an_instance_is_refused(load):
    with pytest.raises(TypeError, match="the class itself"):
        tg.verify_engine(load(SCALAR)(1.0))


def test_the_learners_objects_are_left_alone(load, capsys):
    noisy = "Value.made += 1; print(np.random.rand()); TAPE.append(self)"
    slip = ("0) + share", "0) - share")
    value = load(ARRAY, ("TAPE.append(self)", noisy), slip)
    value.made = 0
    mine, tape = value([1.0]), value.__init__.__globals__["TAPE"]
    state, code = np.random.get_state()[1:3], value.backward.__code__
    capsys.readouterr()
    assert not tg.verify_engine(value)
    assert (value.made, tape, mine.grad, value.backward.__code__) == (1, [mine], None, code)
    np.testing.assert_equal(np.random.get_state()[1:3], state)
    assert capsys.readouterr().out == ""

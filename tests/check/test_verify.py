"""What `verify` and `verify_update` accept, refuse and say."""

import inspect
import itertools
import math
import re
from collections import namedtuple

import numpy as np
import pytest

import tinygrad_mlp as tg

pytestmark = pytest.mark.usefixtures("no_search")
searching = pytest.mark.usefixtures("search")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(9, 4)), RNG.normal(size=(9, 3))
SHAPES = {"w1": (4, 5), "b1": (5,), "w2": (5, 3), "b2": (3,)}
PARAMS = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}


def loss(p, x, y, activation=np.tanh):
    hidden = activation(x @ p["w1"] + p["b1"])
    return np.sum((hidden @ p["w2"] + p["b2"] - y) ** 2) / 2


def gradient(p, x, y, slope=lambda a: 1 - a**2):
    a = np.tanh(x @ p["w1"] + p["b1"])
    d2 = a @ p["w2"] + p["b2"] - y
    d1 = d2 @ p["w2"].T * slope(a)
    return {"w1": x.T @ d1, "b1": d1.sum(0), "w2": a.T @ d2, "b2": d2.sum(0)}


def without_derivative(p, x, y):
    a = np.tanh(x @ p["w1"] + p["b1"])
    d2 = a @ p["w2"] + p["b2"] - y
    d1 = d2 @ p["w2"].T
    return {"w1": x.T @ d1, "b1": d1.sum(0), "w2": a.T @ d2, "b2": d2.sum(0)}


def altered(**changes):
    def grad_fn(p, x, y):
        grads = gradient(p, x, y)
        return grads | {name: change(grads[name]) for name, change in changes.items()}

    return grad_fn


def unrecordable(p, x, y):
    return loss({name: np.asarray(w) for name, w in p.items()}, x, y)


def kinds(report):
    return [finding.kind for finding in report.findings]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_verify.py, line {first + next(k for k, s in enumerate(lines) if text in s)}"


@searching
def test_the_message_names_the_parameters_the_line_and_the_remedy():
    (finding,) = tg.verify(loss, without_derivative, PARAMS, X, Y).findings
    assert (finding.parameter, finding.kind) == ("w1", "missing_derivative")
    assert finding.message.startswith("w1 and b1 are wrong, w2 and b2 are right.")
    assert "The derivative of tanh is left out" in finding.message
    assert finding.file == __file__
    assert f"test_verify.py, line {finding.line}" == line_of(without_derivative, "d1 =")
    assert finding.before == 'd1 = d2 @ p["w2"].T'
    assert finding.after == 'd1 = d2 @ p["w2"].T * (1 - a**2)'


@searching
def test_a_report_in_a_terminal_a_notebook_and_an_assert():
    report = tg.verify(loss, without_derivative, PARAMS, X, Y)
    assert not report
    table = [line.split() for line in str(report).splitlines()[3:7]]
    assert [(row[0], row[-1]) for row in table] == [
        ("w1", "WRONG"), ("b1", "WRONG"), ("w2", "right"), ("b2", "right"),
    ]  # fmt: skip
    assert max(map(len, str(report).splitlines())) <= 88
    assert report._repr_html_().count("<tr>") == 5
    with pytest.raises(AssertionError, match="missing_derivative: w1 and b1 are wrong"):
        assert report


def test_names_stay_text_in_html():
    name = "<script>{}</script>"
    report = tg.verify(lambda p: np.sum(p[name] ** 2), lambda p: p, {name: Y})
    assert "<script>" not in report._repr_html_()
    assert report._repr_html_().count("&lt;script&gt;{}") == 2


def test_a_list_is_described_by_the_names_that_it_is_unpacked_into():
    def listed(params):
        weight, bias = params
        return np.sum((X @ weight + bias) ** 2)

    report = tg.verify(listed, lambda p: [None, None], [PARAMS["w1"], PARAMS["b1"]])
    assert [row.name for row in report.rows] == ["weight", "bias"]
    assert (report.findings[0].parameter, kinds(report)) == (0, ["zero"])


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("pack", "unpack", "key"),
    [
        (lambda a: a, lambda p: p, 0),
        (lambda a: [None, a], lambda p: p[1], 1),
        (lambda a: Pair(None, a), lambda p: p.b, 1),
        (lambda a: {"layer": [a]}, lambda p: p["layer"][0], ("layer", 0)),
    ],
)
@pytest.mark.parametrize("value", [Y, 0.7, np.arange(1, 4), tg.Tensor(Y, requires_grad=True)])
def test_containers_and_leaves(pack, unpack, key, value):
    def total(p):
        return np.sum(np.sin(unpack(p)))

    assert tg.verify(total, lambda p: pack(np.cos(unpack(p))), pack(value))
    (finding,) = tg.verify(total, lambda p: pack(-np.cos(unpack(p))), pack(value)).findings
    assert (finding.parameter, finding.kind) == (key, "sign")


def in_place(p, x, y):
    grads = gradient(p, x, y)
    for name in p:
        p[name] -= 0.01 * grads[name]
    x[:] = 0
    return grads


def returning(p, x, y):
    return {name: p[name] - 0.01 * g for name, g in gradient(p, x, y).items()}


@pytest.mark.parametrize(
    "step",
    [
        in_place,
        returning,
        lambda p, x, y: p.update(returning(p, x, y)),
        lambda p, x, y: (loss(p, x, y), returning(p, x, y)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_styles_of_step_and_the_users_arrays_are_untouched(step, dtype):
    params, x = {name: w.astype(dtype) for name, w in PARAMS.items()}, X.astype(dtype)
    assert tg.verify_update(loss, step, params, x, Y, lr=0.01)
    report = tg.verify_update(loss, step, params, x, Y, lr=0.1)
    assert kinds(report) == ["scale"]
    assert "lr=0.1" in report.findings[0].message
    assert all(np.array_equal(params[name], w.astype(dtype)) for name, w in PARAMS.items())
    assert np.array_equal(x, X.astype(dtype))


def test_a_step_that_only_rebinds_its_local_names():
    report = tg.verify_update(loss, lambda p, x, y: None, PARAMS, X, Y)
    assert kinds(report) == ["zero"]
    assert "w -= lr * dw" in report.findings[0].message


def test_a_step_that_writes_to_the_original_weights_is_undone():
    params = {name: w.copy() for name, w in PARAMS.items()}
    with pytest.raises(ValueError, match="changed the original weights"):
        tg.verify_update(loss, lambda p, x, y: in_place(params, x, y), params, X, Y)
    assert all(np.array_equal(params[name], w) for name, w in PARAMS.items())


def test_a_loss_may_store_its_weights():
    stored = {}
    assert tg.verify(lambda p, x, y: stored.update(p) or loss(stored, x, y), gradient, PARAMS, X, Y)
    assert stored == {}


@pytest.mark.parametrize(
    ("loss_fn", "grad_fn", "message"),
    [
        (loss, lambda *a: list(gradient(*a).values())[:3], "for b2.*a dict.*a list of 3"),
        (loss, lambda *a: {"dw1": X}, r"same structure.*\['dw1'\]"),
        (loss, lambda *a: (1.0, "done"), "same structure.*a tuple of 2"),
        (loss, lambda *a: None, "same structure.*returned None"),
        (lambda p, x, y: x @ p["w1"], gradient, r"single number.*\(9, 5\)"),
        (lambda *a: (Y, X), gradient, "single number.*a tuple of 2"),
        (lambda *a: None, gradient, "single number.*None"),
        (lambda *a: loss(*a) + np.random.default_rng().random(), gradient, "loss is random"),
        (loss, altered(b1=lambda g: g + np.random.default_rng().random()), "different results"),
        (lambda p, x, y: loss(PARAMS, x, y), gradient, "does not change when params does"),
        (lambda *a: loss(*a) * np.nan, gradient, "loss is not finite"),
    ],
)
def test_what_cannot_be_checked_gets_its_own_message(loss_fn, grad_fn, message):
    with pytest.raises(ValueError, match=message):
        tg.verify(loss_fn, grad_fn, PARAMS, X, Y)


@pytest.mark.parametrize("lr", [0, -0.1, math.nan])
def test_the_learning_rate_must_be_positive(lr):
    with pytest.raises(ValueError, match="lr must be"):
        tg.verify_update(loss, returning, PARAMS, X, Y, lr=lr)


@pytest.mark.parametrize("loss_fn", [loss, unrecordable])
@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"b1": lambda g: g[None]}, None, ""),
        ({"b1": lambda g: g[:, None]}, "shape", "(5, 1) for a parameter of shape (5,)"),
        ({"b1": lambda g: g[:2]}, "shape", "(2,) for a parameter"),
        ({"b1": np.sum}, "shape", "Give np.sum an axis"),
        ({"w1": np.transpose}, "transposed", "transpose"),
        ({"w1": lambda g: g / 9}, "scale", "N = 9 is the batch size"),
        ({"w1": lambda g: g * 2 / 27}, "scale", "2/N/C"),
        ({"w1": lambda g: g * 1.234}, "scale", "1.234 times"),
        ({"w1": lambda g: g + 0.3 * PARAMS["w1"]}, "penalty", "an extra 0.3 * w"),
        ({"w1": lambda g: g - 0.3 * np.sign(PARAMS["w1"])}, "penalty", "lacks 0.3 * np.sign(w)"),
        ({"w1": lambda g: g * np.inf}, "nonfinite", "NaN or infinity"),
        ({"w1": lambda g: g + np.eye(4, 5, 4)}, "unknown", "worst element is w1[0, 4]"),
        ({"w1": lambda g: g * (1 + 1e-3 * np.eye(4, 5))}, "unknown", "cosine"),
    ],
)
def test_the_diagnoses_that_need_no_graph(loss_fn, changes, kind, words):
    report = tg.verify(loss_fn, altered(**changes), PARAMS, X, Y)
    assert [(f.parameter, f.kind) for f in report.findings] == [(p, kind) for p in changes if kind]
    assert all(words in finding.message for finding in report.findings)


def test_a_lone_number_proves_no_factor():
    report = tg.verify(lambda w: np.sum(w**3), lambda w: 2.6 * w, np.array([0.7]))
    assert kinds(report) == ["unknown"]


@pytest.mark.parametrize(
    "slope",
    [lambda a: 1 - a, lambda a: a * (1 - a), lambda a: 1 + a**2, lambda a: (1 - a**2)[:, ::-1]],
)
@pytest.mark.parametrize("rows", [1, 9])
@searching
def test_a_wrong_formula_for_a_derivative(slope, rows):
    report = tg.verify(loss, lambda *a: gradient(*a, slope), PARAMS, X[:rows], Y[:rows])
    assert [(f.parameter, f.kind) for f in report.findings] == [("w1", "wrong_derivative")]


def test_a_factor_on_a_pure_square_is_not_taken_for_a_penalty():
    assert kinds(tg.verify(lambda w: np.sum(w**2), lambda w: 3 * w, np.array([1, 2]))) == ["scale"]


def test_a_formula_that_holds_only_for_small_weights_does_not_pass():
    assert not tg.verify(lambda w: np.sum(np.sin(np.asarray(w))), np.ones_like, Y)
    assert not tg.verify(lambda w: np.sum(np.log(np.asarray(w))), np.ones_like, abs(Y))


def test_an_unrecordable_huber_loss_with_the_gradient_of_a_square_does_not_pass():
    def huber(w):
        error = abs(X @ np.asarray(w) - 0.3)
        return np.sum(np.where(error < 1, error**2 / 2, error - 0.5))

    assert not tg.verify(huber, lambda w: X.T @ (X @ w - 0.3), PARAMS["w1"])


def assigning(p, x, y):
    hidden = np.zeros((9, 5))
    hidden[:] = np.tanh(x @ p["w1"] + p["b1"])
    return np.sum((hidden @ p["w2"] + p["b2"] - y) ** 2) / 2


def with_math(p, x, y):
    errors = np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"] - y
    return math.hypot(*errors.ravel()) ** 2 / 2


def closing_over_x(p, x, y):
    hidden = np.tanh(X.dot(p["w1"]) + p["b1"])
    return np.sum((hidden @ p["w2"] + p["b2"] - y) ** 2) / 2


def partly_detached(p, x, y):
    part = (loss(p, x, y) / 1000).item()
    return 0.999 * loss(p, x, y) + part


@pytest.mark.parametrize(
    ("loss_fn", "culprit"),
    [
        (unrecordable, "np.asarray"),
        (assigning, "hidden[:]"),
        (with_math, "math.hypot"),
        (closing_over_x, "X.dot"),
        (partly_detached, ".item()"),
    ],
)
@searching
def test_finite_differences_take_over_and_name_the_line(loss_fn, culprit):
    report = tg.verify(loss_fn, gradient, PARAMS, X, Y)
    assert report.ok
    assert report.method == "finite differences"
    assert line_of(loss_fn, culprit) in report.notes[0]
    report = tg.verify(loss_fn, without_derivative, PARAMS, X, Y)
    (finding,) = report.findings
    assert (finding.parameter, finding.kind) == ("w1", "missing_derivative")
    assert f"test_verify.py, line {finding.line}" == line_of(without_derivative, "d1 =")
    assert re.search(rf"stops at {line_of(loss_fn, culprit)} .*not a mistake", report.notes[0])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda *a: float(loss(*a)),
        lambda *a: loss(*a).item(),
        lambda *a: -float(-3 * loss(*a)) / 3,
        lambda p, x, y: sum(float(loss(p, *row)) for row in zip(x, y, strict=True)),
        lambda *a: np.array([[1.0]]) * loss(*a),
        lambda *a: loss(*a, tg.define_op("mine", np.tanh, lambda g, out, x: g * (1 - out**2))),
    ],
)
@searching
def test_ways_of_writing_a_loss_that_keep_the_graph(loss_fn):
    assert kinds(tg.verify(loss_fn, without_derivative, PARAMS, X, Y)) == ["missing_derivative"]


def test_autodiff_is_not_trusted_over_the_loss_itself():
    broken = tg.define_op("broken", np.tanh, lambda grad, out, x: grad)
    assert not tg.verify(lambda *a: loss(*a, broken), without_derivative, PARAMS, X, Y)
    assert tg.verify(lambda *a: loss(*a, broken), gradient, PARAMS, X, Y)


def test_a_large_unrecordable_loss_is_measured_along_directions():
    w, calls = RNG.normal(size=(80, 80)), itertools.count()

    def total(w):
        next(calls)
        return np.sum(np.sin(np.asarray(w)))

    assert tg.verify(total, np.cos, w)
    assert 0 < next(calls) < 100
    assert kinds(tg.verify(total, lambda w: np.cos(w).T, w)) == ["transposed"]
    assert kinds(tg.verify(total, lambda w: np.cos(w) + 0.1 * np.eye(80, k=79), w)) == ["unknown"]


@pytest.mark.parametrize("convert", [lambda w: w, np.asarray])
@pytest.mark.parametrize("slope_at_zero", [0, 0.5, 1])
def test_any_slope_at_a_kink_will_do(convert, slope_at_zero):
    def total(w):
        return np.sum(np.maximum(convert(w), 0))

    w = np.array([0.0, 1.0, -1.0, 0.0])
    assert tg.verify(total, lambda w: np.heaviside(w, slope_at_zero), w)
    assert not tg.verify(total, np.ones_like, w)


def test_overflow_is_looked_for_in_the_users_own_dtype():
    def softmax(z):
        return np.exp(z) / np.exp(z).sum()

    def total(z):
        return np.log(np.exp(z).sum())

    z = np.array([99.0, 100.0])
    assert tg.verify(total, softmax, z)
    for overflowing in (z.astype(np.float32), 10 * z):
        report = tg.verify(total, softmax, overflowing)
        assert kinds(report) == ["nonfinite"]
        assert f"exp ({line_of(total, 'return')})" in report.notes[0]


@pytest.mark.parametrize(
    ("params", "x", "y", "words"),
    [
        (PARAMS, X, Y, None),
        (PARAMS, X[:1], Y[:1], "a batch of one"),
        (PARAMS, X * 1e4, Y, "saturated"),
        ({name: 0 * w for name, w in PARAMS.items()}, X, 0 * Y, "all gradients are near zero"),
    ],
)
def test_a_weak_pass_says_so(params, x, y, words):
    report = tg.verify(loss, gradient, params, x, y)
    assert report.ok
    assert any(words in note for note in report.notes) if words else not report.notes


@searching
def test_it_works_inside_no_grad():
    with tg.no_grad():
        assert kinds(tg.verify(loss, without_derivative, PARAMS, X, Y)) == ["missing_derivative"]


class Caching:
    """The backward pass reads what the forward pass left behind."""

    def __init__(self, slope):
        self.slope = slope

    def forward(self, p, x, y):
        self.a = np.tanh(x @ p["w1"] + p["b1"])
        self.error = self.a @ p["w2"] + p["b2"] - y
        return np.sum(self.error**2) / 2

    def backward(self, p, x, y):
        d1, d2 = self.error @ p["w2"].T * self.slope(self.a), self.error
        return {"w1": x.T @ d1, "b1": d1.sum(0), "w2": self.a.T @ d2, "b2": d2.sum(0)}

    def step(self, p, x, y):
        for name, grad in self.backward(p, x, y).items():
            p[name] -= 0.1 * grad


@pytest.mark.parametrize(
    ("slope", "expected"), [(lambda a: 1 - a**2, []), (lambda a: 1, ["missing_derivative"])]
)
@searching
def test_a_backward_pass_may_read_the_forward_pass_cache(slope, expected):
    net = Caching(slope)
    for check, claim in [(tg.verify, net.backward), (tg.verify_update, net.step)]:
        assert [f.kind for f in check(net.forward, claim, PARAMS, X, Y).findings] == expected


@pytest.mark.parametrize("loss_fn", [loss, unrecordable])
@pytest.mark.parametrize("scale", [0, 1e-5])
@searching
def test_weights_so_small_that_tanh_is_a_straight_line_hide_no_mistake(loss_fn, scale):
    params = {name: scale * w for name, w in PARAMS.items()}
    assert tg.verify(loss_fn, gradient, params, X, Y)
    report = tg.verify(loss_fn, without_derivative, params, X, Y)
    assert kinds(report) == ["missing_derivative"]
    assert "weights of ordinary size" in " ".join(report.notes)
    assert loss_fn is unrecordable or any("weak: the slope of tanh" in n for n in report.notes)


def test_a_minimum_hides_no_wrong_sign():
    def total(w):
        return np.sum((X @ w - Y) ** 2) / 2

    best = np.linalg.lstsq(X, Y)[0]
    assert tg.verify(total, lambda w: X.T @ (X @ w - Y), best)
    assert kinds(tg.verify(total, lambda w: X.T @ (Y - X @ w), best)) == ["sign"]


def test_a_gradient_that_was_computed_beforehand_is_held_only_to_its_own_weights():
    params = {name: 1e-5 * w for name, w in PARAMS.items()}
    grads = gradient(params, X, Y)
    assert tg.verify(loss, lambda *_: grads, params, X, Y)


def as_matrix(p, x):
    return x @ p[0] + p[1]


def with_one_bias(p, x):
    return x @ p[0] + p[1][0]


def unit_by_unit(p, x):
    return np.stack([np.sum(x * p[0][:, k], axis=-1) + p[1][k] for k in range(2)], axis=-1)


@pytest.mark.parametrize("convert", [lambda w: w, np.asarray])
@pytest.mark.parametrize("model", [as_matrix, with_one_bias, unit_by_unit])
@pytest.mark.parametrize("form", [np.array, list, np.atleast_2d])
@pytest.mark.parametrize("features", [2, 3])
def test_no_batch_is_invented_for_one_sample(convert, model, form, features):
    def total(p, x, y):
        return np.sum((model([*map(convert, p)], np.array(x)) - np.array(y)) ** 2)

    def halved(p, x, y):
        error = np.ravel(model(p, np.array(x)) - y)
        return [np.outer(x, error), [error.sum(), 0] if model is with_one_bias else error]

    params = [PARAMS["w1"][:features, :2], PARAMS["b1"][:2]]
    (finding,) = tg.verify(total, halved, params, form(X[0, :features]), form(Y[0, :2])).findings
    assert "A 2 is lost" in finding.message and "batch" not in finding.message


@pytest.mark.parametrize("loss_fn", [loss, unrecordable])
def test_a_real_batch_of_two_gets_both_explanations(loss_fn):
    (finding,) = tg.verify(loss_fn, altered(w2=lambda g: g / 2), PARAMS, X[:2], Y[:2]).findings
    assert "N = 2 is the batch size" in finding.message and "a plain 2" in finding.message


@searching
def test_a_loop_that_keeps_only_the_last_sample():
    def one_by_one(p, x, y):
        total = dict.fromkeys(p, 0)
        for k in range(len(x)):
            for name, share in gradient(p, x[[k]], y[[k]]).items():
                total[name] = share
        return total

    (finding,) = tg.verify(loss, one_by_one, PARAMS, X, Y).findings
    assert (finding.kind, finding.after) == ("not_accumulated", "total[name] += share")


def test_gradients_in_the_wrong_order():
    def backwards(p, x, y):
        return dict(zip(p, reversed(gradient(p, x, y).values()), strict=True))

    (finding,) = tg.verify(loss, backwards, PARAMS, X, Y).findings
    assert finding.kind == "shape" and "b2's stands in the place of w1's" in finding.message
    opposite = tg.verify(lambda p: p[0] - p[1], lambda p: [-1.0, 1.0], [2.0, 3.0])
    assert opposite.findings[0].kind == "sign"


@pytest.mark.parametrize("kept", [0.5, 0.8])
def test_dropout_that_is_not_rescaled_on_the_way_back(kept):
    mask = np.random.default_rng(0).random((9, 5)) < kept

    def dropped(p, x, y):
        return loss(p, x, y, lambda z: np.tanh(z) * mask / kept)

    def unscaled(p, x, y):
        a = np.tanh(x @ p["w1"] + p["b1"])
        d2 = a * mask / kept @ p["w2"] + p["b2"] - y
        d1 = d2 @ p["w2"].T * mask * (1 - a**2)
        return {"w1": x.T @ d1, "b1": d1.sum(0), "w2": (a * mask / kept).T @ d2, "b2": d2.sum(0)}

    (finding,) = tg.verify(dropped, unscaled, PARAMS, X, Y).findings
    assert finding.kind == "scale" and f"{kept} times" in finding.message
    assert "dropout" in finding.message and "square" not in finding.message


def test_a_model_as_params_is_told_what_to_pass():
    with pytest.raises(ValueError, match=r"model\.parameters\(\)"):
        tg.verify(loss, gradient, tg.MLP([4, 3], seed=0), X, Y)


def test_a_function_that_is_no_network_has_no_layers_and_names_stay_on_their_line():
    name = "a\n\x1b[31m"
    report = tg.verify(lambda p: p[name] ** 3, lambda p: {name: p[name] ** 2}, {name: 2.0})
    assert report.findings[0].parameter == name
    assert "layer" not in str(report) and repr(report).isprintable()


def test_verify_inside_detect_anomaly():
    with tg.detect_anomaly():
        report = tg.verify(
            lambda w: np.sum(1 / (1 + np.exp(-w))), np.zeros_like, np.full(2, -800.0)
        )
    assert report.ok


@pytest.mark.parametrize("digits", [1, 2, 4, 6, 8])
def test_a_rounded_loss_is_no_fault_of_the_gradient(digits):
    try:
        assert tg.verify(lambda *args: round(float(loss(*args)), digits), gradient, PARAMS, X, Y)
    except ValueError as error:
        assert "rounded" in str(error)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_may_load_the_weights_into_the_original_arrays(dtype):
    own = np.array([0.0, 1.0, -2.0], dtype)  # with a kink, so that the check moves

    def loaded(w):
        own[...] = w
        return own

    assert tg.verify(lambda w: np.abs(loaded(w)).sum(), lambda w: np.sign(loaded(w)), own)
    np.testing.assert_equal(own, [0, 1, -2])


def test_a_step_on_the_model_itself_is_refused_and_undone():
    model = tg.MLP([4, 3], seed=0)
    optimizer, before = tg.SGD(model.parameters(), lr=0.1), model.state_dict()

    def step(p):
        optimizer.zero_grad()
        tg.mse(model(X), Y).backward()
        optimizer.step()

    with pytest.raises(ValueError, match="changed the original weights"):
        tg.verify_update(lambda p: tg.mse(X @ p[0] + p[1], Y), step, model.parameters())
    np.testing.assert_equal(model.state_dict(), before)

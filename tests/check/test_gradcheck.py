"""`gradcheck` passes what is right, however awkward, and blames the op that is wrong."""

import inspect
import itertools

import numpy as np
import pytest

import tinygrad_mlp as tg

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(6, 4)), RNG.integers(3, size=6)


def square_with(rule):
    return tg.define_op("my_square", np.square, rule)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: x * x, [np.float32(100)]),
        (lambda x: x, [X]),
        (np.log, [np.array([1e-8, 1.0, 1e8])]),
        (np.exp, [np.array([-30.0, 0.0, 30.0])]),
        (np.sin, [np.array([1e5, 1e-12])]),
        (lambda x: np.tanh(1e6 * x), [np.array([1e-7, -2e-6])]),
        (lambda x: (x + 1e7) - 1e7, [X]),
        (lambda x: np.sin(x.astype(np.float32)), [X]),
        (lambda x: np.sin(x.astype(np.float32)).astype(np.float64), [X]),
        (tg.softmax, [X * 30]),
        (tg.log_softmax, [np.array([-np.inf, 0.0, 1.0])]),
        (tg.softmax_cross_entropy, [X, LABELS]),
        (tg.softmax_cross_entropy, [X, np.eye(4)[LABELS]]),
        (lambda p: {"a": p["u"] * p["v"][0], "n": np.argmax(p["u"])}, [{"u": X, "v": [2.0]}]),
        (lambda x: x[[0, 0, 2]] ** 3, [tg.Tensor(X)]),
        (lambda x, empty: x.sum() + empty.sum(), [X, np.zeros((0, 2))]),
    ],
)
def test_right_derivatives_pass(fn, args, order):
    assert tg.gradcheck(fn, *args, order=order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (tg.relu, 0.0),
        (abs, np.array([0.0, 1.0])),
        (np.max, np.array([4.0, 1.0, 4.0])),
        (lambda x: x * np.floor(x), np.array([2.0, 0.5])),
        (tg.relu, np.zeros((50, 50))),
    ],
)
def test_a_kink_passes_and_is_mentioned(fn, x, order):
    report = tg.gradcheck(fn, x, order=order)
    assert report.ok
    assert order == 2 or "kink" in str(report)


def test_a_flat_spot_is_not_a_kink():
    assert "kink" not in str(tg.gradcheck(lambda x: x**3, np.array([0.0, 1.0])))


def test_a_kink_nearby_is_no_excuse():
    assert "kink" not in str(tg.gradcheck(tg.relu, np.array([1e-6, -1e-6, 1.0])))
    leaky = tg.define_op("leaky", lambda x: np.maximum(x, 0), lambda grad, out, x: grad)
    assert not tg.gradcheck(leaky, np.array([-1e-6, 0.0, 1.0]))


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        (lambda grad, out, x: grad * x, "scale"),
        (lambda grad, out, x: grad * 2.0002 * x, "scale"),
        (lambda grad, out, x: -grad * 2 * x, "sign"),
        (lambda grad, out, x: grad * 0, "zero"),
        (lambda grad, out, x: grad * np.nan, "nonfinite"),
        (lambda grad, out, x: grad * 2 * out, "unknown"),
        (lambda grad, out, x: 2 * x, "unknown"),
    ],
)
@pytest.mark.parametrize("shape", [(4, 3), (4, 400)])
def test_the_wrong_op_is_named_with_the_line_that_called_it(rule, kind, shape):
    def fn(scale, w):
        return np.tanh(square_with(rule)(X @ w / 4)).sum() * scale

    (finding,) = tg.gradcheck(fn, 2.0, np.random.default_rng(1).normal(size=shape)).findings
    assert (finding.parameter, finding.kind) == (1, kind)
    line = inspect.getsourcelines(fn)[1] + 1
    assert f"argument 1 of my_square (test_gradcheck.py, line {line})" in finding.message


@pytest.mark.parametrize("scale", [1e-8, 1e-3, 1e3, 1e8])
def test_a_wrong_rule_is_caught_at_any_scale(scale):
    wrong = tg.define_op("my_log", np.log, lambda grad, out, x: 1.01 * grad / x)
    assert not tg.gradcheck(wrong, abs(X) * scale)


def test_only_the_wrong_argument_is_blamed():
    times = tg.define_op("times", np.multiply, lambda g, o, a, b: g * b, lambda g, o, a, b: g * b)
    report = tg.gradcheck(times, X, X + 1)
    assert [row.verdict for row in report.rows] == ["right", "WRONG"]
    assert "argument 2 of times" in report.findings[0].message


def test_a_wrong_built_in_rule_is_found_too(monkeypatch):
    monkeypatch.setattr(tg.ops.essentials.tanh, "rules", [lambda grad, out, x: grad * (1 - out)])
    model = tg.MLP([4, 5, 3], seed=0)
    report = tg.gradcheck(lambda: tg.softmax_cross_entropy(model(X), LABELS), params=model)
    assert report.findings[0].parameter == "layers.0.weight"
    assert "of tanh" in report.findings[0].message


def constant(value):
    return value.detach() if isinstance(value, tg.Tensor) else value


@pytest.mark.parametrize(
    "rule",
    [
        lambda grad, out, x: grad * 2 * constant(x),
        lambda grad, out, x: constant(grad) * 2 * x,
        lambda grad, out, x: grad * 2 * np.asarray(x),
    ],
)
def test_a_rule_that_is_right_only_to_first_order(rule):
    assert tg.gradcheck(square_with(rule), X)
    (finding,) = tg.gradcheck(lambda x: np.sin(square_with(rule)(x)), X, order=2).findings
    assert "my_square" in finding.message


def test_an_infinite_slope_is_traced_to_its_op():
    (finding,) = tg.gradcheck(lambda x: np.sqrt(x * 2), np.array([0.0, 1.0])).findings
    assert finding.kind == "nonfinite"
    assert "of sqrt" in finding.message


def test_a_detached_path_is_not_blamed_on_an_op():
    (finding,) = tg.gradcheck(lambda x: x * x.detach(), X).findings
    assert ".detach()" in finding.message


@pytest.mark.parametrize("order", [1, 2])
def test_a_float32_model_is_checked_in_float64_and_left_as_it_was(order):
    model = tg.MLP([4, 5, 3], "relu", seed=0, dtype=np.float32)
    before, held = model.state_dict(), model[0].weight.data
    fn = lambda x: tg.softmax_cross_entropy(model(x), LABELS)  # noqa: E731
    report = tg.gradcheck(fn, X, params=model.parameters(), order=order)
    assert [row.verdict for row in report.rows] == ["right"] * 5
    assert max(row.error for row in report.rows) < 1e-7
    assert model[0].weight.data is held
    for name, weight in model.named_parameters().items():
        assert weight.grad is None
        np.testing.assert_array_equal(weight.data, before[name], strict=True)


def test_a_large_model_takes_few_evaluations():
    model, calls = tg.MLP([4, 200, 200, 3], "relu", seed=0), itertools.count()

    def fn():
        next(calls)
        return tg.softmax_cross_entropy(model(X), LABELS)

    assert tg.gradcheck(fn, params=model)
    assert 0 < next(calls) < 400


def test_a_vanishing_gradient_is_a_weak_pass():
    assert "weak" in tg.gradcheck(np.tanh, np.array([50.0, -60.0])).notes[0]


def test_what_cannot_be_checked():
    model = tg.MLP([4, 5, 3], seed=0, dropout=0.5)
    with pytest.raises(ValueError, match=r"random.*model\.eval"):
        tg.gradcheck(model, X)
    assert tg.gradcheck(model.eval(), X)
    with pytest.raises(ValueError, match="nothing to check"):
        tg.gradcheck(np.square, np.arange(3))
    with pytest.raises(ValueError, match="must return floats"):
        tg.gradcheck(np.argmax, X)
    with pytest.raises(ValueError, match="gives NaN"):
        tg.gradcheck(np.log, X)
    with pytest.raises(ValueError, match="order must be"):
        tg.gradcheck(np.square, X, order=3)
    with pytest.raises(TypeError, match="params must be"):
        tg.gradcheck(np.square, X, params=[X])


def test_the_weights_of_a_model_that_is_the_function_or_an_argument_are_checked():
    double = tg.define_op("double", lambda w: 2 * w, lambda grad, out, w: grad)

    class Doubled(tg.Dense):
        def forward(self, x):
            return x @ double(self.weight)

    model = Doubled(4, 3)
    for report in (tg.gradcheck(model, X), tg.gradcheck(lambda net, x: net(x), model, X)):
        assert "argument 1 of double" in report.findings[0].message


def test_an_empty_result_is_a_weak_pass():
    assert "weak" in tg.gradcheck(np.tanh, np.zeros((0, 2))).notes[0]


def test_inside_detect_anomaly_only_the_given_inputs_can_be_an_anomaly():
    with tg.detect_anomaly():
        assert tg.gradcheck(np.log, np.array([1e-9, 1.0]))
        with pytest.raises(FloatingPointError, match="log gave NaN"):
            tg.gradcheck(np.log, np.array([-1.0]))


@pytest.mark.parametrize("labels", [LABELS.astype(float), np.eye(3)[LABELS]])
def test_labels_that_cannot_move_do_not_keep_the_check_at_a_kink(labels):
    def check(slope):
        ramp = tg.define_op(
            "ramp", lambda x: np.maximum(x, 0), lambda g, out, x: g * slope * (x > 0)
        )
        return tg.gradcheck(lambda x, t: tg.softmax_cross_entropy(ramp(x), t), 0 * X[:, :3], labels)

    assert check(1).rows[0].error < 1e-6
    assert "argument 1 of ramp" in check(2).findings[0].message


def check_deep(depth, activation=np.tanh, gain=1.0, at=None, slip=None, order=1):
    """The report on a deep network, and how often it was run. `slip` is applied to bias `at`."""
    rng, calls = np.random.default_rng(0), itertools.count()
    layers = [
        (gain * np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=4) / 10)
        for _ in range(depth)
    ]

    def fn(layers):
        next(calls)
        h = X
        for k, (w, b) in enumerate(layers):
            h = activation(h @ w + (slip(b) if k == at else b))
        return np.sum(h**2)

    return tg.gradcheck(fn, layers, order=order), next(calls)


@pytest.mark.parametrize(("activation", "gain"), [(np.tanh, 1), (np.tanh, 0.5), (abs, 1)])
def test_a_deeper_network_is_not_run_more_often(activation, gain):
    (shallow, few), (deep, many) = (check_deep(n, activation, gain) for n in (40, 160))
    assert shallow.ok and deep.ok
    assert {row.verdict for row in deep.rows} <= {"right", "too small to tell"}
    assert [row.shape for row in deep.rows] == [(4, 4), (4,)] * 160
    assert many < 1.5 * few + 100


@pytest.mark.parametrize(("at", "gain"), [(0, 1), (31, 1), (59, 1), (45, 0.5)])
@pytest.mark.parametrize("factor", [0, 1.001])
def test_one_wrong_bias_in_a_deep_network_is_singled_out(at, gain, factor):
    slip = tg.define_op("slip", lambda x: x, lambda grad, out, x: factor * grad)
    report, _ = check_deep(60, gain=gain, at=at, slip=slip)
    assert [row.name for row in report.rows if row.verdict == "WRONG"] == [f"args[0][{at}][1]"]
    assert "of slip" in report.findings[0].message


def test_a_deep_network_that_is_wrong_throughout_is_not_checked_array_by_array():
    wrong = tg.define_op("wrong", np.tanh, lambda grad, out, x: grad * (1 - out))
    report, calls = check_deep(100, wrong)
    assert "of wrong" in report.findings[0].message
    assert calls < 1000
    assert "right" not in {row.verdict for row in report.rows}


def test_second_derivatives_of_a_deep_network():
    assert check_deep(14, order=2)[0]
    first_only = square_with(lambda grad, out, x: grad * 2 * constant(x))
    assert not check_deep(14, at=3, slip=first_only, order=2)[0]

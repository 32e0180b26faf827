"""detect_anomaly stops at the first NaN or infinity, and says what to do about it."""

import gc
import threading
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.learn import AnomalyError


def leaf(values, dtype=None):
    return tg.Tensor(values, requires_grad=True, dtype=dtype)


def anomaly_of(fn, values, **options):
    with pytest.raises(AnomalyError) as caught, tg.detect_anomaly(**options):
        fn(leaf(values)).sum().backward()
    return caught.value


def test_forward_names_the_op_the_line_the_element_and_the_remedy():
    def loss(x):
        shifted = x - 2
        logarithm = np.log(shifted)
        return logarithm * 2

    error = anomaly_of(loss, [[3.0, 4.0], [0.5, 2.0]])
    assert (error.op, error.phase) == ("log", "forward")
    assert error.site.line == loss.__code__.co_firstlineno + 2
    for part in ("NaN at [1, 0]", "logarithm = np.log(shifted)", "input 1 is -1.5", "log_softmax"):
        assert part in str(error)


def test_backward_cites_the_forward_line_and_leaves_grad_alone():
    x, other = leaf([4.0, 0.0]), leaf(1.0)
    root = np.sqrt(x)  # recorded before the block begins
    with pytest.raises(AnomalyError, match=r"inf at \[1\] in the backward") as caught:  # noqa: SIM117
        with tg.detect_anomaly():
            (root * other).sum().backward()
    assert caught.value.site.text.startswith("root = np.sqrt(x)")
    assert "input 1 is 0.0 there" in str(caught.value) and "unused" not in str(caught.value)
    assert x.grad is None and other.grad is None


def guarded_root(x):
    return np.where(x > 0, np.sqrt(x), 0)


def guarded_later(x):
    scaled = 3 * np.sqrt(x)
    return np.where(x > 0, scaled, 0)


@pytest.mark.parametrize("fn", [guarded_root, guarded_later])
@pytest.mark.parametrize(("values", "phase"), [([-1.0, 0, 4], "forward"), ([0.0, 4], "backward")])
def test_the_unused_branch_of_where_is_named(fn, values, phase):
    error = anomaly_of(fn, values)
    assert (error.op, error.phase) == ("sqrt", phase)
    assert "unused branch" in str(error) and "np.sqrt(np.where(x > 0, x, 1))" in str(error)
    if phase == "backward":
        assert "This is the unused branch of the np.where at test_anomaly.py" in str(error)


def test_the_unused_branch_spoils_the_gradient_and_the_remedy_cures_it():
    x = np.array([-1.0, 0.0, 4.0])
    with np.errstate(all="ignore"):
        np.testing.assert_equal(tg.grad(lambda x: guarded_root(x).sum())(x), [np.nan, np.nan, 0.25])
    with tg.detect_anomaly():
        cured = tg.grad(lambda x: np.where(x > 0, np.sqrt(np.where(x > 0, x, 1)), 0).sum())(x)
    np.testing.assert_equal(cured, [0, 0, 0.25])


@pytest.mark.parametrize(
    ("fn", "values", "op", "phrase"),
    [
        (np.exp, [1.0, 800.0], "exp", "input 1 is 800.0 there"),
        (lambda x: 1 / x, [[1.0], [0.0]], "divide", "input 2 is 0.0 there"),
        (lambda x: x @ x, [1e200, 1.0], "matmul", "runs from 1 to 1e+200"),
        (lambda x: np.array([[1, 2], [np.nan, 3]]) @ x, [1.0, 1.0], "matmul", "NaN at [1, 0]"),
        (lambda x: x + np.nan, 1.0, "add", "not finite on arrival"),
        (lambda x: x[[0, 1]] ** 0.5, [1.0, 0.0], "power", "backward"),
        (lambda x: (x * np.ones(2)) * 1e308, [1e-300], "multiply", "too large"),
        (tg.gelu, [np.nan], "gelu", "not finite on arrival"),
    ],
)
def test_the_offending_input_is_shown(fn, values, op, phrase):
    error = anomaly_of(fn, values)
    assert error.op == op and phrase in str(error)


def test_a_custom_rule_is_blamed_rather_than_the_ops_within_it():
    op = tg.define_op("mine", np.abs, lambda grad, out, x: grad * tg.sigmoid(x / out))
    error = anomaly_of(op, [1.0, 0.0])
    assert (error.op, error.phase) == ("mine", "backward")


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x[1]], ids=["whole", "indexed"])
def test_finite_shares_that_overflow_at_a_leaf_are_noticed(use):
    def loss(x):
        return np.sum(use(x) * 1e308 + use(x) * 1e308)

    x = tg.Tensor([1e-9, 1e-9], requires_grad=True, name="x")
    with (
        pytest.raises(AnomalyError, match="gradient of x gave inf at") as caught,
        tg.detect_anomaly(),
    ):
        loss(x).backward()
    assert caught.value.phase == "backward" and x.grad is None
    with pytest.raises(AnomalyError, match="gave inf at"), tg.detect_anomaly():
        tg.grad(loss)(x.numpy())


def test_other_tools_give_the_same_inside_the_block():
    bias = leaf([1.0, 2.0])
    loss = np.sum(np.ones((3, 2)) + bias) + bias[0]
    table = str(tg.explain(loss))
    with tg.detect_anomaly(), tg.detect_anomaly(allow_inf=True):
        assert str(tg.explain(loss)) == table and "summed from (3, 2)" in table
        pull_back = tg.vjp(lambda x: (x, 2 * x), 1.0)[1]
        assert pull_back((1.0, 10.0)) == (21,)
        np.testing.assert_equal(tg.hessian(lambda x: np.sum(x * x))(np.ones(2)), 2 * np.eye(2))


def test_an_overflow_over_two_backward_passes_is_noticed():
    x = tg.Tensor(1e-9, requires_grad=True, name="x")
    with tg.detect_anomaly():
        (x * 1e308).backward()
        with pytest.raises(AnomalyError, match=r"(?s)gradient of x gave inf.*earlier \.grad"):
            (x * 1e308).backward()
    assert x.grad == 1e308


@pytest.mark.parametrize("backend", ["auto", "numpy", "native"])
def test_training_is_watched_on_every_back_end(backend):
    if backend == "native":
        pytest.importorskip("llvmlite")

    def loss(out, y):
        return np.sqrt((out - y) ** 2 * 0).mean()  # finite, with an infinite slope

    model, x, y = tg.MLP([2, 1], seed=0), np.ones((4, 2)), np.ones((4, 1))
    step = tg.compile_step(model, loss, tg.SGD(model.parameters(), 0.1), backend)
    with pytest.raises(AnomalyError, match="sqrt"), tg.detect_anomaly():
        step(x, y)
    with pytest.raises(AnomalyError, match="sqrt"), tg.detect_anomaly():
        tg.fit(model, x, y, loss=loss, epochs=1, backend=backend)


def test_higher_orders_are_watched():
    with pytest.raises(AnomalyError, match="backward"), tg.detect_anomaly():
        tg.grad(tg.grad(lambda x: x**1.5))(0.0)


def test_infinities_can_be_allowed():
    def masked(x):
        return tg.softmax_cross_entropy(np.where([True, True, False], x, -np.inf), 1)

    assert anomaly_of(masked, [0.0, 0.0, 0.0]).op == "where"
    with tg.detect_anomaly(allow_inf=True):
        np.testing.assert_equal(tg.grad(masked)(np.zeros(3)), [0.5, -0.5, 0])
    assert anomaly_of(np.log, [-1.0], allow_inf=True).op == "log"


def test_a_healthy_pass_is_unchanged_and_its_graph_is_freed():
    def loss(x):
        hidden = np.tanh(x)
        graphs.append(weakref.ref(hidden))
        return np.where(x > 0, tg.gelu(hidden)[::-1], hidden * 2).sum()

    graphs, x = [], np.array([-1.0, 2.0])
    gc.disable()
    try:
        with tg.detect_anomaly():
            watched = tg.grad(loss)(x)
            assert graphs[0]() is None
    finally:
        gc.enable()
    np.testing.assert_equal(watched, tg.grad(loss)(x))


def test_it_is_off_afterwards_and_in_other_threads():
    anomaly_of(np.log, [-1.0])
    assert interpreter.get() is None
    results = []
    thread = threading.Thread(target=lambda: results.append((leaf(1.0) + np.inf).item()))
    with tg.detect_anomaly():
        thread.start()
        thread.join()
    assert results == [np.inf]


def test_the_remedy_keeps_to_the_point():
    plain = str(anomaly_of(lambda x: np.log(x), [0.0]))
    assert "np.where" not in plain
    assert "empty batch" in str(anomaly_of(np.mean, []))
    guarded = str(anomaly_of(lambda x: np.where(x > 0, np.exp(x), 0), [1000.0]))
    assert "exp overflows" in guarded


def test_the_row_whose_loss_is_nan_is_named():
    logits = np.zeros((50, 3))
    logits[37] = -np.inf
    with pytest.raises(FloatingPointError, match=r"\[37\]"), tg.detect_anomaly(allow_inf=True):
        tg.softmax_cross_entropy(tg.Tensor(logits, requires_grad=True), np.zeros(50, int))

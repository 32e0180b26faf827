"""What derived code looks like, which inputs it takes, and what it refuses."""

import ast
import math
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import initial_weights, network_a, one_hot

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.trace import Tracing
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.learn import DeriveError

DECAY = 0.25
CONFIG = ModuleType("config")
CONFIG.decay = 0.25


def network(params, x, labels):
    w1, b1, w2, b2 = params
    hidden = np.tanh(x @ w1 + b1)
    logits = hidden @ w2 + b2
    return tg.softmax_cross_entropy(logits, labels, reduction="sum")


def batch(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, 2)), rng.integers(3, size=rows)


def weights(seed=0):
    return np.random.default_rng(seed).standard_normal((2, 3))


def assert_like_eager(backprop, fn, *args, argnums=0):
    got, expected = backprop(*args), tg.value_and_grad(fn, argnums)(*args)
    for a, b in zip(leaves(got), leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-12, strict=True)


@pytest.fixture(scope="module")
def derived_a():
    # Three rows, three hidden units and three classes: only one of these threes is the batch.
    return tg.derive(network, initial_weights([2, 3, 3], 0), *batch(3))


@given(rows=st.integers(1, 300), seed=st.integers(0, 1000))
def test_network_a_gives_the_textbook_gradients_at_any_batch_size(derived_a, rows, seed):
    params, (x, labels) = initial_weights([2, 3, 3], seed), batch(rows, seed)
    expected = network_a(params, x, one_hot(labels, 3))
    for a, b in zip(leaves(derived_a(params, x, labels)), leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-11)


def test_network_a_reads_like_the_textbook(derived_a):
    lines = [line.strip() for line in derived_a.source.splitlines()]
    forward, backward = lines.index("# Forward"), lines.index("# Backward")
    assert "hidden = np.tanh(x @ w1 + b1)" in lines[forward:backward]
    assert [line for line in lines[backward:] if line.startswith("d_")] == [
        "d_logits = exps / total - targets  # softmax(logits) - targets",
        "d_b2 = d_logits.sum(axis=0)",
        "d_hidden = d_logits @ w2.T",
        "d_w2 = hidden.T @ d_logits",
        "d_pre_hidden = d_hidden * (1 - hidden**2)",
        "d_b1 = d_pre_hidden.sum(axis=0)",
        "d_w1 = x.T @ d_pre_hidden",
    ]
    function = ast.parse(derived_a.source).body[1]
    assert len(function.body) <= 25
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    reads = Counter(name.id for name in names if isinstance(name.ctx, ast.Load))
    for name in {name.id for name in names if isinstance(name.ctx, ast.Store)}:
        is_users = name == "value" or name.removeprefix("d_") in network.__code__.co_varnames
        if name == "losses":  # inlined, it would make the next line too long
            continue
        assert reads[name] >= (1 if is_users else 2), name


def test_the_source_runs_with_numpy_alone(derived_a):
    script = derived_a.source + (
        "import sys\n"
        "params = [np.zeros(shape) for shape in [(2, 3), 3, (3, 3), 3]]\n"
        "print(network_backprop(params, np.ones((2, 2)), np.array([0, 1]))[0])\n"
        "assert 'tinygrad_mlp' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert float(printed.stdout) == pytest.approx(2 * np.log(3))


def test_other_shapes_dtypes_and_labels_are_refused(derived_a):
    params, (x, labels) = initial_weights([2, 3, 3], 0), batch(4)
    for args, message in [
        ((params, x, labels[:1]), r"int64 \(4,\), not int64 \(1,\)"),
        ((params, x.astype(np.float32), labels), "not float32"),
        (([*params[:3], np.zeros(1)], x, labels), r"not float64 \(1,\)"),
        ((params, x, labels + 3), "Invalid labels.*test_derive.py, line"),
        ((params, x[:0], labels[:0]), "n >= 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            derived_a(*args)


ANY_SIZE = {
    "mean": lambda w, x, y: tg.softmax_cross_entropy(x @ w, y),
    "mean of all elements": lambda w, x, y: np.mean((x @ w) ** 2),
    "len": lambda w, x, y: np.sum(x @ w) / len(x) + 0.1 / (2 * len(x)) * np.sum(w * w),
    "times len": lambda w, x, y: np.mean(x @ w) * len(x),
    "root of len": lambda w, x, y: np.sum(np.sin(x @ w)) / np.sqrt(len(x)),
    "arange": lambda w, x, y: -np.log(tg.softmax(x @ w)[np.arange(len(y)), y]).mean(),
    "take_along_axis": lambda w, x, y: np.take_along_axis(x @ w, y[:, None], 1).sum(),
    "reshape": lambda w, x, y: np.tanh((x @ w).reshape(len(x) * 3)).cumsum().mean(),
    "squeeze": lambda w, x, y: np.mean(((x @ w)[:, :1].squeeze() - y) ** 2),
    "column of ones": lambda w, x, y: np.sin(np.hstack([x, np.ones((len(x), 1))]) @ w.T).sum(),
    "concatenate": lambda w, x, y: np.concatenate([x @ w, w, np.cos(x @ w)]).var(),
    "pairs": lambda w, x, y: np.mean(np.tanh(x @ w @ (x @ w).T) * (1 - np.eye(len(x)))),
    "batch statistics": lambda w, x, y: np.sum(np.sin(x @ w - (x @ w).mean(0, keepdims=True))),
    "one hot": lambda w, x, y: tg.huber(x @ w, tg.one_hot(y, 3)),
    "gradient penalty": lambda w, x, y: np.mean(tg.grad(lambda x: np.tanh(x @ w).mean())(x) ** 2),
}


@pytest.mark.parametrize("example_rows", [1, 6])
@pytest.mark.parametrize("fn", ANY_SIZE.values(), ids=ANY_SIZE)
def test_the_batch_size_is_free(fn, example_rows):
    backprop = tg.derive(fn, weights(), *batch(example_rows))
    for rows in (1, 2, 5, 37, 300):
        assert_like_eager(backprop, fn, weights(1), *batch(rows, 1))


def scale_for(rows):
    return 1 if rows != 48 else 2


SOME_SIZES = {
    "threshold": lambda w, x, y: np.sum(x @ w) * (1 if len(x) < 50 else 2),
    "far threshold": lambda w, x, y: np.sum(x @ w) / min(len(x), 2e4),
    "one size": lambda w, x, y: np.sum(x @ w) * scale_for(len(x)),
    "one row": lambda w, x, y: np.sum(x @ w) * (2 if len(x) == 1 else 3),
    "one row, unseen": lambda w, x, y: tg.relu(x @ w - 2).sum() * (2 if len(x) == 1 else 3),
    "parity": lambda w, x, y: np.sum(x @ w) * (len(x) % 2 + 2),
    "clipped slice": lambda w, x, y: (x @ w)[:40].mean(),
    "half": lambda w, x, y: (x @ w)[: len(x) // 2].sum(),
    "loop": lambda w, x, y: sum(np.tanh(row @ w).sum() for row in x),
    "log of len": lambda w, x, y: np.sum(x @ w) * np.log(len(x)),
    "ramp": lambda w, x, y: np.sum(np.linspace(0, 1, len(x)) @ x @ w),
    "product": lambda w, x, y: np.prod(x @ w, axis=0).sum(),
}


@pytest.mark.parametrize("fn", SOME_SIZES.values(), ids=SOME_SIZES)
def test_a_size_that_the_function_treats_differently_is_never_silently_wrong(fn):
    backprop, accepted = tg.derive(fn, weights(), *batch(6)), []
    for rows in (*range(1, 70), 500, 19_999, 20_001):
        args = (weights(1), *batch(rows, 1))
        try:
            backprop(*args)
        except ValueError as error:
            assert "Derived for" in str(error)
        else:
            accepted.append(rows)
            assert_like_eager(backprop, fn, *args)
    assert 6 in accepted


def test_a_size_is_checked_at_its_first_call_and_the_source_claims_no_more():
    def loss(w, x):
        return np.sum(x @ w) * (2 if len(x) > 10 and len(x) % 10 == 2 else 1)

    backprop = tg.derive(loss, np.ones(2), batch(4)[0])
    assert "Checked for n = 1, 2, 4, 5, 6, 128;" in backprop.source
    assert "any batch size" not in backprop.source
    for _ in range(2):
        np.testing.assert_equal(backprop(np.ones(2), np.ones((31, 2)))[1], [31, 31])
        with pytest.raises(ValueError, match="with 32 rows the function does something else"):
            backprop(np.ones(2), np.ones((32, 2)))


def test_a_size_is_traced_once(monkeypatch):
    backprop, sizes = tg.derive(lambda w, x: np.mean(x @ w), weights(), batch(4)[0]), []
    run = Tracing.run
    monkeypatch.setattr(Tracing, "run", lambda *args: sizes.append(len(args[2][1])) or run(*args))
    for rows in (4, 9, 9, 300, 9):
        backprop(weights(), batch(rows)[0])
    assert sizes == [9, 300]


@pytest.mark.parametrize(
    ("divisor", "rows", "bounds"),
    [(lambda n: min(n, 100), 4, "not 1 <= n <= 100"), (lambda n: max(n, 9), 500, "n < 9")],
)
def test_the_source_refuses_what_lies_beyond_a_size_that_differs(divisor, rows, bounds):
    backprop = tg.derive(lambda w, x: np.sum(x @ w) / divisor(len(x)), weights(), batch(rows)[0])
    assert f"if {bounds}:" in backprop.source


def test_a_formula_that_only_rounding_lets_fit_is_not_trusted_at_other_sizes():
    w, x = np.ones(2, np.float32), np.ones((50_000, 2), np.float32)
    backprop = tg.derive(lambda w, x: np.sum(x @ w) * np.float32(1 / (len(x) - 1)), w, x)
    with pytest.raises(ValueError, match="Derived for"):
        backprop(w, x[:2])


def test_no_gradient_is_dropped_through_derived_code():
    backprop, w = tg.derive(lambda w: np.sum(w**3), np.ones(2)), np.array([1.0, 2.0])
    for part in (lambda w: backprop(w)[0], lambda w: backprop(w)[1].sum() + w.sum()):
        with pytest.raises(TypeError, match="no gradient flows through it"):
            tg.grad(part)(w)
    with tg.no_grad():
        np.testing.assert_equal(backprop(tg.Tensor(w, requires_grad=True))[1], [3, 12])


def test_a_captured_tensor_that_is_being_differentiated_is_refused():
    def outer(w):
        return w.sum() + tg.derive(lambda x: np.sum(x * w), np.ones(2))(np.ones(2))[0]

    with pytest.raises(DeriveError, match="being differentiated"):
        tg.grad(outer)(np.ones(2))


def test_the_dot_method_of_the_data():
    def loss(w, x, y):
        return np.mean((np.hstack([x, x]).dot(np.vstack([w, w])) - x.dot(w) - y.dot(y)) ** 2)

    backprop, w, (x, y) = tg.derive(loss, weights(), *batch(4)), weights(1), batch(7, 1)
    np.testing.assert_allclose(backprop(w, x, y)[1], 2 * x.T @ (x @ w - y @ y) / 21)


def test_the_dot_method_of_a_data_frame_and_beside_detach():
    frame, w = pytest.importorskip("pandas").DataFrame([[1.0, 2.0], [3.0, 5.0]]), np.ones(2)
    backprop = tg.derive(lambda w, x: x.dot(w).sum(), w, frame)
    np.testing.assert_equal(backprop(w, frame)[1], [4, 7])
    backprop = tg.derive(lambda w, x: x.dot(w).sum() * w.detach().sum(), w, frame.to_numpy())
    np.testing.assert_equal(backprop(w, frame)[1], [8, 14])
    with pytest.raises(DeriveError, match="does not reproduce"):  # pandas divides by n - 1
        tg.derive(lambda w, x: x.dot(w).std(), w, frame)


def filled(w):
    out = np.zeros(2)
    out[0] = w[0]
    return out.sum()


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: np.asarray(w).sum(),
        lambda w: math.exp(w[0]),
        lambda w: np.ones(2).dot(w),
        lambda w: np.fft.fft(w).real.sum(),
        lambda w: w.flat[0],
        filled,
    ],
)
def test_numpy_that_cannot_be_recorded_is_a_derive_error_with_its_line(fn):
    with pytest.raises(DeriveError, match=r"test_derive\.py, line"):
        tg.derive(fn, np.ones(2))


def test_a_mistake_in_the_function_keeps_its_own_error():
    with pytest.raises(AttributeError, match="summ"):
        tg.derive(lambda w: w.summ(), np.ones(2))


def test_the_batch_may_be_the_argument_that_is_differentiated():
    def loss(x, w):
        return np.tanh(x @ w).mean()

    assert_like_eager(tg.derive(loss, batch(2)[0], weights()), loss, batch(9)[0], weights(1))


def test_a_branch_is_checked():
    def loss(x):
        return np.sum(x * x) if x.sum() > 0 else np.sum(x)

    for sign in (1, -1):
        backprop = tg.derive(loss, sign * np.ones(3))
        assert_like_eager(backprop, loss, sign * np.arange(5.0))
        with pytest.raises(ValueError, match=r"other side of the branch at test_derive\.py, line"):
            backprop(-sign * np.ones(3))


def test_settings_and_structure_are_checked_and_floats_vary():
    def loss(p, repeats, scale):
        return scale * sum(np.sum(w**repeats) for w in p.values())

    p = {"a": np.ones(2), "b": np.ones(3)}
    backprop = tg.derive(loss, p, 3, 0.5)
    assert_like_eager(backprop, loss, p, 3, 7.0)
    with pytest.raises(ValueError, match="repeats = 3"):
        backprop(p, 4, 0.5)
    with pytest.raises(ValueError, match="keys"):
        backprop({**p, "c": np.ones(1)}, 3, 0.5)


def test_a_float_that_must_stay_a_python_number_is_fixed():
    backprop = tg.derive(lambda x, slope: tg.leaky_relu(x, slope).sum(), np.ones(2), 0.25)
    np.testing.assert_equal(backprop(np.array([-1.0, 1.0]), 0.25)[1], [0.25, 1])
    with pytest.raises(ValueError, match=r"slope = 0\.25"):
        backprop(np.ones(2), 0.5)
    single = np.ones(2, np.float32)
    assert tg.derive(lambda x, k: np.sum(k * x), single, 0.5)(single, 0.5)[0].dtype == np.float32


def test_nested_arguments_and_scalars():
    def loss(layers, unused, t):
        return sum(np.sum(np.sin(layer["w"] * t)) for layer in layers)

    args = ([{"w": weights(1)}, {"w": weights(2), "b": None}], np.ones(2), 2)
    backprop = tg.derive(loss, *args, argnums=(0, 1, -1))
    assert_like_eager(backprop, loss, *args[:2], 0.3, argnums=(0, 1, -1))


def test_captured_values_are_stated_and_written_once():
    matrix = weights()

    def loss(x):
        return DECAY * np.tanh(x @ matrix).sum()

    backprop = tg.derive(loss, batch(4)[0])
    assert "fixed as it was when this was derived: DECAY = 0.25," in backprop.source
    assert backprop.source.count("np.array(") == 1 and "@ matrix.T" in backprop.source
    assert_like_eager(backprop, loss, batch(7)[0])
    large = np.random.default_rng(0).random((200, 200))
    with pytest.raises(DeriveError, match=r"\(200, 200\) \(large\).*Pass it as an argument"):
        tg.derive(lambda x: np.sum(x @ large), np.ones(200))


def test_a_captured_model_is_left_alone():
    model = tg.MLP([2, 4, 3], "gelu", seed=0)

    def loss(x, labels):
        return tg.softmax_cross_entropy(model(x), labels)

    backprop = tg.derive(loss, *batch(5))
    with tg.no_grad():
        assert_like_eager(backprop, loss, *batch(8, 1))
    assert all(weight.grad is None for weight in model.parameters())


def test_a_custom_op_is_written_from_its_own_rule():
    op = tg.define_op("asinh", np.arcsinh, lambda grad, out, x: grad / np.cosh(out))
    backprop = tg.derive(lambda x: op(x).sum(), np.ones(2))
    assert "np.arcsinh(x)" in backprop.source and "np.cosh(" in backprop.source
    np.testing.assert_allclose(backprop(np.array([0.75, 0.0]))[1], [0.8, 1])


def test_what_cannot_be_written_is_refused():
    rng, model = np.random.default_rng(0), tg.MLP([2, 8, 1], dropout=0.5, seed=0)
    opaque = tg.define_op("opaque", lambda x: np.asarray(x) * 2, lambda grad, out, x: 2 * grad)
    for fn, message in [
        (lambda x: np.sum(x * rng.random(2)), "different each time"),
        (lambda x: model(x).sum(), "different each time"),
        (lambda x: np.sum(x) * x.max().item(), r"Python number at test_derive\.py, line"),
        (lambda x: np.sum(x[x > 0]), "mask"),
        (lambda x: opaque(x).sum(), r"opaque \(test_derive\.py, line"),
    ]:
        with pytest.raises(DeriveError, match=message) as caught:
            tg.derive(fn, np.ones(2))
        assert "backend" not in str(caught.value)
    with pytest.raises(DeriveError, match="Argument 2 holds a MLP"):
        tg.derive(lambda x, model: model(x).sum(), np.ones(2), model)
    with pytest.raises(ValueError, match="single number"):
        tg.derive(np.sin, np.ones(2))


def test_awkward_names_and_keys_stay_harmless():
    def loss(p, n):
        check, float = p.values()
        d_check = check * float  # """ a comment with quotes \
        len = np.sin(d_check + n)
        return (len * len).mean()

    p = {"a'\"\nimport os": np.ones(2), "class": np.arange(2.0)}
    backprop = tg.derive(loss, p, batch(3)[0])
    assert_like_eager(backprop, loss, p, batch(5)[0])
    assert len(re.findall("^ *import", backprop.source, re.MULTILINE)) == 1


def test_a_long_chain_is_broken_into_lines():
    def loss(x):
        values = [x]
        for _ in range(400):
            values.append(np.sin(values[-1]) + 1)
        return values[-1].sum()

    backprop = tg.derive(loss, np.array(0.5))
    assert max(map(len, backprop.source.splitlines())) <= 120
    assert_like_eager(backprop, loss, np.array(0.25))


UNARY = [np.negative, np.tanh, np.abs, np.square, lambda a: a**3, lambda a: 2.0 ** np.tanh(a)]
UNARY += [
    lambda a: a.T,
    lambda a: -0.5 * a,
    lambda a: a.mean(0),
    lambda a: a.sum(-1, keepdims=True),
]
BINARY = [np.add, np.subtract, np.multiply, np.maximum, lambda a, b: a / (1 + b * b)]
BINARY += [lambda a, b: a @ b, lambda a, b: np.where((a > 0) & (b < 1), a, -b)]
EXPRESSIONS = st.recursive(
    st.integers(0, 1),
    lambda parts: (
        st.tuples(st.sampled_from(UNARY), parts) | st.tuples(st.sampled_from(BINARY), parts, parts)
    ),
    max_leaves=8,
)


@given(EXPRESSIONS)
def test_random_expressions_keep_their_meaning(expression):
    def evaluate(tree, arrays):
        if isinstance(tree, int):
            return arrays[tree]
        return np.broadcast_to(tree[0](*(evaluate(part, arrays) for part in tree[1:])), (3, 3))

    def loss(arrays):
        return np.sin(evaluate(expression, arrays)).mean()

    first, second = (list(a) for a in np.random.default_rng(0).uniform(-1, 1, (2, 2, 3, 3)))
    assert_like_eager(tg.derive(loss, first), loss, second)


@pytest.mark.parametrize("dtype", [np.uint8, bool])
def test_a_minus_sign_is_not_moved_onto_unsigned_data(dtype):
    def loss(w, pixels):
        return np.sum(np.sin(-(pixels @ w)))

    backprop = tg.derive(loss, weights(), np.zeros((4, 2), dtype))
    assert_like_eager(backprop, loss, weights(), np.ones((5, 2), dtype))


def test_a_function_that_changes_its_data_in_place_leaves_the_example_alone():
    def centred(w, x):
        x -= x.mean(axis=0)
        return np.sum(np.sin(x @ w))

    def aliased(w, x):
        alias = x
        alias += 1
        return np.sum(x @ w)

    x = batch(4)[0]
    assert_like_eager(tg.derive(centred, weights(), x), centred, weights(), batch(6)[0])
    assert_like_eager(tg.derive(aliased, weights(), x), aliased, weights(), batch(6)[0])
    np.testing.assert_equal(x, batch(4)[0])


def test_a_deep_network_from_a_loop():
    def loss(layers, x):
        for w, b in layers:
            x = np.tanh(x @ w + b)
        return x.mean()

    layers = [(weights(seed)[:, :2], np.full(2, 0.1)) for seed in range(20)]
    backprop = tg.derive(loss, layers, batch(4)[0])
    assert max(map(len, backprop.source.splitlines())) <= 100
    assert_like_eager(backprop, loss, layers, batch(9)[0])


def test_a_captured_model_is_written_once_and_adds_no_zeros():
    model = tg.MLP([2, 4, 3], seed=0)
    source = tg.derive(lambda x: np.sum(model(x) ** 2), batch(5)[0]).source
    assert source.count("np.array(") == 2 and "@ model_layers_0_weight.T" in source
    assert "+ 0.0" not in source


def decay():
    return DECAY * CONFIG.decay


class Penalty:
    power = 2

    def __init__(self):
        self.settings = SimpleNamespace(scales={"w": [np.ones(3)]})

    @property
    def rate(self):
        return decay()

    def of(self, w):
        return self.rate * np.sum(self.settings.scales["w"][0] * w**self.power)


@pytest.mark.parametrize("form", [lambda p: p.of, lambda p: partial(Penalty.of, p)])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda p, patch: patch.setitem(globals(), "DECAY", 0.5), "DECAY"),
        (lambda p, patch: patch.setattr(CONFIG, "decay", 0.5), "CONFIG.decay"),
        (lambda p, patch: patch.setattr(Penalty, "power", 4), "Penalty.power"),
        (lambda p, patch: patch.setitem(globals(), "decay", lambda: 3), "decay"),
        (lambda p, patch: p.settings.scales["w"][0].fill(2), "settings.scales['w'][0]"),
        (lambda p, patch: p.settings.scales.clear(), "settings.scales['w']"),
    ],
)
def test_a_call_after_a_captured_value_has_changed_raises(form, change, name, monkeypatch):
    penalty = Penalty()
    backprop = tg.derive(form(penalty), np.zeros(3))
    np.testing.assert_equal(backprop(np.ones(3))[1], 0.125)
    change(penalty, monkeypatch)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{re.escape(name)}.*derive again"):
            backprop(np.ones(3))


def test_a_captured_model_may_not_train_but_may_get_gradients():
    model, x = tg.MLP([2, 4, 3], seed=0), batch(5)[0]
    backprop = tg.derive(lambda x: np.sum(model(x) ** 2), x)
    before = backprop(x)
    model(x).sum().backward()
    np.testing.assert_equal(backprop(x), before)
    tg.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(ValueError, match=r"model\.layers"):
        backprop(x)


def test_a_change_that_does_not_matter_is_let_through():
    state = SimpleNamespace(scale=2.0, epoch=0)
    backprop = tg.derive(lambda w: state.scale * w.sum(), np.ones(2))
    state.epoch += 1
    np.testing.assert_equal(backprop(np.ones(2))[1], 2)


def test_an_example_of_zeros_or_ones_does_not_hide_a_wrong_trace():
    def typed(w, scale):
        return w.sum() * (scale if type(scale) is float else 1)

    def doubled(w, x):
        return np.sum(x @ w) * (2 if type(x) is np.ndarray else 1)

    for fn, example in [(typed, 1.0), (doubled, np.zeros((4, 2)))]:
        with pytest.raises(DeriveError, match="does not reproduce"):
            tg.derive(fn, weights(), example)


def test_a_value_that_cannot_be_watched_is_checked_at_each_call(tmp_path):
    def scaled(w):
        return w.sum() * float(path.read_text())

    (path := tmp_path / "scale").write_text("2")
    backprop = tg.derive(scaled, np.ones(2))
    assert backprop(np.ones(2))[1].tolist() == [2, 2]
    path.write_text("3")
    with pytest.raises(ValueError, match="has changed since"):
        backprop(np.ones(2))


def test_a_threshold_that_moves_has_the_sizes_checked_again():
    limits = [1000]

    def capped(w, x):
        return np.sum(x @ w) / min(len(x), limits[0])

    backprop = tg.derive(capped, np.ones(2), np.ones((4, 2)))
    assert backprop(np.ones(2), np.ones((50, 2)))[0] == 2
    limits[0] = 25
    with pytest.raises(ValueError, match="other batch sizes"):
        backprop(np.ones(2), np.ones((50, 2)))

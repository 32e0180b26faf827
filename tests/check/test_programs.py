"""Programs need no adapter: weights and gradients are found wherever people keep them."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from cells import typed

import tinygrad_mlp as tg

pytestmark = pytest.mark.usefixtures("no_search")

RNG = np.random.default_rng(0)
X, Y, W1, W2 = RNG.normal(size=(6, 3)), *RNG.normal(size=(1, 6, 3)), *RNG.normal(size=(2, 3, 3))
SIGNS = pytest.mark.parametrize("sign", [1, -1])


def loss_of(w1, w2, x, y):
    return np.sum((np.tanh(x @ w1) @ w2 - y) ** 2) / 2


def gradients(w1, w2, x, y, sign=1):
    """The first has the wrong sign, if that is asked for."""
    h = np.tanh(x @ w1)
    error = h @ w2 - y
    return sign * x.T @ (error @ w2.T * (1 - h**2)), h.T @ error


def wrong(report):
    assert all(finding.kind == "sign" for finding in report.findings)
    return [row.name for row in report.rows if row.verdict != "right"]


class Net:
    def __init__(self, sign):
        self.W1, self.W2, self.sign = W1.astype(np.float32), W2.copy(), sign
        self.rate, self.cache, self.targets = 0.3, np.ones((3, 3)), Y

    def loss(self, x):
        self.cache = x @ self.W1
        return loss_of(self.W1, self.W2, x, self.targets)

    def both(self, x):
        return gradients(self.W1, self.W2, x, self.targets, self.sign)

    def keyed(self, x):
        return dict(zip(["dW2", "dW1"], self.both(x)[::-1], strict=True))

    def named(self, x):
        grad_w1, grad_w2 = self.both(x)
        return grad_w2, grad_w1

    def backwards(self, x):
        return self.both(x)[::-1]

    def stored(self, x):
        self.W1_grad, self.W2_grad = self.both(x)

    def with_loss(self, x):
        return self.loss(x), self.keyed(x)

    def step(self, x):
        d1, d2 = self.both(x)
        self.W1, self.W2 = self.W1 - self.rate * d1, self.W2 - self.rate * d2


@SIGNS
@pytest.mark.parametrize("method", ["both", "keyed", "named", "backwards", "stored", "with_loss"])
def test_an_object_and_its_ways_to_hand_over_gradients(method, sign):
    net = Net(sign)
    before = dict(vars(net))
    functions = (net.with_loss, None) if method == "with_loss" else (net.loss, getattr(net, method))
    report = tg.verify(*functions, net, X)
    assert [row.name for row in report.rows] == ["W1", "W2"]
    assert wrong(report) == ["W1"] * (sign < 0)
    assert "Taken for data, as no gradient was found: targets." in report.notes
    assert vars(net).keys() == before.keys() and all(vars(net)[k] is before[k] for k in before)


@SIGNS
@pytest.mark.parametrize("lr", [0.3, None])
def test_a_step_that_rebinds_its_weights(lr, sign):
    net = Net(sign)
    report = tg.verify_update(net.loss, net.step, net, X, lr=lr)
    assert wrong(report) == ["W1"] * (sign < 0)
    assert any("found to be 0.3." in note for note in report.notes) == (lr is None)


def test_a_rate_that_is_found_must_be_one_for_all_weights_and_everywhere():
    def uneven(p):
        return [w - rate * np.cos(w) for w, rate in zip(p, (0.1, 0.1, 0.6), strict=True)]

    report = tg.verify_update(lambda p: np.sum(np.sin(p)), uneven, [W1, W2, W1.T], lr=None)
    assert [(f.parameter, f.kind) for f in report.findings] == [(2, "scale")]
    assert not tg.verify_update(lambda w: w**4, lambda w: w - 0.1 * w, 2.0, lr=None)


def test_a_step_is_given_the_rate_that_it_asks_for():
    assert tg.verify_update(
        lambda w: np.sum(np.sin(w)), lambda w, eta: w - eta * np.cos(w), W1, lr=2
    )


class Dense:
    def __init__(self, w, sign=1):
        self.weights, self.dweights, self.sign = w.copy(), np.ones_like(w), sign

    def forward(self, x):
        self.x, self.mask = x, np.random.rand(6, 3) < 0.5 + 0.4 * random.random()
        return x @ self.weights * self.mask

    def backward(self, error):
        self.dweights += self.sign * self.x.T @ (error * self.mask)
        return error * self.mask @ self.weights.T


@SIGNS
def test_layer_objects_with_dropout_and_stale_gradients(sign):
    def loss(layers, x):
        return np.sum(layers[1].forward(layers[0].forward(x)) * Y)

    def backward(layers):
        layers[0].backward(layers[1].backward(Y))

    report = tg.verify(loss, backward, [Dense(W1), Dense(W2, sign)], X)
    assert wrong(report) == ["params[1].weights"] * (sign < 0) and len(report.rows) == 2


@SIGNS
def test_one_layer_as_an_object_or_as_functions(sign):
    def forward(x, w, settings):
        return x @ w * settings["gain"], (x, w, settings["gain"])

    def backward(d_out, cache):
        x, w, gain = cache
        return gain * d_out @ w.T, sign * gain * x.T @ d_out

    assert wrong(tg.verify_layer(forward, backward, X, W1, {"gain": 1.5})) == ["w"] * (sign < 0)
    report = tg.verify_layer(Dense(W1, sign), X)
    assert [row.name for row in report.rows] == ["x", "layer.weights"]
    assert wrong(report) == ["layer.weights"] * (sign < 0)


@SIGNS
def test_a_layer_that_updates_itself(sign):
    class Learning(Dense):
        def backward(self, error, learning_rate):
            onward = error * self.mask @ self.weights.T
            self.weights -= sign * learning_rate * self.x.T @ (error * self.mask)
            return onward

    assert wrong(tg.verify_layer(Learning(W1), X)) == ["layer.weights"] * (sign < 0)


@SIGNS
@pytest.mark.parametrize("params", ["[first, second]", "globals()"])
def test_weights_in_global_variables(params, sign):
    source = f"""
def step():
    global first, second
    d1, d2 = gradients(first, second, X, Y, {sign})
    first, second = first - 0.1 * d1, second - 0.1 * d2

report = tg.verify_update(lambda: loss_of(first, second, X, Y), step, {params})
"""
    names = {"tg": tg, "X": X, "Y": Y, "gradients": gradients, "loss_of": loss_of}
    cell = typed(source, names | {"first": W1, "second": W2})
    assert wrong(cell["report"]) == ["first"] * (sign < 0) and len(cell["report"].rows) == 2
    assert cell["first"] is W1


@SIGNS
def test_nested_lists_get_one_row_each(sign):
    def gradient(p):
        return [g.tolist() for g in gradients(*map(np.array, p), X, Y, sign)]

    report = tg.verify(
        lambda p: loss_of(*map(np.array, p), X, Y), gradient, [W1.tolist(), W2.tolist()]
    )
    assert [row.shape for row in report.rows] == [(3, 3), (3, 3)]
    assert wrong(report) == ["params[0]"] * (sign < 0)


def test_names_are_believed_over_numbers():
    net = Net(1)
    assert not tg.verify(
        net.loss, lambda net, x: dict(zip(["dW2", "dW1"], net.both(x), strict=True)), net, X
    )


def test_a_guess_is_owned_up_to():
    net = Net(1)
    report = tg.verify(net.loss, lambda net, x: [g**3 for g in net.both(x)], net, X)
    assert any("result[0] for W1" in note and "`dW1`" in note for note in report.notes)


def test_a_weight_with_no_gradient_is_not_passed_over():
    net = Net(1)
    report = tg.verify(net.loss, lambda net, x: {"dW2": net.both(x)[1]}, net, X)
    assert [(f.parameter, f.kind) for f in report.findings] == [("W1", "zero")]
    with pytest.raises(ValueError, match=r"No gradient was found for W1.*verify_update"):
        tg.verify(net.loss, net.step, net, X)


def test_a_sum_that_is_never_reset_is_refused():
    state = SimpleNamespace(total=0)

    def gradient(w):
        state.total = state.total + np.cos(w)
        return state.total

    with pytest.raises(ValueError, match="never reset"):
        tg.verify(lambda w: np.sum(np.sin(w)), gradient, W1)


def test_a_data_set_of_many_lists_is_restored():
    rows = [[float(k), 1.0] for k in range(3000)]

    def loss(w):
        rows[5][0] += 1
        rows[7].append(2.0)
        rows.pop()
        return np.sum(np.sin(w))

    assert tg.verify(loss, np.cos, W1)
    assert rows == [[float(k), 1.0] for k in range(3000)]


class Dropped:
    def __init__(self, stream):
        self.W, self.stream = W1.copy(), stream

    def draw(self):
        return self.stream.random((6, 3)) < 0.5

    def forward(self, x):
        self.mask = self.draw()
        self.x, self.out = x, x @ self.W * self.mask
        return self.out

    def loss(self, x):
        return np.sum((self.forward(x) - Y) ** 2) / 2

    def backward(self, error, mask):
        self.dW = self.x.T @ (error * mask)
        return error * mask @ self.W.T


@pytest.mark.parametrize("stream", [np.random, np.random.default_rng(0)])
@pytest.mark.parametrize("redraws", [False, True])
def test_a_mask_must_be_kept_and_not_drawn_again(stream, redraws):
    np.random.seed(0)

    class Layer(Dropped):
        def backward(self, error):
            return super().backward(error, self.draw() if redraws else self.mask)

        def from_cache(self):
            self.backward(self.out - Y)

        def from_scratch(self, x):
            self.backward(self.forward(x) - Y)

    net = Layer(stream)
    cached = tg.verify(net.loss, net.from_cache, net, X)
    reports = tg.verify_layer(net, X), cached, tg.verify(net.loss, net.from_scratch, net, X)
    assert [report.ok for report in reports] == [not redraws] * 3
    assert any("not drawn again" in note for note in cached.notes) == redraws


@SIGNS
def test_a_backward_pass_that_takes_the_results_of_the_forward_pass(sign):
    def squash(hidden):
        return np.tanh(hidden)

    def forward(x, w1, w2):
        hidden = squash(x @ w1)
        out = hidden @ w2
        return hidden, out

    def loss(p, x, y):
        return np.sum((forward(x, *p)[1] - y) ** 2) / 2

    def backward(x, hidden, out, y, w2):
        return sign * x.T @ ((out - y) @ w2.T * (1 - hidden**2)), hidden.T @ (out - y)

    def step(x, hidden, out, y, w1, w2, lr):
        for w, gradient in zip((w1, w2), backward(x, hidden, out, y, w2), strict=True):
            w -= lr * gradient

    report = tg.verify(loss, backward, [W1, W2], X, Y)
    assert wrong(report) == ["params[0]"] * (sign < 0)
    assert "backward(x=args[0], hidden, out, y=args[1], w2)" in report.notes[0]
    assert wrong(tg.verify_update(loss, step, [W1, W2], X, Y)) == wrong(report)
    with pytest.raises(ValueError, match=r"needs `h`.*lambda"):
        tg.verify(loss, lambda x, h, out, y: None, [W1, W2], X, Y)
    with pytest.raises(ValueError, match=r"needs `hidden`.*lambda"):  # there are two
        tg.verify(lambda p, x, y: loss(p, x, y) + loss(p, -x, y), backward, [W1, W2], X, Y)


@SIGNS
def test_a_layer_with_its_error_last_or_with_extra_results(sign):
    def backward(w, x, d_out):
        return d_out @ w.T, sign * x.T @ d_out

    def with_extras(x, w):
        return x @ w, (w, x), x.mean(axis=0)

    assert wrong(tg.verify_layer(lambda x, w: x @ w, backward, X, W1)) == ["w"] * (sign < 0)
    report = tg.verify_layer(with_extras, lambda d, cache: backward(*cache, d), X, W1)
    assert wrong(report) == ["w"] * (sign < 0)


def test_an_error_in_the_users_code_says_how_it_was_called():
    def loss(w, x, y):
        return np.sum((x @ w - y) ** 2)

    def gradient(w, targets):
        return w @ targets

    with pytest.raises(ValueError, match=r"gradient\(w=params, targets=args\[0\]\).*lambda"):
        tg.verify(loss, gradient, W1, X, Y)

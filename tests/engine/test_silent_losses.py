"""Ways in which a gradient or a weight could have gone missing without a sign."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_mlp as tg


def test_a_rule_may_reuse_its_buffer():
    buffer = np.empty(2)
    double = tg.define_op(
        "double", lambda x: 2 * x, lambda g, out, x: np.multiply(g, 2, out=buffer)
    )
    slope = tg.grad(lambda x: np.sum(double(x) * 3 + double(x) * 10))(np.ones(2))
    assert slope.tolist() == [26, 26]


def test_a_rule_may_use_a_constant_tensor():
    two, x = tg.Tensor(2.0), tg.Tensor([1.0], requires_grad=True)
    tg.define_op("double", lambda x: 2 * x, lambda g, out, x: g * two)(x).backward()
    assert type(x.grad) is np.ndarray


def test_a_rule_that_takes_a_number_out_cannot_be_differentiated_again():
    square = tg.define_op("square", lambda x: x * x, lambda g, out, x: g * 2 * x.item())
    assert tg.grad(square)(3.0) == 6
    with pytest.raises(tg.NotRecordableError, match="item"):
        tg.grad(tg.grad(square))(3.0)


def test_a_rule_cannot_return_all_the_gradients():
    times = tg.define_op("times", np.multiply, lambda g, out, x, y: [g * y, g * x], None)
    with pytest.raises(ValueError, match="list"):
        tg.grad(times)(5.0, 1.0)


@pytest.mark.parametrize(
    "escape",
    [
        lambda model, w: model.predict_proba(w),
        lambda model, w: setattr(model.weight, "data", w),
        lambda model, w: model.load_state_dict({"weight": 2 * w, "bias": np.zeros(2)}),
        lambda model, w: model(np.eye(2)).backward(w),
    ],
)
def test_an_argument_cannot_slip_out_of_the_graph(escape):
    with pytest.raises(tg.NotRecordableError, match="lose its gradient"):
        tg.grad(lambda w: escape(tg.Dense(2, 2), w))(np.ones((2, 2)))


@pytest.mark.parametrize(
    "use", [tg.Tensor, tg.Dense(2, 2), tg.Dense(2, 2).predict, lambda x: tg.Tensor([1.0, 2.0]) * x]
)
def test_masked_values_do_not_come_back(use):
    with pytest.raises(ValueError, match="Masked"):
        use(np.ma.array([1.0, 99.0], mask=[0, 1]))


def test_things_that_are_not_arrays_are_named():
    with pytest.raises(TypeError, match=r"not function.*by keyword"):
        tg.Tensor(1.0) * (lambda: 1)
    with pytest.raises(TypeError, match=r"np\.matrix"):
        tg.Tensor(np.eye(2)) * np.eye(2).view(np.matrix)
    with pytest.raises(TypeError, match="backward"):
        tg.grad(lambda model: model(np.ones(2)).sum())(tg.Dense(2, 2))


def test_a_pull_back_gives_arrays_under_no_grad():
    _, pull_back = tg.vjp(tg.Dense(2, 2), np.ones(2))
    with tg.no_grad():
        assert type(pull_back(np.ones(2))[0]) is np.ndarray


class Holder(tg.Module):
    def __init__(self):
        self.queue, self.space = deque([tg.Dense(2, 2, bias=False)]), SimpleNamespace()
        self.space.gain = tg.Tensor([1.0]) * 2
        self.space.gain.requires_grad = True

    def forward(self, x):
        self.last = self.queue[0](x)
        return self.last


def test_weights_are_found_wherever_they_are_held_and_outputs_are_not_weights():
    model = Holder()
    model.predict(np.ones((3, 2)))
    assert list(model.state_dict()) == ["queue.0.weight", "space.gain"]
    model.table = {1: tg.Tensor(1.0), "1": tg.Tensor(2.0)}
    with pytest.raises(ValueError, match="same dotted name"):
        model.parameters()


def test_a_model_that_ends_in_softmax_does_not_get_a_second():
    x = np.array([[3.0, -3.0]])
    for model in tg.Sequential(tg.Dense(2, 3), tg.softmax), tg.MLP([2, 3], [tg.softmax]):
        np.testing.assert_array_equal(model.predict_proba(x), model(x).numpy())


@pytest.mark.parametrize("penalty", [0, 1], ids=["arguments unused", "arguments used too"])
@pytest.mark.parametrize("weights_of", [tg.Module.parameters, tg.Module.named_parameters])
def test_differentiating_by_weights_that_the_function_reaches_otherwise(weights_of, penalty):
    model = tg.Dense(2, 1, seed=0)

    def loss(weights):
        first = next(iter(weights.values() if isinstance(weights, dict) else weights))
        return model(np.ones(2)).sum() + (np.sum(first**2) if penalty else 0)

    with pytest.raises(tg.NotRecordableError, match=r"loss\.backward"):
        tg.grad(loss)(weights_of(model))
    with pytest.raises(tg.NotRecordableError, match=r"loss\.backward"):
        tg.jacobian(lambda w: model(np.ones(2)))(model.weight)


@pytest.mark.parametrize(
    "release", [lambda t: t.item(), lambda t: t.numpy(), lambda t: t.tolist(), lambda t: t.data]
)
def test_an_argument_that_is_used_only_as_plain_numbers(release):
    with pytest.raises(tg.NotRecordableError, match=r"only as plain numbers, at test_silent"):
        tg.grad(lambda x: release(np.sum(x * x)))(np.ones(2))
    with pytest.raises(tg.NotRecordableError, match="only as plain numbers"):
        tg.grad(lambda p: p["w"] * release(p["b"]))({"w": 1.0, "b": 2.0})
    assert tg.grad(lambda x: x * release(x))(3.0) == 3
    assert tg.grad(lambda p: p[0] * release(p[1].detach()))([1.0, 2.0]) == [2, 0]


def test_in_a_transform_plus_equals_changes_an_array_under_all_its_names():
    def shift(z):
        z += 1

    def aliased(x):
        z = 2 * x
        shift(z)
        return np.sum(z * z)

    def plain(x):
        z, total = 2 * x, x[0]
        start = total
        z += 1
        total += np.sum(z * z)  # a number, which NumPy does not change in place either
        return total + start

    assert tg.grad(aliased)(np.ones(2)).tolist() == [12, 12]
    value, gradient = tg.value_and_grad(plain)(np.ones(2))
    assert (value, gradient.tolist()) == (plain(np.ones(2)), [14, 12])

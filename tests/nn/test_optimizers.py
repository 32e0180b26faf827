"""The optimizers, against their textbook formulas, and the schedules."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

GRADS = np.random.default_rng(0).normal(size=(20, 3))
START = np.array([1.0, -2.0, 0.5])
every_optimizer = pytest.mark.parametrize(
    "make",
    [
        partial(tg.SGD, lr=0.1),
        partial(tg.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, clip_norm=1),
        partial(tg.Adam, lr=0.1, weight_decay=0.1, clip_value=1),
        partial(tg.AdamW, lr=tg.StepDecay(0.1)),
    ],
)


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def descend(optimizer, grads):
    """The first weight, after a step with each of `grads`."""
    for grad in grads:
        optimizer.params[0].grad = grad
        optimizer.step()
    return optimizer.params[0].numpy()


def test_a_weight_listed_twice_takes_one_step():
    w = leaf(1.0)
    assert_allclose(descend(tg.SGD([w, w], lr=0.1), [6]), 0.4)


def test_momentum_nesterov_and_weight_decay():
    assert_allclose(descend(tg.SGD([leaf(0.0)], 0.1, 0.9), [1, 1]), -0.29)
    assert_allclose(descend(tg.SGD([leaf(0.0)], 0.1, 0.9, nesterov=True), [1, 1]), -0.19 - 0.271)
    assert_allclose(descend(tg.SGD([leaf(2.0)], 0.1, weight_decay=0.5), [1]), 1.8)


@pytest.mark.parametrize("kind", [tg.Adam, tg.AdamW])
def test_adam_follows_its_formulas(kind):
    w, mean, square = START, 0, 0
    for t, grad in enumerate(GRADS, start=1):
        if kind is tg.AdamW:
            w = w - 0.05 * 0.1 * w
        else:
            grad = grad + 0.1 * w
        mean, square = 0.8 * mean + 0.2 * grad, 0.95 * square + 0.05 * grad**2
        w = w - 0.05 * mean / (1 - 0.8**t) / (np.sqrt(square / (1 - 0.95**t)) + 1e-3)
    optimizer = kind([leaf(START)], 0.05, (0.8, 0.95), eps=1e-3, weight_decay=0.1)
    assert_allclose(descend(optimizer, GRADS), w, rtol=1e-12)


@every_optimizer
def test_a_weight_that_joins_late_starts_as_if_alone(make):
    late, busy = leaf(START), leaf(START)
    optimizer = make([late, busy])
    for grad in GRADS:
        busy.grad = grad
        optimizer.step()
    optimizer.zero_grad()
    assert_allclose(descend(optimizer, GRADS), descend(make([leaf(START)]), GRADS), rtol=1e-14)


@every_optimizer
def test_a_frozen_weight_stays_even_with_an_old_gradient(make):
    w = leaf(START)
    optimizer = make([w])
    w.requires_grad = False
    assert_array_equal(descend(optimizer, GRADS), START)


@every_optimizer
def test_each_weight_keeps_its_dtype_and_shape(make):
    weights = [leaf(np.float32(1)), leaf(START), leaf(np.float32(START)), leaf(np.ones((0, 2)))]
    before = [(w.shape, w.dtype) for w in weights]
    optimizer = make(weights)
    sum(np.sum(w * w) for w in weights).backward()
    optimizer.step()
    assert [(w.data.shape, w.data.dtype) for w in weights] == before
    assert_allclose(weights[2].data, weights[1].data, rtol=1e-6)


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_continues_the_same_run(make, duplicate):
    optimizer = make([leaf(START)])
    descend(optimizer, GRADS[:10])
    twin = duplicate(optimizer)
    assert_array_equal(descend(twin, GRADS[10:]), descend(optimizer, GRADS[10:]))


@pytest.mark.parametrize(
    ("clipping", "grads", "steps"),
    [
        ({"clip_norm": 1}, [3, -4], [0.6, -0.8]),
        ({"clip_norm": 10}, [3, -4], [3, -4]),
        ({"clip_norm": 1}, [0, 0], [0, 0]),
        ({"clip_norm": 1}, [3e30, -4e30], [0.6, -0.8]),
        ({"clip_value": 2}, [1, -4], [1, -2]),
        ({"clip_value": 4, "clip_norm": 1}, [3, -100], [0.6, -0.8]),
    ],
)
def test_clipping(clipping, grads, steps):
    a, b = leaf(np.float32(0)), leaf(np.float32(0))
    a.grad, b.grad = grads
    tg.SGD([a, b], lr=1, **clipping).step()
    assert_allclose([-a.item(), -b.item()], steps, rtol=1e-6)


def test_a_dead_units_averages_reach_zero_and_not_the_slow_subnormals():
    optimizer = tg.SGD([leaf(np.float32(0))], 0.1, momentum=0.9)
    descend(optimizer, [1] + [0] * 1100)
    assert optimizer.state["velocity.0"].item() == 0


def test_the_rate_follows_the_epoch_until_a_number_replaces_the_schedule():
    optimizer = tg.SGD([leaf(0.0)], lambda epoch: 10.0**-epoch)
    for _ in range(3):
        descend(optimizer, [1])
        optimizer.epoch += 1
    optimizer.lr = 5
    optimizer.epoch += 1
    assert_allclose(descend(optimizer, [1]), -6.11)


def test_schedules():
    assert [*map(tg.StepDecay(8, every=2, factor=0.5), range(5))] == [8, 8, 4, 4, 2]
    cosine = tg.CosineDecay(6, epochs=5, final=2, warmup=2)
    assert_allclose([*map(cosine, range(7))], [2, 4, 6, 5, 3, 2, 2])


class Custom(tg.Optimizer):
    def __init__(self, params, update):
        super().__init__(params, lr=0.5)
        self.update = update

    def updates(self, grads, rate):
        for k, grad in grads.items():
            yield self.params[k], self.update(self.params[k], rate * grad)


@pytest.mark.parametrize("update", [lambda w, step: w.data - step, lambda w, step: w - step])
def test_a_custom_update_cannot_change_what_a_weight_is(update):
    w = leaf(np.float32([1, 2]))
    descend(Custom([w], update), [[2, 2]])
    assert_array_equal((w * 1).data, np.float32([0, 1]), strict=True)


def test_an_update_of_the_wrong_shape_changes_no_weight():
    a, b = leaf(1.0), leaf([1.0, 1.0])
    (a * b).sum().backward()
    with pytest.raises(ValueError, match=r"update of a Tensor of shape \(2,\)"):
        Custom([a, b], lambda w, step: np.sum(step) + 7).step()
    assert a.item() == 1


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
def test_a_custom_optimizer_runs_on_each_back_end(backend):
    model = tg.Dense(1, 1, bias=False, init=lambda rng, shape: np.ones(shape), dtype=np.float32)
    optimizer = Custom(model.parameters(), lambda w, step: w.data - step / 4)
    tg.fit(model, [[1.0]], [5.0], tg.mse, optimizer, epochs=2, backend=backend)
    assert_array_equal(model.weight.data, np.float32([[2.75]]), strict=True)


def test_a_subclass_can_scale_the_rate():
    class Halved(tg.SGD):
        def updates(self, grads, rate):
            return super().updates(grads, rate / 2)

    assert descend(Halved([leaf(np.float32(0))], lr=1), [1]) == -0.5


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda ws: tg.SGD(ws, -1), "lr"),
        (lambda ws: tg.SGD(ws, lambda epoch: np.nan), "lr"),
        (lambda ws: tg.SGD(ws, 1, momentum=-1), "momentum"),
        (lambda ws: tg.SGD(ws, 1, nesterov=True), "needs momentum"),
        (lambda ws: tg.SGD(ws, 1, clip_norm=0), "clip_norm"),
        (lambda ws: tg.Adam(ws, betas=(0.9, 1)), "betas"),
        (lambda ws: tg.Adam(ws, eps=0), "eps"),
        (lambda ws: tg.AdamW(ws, weight_decay=np.inf), "weight_decay"),
        (lambda ws: tg.StepDecay(1, every=0), "every"),
    ],
)
def test_bad_settings_are_named(make, named):
    with pytest.raises(ValueError, match=named):
        make([leaf(1.0)])


@pytest.mark.parametrize("params", [[], leaf(START), [START], [leaf(1.0) * 2], tg.MLP([2, 2])])
def test_an_optimizer_takes_a_list_of_leaves(params):
    with pytest.raises(TypeError, match=r"model\.parameters\(\)"):
        tg.Adam(params)

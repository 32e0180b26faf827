"""Backward uses the forward pass's values, and what the user gets back is theirs alone."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_mlp as tg

# Small arrays are copied at each use, and large ones only when they have changed.
sizes = pytest.mark.parametrize("size", [2, 1000])


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


@sizes
def test_a_reused_input_buffer(size):
    w, buffer, total = leaf(np.ones(size)), np.ones(size), 0
    for value in (1, 2, 2, 4):
        buffer[-1] = value
        total = total + (w * buffer).sum()
    buffer[:] = 99
    total.backward()
    assert w.grad.tolist() == [4] * (size - 1) + [9]


def test_views_of_one_buffer_are_told_apart():
    w, buffer = leaf(np.zeros((20, 20))), np.arange(800.0).reshape(40, 20)
    views = [buffer[:20], buffer[20:], buffer[:20].T, buffer[::2], buffer[:20]]
    expected, total = sum(views), sum(w * view for view in views).sum()
    buffer[:] = 0
    total = total + (w * buffer[:20]).sum()
    total.backward()
    assert_array_equal(w.grad, expected)


def test_a_buffer_whose_zero_only_changes_sign():
    w, buffer = leaf(np.ones(1000)), np.zeros(1000)
    first = w * buffer
    buffer[:] = -0.0
    assert np.signbit((w * buffer).numpy()).all()
    assert not np.signbit(first.numpy()).any()


def test_reused_indices_masks_and_lists():
    x = leaf([1.0, 2.0, 3.0])
    indices, mask, factors = np.array([0, 0]), np.array([False, True, False]), [0, 0, 100]
    total = x[indices].sum() + 10 * np.where(mask, x, 0).sum() + (x * factors).sum()
    indices[:], mask[:], factors[:] = 2, True, [5, 5, 5]
    total.backward()
    assert x.grad.tolist() == [2, 10, 100]


def _step(w):
    w.grad = np.ones(w.shape)
    tg.SGD([w], lr=1).step()


def _subtract(w):
    w.data -= 1


def _subtract_unrecorded(w):
    with tg.no_grad():
        w -= 1


@sizes
@pytest.mark.parametrize("touched_before", [False, True])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[:], lambda w: w.detach()])
@pytest.mark.parametrize(
    "change",
    [
        _step,
        _subtract,
        _subtract_unrecorded,
        lambda w: w.data.fill(1),
        lambda w: setattr(w, "data", np.ones(w.shape)),
    ],
)
def test_a_weight_changed_between_forward_and_backward(change, view, touched_before, size):
    w, x = leaf(np.full(size, 2.0)), leaf(3.0)
    if touched_before:
        w.data[0] = 2
    y = (view(w) * x).sum()
    change(w)
    y.backward()
    assert x.grad == 2 * size
    assert_array_equal(w.numpy(), np.ones(size))


def test_a_result_changed_before_backward():
    x = leaf([0.0])
    y = np.exp(x)
    y.data[0] = 50
    y.backward()
    assert x.grad == 1


def test_a_weight_changed_before_a_recorded_backward_pass():
    w = leaf(2.0)
    _, pull_back = tg.vjp(lambda x: w * w * x, 3.0)
    w.data = 10.0
    (slope,) = pull_back(1.0)
    slope.backward()
    assert (slope.item(), w.grad) == (4, 4)


def test_arrays_are_copied_on_the_way_in():
    data, seed = np.ones(2), np.ones(2)
    x, y = leaf(data), leaf([0.0, 0.0])
    y.data = y.grad = data
    x.backward(seed)
    x.data[0] = y.data[0] = y.grad[0] = x.grad[0] = 5
    assert data.tolist() == seed.tolist() == [1, 1]


def test_data_keeps_its_shape_and_dtype():
    x = leaf(np.float32([1, 2]))
    x.data = np.array([3, 4])
    assert_array_equal(x.data, np.float32([3, 4]), strict=True)
    with pytest.raises(ValueError, match=r"not \(3,\)"):
        x.data = np.ones(3)


def test_results_share_memory_with_nothing():
    data = np.ones(3)
    a, b = leaf(data), leaf(data)
    total = a + b  # its rules pass one array, a broadcast view, to both
    total.sum().backward()
    value, grads = tg.value_and_grad(lambda a, b: (a + b).sum(), (0, 1))(data, data)
    same, pull_back = tg.vjp(lambda x: (x, x), data)
    results = [a.grad, b.grad, a.data, a.numpy(), a.T.data, total.numpy(), total.data, value]
    results += [*grads, *same, *pull_back((data, data)), *tg.jvp(lambda x: x, [data], [data])]
    assert all(type(result) is np.ndarray and result.flags.writeable for result in results)
    assert not any(np.shares_memory(x, y) for x, y in combinations([data, *results], 2))


def test_no_later_call_changes_a_result():
    w = leaf([1.0, 2.0])
    optimizer = tg.SGD([w], lr=0.1, momentum=0.9, clip_value=0.5)
    (w * w).sum().backward()
    grad, data = w.grad, w.data
    for _ in range(2):
        optimizer.step()
        (w * w).sum().backward()
    optimizer.zero_grad()
    assert (grad.tolist(), data.tolist()) == ([2, 4], [1, 2])


def test_an_error_in_a_rule_leaves_every_gradient_alone():
    broken = tg.define_op("broken", np.negative, lambda grad, out, x: 1 / 0)
    first = broken(leaf(1.0))
    newer = leaf(1.0)  # the walk reaches it before the broken rule
    with pytest.raises(ZeroDivisionError):
        (first + newer).backward()
    assert newer.grad is None

"""The Tensor and the backward walk, on the cases that autodiff libraries tend to get wrong."""

import copy
import math
import operator
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def test_a_shared_node_waits_for_all_its_consumers():
    x = leaf(3.0)
    h = x * x
    (h * h + h).backward()
    assert x.grad == 114


def test_each_node_is_visited_once():
    calls = []
    double = tg.define_op("double", lambda x: 2 * x, lambda g, out, x: calls.append(g) or 2 * g)
    x = y = leaf(1.0)
    for _ in range(10):
        y = double(y)
        y = y + y
    y.backward()
    assert (len(calls), x.grad) == (10, 4**10)


def test_backward_twice_adds_to_the_leaves_only():
    x = leaf(3.0)
    y = x * 2 * 5
    y.backward()
    first = x.grad
    y.backward()
    assert (first, x.grad, y.grad) == (10, 20, None)


def test_broadcasting_is_undone():
    a, b, c = leaf([[1.0], [2.0]]), leaf([10.0, 20.0, 30.0]), leaf(1.0)
    (a * b * c).sum().backward()
    assert_array_equal(a.grad, [[60.0], [60.0]], strict=True)
    assert_array_equal(b.grad, [3.0, 3.0, 3.0], strict=True)
    assert type(c.grad) is np.ndarray
    assert_array_equal(c.grad, np.array(180.0), strict=True)


def test_each_gradient_has_the_dtype_of_its_leaf():
    single, double = leaf(np.float32([1, 2])), leaf([3.0, 4.0])
    (single * double).sum().backward()
    assert_array_equal(single.grad, np.float32([3, 4]), strict=True)
    assert_array_equal(double.grad, [1.0, 2.0], strict=True)


def test_integers_that_need_a_gradient_become_floats():
    x = leaf([3, 5])
    (x / 4).sum().backward()
    assert_array_equal(x.grad, [0.25, 0.25])
    assert tg.Tensor([3, 5]).dtype.kind == "i"
    with pytest.raises(TypeError, match="Only floats"):
        tg.Tensor([3, 5], requires_grad=True, dtype=int)


@pytest.mark.parametrize("data", ["text", [1j], [None]])
def test_a_tensor_holds_real_numbers(data):
    with pytest.raises(TypeError, match="real numbers"):
        tg.Tensor(data)


def test_a_complex_result_is_refused():
    with pytest.raises(tg.NotRecordableError, match="complex"):
        leaf(1.0) * 1j


@pytest.mark.parametrize("left", [np.array([3.0]), np.float64(3), np.float32(3), pd.Series([3.0])])
@pytest.mark.parametrize(
    ("operation", "slope"),
    [
        (operator.add, 1),
        (operator.sub, -1),
        (operator.mul, 3),
        (operator.truediv, -3 / 4),
        (operator.pow, 9 * math.log(3)),
    ],
)
def test_numpy_on_the_left_gives_a_tensor(left, operation, slope):
    x = leaf([2.0])
    y = operation(left, x)
    assert isinstance(y, tg.Tensor)
    y.backward()
    assert_allclose(x.grad, [slope], rtol=1e-14)


def test_an_array_on_the_left_of_matmul():
    x = leaf([1.0, 1.0])
    (np.array([[1.0, 2.0], [3.0, 4.0]]) @ x).backward([1, 10])
    assert_array_equal(x.grad, [31, 42])


def test_backward_says_what_it_needs():
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        leaf([1.0, 2.0]).backward()
    with pytest.raises(ValueError, match=r"not \(3,\)"):
        leaf([1.0, 2.0]).backward([1, 2, 3])
    with pytest.raises(ValueError, match="requires_grad=True"):
        (tg.Tensor(1.0) * 2).backward()


def test_detach_and_freezing_stop_the_gradient():
    x, frozen = leaf(3.0), leaf(5.0)
    frozen.requires_grad = False
    y = x * x.detach() * frozen
    y.backward()
    assert (x.grad, frozen.grad) == (15, None)
    with pytest.raises(ValueError, match="detach"):
        y.requires_grad = False


ESCAPES = {
    "array.dot(t)": lambda t: np.ones(2).dot(t),
    "array[t]": lambda t: np.ones(2)[t],
    "array[t.sum()]": lambda t: np.ones(5)[t.sum()],
    "np.sum([t, t])": lambda t: np.sum([t, t]),
    "np.array of elements": lambda t: np.array([t[0], t[1]]),
    "array[:] = t": lambda t: operator.setitem(np.ones(2), slice(None), t),
    "array += t": lambda t: operator.iadd(np.ones(2), t),
    "t[0] = 1": lambda t: operator.setitem(t, 0, 1.0),
    "t * [t, t]": lambda t: t * [t[0], t[1]],
    "np.asarray": np.asarray,
    "math.exp": lambda t: math.exp(t[0]),
    "Tensor(t)": tg.Tensor,
}


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
def test_a_gradient_is_never_dropped_silently(escape):
    with pytest.raises(tg.NotRecordableError):
        escape(leaf([1.0, 2.0]))


def test_storing_one_element_in_an_array_names_the_cause():
    with pytest.raises((ValueError, tg.NotRecordableError)) as raised:
        np.ones(2)[0] = leaf(1.0)
    assert "lose its gradient" in str(raised.value.__cause__ or raised.value)


def test_values_may_leave_where_no_gradient_is_at_stake():
    x = leaf([1.5, 2.0])
    assert np.asarray(x.detach()).tolist() == x.tolist() == [1.5, 2.0]
    with tg.no_grad():
        assert float(x[0]) == 1.5
    assert (f"{x[0]:.2f}", int(x[1]), bool(x[0] > 1), "ab"[x.argmax()]) == ("1.50", 2, True, "b")
    with pytest.raises(TypeError):
        range(x.sum())


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (np.fft.fft, "numpy.fft.fft"),
        (np.linalg.eig, "numpy.linalg.eig"),
        (np.spacing, "spacing"),
        (np.subtract.accumulate, "subtract.accumulate"),
        (lambda t: np.exp(t, where=True), "where="),
        (lambda t: np.sum(t, initial=1), "initial"),
        (lambda t: t.reshape(4, order="F"), "order"),
        (lambda t: np.pad(t, 1, "empty"), "empty"),
        (lambda t: np.einsum(t, [0, 1]), "einsum"),
    ],
)
def test_what_is_unsupported_raises_by_name(call, named):
    with pytest.raises(tg.NotRecordableError, match=f"{named}.*define_op"):
        call(leaf(np.eye(2)))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
)
def test_in_place_operators(name):
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    start, other = np.array([[5.0, 7.0], [1.0, 2.0]]), np.full((2, 2), 3.0)
    weight = leaf(start)
    with pytest.raises(tg.NotRecordableError, match="in place"):
        in_place(weight, other)
    result = weight * 1
    assert_array_equal(in_place(result, other).numpy(), plain(start, other))
    assert_array_equal(result.numpy(), start)
    with tg.no_grad():
        assert in_place(weight, other) is weight
    assert_array_equal(weight.numpy(), plain(start, other))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_the_copy_of_a_leaf_is_a_separate_leaf(duplicate):
    x = tg.Tensor([1, 2], requires_grad=True, dtype=np.float32, name="x")
    x.sum().backward()
    twin = duplicate(x)
    twin.grad[0] = twin.data[0] = 7
    twin.sum().backward()
    assert (twin.name, twin.dtype, twin.grad.tolist()) == ("x", np.float32, [8, 2])
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [1, 1])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copying_inside_a_function_keeps_its_gradient(duplicate):
    assert tg.grad(lambda x: duplicate(x) * x)(3.0) == 6


def test_a_shallow_copy_of_a_weight_passes_its_gradient_back():
    w = tg.Tensor([1.0, 2.0], requires_grad=True)
    np.sum(copy.copy(w) ** 2).backward()
    assert w.grad.tolist() == [2, 4]


def test_a_tensor_compares_rounds_and_searches_as_numbers_do():
    loss, row = tg.Tensor(1.23456, requires_grad=True) * 1, tg.Tensor([1.0, 2.0], True)
    assert loss == pytest.approx(1.23456) and loss != pytest.approx(2.0)
    assert row == pytest.approx([1.0, 2.0]) and row != pytest.approx(np.array([1.0, 3.0]))
    assert (round(loss, 3), round(loss), math.floor(loss), math.ceil(loss)) == (1.235, 1, 1, 2)
    assert 1.0 in row and 3.0 not in row and 2 in row.reshape(2, 1) and None not in row
    assert loss not in [None, "auto"]
    assert [part.tolist() for part in divmod(row, 2)] == [[0, 1], [1, 0]]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "iadd", "imul"])
def test_an_operand_that_opts_out_of_ufuncs_answers_for_itself(name):
    reflected = f"__r{name.removeprefix('i')}__"
    unit = type("Unit", (), {"__array_ufunc__": None, reflected: lambda self, other: "mine"})()
    assert getattr(operator, name)(tg.Tensor([1.0]) * 2, unit) == "mine"


def test_repr():
    x = tg.Tensor([1, 2], requires_grad=True, dtype=np.float32, name="x")
    assert repr(x) == "Tensor([1., 2.], dtype=float32, requires_grad=True, name='x')"
    assert repr(leaf(0.0) + 1) == "Tensor(1., op=add)"


def is_recording():
    return (leaf(1.0) * 2).requires_grad


def test_no_grad_nests_and_survives_an_exception():
    with pytest.raises(KeyError), tg.no_grad():
        with tg.no_grad():
            assert not is_recording()
        assert not is_recording()
        raise KeyError
    assert is_recording()


def test_each_thread_has_its_own_mode():
    entered, checked, seen = threading.Event(), threading.Event(), []

    def evaluate():
        with tg.no_grad():
            entered.set()
            checked.wait()
            seen.append(is_recording())

    thread = threading.Thread(target=evaluate)
    thread.start()
    entered.wait()
    seen.append(is_recording())
    checked.set()
    thread.join()
    assert seen == [True, False]

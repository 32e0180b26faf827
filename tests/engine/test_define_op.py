"""A user's op is treated as a built-in one is, and its typical mistakes are caught."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
from tinygrad_mlp.ops.define import OPS

hypot = tg.define_op(
    "hypot",
    np.hypot,
    lambda grad, out, x, y: grad * x / out,
    lambda grad, out, x, y: grad * y / out,
)


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def passed_on(grad, out, *inputs, **settings):
    return grad


def test_broadcasting_and_dtypes_are_the_engines_job():
    x, y = leaf(np.float32(3)), leaf([4.0, 0.0])
    hypot(x, y).sum().backward()
    assert_allclose(x.grad, np.float32(1.6), strict=True)
    assert_allclose(y.grad, [0.8, 0])
    assert type(hypot(np.ones(2), 1)) is np.ndarray


def test_every_transform_works_through_the_output():
    assert_allclose(tg.hessian(hypot, (0, 1))(3.0, 4.0), np.array([[16, -12], [-12, 9]]) / 125)
    assert_allclose(tg.jvp(hypot, (3.0, 4.0), (1.0, 2.0)), (5, 2.2))


def test_only_the_rules_that_are_needed_run():
    scale = tg.define_op("scale", np.multiply, lambda grad, out, x, y: grad * y, lambda *_: 1 / 0)
    w = leaf(3.0)
    assert tg.grad(scale)(2.0, 3.0) == tg.grad(scale)(2.0, w).item() == 3


def test_none_stops_a_gradient_but_a_missing_rule_is_an_error():
    x, y = leaf(1.0), leaf(1.0)
    tg.define_op("shift", np.add, passed_on, None)(x, y).backward()
    assert (x.grad, y.grad) == (1, None)
    with pytest.raises(tg.NotRecordableError, match="Argument 2 of shift"):
        tg.define_op("shift", np.add, passed_on)(x, y)


def test_settings_keep_the_values_of_the_forward_pass():
    scale = tg.define_op(
        "scale",
        lambda x, by, more: x * by * more["deep"][0],
        lambda grad, out, x, by, more: grad * by * more["deep"][0],
    )
    x, by, deep = leaf([1.0]), tg.Tensor([2.0]), np.array([3.0])
    buffer = by.data
    y = scale(x, by=by, more={"deep": (deep,)})
    buffer[0] = deep[0] = 100
    y.backward()
    assert (y.tolist(), x.grad.tolist()) == ([6], [6])


@pytest.mark.parametrize("x", [leaf(1.0), tg.Tensor(1.0)])
def test_a_weight_that_is_not_a_positional_argument_is_refused(x):
    w = leaf(2.0)
    with pytest.raises(tg.NotRecordableError, match="by position"):
        tg.define_op("scale", lambda x, by: x * by, passed_on)(x, by=w)
    with pytest.raises(tg.NotRecordableError, match="by position"):
        tg.define_op("scale", lambda x: x * w, passed_on)(x)


@pytest.mark.parametrize("position", range(3), ids=["grad", "out", "x"])
def test_a_rule_cannot_write_to_arrays_that_other_nodes_share(position):
    def rule(*arrays):
        arrays[position][0] = 0
        return arrays[0]

    x = np.exp(leaf([1.0, 2.0]))
    with pytest.raises(ValueError, match="read-only"):
        (tg.define_op("gate", np.abs, rule)(x) + x).backward([1, 1])


def test_a_forward_function_cannot_write_to_its_input():
    clamp = tg.define_op("clamp", lambda x: np.maximum(x, 0, out=x), passed_on)
    with pytest.raises(ValueError, match="read-only"):
        clamp(np.tanh(leaf([-1.0, 1.0])))


def test_a_forward_function_may_reuse_its_own_buffer():
    buffer = np.empty(1)
    exp = tg.define_op("exp", lambda x: np.exp(x, out=buffer), lambda grad, out, x: grad * out)
    x = leaf([0.0])
    y = exp(x)
    exp(leaf([5.0]))
    y.backward()
    assert (y.item(), x.grad.item()) == (1, 1)


@pytest.mark.parametrize(
    ("result", "named"), [(None, "NoneType"), (np.ones(2), r"shape \(2,\)"), (1.0, r"shape \(\)")]
)
def test_a_rule_that_returns_the_wrong_thing_is_named_with_the_line(result, named):
    y = tg.define_op("odd", np.sum, lambda grad, out, x: result)(leaf(np.ones(3)))
    with pytest.raises(ValueError, match=rf"1 of odd \(test_define_op.py, line \d+\).*{named}"):
        y.backward()


def test_a_rule_outside_numpy_gives_first_derivatives_and_refuses_second_ones():
    square = tg.define_op("square", np.square, lambda grad, out, x: grad * 2 * np.asarray(x))
    assert_array_equal(tg.grad(square)(3.0), 6)
    with pytest.raises(tg.NotRecordableError):
        tg.grad(tg.grad(square))(3.0)


def test_malformed_ops_are_refused():
    with pytest.raises(TypeError, match="takes a name"):
        tg.define_op(np.sin, passed_on)
    with pytest.raises(TypeError, match="one by one"):
        tg.define_op("add", np.add, [passed_on, passed_on])
    with pytest.raises(TypeError, match="one array, not tuple"):
        tg.define_op("parts", np.modf, passed_on)(leaf(1.5))


def test_a_users_op_does_not_replace_the_built_in_of_its_name():
    impostor = pickle.loads(pickle.dumps(tg.define_op("tanh", np.sin, passed_on)))
    assert (impostor(1.0), tg.tanh(1.0)) == (np.sin(1.0), np.tanh(1.0))
    assert pickle.loads(pickle.dumps(OPS["tanh"])) is OPS["tanh"]

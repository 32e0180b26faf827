import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tinygrad_mlp as tg

X = np.random.default_rng(0).normal(size=(50, 3))
Y = X @ [1.0, -2.0, 3.0] + 4 + np.random.default_rng(1).normal(size=50)
LEAST_SQUARES = np.linalg.lstsq(np.column_stack([X, np.ones(50)]), Y)[0]


def error(model):
    return tg.mse(model(X), Y)


def rosenbrock(p):
    return np.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


def failing_at(call, exception, seen):
    calls = itertools.count()

    def loss(model):
        if next(calls) == call:
            raise exception
        seen.append((value := error(model)).item())
        return value

    return loss


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-4), (np.float32, 3e-3)])
def test_a_module_is_trained_in_place(dtype, tolerance):
    model = tg.Dense(3, 1, seed=0, dtype=dtype)
    result = tg.minimize(error, model)
    assert result.x is model and model.weight.dtype == dtype and model.weight.grad is None
    assert_allclose([*model.weight.data[:, 0], *model.bias.data], LEAST_SQUARES, atol=tolerance)
    assert result.fun == pytest.approx(error(model).item()) == result.history.loss[-1]


def test_arrays_come_back_in_their_containers_and_are_left_alone():
    start = {"w": np.zeros(3, int), "rest": (0.0, np.ones(2))}
    result = tg.minimize(lambda p: tg.mse(X @ p["w"] + p["rest"][0], Y), start, gtol=1e-8)
    assert_allclose([*result.x["w"], result.x["rest"][0]], LEAST_SQUARES, atol=1e-4)
    assert_array_equal(result.x["rest"][1], [1, 1])
    assert_equal(start, {"w": np.zeros(3), "rest": (0.0, np.ones(2))})


def test_a_models_own_list_of_weights_with_one_frozen():
    model, other = tg.Dense(3, 1, seed=0), tg.Tensor(1.0, requires_grad=True)
    model.bias.requires_grad = False
    tg.minimize(lambda _: other * error(model), model.parameters())
    assert_allclose(model.weight.data[:, 0], np.linalg.lstsq(X, Y)[0], atol=1e-4)
    assert (model.bias.item(), other.item(), other.grad) == (0, 1, None)


def test_max_iter():
    result = tg.minimize(rosenbrock, np.zeros(5), max_iter=3)
    assert (result.nit, result.success) == (3, False)
    assert_allclose(tg.minimize(rosenbrock, result.x).x, 1, atol=1e-4)


def test_dropout_is_off_meanwhile():
    model = tg.Sequential(tg.Dropout(0.5), tg.Dense(3, 1, seed=0))
    tg.minimize(error, model)
    assert_allclose(model[1].weight.data[:, 0], LEAST_SQUARES[:3], atol=1e-4)
    assert model[0].training


def test_a_step_into_nan_is_shortened():
    result = tg.minimize(lambda p: np.sum(100 * p - np.log(p)), np.array([0.5]))
    assert_allclose(result.x, 0.01, rtol=1e-4)


def test_an_error_puts_everything_back():
    model = tg.MLP([3, 4, 1], seed=0)
    before = model.state_dict()
    with pytest.raises(KeyError):
        tg.minimize(failing_at(5, KeyError, []), model)
    assert_equal(model.state_dict(), before)
    assert model.training


def test_ctrl_c_keeps_the_best_point():
    model, seen = tg.MLP([3, 4, 1], seed=0), []
    with pytest.raises(KeyboardInterrupt) as interrupt:
        tg.minimize(failing_at(8, KeyboardInterrupt, seen), model)
    assert error(model).item() == min(seen) == interrupt.value.result.fun < seen[0]


@pytest.mark.parametrize(
    ("loss", "start", "message"),
    [
        (np.square, np.ones(2), "one number"),
        (lambda p: p.sum().item(), np.ones(2), "does not depend"),
        (lambda p: np.log(p).sum(), np.zeros(2), "at the starting point"),
        (error, tg.Dense(3, 1).requires_grad_(False), "something to train"),
    ],
)
def test_refusals(loss, start, message):
    with pytest.raises(ValueError, match=message):
        tg.minimize(loss, start)


def test_a_long_search_is_compiled_unless_its_loss_has_effects():
    x, seen = np.tile(X, (20, 1)), []

    def loss(model):
        return tg.mse(model(x), np.sin(x[:, 0]))

    compiled = tg.minimize(loss, tg.MLP([3, 16, 1], seed=0), ftol=0, gtol=0)
    assert compiled.history.backend == "native"
    assert compiled.fun == pytest.approx(loss(compiled.x).item())
    eager = tg.minimize(lambda m: seen.append(1) or loss(m), tg.MLP([3, 16, 1], seed=0))
    assert (eager.history.backend, len(seen)) == ("eager", eager.nfev)
    assert_allclose(compiled.history.loss[:50], eager.history.loss[:50], rtol=1e-2)


@pytest.mark.parametrize("option", ["bounds", "method", "tol"])
def test_an_option_that_would_be_ignored_is_refused(option):
    with pytest.raises(TypeError, match=f"no option '{option}'"):
        tg.minimize(lambda w: np.sum(w**2), np.ones(2), **{option: None})

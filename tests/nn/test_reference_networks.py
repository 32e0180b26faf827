"""The library against the hand-derived formulas of reference.py."""

from dataclasses import dataclass

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg

BACKENDS = ["eager", "numpy", "native"]
TOLERANCE = {np.float64: 1e-10, np.float32: 1e-4}  # relative to the size of what is compared


@dataclass
class Problem:
    sizes: list
    activations: list
    rows: int
    dtype: type
    scale: float
    seed: int

    def draw(self):
        """Weights, inputs and labels. The numbers are float64s that `dtype` holds exactly."""
        rng = np.random.default_rng(self.seed)
        weights = [
            (w + rng.normal(0, 0.3, w.shape)) / np.sqrt(len(w))
            for w in reference.initial_weights(self.sizes, self.seed)
        ]
        x = rng.normal(0, self.scale, (self.rows, self.sizes[0]))
        *weights, x = (array.astype(self.dtype).astype(np.float64) for array in (*weights, x))
        return weights, x, rng.integers(self.sizes[-1], size=self.rows)


@st.composite
def problems(draw, activations):
    names = draw(activations)
    widths = [draw(st.integers(1, 20)) for _ in range(len(names) + 1)]
    return Problem(
        sizes=[*widths, draw(st.integers(2, 10))],
        activations=names,
        rows=draw(st.integers(1, 40)),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        scale=draw(st.floats(0.01, 5)),
        seed=draw(st.integers(0, 2**32)),
    )


networks_a = problems(st.just(["tanh"]))
networks_b = problems(st.lists(st.sampled_from(list(reference.ACTIVATIONS)), max_size=6))


def model_with(weights, activations, dtype=np.float64):
    model = tg.MLP([len(weights[0]), *map(len, weights[1::2])], activations, dtype=dtype)
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = weight
    return model


def summed_loss(logits, labels):
    return tg.softmax_cross_entropy(logits, labels, reduction="sum")


def assert_close(actual, expected, dtype):
    size = max(np.abs(array).max() for array in expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, dtype)
        assert np.abs(found - wanted).max() <= TOLERANCE[dtype] * size


def check_gradients(problem, formulas, reduction, as_rows):
    weights, x, labels = problem.draw()
    targets = reference.one_hot(labels, problem.sizes[-1])
    total, grads = formulas(weights, x, targets)
    divisor = problem.rows if reduction == "mean" else 1

    model = model_with(weights, problem.activations, problem.dtype)
    loss = tg.softmax_cross_entropy(model(x), targets if as_rows else labels, reduction)
    loss.backward()
    assert_close([loss.numpy()], [total / divisor], problem.dtype)
    assert_close([p.grad for p in model.parameters()], [g / divisor for g in grads], problem.dtype)


reductions = st.sampled_from(["sum", "mean"])


@settings(max_examples=100)
@given(networks_a, reductions, st.booleans())
def test_gradients_of_network_a(problem, reduction, as_rows):
    check_gradients(problem, reference.network_a, reduction, as_rows)


@settings(max_examples=200)
@given(networks_b, reductions, st.booleans())
def test_gradients_of_network_b(problem, reduction, as_rows):
    def formulas(weights, x, targets):
        return reference.network_b(weights, problem.activations, x, targets)

    check_gradients(problem, formulas, reduction, as_rows)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=15)
@given(networks_b)
def test_one_training_step_on_each_back_end(backend, problem):
    weights, x, labels = problem.draw()
    targets = reference.one_hot(labels, problem.sizes[-1])
    _, grads = reference.network_b(weights, problem.activations, x, targets)

    model = model_with(weights, problem.activations, problem.dtype)
    optimizer = tg.SGD(model.parameters(), lr=problem.rows)
    tg.compile_step(model, tg.softmax_cross_entropy, optimizer, backend=backend)(x, labels)
    expected = [weight - grad for weight, grad in zip(weights, grads, strict=True)]
    assert_close([p.numpy() for p in model.parameters()], expected, problem.dtype)


def test_the_worked_output_error():
    logits = tg.Tensor(np.log([[0.8, 0.2], [0.3, 0.7], [0.1, 0.9]]), requires_grad=True)
    summed_loss(logits, [0, 0, 1]).backward()
    np.testing.assert_allclose(logits.grad, [[-0.2, 0.2], [-0.7, 0.7], [0.1, -0.1]], rtol=1e-14)


@pytest.mark.parametrize("backend", BACKENDS)
def test_network_b_trains_with_a_users_activation_and_its_derivative(backend):
    x, labels = tg.datasets.iris()
    weights, targets = reference.initial_weights([4, 6, 5, 3], 0), reference.one_hot(labels, 3)
    expected = reference.train_b(weights, ["silu", "tanh"], x, targets, rate=0.02, epochs=3)

    function, derivative = reference.ACTIVATIONS["silu"]
    swish = tg.define_op("swish", function, lambda grad, out, z: grad * derivative(z))
    model = model_with(weights, [swish, "tanh"])
    optimizer = tg.SGD(model.parameters(), 0.02)
    tg.fit(model, x, labels, summed_loss, optimizer, 3, 1, shuffle=False, backend=backend)
    assert_close([p.data for p in model.parameters()], expected, np.float64)

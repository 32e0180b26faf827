"""Random graphs with shared nodes, against finite differences and across the back ends."""

import numpy as np
import pytest
from finite_differences import (
    check_first_derivatives,
    check_second_derivatives,
    hessian_times,
    random_like,
    scalar_loss,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.executable import compile_function


def full(x):
    return np.broadcast_to(x, (3, 3))


# Every node broadcasts to 3 by 3, so any step can take any two; and no step grows fast.
STEPS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: 0.5 * a - b,
    "multiply": lambda a, b: a * np.sin(b),
    "divide": lambda a, b: a / (1 + b**2),
    "power": lambda a, b: (2 + np.cos(a)) ** np.tanh(b),
    "log": lambda a, b: np.log1p(np.exp(-a * a)) + np.sqrt(1 + np.square(b)),
    "logaddexp": np.logaddexp,
    "maximum": np.maximum,
    "where": lambda a, b: np.where(a > 0.123, b, -a),
    "relu": lambda a, b: tg.relu(a) - tg.gelu(b),
    "gate": lambda a, b: tg.sigmoid(a) * tg.silu(b),
    "matmul": lambda a, b: full(a) @ np.tanh(full(b)) / 3,
    "matvec": lambda a, b: np.cos(full(a)) @ full(b)[1] / 3,
    "einsum": lambda a, b: np.einsum("ii,ji->j", full(a), np.sin(full(b))) / 3,
    "transpose": lambda a, b: a.T,
    "mean": lambda a, b: np.mean(a),
    "sum": lambda a, b: full(a).sum(0) / 3,
    "max": lambda a, b: full(a).max(1, keepdims=True),
    "prod": lambda a, b: np.cos(full(a)).prod(-1),
    "var": lambda a, b: np.var(np.sin(full(a)), 0, keepdims=True),
    "cumsum": lambda a, b: np.cumsum(full(a), 1) / 3,
    "softmax": lambda a, b: tg.softmax(full(a), 0) + tg.log_softmax(full(b)),
    "loss": lambda a, b: tg.softmax_cross_entropy(full(a), [2, 0, 0], "none"),
    "gather": lambda a, b: full(a)[[0, 2, 0], ::-1],
    "rows": lambda a, b: np.stack([full(a)[2], full(b)[:, 0], full(a)[2]]),
    "join": lambda a, b: np.hstack([full(a), full(b)]).reshape(3, 3, 2)[..., 1],
}


@st.composite
def graphs(draw):
    """The inputs' shapes, and steps that each name two earlier nodes by how far back they are."""
    shapes = st.sampled_from([(3, 3), (3,), (3, 1), (1, 3), ()])
    step = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 5), st.integers(0, 5))
    return draw(st.lists(shapes, min_size=1, max_size=3)), draw(
        st.lists(step, min_size=3, max_size=12)
    )


def as_function(steps):
    def fn(*inputs):
        nodes = list(inputs)
        for name, *distances in steps:
            nodes.append(STEPS[name](*(nodes[-1 - back % len(nodes)] for back in distances)))
        return sum(node / k for k, node in enumerate(reversed(nodes), start=1))

    return fn


def inputs(shapes, seed):
    return random_like([np.empty(shape) for shape in shapes], seed)


seeds = st.integers(0, 1000)


@settings(max_examples=100)
@given(graphs(), seeds)
def test_derivatives_match_finite_differences(graph, seed):
    shapes, steps = graph
    fn = as_function(steps)
    check_first_derivatives(fn, fn, inputs(shapes, seed))
    check_second_derivatives(fn, fn, inputs(shapes, seed))


@pytest.mark.parametrize("backend", ["numpy", "native"])
@settings(max_examples=20)
@given(graphs(), seeds)
def test_back_ends_agree_to_second_order(backend, graph, seed):
    shapes, steps = graph
    fn, traced, fresh = as_function(steps), inputs(shapes, seed), inputs(shapes, seed + 1)
    loss = scalar_loss(fn, np.asarray(fn(*traced)))

    def derivatives(*arrays):
        value, grads = tg.value_and_grad(loss, range(len(arrays)))(*arrays)
        return [value, *grads, *hessian_times(loss, traced)(*arrays)]

    compiled = compile_function(derivatives, traced, backend)
    for actual, eager in zip(compiled(*fresh), derivatives(*fresh), strict=True):
        np.testing.assert_allclose(actual, eager, 1e-10, 1e-10, equal_nan=False, strict=True)


def check_against_numpy(fn, shapes):
    arrays = inputs(shapes, seed=0)
    np.testing.assert_allclose(
        fn(*map(tg.Tensor, arrays)).numpy(), fn(*arrays), 0, 1e-13, strict=True
    )
    check_first_derivatives(fn, fn, arrays)


@given(array_strategies.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_dims=3))
def test_any_broadcast(shapes):
    check_against_numpy(lambda a, b, c: np.where(a > 0, a * b, c), shapes.input_shapes)


@given(
    array_strategies.mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_dims=2
    )
)
def test_any_matmul(shapes):
    check_against_numpy(np.matmul, shapes.input_shapes)


@given(st.data(), array_strategies.array_shapes(max_dims=3, max_side=3))
def test_any_index(data, shape):
    basic = array_strategies.basic_indices(shape, allow_newaxis=True)
    key = data.draw(basic | array_strategies.integer_array_indices(shape))
    check_against_numpy(lambda x: x[key], [shape])


@given(st.lists(st.text("ijk", max_size=3), min_size=1, max_size=3), st.data())
def test_any_einsum(specs, data):
    labels = data.draw(st.permutations(sorted(set("".join(specs)))))
    output = data.draw(st.sampled_from(["", *("->" + "".join(labels[:n]) for n in range(4))]))
    shapes = [[{"i": 2, "j": 3, "k": 2}[label] for label in spec] for spec in specs]
    check_against_numpy(lambda *xs: np.einsum(",".join(specs) + output, *xs), shapes)

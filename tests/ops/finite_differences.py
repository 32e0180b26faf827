"""Derivative checks that rest on function values alone, independent of the library's checker."""

import numpy as np

import tinygrad_mlp as tg

STEP = 1e-5


def slope(fn, arrays, directions):
    """How fast `fn` changes along `directions`, by a fourth-order central difference."""

    def at(steps):
        moved = [a + steps * STEP * d for a, d in zip(arrays, directions, strict=True)]
        return np.asarray(fn(*moved))

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * STEP)


def numeric_gradients(fn, arrays):
    grads = [np.zeros(a.shape) for a in arrays]
    for k, grad in enumerate(grads):
        for element in np.ndindex(grad.shape):
            directions = [np.zeros(a.shape) for a in arrays]
            directions[k][element] = 1
            grad[element] = slope(fn, arrays, directions)
    return grads


def random_like(arrays, seed):
    rng = np.random.default_rng(seed)
    return [np.array(rng.uniform(-1, 1, a.shape), a.dtype) for a in arrays]


def scalar_loss(fn, example):
    """One number from `fn`. It is curved, so that even a linear op's rule gets differentiated."""
    (weights,) = random_like([example], seed=100)
    return lambda *args: np.sum(weights * np.sin(0.5 * fn(*args)))


def gradients(loss):
    return lambda *args: tg.grad(loss, argnums=range(len(args)))(*args)


def hessian_times(loss, directions):
    def along(*args):
        return sum(np.sum(g * d) for g, d in zip(gradients(loss)(*args), directions, strict=True))

    return gradients(along)


def assert_matches(actual, numeric):
    """Rounding leaves about 1e-16 / STEP in a difference, times the size of the values."""
    assert actual.shape == numeric.shape
    size = max(1, np.abs(numeric).max(initial=0))
    np.testing.assert_allclose(actual, numeric, rtol=0, atol=1e-8 * size, equal_nan=False)


def check_first_derivatives(fn, oracle, arrays):
    # The weights go straight into the walk: in a loss made of ops, two wrong signs could cancel.
    (weights,) = random_like([oracle(*arrays)], seed=100)
    found = tg.vjp(fn, *arrays)[1](weights)
    expected = numeric_gradients(lambda *moved: np.sum(weights * oracle(*moved)), arrays)
    for actual, numeric in zip(found, expected, strict=True):
        assert_matches(actual, numeric)


def check_second_derivatives(fn, oracle, arrays):
    loss, directions = scalar_loss(fn, oracle(*arrays)), random_like(arrays, seed=101)

    def flat(grads):
        return np.concatenate([grad.ravel() for grad in grads])

    numeric = slope(lambda *moved: flat(gradients(loss)(*moved)), arrays, directions)
    assert_matches(flat(hessian_times(loss, directions)(*arrays)), numeric)

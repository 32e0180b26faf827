"""The strategies draw what they promise, and find the bugs that they are meant to find."""

import numpy as np
from hypothesis import find, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp.testing import arrays, broadcastable_shapes, networks, shapes


@given(arrays(shapes(min_dims=1), low=0.5, high=3, dtype=np.float32))
def test_arrays_keep_to_their_range_and_dtype(x):
    assert x.dtype == np.float32
    assert x.ndim >= 1
    assert 0.5 <= x.min() <= x.max() <= 3


@given(st.data(), broadcastable_shapes(3))
def test_broadcasting_passes_gradcheck(data, sizes):
    operands = [data.draw(arrays(shape)) for shape in sizes]
    assert tg.gradcheck(lambda a, b, c: np.tanh(a * b + c), *operands)


def test_the_shapes_expose_a_rule_that_forgets_broadcasting():
    def first_only(grad, out, a, b):
        return grad[(0,) * (grad.ndim - a.ndim)]

    plus = tg.define_op("plus", np.add, first_only, lambda grad, out, a, b: grad)
    pairs = broadcastable_shapes().flatmap(lambda sizes: st.tuples(*map(arrays, sizes)))
    a, b = find(pairs, lambda pair: not tg.gradcheck(plus, *pair))
    assert a.ndim < b.ndim


def loss_of(net):
    def loss(params, x, targets):
        for k, name in enumerate(net.activations):
            x = getattr(tg, name)(x @ params[2 * k] + params[2 * k + 1])
        return tg.softmax_cross_entropy(x @ params[-2] + params[-1], targets)

    return loss


@given(networks())
def test_verify_accepts_the_librarys_own_gradient_of_any_network(net):
    loss = loss_of(net)
    assert len(net.sizes) == len(net.activations) + 2
    assert np.array_equal(net.targets.argmax(axis=1), net.labels)
    assert tg.verify(loss, tg.grad(loss), net.params, net.x, net.targets).method == "autodiff"
    assert tg.verify(loss, tg.grad(loss), net.params, net.x, net.targets)


@settings(max_examples=3)  # each searches for a repair
@given(networks())
def test_verify_rejects_it_for_a_loss_twice_as_large(net):
    loss = loss_of(net)
    assert not tg.verify(lambda *a: 2 * loss(*a), tg.grad(loss), net.params, net.x, net.targets)

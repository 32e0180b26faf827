"""`t[key] = value`. tests/ops has its rows of the op table, and random programs."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
from tinygrad_mlp.engine.mode import Interpreter, interpreter, setting

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 3)), RNG.normal(size=(8, 3))


def leaf(data):
    return tg.Tensor(data, requires_grad=True)


def test_earlier_uses_keep_their_values_and_gradients():
    x, v = leaf([1.0, 2.0, 3.0]), leaf([10.0, 20.0])
    h = 2 * x
    before = h * h
    h[[0, 0]] = v
    assert (h.tolist(), before.tolist()) == ([20, 4, 6], [4, 16, 36])
    (before.sum() + h.sum()).backward()
    assert (x.grad.tolist(), v.grad.tolist()) == ([8, 18, 26], [0, 1])


def test_the_value_and_the_index_are_taken_at_once():
    t, value, where = tg.Tensor(np.zeros(3)), np.ones(1), np.array([0])
    t[where] = value
    value[:], where[:] = 5, 2
    assert t.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [(5, 0, IndexError), (0, [1, 2], ValueError), ([True], 0, IndexError), (0.5, 0, IndexError)],
)
def test_a_bad_assignment_fails_at_once_and_changes_nothing(key, value, error):
    t = tg.Tensor(W)
    t[0, 0] = W[0, 0]
    with pytest.raises(error):
        t[key] = value
    assert_array_equal(t.numpy(), W)


def test_a_weight_is_assigned_to_only_under_no_grad_and_stays_a_weight():
    w = leaf(W)
    loss = np.sum(w * w)
    for target in (w, w[0], w.T):
        with pytest.raises(tg.NotRecordableError, match=r"\.data"):
            target[0] = 1
    with tg.no_grad():
        w[0] = 0
        w.T[1][2] = 7
        with pytest.raises(tg.NotRecordableError, match="reshape"):
            w.ravel()[0] = 1
    loss.backward()
    assert (w.data[0].tolist(), w.data[2, 1]) == ([0, 0, 0], 7)
    assert_allclose(w.grad, 2 * W)


def test_under_no_grad_only_the_assigned_elements_lose_their_gradient():
    x = leaf([1.0, 2.0, 3.0])
    h = 2 * x
    with tg.no_grad():
        h[0] = x[1]
        h[h > 5] = 0
        assert h.tolist() == [2, 4, 0]
    h.sum().backward()
    assert x.grad.tolist() == [0, 2, 0]


def test_outside_transforms_plus_equals_makes_a_new_tensor():
    t = old = leaf([1.0, 2.0]) * 1
    t += 1
    t[0] += 1
    assert (t.tolist(), old.tolist()) == ([3, 3], [1, 2])


def test_inside_one_it_changes_a_tensor_that_was_made_there():
    def fn(x):
        total = alias = tg.Tensor(np.zeros(2))
        total += x
        return alias.sum()

    assert tg.grad(fn)(np.ones(2)).tolist() == [1, 1]


def through_a_0d_view(x):
    h = x * x
    first = h[0, ...]
    first += x[1]
    return h


def through_a_squeezed_slice(x):
    h = x * x
    first = h[:1].squeeze()
    first *= x[1]
    return first * x


def through_a_view_of_a_0d_view(x):
    h = x * x
    h[0, ...][None][0] = x[2]
    return h


def through_a_0d_zeros_like(x):
    total = alias = np.zeros_like(x[0])
    as_vector = total[None]
    total += x[0]
    total *= x[1]
    return alias * x + as_vector


def through_a_view_of_a_mask(x):
    keep = x > 0
    head, tail = keep[:2], keep[2:]
    head &= x[:2] > 1.5
    tail ^= True
    return keep * x


def through_conj(x):
    h = x * x
    h.conj()[0] = x[1]
    np.conj(h)[1] = 0
    return h


def through_a_first_power(x):
    h = np.outer(x, x)
    np.linalg.matrix_power(h, 1)[0] = x
    return h[0]


def not_through_take(x):
    h = np.outer(x, x)
    np.take(h, x.argmax(), axis=0)[:] = 0
    return h.sum(axis=0)


def not_through_scalars(x):
    m = np.outer(x, x) + np.eye(3)
    scalars = [x[0], np.inner(x, x), np.vecdot(x, x), np.linalg.slogdet(m)[1], np.linalg.norm(m, 2)]
    for scalar in scalars:
        scalar += 1
    return sum(scalars) * x


@pytest.mark.parametrize(
    "fn",
    [
        through_a_0d_view,
        through_a_squeezed_slice,
        through_a_view_of_a_0d_view,
        through_a_0d_zeros_like,
        through_a_view_of_a_mask,
        through_conj,
        through_a_first_power,
        not_through_take,
        not_through_scalars,
    ],
)
def test_a_write_goes_where_numpys_does(fn):
    x = np.array([1.0, 2.0, 3.0])
    slopes = [(fn(x + step) - fn(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_allclose(tg.vjp(fn, x)[0], fn(x))
    assert_allclose(tg.jacobian(fn)(x).T, slopes, atol=1e-6)
    assert_allclose(tg.vmap(fn)(np.stack([x, 2 * x])), [fn(x), fn(2 * x)])
    fast = tg.jit(fn)
    for scale in (1, 2, 3, 4):
        assert_allclose(fast(scale * x), fn(scale * x))


@pytest.mark.parametrize(
    "alias_of",
    [
        np.asarray,
        lambda out: np.asarray(out)[:1],
        lambda out: np.asarray(out[:1]),
        lambda out: out.flat,
    ],
)
def test_no_gradient_enters_zeros_like_while_an_ndarray_shares_it(alias_of):
    x = leaf([2.0, 3.0])
    out = np.zeros_like(x)
    alias, kept = alias_of(out), np.array(out)
    with pytest.raises(tg.NotRecordableError, match=r"np\.asarray"):
        out[0] = x[0]
    alias[0] = 7
    assert out.tolist() == [7, 0]
    del alias
    out[1] = x[1]
    assert (out.tolist(), kept.tolist()) == ([7, 3], [0, 0])


def test_a_reshape_is_refused_only_where_it_matters():
    t = tg.Tensor(np.zeros((2, 2)))
    flat, first = t.ravel(), t[0].reshape(2, 1)
    t[1] = 1
    first[0] = 5
    assert (first.tolist(), t[1].tolist()) == ([[5], [0]], [1, 1])
    for unsure in (flat, t):
        with pytest.raises(tg.NotRecordableError, match=r"test_assignment.*\.copy\(\)"):
            unsure.sum()
    with pytest.raises(ValueError, match="read-only"):
        np.broadcast_to(tg.Tensor([1.0]), (2,))[0] = 1


def test_assigning_a_tensor_to_an_ndarray_says_what_to_write():
    t = leaf([1.0, 2.0])
    with pytest.raises(tg.NotRecordableError, match="zeros_like"):
        np.zeros((2, 2))[0] = t
    with pytest.raises((tg.NotRecordableError, ValueError)) as raised:  # NumPy wraps this one
        np.zeros(2)[0] = t[0]
    assert "zeros_like" in str(raised.value.__cause__ or raised.value)
    with pytest.raises(tg.TraceError, match="zeros_like"):
        tg.vmap(lambda x: np.zeros(2).__setitem__(0, x))(np.ones(3))


def test_what_a_transform_returns_is_the_callers_to_assign_to():
    w = leaf(2.0)
    value, pull_back = tg.vjp(lambda a, b: w * (a + b), np.ones(2), np.ones(2))
    value[0] = 0
    first, second = pull_back(np.ones(2))
    first[0] = 0
    assert second.tolist() == [2, 2]


def test_zeros_like_a_weight_still_serves_as_an_ndarray():
    w = leaf(W)
    velocity = alias = np.zeros_like(w)
    velocity += 1
    velocity[0].fill(2)
    velocity.T[1][2] = 3
    np.add.at(velocity, ([1, 1], [0, 0]), 1)
    np.multiply(velocity, 2, out=velocity)
    w.data -= velocity
    expected = np.array([[4, 4, 4], [6, 2, 2], [2, 6, 2]])
    assert_allclose(w.data, W - expected)
    for same in (alias, np.asarray(alias), pickle.loads(pickle.dumps(alias)), copy.deepcopy(alias)):
        assert_array_equal(same, expected)
    assert type(velocity * 2) is type(np.fft.fft(velocity)) is np.ndarray
    assert (velocity.nbytes, repr(velocity)) == (72, repr(expected * 1.0))
    (w * 1).backward(np.ones_like(w))
    assert_array_equal(w.grad, np.ones((3, 3)))


@pytest.mark.parametrize("like", [np.zeros_like, np.empty_like, np.ones_like])
def test_it_can_be_filled_with_tensors_too(like):
    x = leaf(W)
    out = like(x)
    out[...] = 0
    row, used = out[1], out * x
    for i in range(3):
        out[i] += x[i] ** 2
    (row.sum() + used.sum()).backward()
    assert_allclose(out.numpy(), W**2)
    assert_allclose(x.grad, 2 * W * [[0], [1], [0]])


class Counter(Interpreter):
    """Counts the elements that ops and rules make."""

    elements = 0

    def forward(self, op, values, settings):
        out = super().forward(op, values, settings)
        self.elements += 1 + out.size
        return out

    def backward(self, node, position, grad):
        share = super().backward(node, position, grad)
        self.elements += 1 + getattr(share, "size", 0)
        return share


def test_a_filling_loop_is_linear():
    def fill(x):
        out, rows = np.zeros_like(x), []
        for i in range(len(out)):
            rows.append(out[i - 1])
            out[i] = 0.5 * rows[-1] + x[i]
            out[i][0] += 1
        return out.sum() + np.stack(rows[1:]).sum()

    def work(rows):
        with setting(interpreter, counter := Counter()):
            gradient = tg.grad(fill)(np.ones((rows, 4)))
        assert_allclose(gradient[0], 4)
        return counter.elements

    assert work(400) < 4.2 * work(100)


def test_an_array_that_is_assigned_to_forever_stays_small_and_is_freed():
    ring = tg.Tensor(np.zeros(4))
    for i in range(200):
        ring[i % 4] = i
    assert len(ring.place.draft.pieces) < 20
    assert ring[1:].tolist() == [197, 198, 199]
    gc.disable()
    try:
        view, alive = ring[1:], weakref.ref(ring)
        del ring, view
        assert alive() is None
    finally:
        gc.enable()


def assigning(w, x):
    h = x @ w
    h[h < 0] *= 0.1
    h[h > 2] = 2
    out = np.zeros_like(h)
    for j in range(3):
        out[:, j] = np.tanh(h[:, j] + out[:, j - 1])
    return out


def functional(w, x):
    h = np.minimum(tg.leaky_relu(x @ w, 0.1), 2)
    columns = [0]
    for j in range(3):
        columns.append(np.tanh(h[:, j] + columns[-1]))
    return np.stack(columns[1:], axis=1)


def loss(w, x):
    return np.sum(assigning(w, x) ** 2)


def expected_gradient(w, x):
    return tg.grad(lambda w: np.sum(functional(w, x) ** 2))(w)


def test_under_jit_vmap_derive_and_verify():
    fast, derived = tg.jit(tg.grad(loss)), tg.derive(loss, W, X)
    for scale in (1, -1, 2, -3):
        assert_allclose(fast(scale * W, X), expected_gradient(scale * W, X))
        assert_allclose(derived(scale * W, X)[1], expected_gradient(scale * W, X))
    each = tg.vmap(tg.grad(loss), (None, 0))(W, X[:, None])
    assert_allclose(each.sum(axis=0), expected_gradient(W, X))
    assert tg.verify(loss, expected_gradient, W, X)
    assert not tg.verify(loss, lambda w, x: expected_gradient(w, x).T, W, X)


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
def test_under_fit(backend):
    class Net(tg.Module):
        def __init__(self, fn):
            self.w, self.fn, self.seen = leaf(W), fn, tg.Buffer(np.zeros(2))

        def forward(self, x):
            self.seen[1] += len(x)
            return self.fn(self.w, x)

    nets = Net(assigning), Net(functional)
    for net, where in zip(nets, (backend, "eager"), strict=True):
        tg.fit(net, X, X, loss=tg.mse, epochs=3, batch_size=5, seed=0, backend=where)
    assert_allclose(nets[0].w.data, nets[1].w.data)
    assert nets[0].seen.tolist() == [0, 24]


def test_jit_assigns_to_its_argument_as_numpy_would():
    @tg.jit
    def bump(x, i):
        x[i][1:] += 1

    x = np.zeros((3, 2))
    for i in (0, 1, 2, 1, 1):
        bump(x, i)
    assert x.tolist() == [[0, 1], [0, 3], [0, 1]]


def test_jit_refuses_to_write_to_its_argument_through_a_reshape():
    def bump(x):
        flat = x.reshape(-1)
        flat += 1

    with pytest.raises(tg.TraceError, match="reshape"):
        tg.jit(bump)(np.zeros((2, 2), order="F"))


def test_elements_that_a_traced_mask_leaves_out_send_back_no_nan():
    def fn(x, scale):
        out = np.zeros_like(x)
        out[x > 0] = scale * np.sqrt(x[x > 0])
        return out.sum()

    fast = tg.jit(tg.grad(fn, (0, 1)))
    for _ in range(4):
        by_x, by_scale = fast(np.array([-1.0, 0.0, 4.0]), 2.0)
        assert (by_x.tolist(), by_scale) == ([0, 0, 0.5], 2)


def test_two_traced_masks_that_choose_different_elements():
    def move(x):
        out = x.copy()
        out[x > 1] = x[x < -1]
        return out

    fast = tg.jit(move)
    for x in [np.zeros(3)] * 4 + [np.array([2.0, 0.0, -3.0])]:
        assert_array_equal(fast(x), move(x))
    with pytest.raises(tg.TraceError, match="no fixed shape"):
        tg.jit(lambda x: x[x > 0].sum())(X)

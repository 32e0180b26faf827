"""vmap against Python loops and hand formulas. tests/ops maps each op by itself."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 2)), RNG.normal(size=(5, 3))


def loss(w, x):
    return np.sum(np.tanh(x @ w))


def by_hand(w, x):
    return np.einsum("bi,bj->bij", x, 1 - np.tanh(x @ w) ** 2)


def test_trees_of_axes():
    def fn(p, scale, *, shift):
        return {"sum": p["a"] + p["b"][0] * scale + shift, "fixed": (p["b"][1], 7)}

    axes = ({"a": 1, "b": [0, None]}, None), {"sum": -1, "fixed": (None, 0)}
    result = tg.vmap(fn, *axes)({"a": X.T, "b": [X, W]}, 2.0, shift=np.arange(5))
    assert_allclose(result["sum"], 3 * X.T + np.arange(5))
    assert_array_equal(result["fixed"][0], W)
    assert result["fixed"][1].tolist() == [7] * 5


def test_results_are_the_callers_own_and_inputs_stay():
    def fn(x):
        same = x.copy()
        x += 1
        return same, x, W

    given = X.copy()
    results = [*tg.vmap(fn)(given), tg.vmap(lambda x: x)(given)]
    assert_array_equal(given, X)
    assert_array_equal(results[1], X + 1)
    for result in results:
        assert result.flags.writeable
        assert not np.shares_memory(result, given)


@pytest.mark.parametrize("order", [*itertools.permutations(["grad", "vmap", "jit"])], ids="-".join)
def test_every_order_of_grad_vmap_and_jit(order):
    fn = loss
    for name in order:
        if name == "grad":
            fn = tg.grad(lambda w, x, fn=fn: np.sum(fn(w, x)))
        else:
            fn = tg.jit(fn) if name == "jit" else tg.vmap(fn, (None, 0))
    for scale in (1.0, 2.0, 3.0, 4.0):
        each = by_hand(scale * W, X)
        expected = each if order.index("grad") < order.index("vmap") else each.sum(axis=0)
        assert_allclose(fn(scale * W, X), expected)


def test_nested_maps_and_what_the_inner_one_captures():
    def distances(a):
        return tg.vmap(lambda p: tg.vmap(lambda q: np.linalg.norm(np.sin(p) - q))(X))(a)

    def plain(a):
        return np.linalg.norm(np.sin(a)[:, None] - X, axis=-1)

    assert_allclose(distances(X[:2]), plain(X[:2]))
    assert_allclose(tg.jacobian(distances)(X[:4]), tg.jacobian(plain)(X[:4]), atol=1e-12)
    second = [tg.hessian(lambda a, f=f: np.sum(f(a)))(X[:4]) for f in (distances, plain)]
    assert_allclose(*second, atol=1e-12)


def test_gradients_reach_captured_weights_but_not_through_detach():
    w = tg.Tensor(W, requires_grad=True)

    def fn(x):
        with tg.no_grad():
            constant = loss(w, x)
        return loss(w, x) + loss(w.detach(), x) + loss(2 * w, x).detach() + constant

    tg.vmap(fn)(X).sum().backward()
    assert_allclose(w.grad, by_hand(W, X).sum(axis=0))
    with tg.no_grad():
        assert type(tg.vmap(fn)(X)) is np.ndarray


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
def test_a_model_trains_on_its_own_mapped_slopes(backend):
    class Slopes(tg.Module):
        def __init__(self, is_mapped):
            self.net, self.is_mapped = tg.MLP([3, 4, 1], "tanh", seed=0, dtype=float), is_mapped

        def forward(self, x):
            slope = tg.grad(lambda x: self.net(x).sum())
            return tg.vmap(slope)(x) if self.is_mapped else slope(x)

    mapped, plain = Slopes(True), Slopes(False)
    tg.fit(mapped, X, X, loss=tg.mse, epochs=3, seed=0, backend=backend)
    tg.fit(plain, X, X, loss=tg.mse, epochs=3, seed=0, backend="eager")
    assert_allclose(mapped.net[0].weight.data, plain.net[0].weight.data)


def test_a_python_number_under_jit_keeps_float32():
    fn = tg.jit(lambda x, scale: tg.vmap(lambda row: np.sum(row * scale))(x))
    for scale in (1.0, 2.0, 3.0, 4.0):
        x = X.astype(np.float32)
        assert_allclose(fn(x, scale), np.sum(x * scale, axis=1), rtol=1e-5, strict=True)


@pytest.mark.parametrize("convert", [lambda x: x, np.asarray], ids=["traceable", "opaque"])
def test_a_users_op_keeps_its_own_rule(convert):
    op = tg.define_op(
        "scaled",
        lambda x, w: convert(x).sum() * w,
        lambda grad, out, x, w: 7 * convert(x),
        lambda grad, out, x, w: grad * convert(x).max(),
    )
    value, pull_back = tg.vjp(tg.vmap(op, (0, None)), X, W)
    assert_allclose(value, X.sum(axis=1)[:, None, None] * W)
    by_x, by_w = pull_back(np.ones_like(value))
    assert_allclose(by_x, 7 * X)
    assert_allclose(by_w, np.full(W.shape, X.max(axis=1).sum()))
    if convert is not np.asarray:
        assert_allclose(tg.vmap(tg.grad(lambda x: op(x, W).sum()))(X), 7 * X)


ARRAY = "array"
PARTS = [1, slice(1, None), None, ..., ARRAY]


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_index_arrays_in_every_place(axes):
    x, ids = RNG.normal(size=(2, 3, 3, 3, 3)), RNG.integers(-3, 3, (2, 4, 1))
    given = [a if axis == 0 else a[0] for a, axis in zip((x, ids), axes, strict=True)]
    rows = [[a[n * (axis == 0)] for a, axis in zip((x, ids), axes, strict=True)] for n in (0, 1)]
    for key in itertools.product(PARTS, repeat=3):
        if ARRAY in key and key.count(...) < 2:

            def both(x, ids, key=key):
                value, pull = tg.vjp(lambda x: x[tuple(ids if k is ARRAY else k for k in key)], x)
                return value, pull(value)[0]

            looped = zip(*(both(*row) for row in rows), strict=True)
            for actual, expected in zip(tg.vmap(both, axes)(*given), looped, strict=True):
                assert_allclose(actual, np.stack(expected), err_msg=str(key), strict=True)


def test_an_empty_batch():
    assert tg.vmap(tg.grad(loss), (None, 0))(W, X[:0]).shape == (0, 3, 2)


def test_checks_on_values_hold_for_every_example():
    per_row = tg.vmap(lambda z, label: tg.softmax_cross_entropy(z[None], label[None]))
    assert_allclose(per_row(X, np.zeros(5, int)), np.log(np.exp(X).sum(axis=1)) - X[:, 0])
    with pytest.raises(ValueError, match="3"):
        per_row(X, np.array([0, 1, 2, 3, 0]))


def test_what_cannot_be_mapped_says_why():
    w, norm = tg.Tensor(W, requires_grad=True), tg.BatchNorm(1)
    with pytest.raises(tg.TraceError, match=r"np\.where"):
        tg.vmap(lambda x: x if x[0] > 0 else -x)(X)
    with pytest.raises(tg.NotRecordableError, match=r"tg\.grad"):
        tg.vmap(lambda x: loss(w, x).backward())(X)
    for layer in (tg.Dropout(0.5), norm):
        with pytest.raises(tg.NotRecordableError, match="eval"):
            tg.vmap(layer)(X[..., None])
    assert w.grad is None
    assert_array_equal(norm.predict_raw(X[:, :1]), tg.BatchNorm(1).predict_raw(X[:, :1]))
    for axes, args, message in [
        (0, (X, W), r"same number of examples, not \[3, 5\]"),
        (None, (X, X), "needs arguments to map"),
        (0, (X, 1.0), "float of shape"),
        ((0,), (X, X), "in_axes has"),
        (2, (X, X), "along axis 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            tg.vmap(np.add, axes)(*args)
    with pytest.raises(ValueError, match="out_axes"):
        tg.vmap(np.sin, out_axes=None)(X)


@pytest.mark.parametrize("size", [3, 40, 700])
def test_jacobians_by_walks_by_one_map_and_by_several(size):
    x = RNG.normal(size=size)
    opaque = tg.define_op("sine", np.sin, lambda grad, out, x: np.asarray(grad) * np.cos(x))
    for sine in (np.sin, opaque, lambda x: np.sin(x) if x[0] < 99 else x):
        jacobian = tg.jacobian(lambda x, sine=sine: np.cumsum(sine(x)))(x)
        assert_allclose(jacobian, np.tri(size) * np.cos(x))
    assert_allclose(tg.hessian(lambda x: x.sum() ** 2 + np.sum(x**3))(x), 2 + np.diag(6 * x))


def test_has_aux():
    def fn(x):
        return np.sum(x**3), {"double": 2 * x, "note": "text"}

    x = X[0]
    (value, aux), gradient = tg.value_and_grad(fn, has_aux=True)(x)
    assert_allclose(value, np.sum(x**3))
    assert_allclose(gradient, 3 * x**2)
    results = [transform(fn, has_aux=True)(x) for transform in (tg.grad, tg.jacobian, tg.hessian)]
    assert_allclose(results[2][0], np.diag(6 * x))
    for found in (aux, tg.vjp(fn, x, has_aux=True)[2], *(aux for _, aux in results)):
        assert type(found["double"]) is np.ndarray
        assert (found["double"].tolist(), found["note"]) == ((2 * x).tolist(), "text")
    with pytest.raises(TypeError, match="pair"):
        tg.grad(np.sum, has_aux=True)(x)


def test_aux_stays_differentiable_from_outside():
    def aux(x, scale):
        return tg.grad(lambda x: (x, x * scale), has_aux=True)(x)[1]

    assert tg.grad(aux)(2.0, 3.0) == 3
    assert tg.grad(aux, 1)(2.0, 3.0) == 2

"""A jitted function does what the function does, and compiles only what pays."""

import collections
import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.compiler import executable
from tinygrad_mlp.staging import compiled

X, Y = tg.datasets.iris()
RNG = np.random.default_rng(0)
Pair = collections.namedtuple("Pair", "w b")


@pytest.fixture
def programs(monkeypatch):
    """The structures of all that is compiled, each once."""
    seen = set()

    def noting(programs, *args, **kwargs):
        seen.add(tuple(program.structure() for program in programs))
        return executable.compile_programs(programs, *args, **kwargs)

    monkeypatch.setattr(compiled, "compile_programs", noting)
    return seen


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, dict):
        found, expected = list(found.items()), list(expected.items())
    if isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif found is None or isinstance(found, str):
        assert found == expected
    else:
        assert_allclose(found, expected, rtol=1e-5, strict=True)


def test_containers_numbers_and_keywords_go_in_and_come_out(programs):
    def fn(params, x, *, scale, name, count=None):
        z = (x @ params["layer"].w + params["layer"].b) * scale / 3
        return {"z": [z, z.sum()], "name": name, "next": (scale * 2, count + 1), "none": None}

    fast = tg.jit(fn)
    for k in range(5):
        params = {"layer": Pair(RNG.random((4, 2), np.float32), np.float32(k))}
        call = (params, X.astype(np.float32)), {"scale": 0.3 + k, "name": "a", "count": k}
        assert_alike(fast(*call[0], **call[1]), fn(*call[0], **call[1]))
    assert len(programs) == 1


def test_numbers_that_shape_the_program_select_one_each():
    def fn(x, times, rate):
        for _ in range(times):
            x = x * rate if rate > 0 else -x
        return x[:times]

    fast = tg.jit(fn)
    for times, rate in [(1, 0.5), (2, 0.5), (2, -1.0), (1, 0.25)] * 6:
        assert_alike(fast(X, times, rate), fn(X, times, rate))


def test_results_are_the_callers_own():
    fast = tg.jit(lambda x: (x, x + 1))
    results = [fast(np.full(2, k)) for k in range(4)]
    assert [[part.tolist() for part in pair] for pair in results] == [
        [[k, k], [k + 1, k + 1]] for k in range(4)
    ]


def test_a_step_that_updates_its_arguments_updates_them():
    def step(params, x):
        params[0] -= 0.1 * x
        alias = params[0]
        alias *= 0.5
        params[1] = params[1] + params[0].sum()

    ours, theirs, fast = [np.ones(2), np.ones(())], [np.ones(2), np.ones(())], tg.jit(step)
    first = ours[0]
    for k in range(5):
        fast(ours, np.full(2, k))
        step(theirs, np.full(2, k))
    assert ours[0] is first
    assert_alike(ours, theirs)


@pytest.mark.parametrize("zeroes", ["before", "after", "never"])
def test_a_training_step_has_its_effects_at_every_call(zeroes, programs):
    def trained(compile):
        model = tg.Sequential(
            tg.Dense(4, 5, seed=0), tg.Dropout(0.1, seed=0), tg.Dense(5, 3, seed=1)
        )
        optimizer = tg.Adam(model.parameters(), 0.01)

        @compile
        def step(x, y):
            if zeroes == "before":
                model.zero_grad()
            loss = tg.softmax_cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            if zeroes == "after":
                optimizer.zero_grad()
            return loss.detach()

        losses = []
        for k in range(12):
            optimizer.lr *= 0.9
            losses.append(float(step(X[k::12][:12], Y[k::12][:12])))
        return losses, model.state_dict(), [weight.grad for weight in model.parameters()]

    assert_alike(trained(tg.jit), trained(lambda step: step))
    assert len(programs) == 1


def test_transforms_nest_with_it_either_way():
    def fn(x):
        return np.sum(np.sin(x) * x)

    x = np.linspace(0, 1, 3)
    for slope in (tg.jit(tg.grad(fn)), tg.grad(tg.jit(fn)), tg.jit(tg.grad(tg.jit(fn)))):
        for _ in range(3):
            assert_allclose(slope(x), np.cos(x) * x + np.sin(x))
    w, fast = tg.Tensor(x, requires_grad=True), tg.jit(fn)
    for _ in range(3):
        (fast(w) + fast(w * 1)).backward()
    assert_allclose(w.grad, 6 * (np.cos(x) * x + np.sin(x)))


def test_a_method_and_a_model_as_an_argument():
    class Net(tg.Dense):
        @tg.jit
        def score(self, x):
            return self(x).sum()

    models = [Net(4, 2, seed=seed) for seed in range(2)]
    for model in models * 6:
        model.weight.data += 1
        assert_allclose(model.score(X), np.sum(X @ model.weight.data))


def test_a_failed_check_raises_its_own_error_and_changes_nothing():
    total = tg.Buffer(0.0)

    @tg.jit
    def add_loss(logits, labels):
        total.data = total + tg.softmax_cross_entropy(logits, labels)

    for _ in range(3):
        add_loss(np.zeros((1, 2)), np.array([1]))
    with pytest.raises(ValueError, match="Label 7"):
        add_loss(np.zeros((1, 2)), np.array([7]))
    assert_allclose(total.item(), 3 * np.log(2))


def swallowing(x):
    try:
        return x * float(x[0])
    except TypeError:
        return x


def through_a_view(x):
    y = x * 2
    row = y[:1]
    row += 1
    return y


def test_a_change_through_a_view_is_numpys():
    fast = tg.jit(through_a_view)
    for n in range(4):
        assert fast(np.full(2, n)).tolist() == [2 * n + 1, 2 * n]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a branch on a value at test_jit.py"),
        (swallowing, "Python number at test_jit.py"),
        (lambda x: np.fft.fft(x), "test_jit.py"),
        (lambda x: tg.Dense(2, 2)(x), "seed"),
        (lambda x: object(), "cannot return a object"),
    ],
)
def test_what_cannot_be_a_program_is_refused_at_the_first_call(fn, message):
    with pytest.raises(tg.TraceError, match=message):
        tg.jit(fn)(np.ones(2))


def test_a_type_test_sees_what_it_would_see_eagerly():
    fast = tg.jit(lambda x, k: x * (isinstance(x, np.ndarray) + 2 * isinstance(k, float)))
    assert [fast(np.ones(1), 0.5).item() for _ in range(3)] == [3, 3, 3]


def test_batches_of_ever_changing_length_compile_nothing(programs):
    model = tg.MLP([4, 3], seed=0)
    step = tg.compile_step(model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.01))
    fast = tg.jit(lambda x: np.tanh(x).sum())
    for rows in RNG.integers(1, 150, 600):
        step(X[:rows], Y[:rows])
        assert_allclose(fast(X[:rows]), np.tanh(X[:rows]).sum())
    assert not programs


@pytest.mark.parametrize(
    "make",
    [
        lambda weights, k: tg.SGD(weights, 0.01 * k, momentum=0.3 + k / 9, weight_decay=k / 700),
        lambda weights, k: tg.AdamW(weights, betas=(0.8 + k / 99, 0.99), weight_decay=k / 70),
        lambda weights, k: tg.Adam(weights, eps=k * 1e-7, clip_norm=0.7 * k, clip_value=0.11 * k),
    ],
)
def test_new_settings_compile_nothing(make, programs):
    def run(k, backend):
        model = tg.MLP([4, 7, 3], dropout=0.07 * k, seed=0)

        def loss(z, y):
            return tg.softmax_cross_entropy(z, y, label_smoothing=k / 23) * (1 + k / 17)

        return tg.fit(model, X, Y, loss, make(model.parameters(), k), 2, seed=0, backend=backend)

    for k in (1, 2, 3):
        assert_allclose(run(k, "native").loss, run(k, "eager").loss, rtol=1e-9)
    assert len(programs) == 1


def test_predictions_follow_the_model_once_they_are_compiled(programs):
    model = tg.MLP([4, 6, 3], "relu", dropout=0.5, seed=0)
    step = tg.compile_step(
        model, tg.softmax_cross_entropy, tg.SGD(model.parameters(), 0.1), "numpy"
    )

    def by_hand(model, x):
        w1, b1, w2, b2 = model.state_dict().values()
        return np.maximum(x @ w1 + b1, 0) @ w2 + b2

    many = RNG.normal(size=(700_001, 4))
    assert_allclose(model.predict_raw(many), by_hand(model, many), atol=1e-12)
    assert programs
    step(X, Y)
    for twin in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin[0].bias.data += 1
        assert_allclose(twin.predict_raw(many[:1024]), by_hand(twin, many[:1024]), atol=1e-12)
    many[654_321, 2] = np.nan
    with pytest.raises(ValueError, match="row 654321, column 2"):
        model.predict_raw(many)

"""tg.Random against SplitMix64's published outputs, SciPy's distributions and NumPy's interface."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.trace import trace

BACKENDS = ["eager", "numpy", "native"]
X = np.random.default_rng(0).normal(size=(50, 3))


def words(rng, size):
    return rng.integers(0, 2**64, size, np.uint64)


def test_the_stream_is_splitmix64():
    rng, golden = tg.Random(0), 0x9E3779B97F4A7C15
    rng.counter.data = [(1234567 * pow(golden, -1, 2**64) + 1) % 2**64]
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert words(rng, 3).tolist() == expected


def test_draws_follow_on_from_each_other_whatever_their_shapes():
    rng = tg.Random(1)
    pieces = [np.ravel(rng.standard_normal(size)) for size in [None, (2, 3), 0, (1, 2, 2), (2, 0)]]
    assert_allclose(np.concatenate(pieces), tg.Random(1).standard_normal(11), rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("method", "args", "truth"),
    [
        ("standard_normal", (), stats.norm()),
        ("random", (), stats.uniform()),
        ("normal", (3, 0.5), stats.norm(3, 0.5)),
        ("uniform", (-2, 6), stats.uniform(-2, 8)),
    ],
)
def test_distributions(method, args, truth, dtype):
    x = getattr(tg.Random(2), method)(*args, size=400_000, dtype=dtype)
    assert x.dtype == dtype
    assert stats.kstest(x, truth.cdf).pvalue > 1e-3
    standard = (x.astype(float) - truth.mean()) / truth.std()
    for power, moment in enumerate([0, 1, 0, truth.stats("k") + 3], start=1):
        assert stats.ttest_1samp(standard**power, moment).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_tails(dtype):
    x = tg.Random(3).standard_normal(4_000_000, dtype)
    for limit in (2, 3, 4, 4.5):
        for count in (np.sum(x > limit), np.sum(x < -limit)):
            assert stats.binomtest(count, x.size, stats.norm.sf(limit)).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("word", [0, 2**64 - 1])
def test_the_most_extreme_bits_stay_in_range(word, dtype, monkeypatch):
    monkeypatch.setattr(tg.Random, "_bits", lambda self, shape: np.full(shape, word, np.uint64))
    rng = tg.Random(0)
    assert 0 <= rng.random(dtype=dtype) < 1
    assert abs(rng.standard_normal(dtype=dtype)) < 8
    assert rng.integers(-3, 4) == (3 if word else -3)


def test_elements_draws_and_seeds_are_independent():
    rng = tg.Random(4)
    draws = np.array([rng.random((8, 8)) for _ in range(2000)])
    seeds = np.array([tg.Random(seed).random(64) for seed in range(1000)])
    pairs = [
        (draws[..., ::2], draws[..., 1::2]),
        (draws[:, ::2], draws[:, 1::2]),
        (draws[::2], draws[1::2]),
        (seeds[::2], seeds[1::2]),
    ]
    for a, b in pairs:
        counts = np.histogram2d(a.ravel(), b.ravel(), 16, [(0, 1), (0, 1)])[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_a_long_run_repeats_no_number():
    rng = tg.Random(5)
    early = np.array([rng.random(1000) for _ in range(1000)])
    rng.counter += 2**32 - early.size  # where a 32-bit stream would start again
    assert len(np.union1d(early, rng.random(early.size))) == 2 * early.size


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 1, int), (-3, 4, int), (-128, 128, np.int8), (5, 10**15, int), (-(2**63), 2**63, int)],
)
def test_integers_are_the_stream_scaled_exactly(low, high, dtype):
    expected = [low + (word * (high - low) >> 64) for word in words(tg.Random(6), 500).tolist()]
    drawn = tg.Random(6).integers(low, high, 500, dtype)
    assert drawn.dtype == dtype
    assert drawn.tolist() == expected


def test_integers_with_one_bound_an_endpoint_or_arrays_of_bounds():
    rng = tg.Random(7)
    assert stats.chisquare(np.bincount(rng.integers(7, size=70_000)), [10_000] * 7).pvalue > 1e-3
    drawn = rng.integers([0, -5], tg.Tensor([2, -4]), (200, 2), endpoint=True)
    assert [set(column) for column in drawn.T] == [{0, 1, 2}, {-5, -4}]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random(),
        lambda rng: rng.random(np.int64(3), "float32"),
        lambda rng: rng.standard_normal([2, 0]),
        lambda rng: rng.normal(),
        lambda rng: rng.normal([1, 2], [[1], [2], [3]]),
        lambda rng: rng.normal(scale=[1, 2], size=(3, 2)),
        lambda rng: rng.uniform(high=np.ones(4)),
        lambda rng: rng.integers(5),
        lambda rng: rng.integers(-100, 100, dtype=np.int8),
        lambda rng: rng.integers(np.array([3, 256]), dtype=np.uint8),
    ],
)
def test_shapes_and_dtypes_are_numpys(draw):
    ours, theirs = draw(tg.Random(0)), np.asarray(draw(np.random.default_rng(0)))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def test_gradients_reach_the_parameters_and_float32_stays():
    loc, scale = (tg.Tensor([1, 2], requires_grad=True, dtype=np.float32) for _ in range(2))
    drawn = tg.Random(8).normal(loc, scale, (5, 2))
    drawn.sum().backward()
    assert drawn.dtype == np.float32
    assert_array_equal(loc.grad, [5, 5])
    assert_allclose(scale.grad, tg.Random(8).standard_normal((5, 2), np.float32).sum(0), 1e-5)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.normal(0, -1), "scale must not be negative"),
        (lambda rng: rng.uniform([0, 2], 1), "high - low"),
        (lambda rng: rng.normal([0, 1], size=1), "size must be"),
        (lambda rng: rng.random(-1), "size must be"),
        (lambda rng: rng.random(2, int), "float32 or float64"),
        (lambda rng: rng.integers(3, 3), "no integers"),
        (lambda rng: rng.integers(2.5), "must be integers"),
        (lambda rng: rng.integers(257, dtype=np.uint8), "out of bounds"),
        (lambda rng: rng.integers([-1], 3, dtype=np.uint8), "out of bounds"),
    ],
)
def test_a_refused_draw_uses_up_nothing(draw, message):
    rng = tg.Random(0)
    with pytest.raises((TypeError, ValueError), match=message):
        draw(rng)
    assert rng.random() == tg.Random(0).random()


class Noisy(tg.Module):
    def __init__(self, seed=None, dtype=np.float64):
        self.layer, self.rng = tg.Dense(3, 3, seed=0, dtype=dtype), tg.Random(seed)

    def forward(self, x):
        rng, h = self.rng, self.layer(x)
        h = rng.normal(h, np.exp(-h * h)) * rng.uniform(0.5, 1, h.shape, h.dtype)
        return h + rng.integers(-2, 3, (len(x), 1)).astype(h.dtype) * rng.random(dtype=h.dtype)


def losses(model, optimizer=None, epochs=2, **options):
    optimizer = optimizer or tg.Adam(model.parameters())
    options |= {"loss": tg.mse, "optimizer": optimizer, "batch_size": 16, "progress": False}
    return tg.fit(model, X, X, epochs=epochs, **options).loss


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_every_back_end_draws_the_same(backend, dtype, rtol):
    eager, compiled = Noisy(0, dtype), Noisy(0, dtype)
    expected = losses(eager, seed=0, backend="eager")
    assert_allclose(losses(compiled, seed=0, backend=backend), expected, rtol)
    assert compiled.rng.random() == eager.rng.random()


def test_a_seeded_fit_seeds_a_stream_that_has_no_seed():
    assert losses(Noisy(), seed=0, shuffle=False) == losses(Noisy(), seed=0, shuffle=False)
    assert losses(Noisy(), seed=0, shuffle=False) != losses(Noisy(), seed=1, shuffle=False)
    assert losses(Noisy(5), seed=0, shuffle=False) == losses(Noisy(5), seed=1, shuffle=False)


def test_a_saved_stream_resumes(tmp_path):
    model, resumed, path = Noisy(), Noisy(), tmp_path / "noisy.safetensors"
    losses(model, seed=0)
    tg.save(model, path)
    tg.load(path, into=resumed)
    assert losses(resumed, seed=1) == losses(model, seed=1)
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


@pytest.mark.parametrize("build", [tg.Random, tg.Dropout, lambda **k: tg.MLP([3, 3], **k)])
def test_a_trace_would_freeze_what_is_built_with_no_seed(build):
    def function(x, **seed):
        build(**seed)
        return [x + 1]

    assert len(trace(lambda x: function(x, seed=0), [X]).steps) == 1
    with pytest.raises(tg.TraceError, match=r"no seed at .*test_random\.py"):
        trace(function, [X])

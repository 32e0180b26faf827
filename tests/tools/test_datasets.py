import numpy as np
import pytest
from sklearn.datasets import load_iris, make_moons

from tinygrad_mlp import datasets

GENERATED = [datasets.moons, datasets.spirals]


def test_iris_has_the_published_figures():
    x, y = datasets.iris()
    np.testing.assert_array_equal(x, load_iris().data, strict=True)
    np.testing.assert_array_equal(y, load_iris().target)


def test_moons_without_noise_are_scikit_learns():
    def rows(x, y):
        return sorted(np.column_stack([y, x]).round(9).tolist())

    assert rows(*datasets.moons(50, noise=0)) == rows(*make_moons(50))


def test_each_spiral_arm_winds_outwards_from_its_own_angle():
    x, y = datasets.spirals(400, noise=0, classes=4, turns=1.5)
    for arm in range(4):
        points = np.array(sorted(x[y == arm] @ [1, 1j], key=abs))
        np.testing.assert_allclose(points[0], 0.1 * 1j**arm, atol=1e-12)
        np.testing.assert_allclose(abs(points[-1]), 1)
        np.testing.assert_allclose(np.angle(points[1:] / points[:-1]).sum(), 3 * np.pi)


def test_xor_is_exclusive_or():
    x, y = datasets.xor()
    assert len(np.unique(x, axis=0)) == 4
    np.testing.assert_array_equal(y, x[:, 0] != x[:, 1])


@pytest.mark.parametrize("make", [datasets.iris, datasets.xor, *GENERATED])
def test_each_call_gives_the_same_data_in_arrays_of_its_own(make):
    x, y = make()
    assert (x.dtype, y.dtype) == (np.float64, np.int64)
    expected = x.copy()
    x[:] = 0
    np.testing.assert_array_equal(make()[0], expected)


@pytest.mark.parametrize("make", GENERATED)
def test_noise_is_a_standard_deviation_and_the_seed_matters(make):
    scatter = make(5000, noise=0.3)[0] - make(5000, noise=0)[0]
    assert scatter.std() == pytest.approx(0.3, rel=0.03)
    assert not np.array_equal(make(seed=0)[0], make(seed=1)[0])


@pytest.mark.parametrize("make", GENERATED)
def test_classes_are_balanced_and_mixed(make):
    x, y = make(101)
    assert x.shape == (101, 2)
    assert np.ptp(np.bincount(y)) == 1
    assert set(y[:20]) == set(y)


@pytest.mark.parametrize(
    "settings",
    [{"n": 1}, {"n": 9.5}, {"noise": -1}, {"noise": np.nan}, {"classes": 1}, {"turns": np.inf}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must be"):
        datasets.spirals(**settings)

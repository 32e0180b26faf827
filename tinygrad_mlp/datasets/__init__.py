"""Small data sets to try things on. Each function returns `x, y`, and none needs a network.

`x` has one row of floats per sample, and `y` has each row's class number.
"""

from importlib.resources import files

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.init import Seed

__all__ = ["iris", "moons", "spirals", "xor"]


def iris() -> tuple[Array, Array]:
    """150 iris flowers, measured by Edgar Anderson and published by R. A. Fisher in 1936.

    The columns are sepal length, sepal width, petal length and petal width, in centimetres.
    The rows are in order of species: setosa (0), versicolor (1) and virginica (2).

    >>> x, y = tg.datasets.iris()
    >>> x[0], np.bincount(y)
    (array([5.1, 3.5, 1.4, 0.2]), array([50, 50, 50]))
    """
    lines = (files(__name__) / "iris.csv").read_text(encoding="utf-8").splitlines()
    table = np.loadtxt(lines, delimiter=",")
    return table[:, :-1].copy(), table[:, -1].astype(np.int64)


def moons(n: int = 200, noise: float = 0.2, seed: Seed = 0) -> tuple[Array, Array]:
    """`n` points on two interlocking half circles, in random order. No line separates them.

    `noise` is the standard deviation of the scatter around the curves.

    >>> x, y = tg.datasets.moons()
    >>> x.shape, np.bincount(y)
    ((200, 2), array([100, 100]))
    """
    y, along = _spread(n, classes=2)
    upper = _on_circle(np.pi * along)
    return _scattered(np.where(y[:, None] == 0, upper, [1, 0.5] - upper), y, noise, seed)


def spirals(
    n: int = 300, noise: float = 0.03, seed: Seed = 0, *, classes: int = 3, turns: float = 1.0
) -> tuple[Array, Array]:
    """`n` points on spiral arms, one arm per class, in random order. More `turns` are harder.

    The arms reach out to radius 1. `noise` is the standard deviation of the scatter around them.

    >>> x, y = tg.datasets.spirals(100, classes=4)
    >>> x.shape, np.bincount(y)
    ((100, 2), array([25, 25, 25, 25]))
    """
    if not np.isfinite(turns):
        raise ValueError(f"turns must be a finite number, not {turns}.")
    y, along = _spread(n, classes)
    radius = 0.1 + 0.9 * along  # the arms start apart, or the centre would belong to every class
    directions = _on_circle(2 * np.pi * (turns * along + y / classes))
    return _scattered(radius[:, None] * directions, y, noise, seed)


def xor() -> tuple[Array, Array]:
    """The four rows of exclusive or: the smallest problem that needs a hidden layer.

    >>> x, y = tg.datasets.xor()
    >>> x.tolist(), y
    ([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], array([0, 1, 1, 0]))
    """
    return np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]]), np.array([0, 1, 1, 0])


def _spread(n: int, classes: int) -> tuple[Array, Array]:
    """Each point's class, and how far along that class's curve it lies, from 0 to 1."""
    if not isinstance(classes, int | np.integer) or classes < 2:
        raise ValueError(f"classes must be a whole number, at least 2, not {classes!r}.")
    if not isinstance(n, int | np.integer) or n < classes:
        raise ValueError(f"n must be a whole number, at least {classes} (one a class), not {n!r}.")
    y = np.sort(np.arange(n) % classes)
    return y, np.concatenate([np.linspace(0, 1, count) for count in np.bincount(y)])


def _on_circle(angles: Array) -> Array:
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _scattered(x: Array, y: Array, noise: float, seed: Seed) -> tuple[Array, Array]:
    """The points with noise added, and shuffled so that any slice is a fair sample."""
    if not 0 <= noise < np.inf:
        raise ValueError(f"noise must be finite and not negative, not {noise}.")
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    return x[order] + rng.normal(0, noise, x.shape), y[order]

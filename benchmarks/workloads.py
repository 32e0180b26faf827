"""The networks and data that every contender trains."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]
    batch: int
    batches: int  # per epoch; plenty, so that a contender's cost per epoch hardly counts
    activation: str = "tanh"
    optimizer: str = "sgd"  # or "momentum", "adam"
    loss: str = "cross_entropy"  # or "mse"
    dropout: float = 0.0
    dtype: str = "float32"
    shuffle: bool = False

    @property
    def rate(self):
        return 0.01 if self.optimizer == "sgd" else 0.001

    def data(self):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.batch * self.batches, self.sizes[0]), self.dtype)
        scores = x @ rng.standard_normal((self.sizes[0], self.sizes[-1]), self.dtype)
        if self.loss == "mse":
            return x, np.tanh(scores / self.sizes[0] ** 0.5)
        return x, (scores + rng.standard_normal(scores.shape) * scores.std()).argmax(axis=1)

    def weights(self):
        """w1, b1, w2, b2, ..."""
        rng, weights = np.random.default_rng(1), []
        for shape in pairwise(self.sizes):
            weights += [rng.normal(0, shape[0] ** -0.5, shape), np.zeros(shape[1])]
        return [weight.astype(self.dtype) for weight in weights]


SMALL = [
    Workload("iris", (4, 8, 3), 1, 3000),
    Workload("moons", (2, 16, 2), 200, 200),
    Workload("digits", (64, 64, 32, 10), 32, 200),
    Workload("deep", (16, *[16] * 32, 4), 32, 50),
]
LARGE = [
    Workload("mnist", (784, 256, 128, 10), 128, 50),
    Workload("wide", (1024, 1024, 1024, 10), 512, 4),
]


def of_width(width):
    return Workload(str(width), (width, width, width, 10), 128, max(2, min(100, 6400 // width)))


def drawn(rng):
    """A workload that nobody has tuned for."""

    def between(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    sizes = (between(3, 150), *(between(5, 150) for _ in range(between(1, 4))), between(2, 200))
    batch = between(3, 200)
    options = {
        "activation": one_of("tanh", "relu", "gelu"),
        "optimizer": one_of("sgd", "momentum", "adam"),
        "loss": one_of("cross_entropy", "cross_entropy", "mse"),
        "dropout": one_of(0, 0, 0.2),
        "dtype": one_of("float32", "float32", "float64"),
    }
    words = [f"dropout {v}" if key == "dropout" else v for key, v in options.items() if v]
    name = f"{'-'.join(map(str, sizes))}, batch {batch}, {', '.join(words)}"
    return Workload(name, sizes, batch, 100, shuffle=True, **options)

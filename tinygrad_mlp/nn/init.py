"""Initial weights, scaled so that signals neither fade nor blow up from layer to layer."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tinygrad_mlp.compiler.trace import TraceError, Tracing
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.engine.sites import Site

Seed: TypeAlias = int | np.random.Generator | None
Initializer: TypeAlias = Callable[[np.random.Generator, tuple[int, int]], Array]


def generator(seed: Seed) -> np.random.Generator:
    """What a layer draws from while it is built."""
    if seed is None and isinstance(interpreter.get(), Tracing):
        site = Site.here()
        raise TraceError(
            f"Cannot trace building a layer or a tg.Random with no seed at {site}:\n"
            f"    {site.text}\nA traced program would freeze its first draw. Build it once, "
            "outside this function."
        )
    return np.random.default_rng(seed)


def glorot(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Uniform, with variance 2 / (inputs + outputs): for tanh, sigmoid and no activation."""
    limit = math.sqrt(6 / sum(shape))
    return rng.uniform(-limit, limit, shape)


def he(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Normal, with variance 2 / inputs: for ReLU and its kin, which silence half their inputs."""
    return rng.normal(0, math.sqrt(2 / shape[0]), shape)


def normal(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Standard normal, as in first textbook networks. Too large for deep or wide ones."""
    return rng.standard_normal(shape)


INITIALIZERS: dict[str, Initializer] = {"glorot": glorot, "he": he, "normal": normal}

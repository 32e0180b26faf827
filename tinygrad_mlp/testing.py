"""Hypothesis strategies, for property-testing your own gradients and ops.

    from hypothesis import given
    from tinygrad_mlp.testing import networks

    @given(networks())
    def test_my_backprop(net):
        assert tg.verify(my_loss, my_gradient, net.params, net.x, net.labels)

Hypothesis chooses shapes and seeds, and shrinks a failure to the smallest of them. The numbers
come from NumPy: Hypothesis's own favourites (zeros, ties, 1e-308) make gradients vanish, and a
test on a vanishing gradient cannot fail.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.extras import require

require("hypothesis", "tinygrad_mlp.testing")

from hypothesis import strategies as st  # noqa: E402
from hypothesis.extra import numpy as hnp  # noqa: E402

__all__ = ["Network", "arrays", "broadcastable_shapes", "networks", "shapes"]

Shape = tuple[int, ...]

_generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def shapes(min_dims: int = 0, max_dims: int = 3, max_side: int = 4) -> st.SearchStrategy[Shape]:
    """Small shapes, none of them empty."""
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, max_side=max_side)


def broadcastable_shapes(
    count: int = 2, max_dims: int = 3, max_side: int = 4
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """`count` shapes that broadcast together, with missing axes and axes of length one."""
    drawn = hnp.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, max_side=max_side
    )
    return drawn.map(lambda result: result.input_shapes)


@st.composite
def arrays(
    draw: st.DrawFn,
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    low: float = -2.0,
    high: float = 2.0,
    dtype: DTypeLike = np.float64,
) -> Array:
    """Arrays spread evenly between `low` and `high`, of the given shape or of any small one."""
    shape = shapes() if shape is None else shape
    size = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    return np.asarray(draw(_generators).uniform(low, high, size), dtype)


class Network(NamedTuple):
    """A classifier's weights, and a batch for it with one sample in each row."""

    params: list[Array]  # w1, b1, w2, b2, ...; each weight is (inputs, outputs)
    activations: list[str]  # the name of one for each hidden layer
    x: Array
    labels: Array

    @property
    def sizes(self) -> list[int]:
        """The width of every layer, from the inputs to the outputs."""
        return [self.x.shape[1], *(len(bias) for bias in self.params[1::2])]

    @property
    def targets(self) -> Array:
        """The labels as one-hot rows."""
        return np.asarray(np.eye(self.sizes[-1], dtype=self.x.dtype)[self.labels])


@st.composite
def networks(
    draw: st.DrawFn,
    min_depth: int = 1,
    max_depth: int = 4,
    max_width: int = 6,
    max_batch: int = 8,
    activations: Sequence[str] = ("tanh", "sigmoid", "relu"),
    dtype: DTypeLike = np.float64,
) -> Network:
    """Networks with `min_depth` to `max_depth` weight matrices, scaled not to saturate."""
    depth = draw(st.integers(min_depth, max_depth))
    sizes = [draw(st.integers(1, max_width)) for _ in range(depth)]
    sizes.append(draw(st.integers(2, max(max_width, 2))))
    names = [draw(st.sampled_from(activations)) for _ in range(depth - 1)]
    batch, rng = draw(st.integers(1, max_batch)), draw(_generators)
    params = []
    for inputs, outputs in pairwise(sizes):
        params.append(rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(dtype))
        params.append(rng.normal(0, 0.5, outputs).astype(dtype))
    x = rng.normal(size=(batch, sizes[0])).astype(dtype)
    return Network(params, names, x, rng.integers(sizes[-1], size=batch))

"""Random numbers that can be compiled: each one is a hash of its position in a stream.

That takes only array arithmetic on a counter. So every back end draws the same numbers, and
whatever saves, restores or rolls back a Buffer does the same for a stream.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Value, as_float, as_value
from tinygrad_mlp.nn.buffer import StreamPosition
from tinygrad_mlp.nn.config import SavedConfig, rebuildable
from tinygrad_mlp.nn.init import Seed, generator
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.logic import assertion

Size: TypeAlias = int | Sequence[int] | None
_Stream = TypeVar("_Stream", bound="RandomStream")

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples spread out evenly
_LOW_HALF = 2**32 - 1


class RandomStream(Module):
    """A Module that draws random numbers. With no `seed`, the first seeded `fit` gives it one."""

    saved_flags = ("training", "seeded")
    counter_dtype: str

    def __init__(self, seed: Seed = None) -> None:
        self.counter = StreamPosition(np.zeros(1, self.counter_dtype))
        self.reseed(seed)

    def reseed(self, seed: Seed) -> None:
        """Start the stream afresh."""
        dtype = self.counter.dtype
        self.counter.data = generator(seed).integers(np.iinfo(dtype).max + 1, size=1, dtype=dtype)
        self.seeded = seed is not None

    def _advance(self, steps: int) -> Value:
        """Move the counter on, and return where it was."""
        position = self.counter.value
        self.counter.hold(position + steps)
        return position


@rebuildable
class Random(RandomStream):
    """Noise for code that may be compiled, with the methods of `np.random.Generator`.

    A draw is an array, or a Tensor if an argument is one. Gradients flow to those arguments.

    >>> rng = tg.Random(0)
    >>> mean = tg.Tensor([0.0, 10.0], requires_grad=True)
    >>> rng.normal(mean, 0.1, size=(3, 2)).sum().backward()
    >>> mean.grad
    array([3., 3.])
    """

    counter_dtype = "uint64"

    def random(self, size: Size = None, dtype: DTypeLike = np.float64) -> Any:
        """Uniform, from 0 up to but not including 1."""
        digits = np.finfo(_float_dtype(dtype)).nmant + 1
        return (self._bits(_shape(size)) >> (64 - digits)).astype(dtype) * 2.0**-digits

    def standard_normal(self, size: Size = None, dtype: DTypeLike = np.float64) -> Any:
        """Normal, with mean 0 and variance 1."""
        dtype = _float_dtype(dtype)
        bits = self._bits(_shape(size))
        # The Box-Muller transform. The radius gets 40 of the bits, which reach out to 7.5.
        share = ((bits >> 24).astype(dtype) + 0.5) * 2.0**-40
        angle = ((bits & (2**24 - 1)).astype(dtype) + 0.5) * (math.pi * 2.0**-24)
        return np.sqrt(-2 * np.log(share)) * np.cos(angle)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, dtype: DTypeLike | None = None
    ) -> Any:
        """Normal, with mean `loc` and standard deviation `scale`; by default in their dtype."""
        dtype, loc, scale = _in_one_dtype(dtype, loc, scale)
        _require_not_negative(scale, "scale")
        return loc + scale * self.standard_normal(_shape(size, loc, scale), dtype)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, dtype: DTypeLike | None = None
    ) -> Any:
        """Uniform between `low` and `high`; by default in their dtype."""
        dtype, low, high = _in_one_dtype(dtype, low, high)
        _require_not_negative(width := high - low, "high - low")
        return low + width * self.random(_shape(size, width), dtype)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Any:
        """From `low` up to `high`, or from 0 up to `low`. `endpoint` includes the upper end."""
        low, high = (0, low) if high is None else (low, high)
        low, high = (x if isinstance(x, int) else as_value(value_of(x)) for x in (low, high))
        if not assertion(np.all(low <= high if endpoint else low < high)):
            raise ValueError("There are no integers from low up to high. Make high the larger.")
        first, last = _as_integers(low, dtype), _as_integers(high if endpoint else high - 1, dtype)
        reach = np.subtract(last.astype(np.uint64), first.astype(np.uint64))
        return np.add(first, _scaled(self._bits(_shape(size, reach)), reach).astype(dtype))

    def _bits(self, shape: tuple[int, ...]) -> Value:
        """The next outputs of SplitMix64, which gives each 64-bit number once in its period."""
        bits = _spread_out(self._advance(math.prod(shape)) * _GOLDEN, shape)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> shift
            bits *= factor
        bits ^= bits >> 31
        return bits.reshape(shape)

    def config(self) -> dict[str, Any]:
        return {"counter": self.counter}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        return _with_saved_counter(cls(), saved)


@rebuildable
class Dropout(RandomStream):
    """In training, zero each element with probability `p`, and scale up the rest to make up.

    Without a `seed` of its own it takes one from the first `fit` that has one.
    """

    counter_dtype = "uint32"  # plenty for a mask, and twice as many fit in a register

    def __init__(self, p: float = 0.5, *, seed: Seed = None) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"The dropout probability must be at least 0 and below 1, not {p}.")
        self.p = float(p)
        super().__init__(seed)

    def forward(self, x: Any) -> Any:
        if not self.training or self.p == 0:
            return x
        x = as_float(x)
        bits = _scrambled(_spread_out(_scrambled(self._advance(1)), x.shape)).reshape(x.shape)
        keep = bits >= np.uint32(self.p * 2**32)
        return x * (keep.astype(x.dtype) * (1 / (1 - self.p)))

    def describe(self) -> str:
        return f"Dropout({self.p:g})"

    def config(self) -> dict[str, Any]:
        return {"p": self.p, "counter": self.counter}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        return _with_saved_counter(cls(saved.number("p")), saved)


def _with_saved_counter(stream: _Stream, saved: SavedConfig) -> _Stream:
    """Take the file's own, which another layer may share. `=` would only copy its value."""
    vars(stream)["counter"] = saved.tensor("counter", [1], stream.counter_dtype, StreamPosition)
    return stream


def _spread_out(start: Value, shape: tuple[int, ...]) -> Value:
    """A matrix of `start + k * golden` for each position k in `shape`, wrapping around.

    It is a sum of a column and a row, so that a compiled program holds no constant as large.
    """
    dtype, size = start.dtype, math.prod(shape)
    golden = _GOLDEN >> (64 - 8 * dtype.itemsize)
    width = shape[-1] if size and shape else 1
    rows = np.arange(0, size, width, dtype=dtype)[:, None] * golden
    return start + rows + np.arange(width, dtype=dtype) * golden


def _scrambled(bits: Value) -> Value:
    """The finishing step of MurmurHash3: each bit of the input flips about half of the output."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _scaled(bits: Value, reach: Value) -> Value:
    """`bits * (reach + 1) // 2**64`, by long multiplication with two 32-bit digits on each side."""
    top, bottom = bits >> 32, bits & _LOW_HALF
    large, small = reach >> 32, (reach & _LOW_HALF) + 1
    first_row = top * small + (bottom * small >> 32)
    return top * large + (first_row >> 32) + (bottom * large + (first_row & _LOW_HALF) >> 32)


def _shape(size: Any, *parameters: Any) -> tuple[int, ...]:
    shapes = [x.shape for x in parameters if not isinstance(x, int | float)]
    if size is None:
        return np.broadcast_shapes(*shapes)
    shape = tuple(map(operator.index, size if np.iterable(size) else [size]))
    if min(shape, default=0) < 0 or (shapes and np.broadcast_shapes(shape, *shapes) != shape):
        raise ValueError(f"size must be a shape that the other arguments fit into, not {size}.")
    return shape


def _float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"Random floats are float32 or float64, not {np.dtype(dtype)}.")
    return np.dtype(dtype)


def _in_one_dtype(dtype: DTypeLike | None, *parameters: Any) -> tuple[Any, ...]:
    """The dtype, and the parameters in it. Python's numbers stay as they are: they suit any."""
    if dtype is None:
        dtypes = [as_float(x).dtype for x in parameters if type(x) not in (int, float)]
        dtype = np.result_type(np.float32, *dtypes) if dtypes else np.float64
    dtype = _float_dtype(dtype)
    return dtype, *(x if type(x) in (int, float) else as_float(x, dtype) for x in parameters)


def _require_not_negative(spread: Any, name: str) -> None:
    """A Tensor may be a weight, which training is free to take through zero."""
    if not isinstance(spread, Tensor) and not assertion(np.logical_not(np.any(spread < 0))):
        raise ValueError(f"{name} must not be negative.")


def _as_integers(bound: Value, dtype: DTypeLike) -> Value:
    limits = np.iinfo(np.dtype(dtype).name)
    if not isinstance(bound, int) and bound.dtype.kind not in "iu":
        raise TypeError(f"low and high must be integers, not {bound.dtype}.")
    always_fits = not isinstance(bound, int) and np.can_cast(bound.dtype, limits.dtype)
    if not always_fits and not assertion(np.all((limits.min <= bound) & (bound <= limits.max))):
        raise ValueError(f"low or high is out of bounds for {limits.dtype}.")
    return np.array(bound, dtype) if isinstance(bound, int) else bound.astype(dtype)

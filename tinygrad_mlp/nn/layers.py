"""The built-in layers, and the MLP that stacks them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Value, as_float, as_value
from tinygrad_mlp.nn.config import SavedConfig, rebuildable
from tinygrad_mlp.nn.data import as_exact_floats
from tinygrad_mlp.nn.init import INITIALIZERS, Initializer, Seed, generator, glorot, he, normal
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.random import Dropout
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.ops.activations import ACTIVATIONS, gelu, leaky_relu, relu, silu
from tinygrad_mlp.ops.essentials import add, matmul
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.softmax import softmax

Activation: TypeAlias = str | Callable[[Any], Any] | None


@rebuildable
class Dense(Module):
    """`activation(x @ weight + bias)`, with `weight` shaped (inputs, outputs).

    `activation` is a name, any function, or None. `init` is "glorot", "he", "normal" or a
    function `(rng, shape)`; by default it is He for the ReLU family and Glorot otherwise.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: Activation = None,
        *,
        bias: bool = True,
        init: str | Initializer | None = None,
        seed: Seed = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        shape = (checked_size(inputs), checked_size(outputs))
        self.activation = _activation(activation)
        if init is None:
            init = he if self.activation in (relu, leaky_relu, gelu, silu) else glorot
        values = _named(init, INITIALIZERS, "init")(generator(seed), shape)
        if np.shape(values) != shape:
            raise ValueError(f"init must return weights of shape {shape}, not {np.shape(values)}.")
        self.weight = new_weight(values, dtype)
        self.bias = new_weight(np.zeros(outputs), dtype) if bias else None

    def forward(self, x: Any) -> Any:
        x = input_for(self.weight, x, self)
        z = matmul(x, self.weight)
        if self.bias is not None:
            z = add(z, self.bias)
        return z if self.activation is None else self.activation(z)

    def ends_in_softmax(self) -> bool:
        return self.activation is softmax

    def describe(self) -> str:
        details = [" -> ".join(map(str, self.weight.shape))]
        if self.activation is not None:
            details.append(function_name(self.activation))
        return f"Dense({', '.join(details)}{', no bias' if self.bias is None else ''})"

    def config(self) -> dict[str, Any]:
        weights = {"sizes": self.weight.shape, "weight": self.weight, "bias": self.bias}
        return {**weights, "activation": self.activation}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        layer = cls(1, 1, saved.function("activation") if saved.has("activation") else None)
        layer.weight = saved.tensor("weight", saved.sizes(2))
        layer.bias = saved.tensor("bias", layer.weight.shape[1:]) if saved.has("bias") else None
        return layer


@rebuildable
class LayerNorm(Module):
    """Shift and scale each row to mean 0 and variance 1, then apply a learned scale and shift."""

    def __init__(self, features: int, eps: float = 1e-5, *, dtype: DTypeLike = np.float64) -> None:
        self.eps = checked_eps(eps)
        self.weight = new_weight(np.ones(checked_size(features)), dtype)
        self.bias = new_weight(np.zeros(features), dtype)

    def forward(self, x: Any) -> Any:
        x = input_for(self.weight, x, self)
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = np.square(centred).mean(axis=-1, keepdims=True)
        return centred * (1 / np.sqrt(variance + self.eps)) * self.weight + self.bias

    def describe(self) -> str:
        return f"LayerNorm({self.weight.size})"

    def config(self) -> dict[str, Any]:
        weights = {"sizes": self.weight.shape, "weight": self.weight, "bias": self.bias}
        return {**weights, "eps": self.eps}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        layer = cls(1, saved.number("eps"))
        layer.weight, layer.bias = (saved.tensor(key, saved.sizes(1)) for key in ("weight", "bias"))
        return layer


@rebuildable
class Embedding(Module):
    """A learned row of `width` numbers for each id from 0 to `count - 1`.

    >>> tg.Embedding(10, 4)([[3, 9], [0, 3], [1, 1]]).shape
    (3, 2, 4)
    """

    def __init__(
        self, count: int, width: int, seed: Seed = None, *, dtype: DTypeLike = np.float64
    ) -> None:
        shape = (checked_size(count), checked_size(width))
        self.weight = new_weight(normal(generator(seed), shape), dtype)

    def forward(self, x: Any) -> Any:
        ids, count = as_value(value_of(x)), len(self.weight)
        ids = ids.astype(np.int64) if ids.dtype.kind in "biu" else as_float(ids)
        # A trace goes on past a failed check, so what it looks up must be a row all the same.
        rows = np.where((ids >= 0) & (ids < count), ids, 0).astype(np.int64)
        if not assertion(np.all(rows == ids)):
            raise ValueError(
                f"{self.describe()} takes whole numbers from 0 to {count - 1} as ids, but it was "
                f"given {ids[rows != ids][0]}. Number the categories from 0, give missing ones an "
                "id of their own, and make the layer's count larger than every id."
            )
        return self.weight[rows]

    def describe(self) -> str:
        return "Embedding({} -> {})".format(*self.weight.shape)

    def config(self) -> dict[str, Any]:
        return {"sizes": self.weight.shape, "weight": self.weight}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        layer = cls(1, 1)
        layer.weight = saved.tensor("weight", saved.sizes(2))
        return layer


@rebuildable
class Sequential(Module):
    """Layers applied in turn. A layer is a Module, any function, or an activation's name.

    >>> model = tg.Sequential(tg.Dense(4, 8), tg.LayerNorm(8), "relu", tg.Dense(8, 3))
    >>> model(np.ones((5, 4))).shape
    (5, 3)
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and isinstance(layers[0], list | tuple):
            layers = tuple(layers[0])
        self.layers: list[Any] = [_named(layer, ACTIVATIONS, "layer") for layer in layers]
        if layers and isinstance(layers[0], Module):
            self._take_columns_from(layers[0])

    def _take_columns_from(self, model: Module) -> None:
        """Both take the same input, so both must match its columns by the same names."""
        if columns := model.data_schema.x_columns:
            self.data_schema = Schema(columns)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, position: int | slice) -> Any:
        """A layer, or for a slice, a Sequential that shares those layers."""
        if not isinstance(position, slice):
            return self.layers[position]
        part = Sequential(self.layers[position])
        if position.indices(len(self))[0] == 0:
            part._take_columns_from(self)
        return part

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def config(self) -> dict[str, Any]:
        return {"layers": self.layers}

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        stack = cls.__new__(cls)  # an MLP's own constructor would make the layers
        Sequential.__init__(stack, saved.functions("layers"))
        return stack

    def ends_in_softmax(self) -> bool:
        last = self.layers[-1] if self.layers else None
        return last.ends_in_softmax() if isinstance(last, Module) else last is softmax

    def summary_parts(self) -> dict[str, Module | str]:
        layers = {f"layers.{k}": function_name(layer) for k, layer in enumerate(self.layers)}
        return {**layers, **super().summary_parts()}


@rebuildable
class MLP(Sequential):
    """Dense layers of the given sizes, from the inputs to the outputs. It returns logits.

    `activation` serves every hidden layer, or is a list with one for each; a list that is one
    longer gives the output layer one too. `dropout` follows each hidden layer.

    >>> tg.MLP([4, 16, 3], activation="relu", seed=0)
    MLP
      layers.0: Dense(4 -> 16, relu)
      layers.1: Dense(16 -> 3)
    131 parameters
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation | Sequence[Activation] = "tanh",
        seed: Seed = None,
        dtype: DTypeLike = np.float64,
        *,
        init: str | Initializer | None = None,
        dropout: float = 0.0,
    ) -> None:
        if not np.iterable(sizes) or len(sizes) < 2:
            raise ValueError(f"An MLP needs sizes from inputs to outputs, as [4, 8, 3]: {sizes}.")
        hidden = len(sizes) - 2
        given = activation if isinstance(activation, list | tuple) else [activation] * hidden
        if len(given) not in (hidden, hidden + 1):
            raise ValueError(f"{hidden} hidden layers need {hidden} activations, not {len(given)}.")
        activations: list[Any] = [*given, None]
        rng = generator(seed)
        dense = [
            Dense(inputs, outputs, activations[k], init=init, seed=rng, dtype=dtype)
            for k, (inputs, outputs) in enumerate(pairwise(sizes))
        ]
        layers: list[Module] = []
        for layer in dense[:-1]:
            layers.append(layer)
            if dropout:
                layers.append(Dropout(dropout, seed=None if seed is None else rng))
        super().__init__(*layers, dense[-1])


def checked_size(size: Any) -> int:
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"A layer's size must be a whole number, at least 1, not {size!r}.")
    return int(size)


def checked_eps(eps: float) -> float:
    if not eps > 0:
        raise ValueError(f"eps must be positive, not {eps}.")
    return float(eps)


def new_weight(values: Any, dtype: DTypeLike) -> Tensor:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"Weights are float32 or float64, not {np.dtype(dtype)}.")
    return Tensor(values, requires_grad=True, dtype=dtype)


def _activation(choice: Activation) -> Callable[[Any], Any] | None:
    if choice is None or choice in ("identity", "linear"):
        return None
    return _named(choice, ACTIVATIONS, "activation")


def _named(choice: Any, known: Mapping[str, Callable[..., Any]], role: str) -> Callable[..., Any]:
    function = known.get(choice) if isinstance(choice, str) else choice
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"Unknown {role} {choice!r}. Pass a function or one of {list(known)}.")
    return function


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", getattr(function, "name", type(function).__name__)))


def input_for(weight: Tensor, x: Any, layer: Module) -> Value:
    """`x` checked against the layer's width. Data takes the weights' dtype; a Tensor is kept."""
    held = weight.value
    given = x.value if isinstance(x, Tensor) else None
    if given is None or given.dtype.kind != "f":
        x = given = as_exact_floats(x, held.dtype, "x")
    if not given.shape or given.shape[-1] != len(held):
        raise ValueError(
            f"{layer.describe()} takes rows of {len(held)} features, but its input has shape "
            f"{x.shape}. Put one sample in each row (a single feature is x.reshape(-1, 1)), and "
            "make the layer as wide as its input."
        )
    return x

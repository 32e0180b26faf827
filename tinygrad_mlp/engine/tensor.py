"""The Tensor: an array that remembers where it came from."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from operator import index
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.backward import walk
from tinygrad_mlp.engine.dispatch import Array, NotRecordableError, NumpyLike, Value, unmasked
from tinygrad_mlp.engine.graph import Node
from tinygrad_mlp.engine.mode import in_rule, recording

serials = itertools.count()
_USER = object()


def _in_place(ufunc: np.ufunc) -> Callable[[Tensor, Value], Tensor]:
    """`t += x` makes a new Tensor, as `t = t + x` does, unless `t` is a weight being updated."""

    def operator(self: Tensor, other: Value) -> Tensor:
        result: Tensor = ufunc(self, other)
        if self._node is not None or not self._requires_grad or isinstance(self, Argument):
            return result
        if recording.get():
            raise NotRecordableError(
                "A leaf Tensor that needs a gradient cannot change in place while ops are "
                "recorded. Write `t = t + x` for a new Tensor, or `t.data += x` to update a weight."
            )
        self.data = result
        return self

    return operator


class Tensor(NumpyLike):
    """An array whose operations are recorded, so that `backward` can find gradients.

    `data` is copied. Integers that need a gradient become floats.

    >>> x = tg.Tensor([1, 2, 3], requires_grad=True)
    >>> np.sum(x * x).backward()
    >>> x.grad
    array([2., 4., 6.])
    """

    __slots__ = (
        "__weakref__", "_declared", "_grad", "_node", "_requires_grad", "_serial", "_value",
        "_writer", "name",
    )  # fmt: skip

    _value: Value
    _node: Node | None  # the op that made this Tensor; None for a leaf
    # Who may write into `_value`. Usually nobody, so graphs share the array without a copy.
    _writer: object
    _grad: Value
    _requires_grad: bool
    _declared: bool  # set only on a Tensor that the user made, which a Module may take for a weight
    _serial: int  # a Tensor made later has a higher one
    name: str | None

    def __new__(
        cls,
        data: Any,
        requires_grad: bool = False,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Tensor:
        if isinstance(data, Tensor):
            data._refuse_to_drop_gradient("Tensor(tensor)", "Use tensor.copy() or .astype()")
        value = _copy(data, dtype)
        if value.dtype.kind not in "biuf":
            raise TypeError(f"A Tensor holds real numbers, not {value.dtype}. Convert the data.")
        if requires_grad and dtype is None and value.dtype.kind != "f":
            value = value.astype(np.float64)
        tensor = wrap(value, cls=cls)
        tensor.requires_grad = requires_grad
        tensor.name = name
        return tensor

    def backward(self, grad: Any = None) -> None:
        """Add this Tensor's gradient to the `.grad` of each leaf that it depends on.

        If it is not a single number, `grad` says how much each of its elements counts.
        """
        if not self._requires_grad:
            raise ValueError(
                "This Tensor depends on nothing that needs a gradient. Create its inputs with "
                "requires_grad=True, and compute it outside no_grad()."
            )
        if grad is None and self._value.size != 1:
            raise ValueError(
                f"backward() needs a single number, but this Tensor has shape {self.shape}. "
                "Call .sum() or .mean() first, or pass backward a gradient of that shape."
            )
        if grad is None:
            seed = np.array(1, self._value.dtype, ndmin=self._value.ndim)  # quicker than np.ones
        else:
            seed = self._like_self(grad, "grad")
        # The walk ends before any .grad changes, so an error in a rule leaves them all alone.
        for leaf, total in [pair for pair in walk({self: seed}) if pair[0]._node is None]:
            total = total if leaf._grad is None else leaf._grad + total
            leaf._grad = total.copy() if total.ndim else _copy(total)

    @property
    def data(self) -> Array:
        """The array, yours to read or change. Graphs already recorded keep the old values."""
        if self._writer is not _USER:
            self._value, self._writer = _copy(self._value), _USER
        return self._value  # type: ignore[no-any-return]

    @data.setter
    def data(self, data: Any) -> None:
        if data is not self._value:  # as it is after `t.data -= step`
            self._replace(self._like_self(data, "data"))

    @property
    def grad(self) -> Array | None:
        """The sum of the gradients that `backward` has brought to this leaf, or None."""
        return self._grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not self._grad:
            self._grad = None if grad is None else self._like_self(grad, "grad")

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this Tensor are recorded. Set it to False to freeze a weight."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"Only floats have gradients, not {self.dtype}. Use a float dtype.")
        if not wanted and self._node is not None:
            raise ValueError("Only a leaf can be frozen. Use tensor.detach() to cut the graph.")
        self._requires_grad, self._declared = bool(wanted), self._node is None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype  # type: ignore[no-any-return]

    def item(self) -> Any:
        """The only element, as a Python number without a gradient."""
        return self._released().item()

    def numpy(self) -> Array:
        """A copy of the values, as an ndarray without a gradient."""
        return np.array(self._released())

    def tolist(self) -> Any:
        """The values as nested lists, without a gradient."""
        return self.numpy().tolist()

    def detach(self) -> Tensor:
        """The same values in a Tensor through which no gradient flows."""
        return wrap(self._value if self._writer is None else self._value.copy())

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        self._refuse_to_drop_gradient(
            "Turning a Tensor into an ndarray",
            "Write `array @ t` for `array.dot(t)`, np.stack([t, u]) for a list of Tensors, "
            "np.where or np.concatenate for `array[...] = t`, and leave out np.asarray",
        )
        return np.array(self._value, dtype)

    def __float__(self) -> float:
        self._refuse_to_drop_gradient(
            "Turning a Tensor into a float", "Use NumPy's functions rather than those of `math`"
        )
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return index(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        value = self._value
        if not isinstance(value, NumpyLike):
            value = np.array2string(np.asarray(value), separator=", ", prefix="Tensor(")
        parts = [str(value)]
        if self.dtype != np.float64:
            parts.append(f"dtype={self.dtype}")
        if self._requires_grad:
            parts.append(f"op={self._node.op.name}" if self._node else "requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"Tensor({', '.join(parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is a leaf: it takes the values, and leaves the graph behind."""
        requires_grad = self._requires_grad and self._node is None
        arguments = (self.numpy(), requires_grad, None, self.name)
        return type(self), arguments, (None, {"grad": self._grad})

    def __deepcopy__(self, memo: object = None) -> Tensor:
        """A leaf's copy is a new leaf. Any other copy stays in the graph, as `t.copy()` does."""
        if self._node is not None or isinstance(self, Argument):
            return self.copy()  # type: ignore[no-any-return]
        leaf = Tensor.__new__(type(self), self._value, self._requires_grad, name=self.name)
        leaf.grad = self._grad
        return leaf

    __copy__ = __deepcopy__

    def _released(self) -> Value:
        if self._requires_grad and in_rule.get():
            raise NotRecordableError(
                "A rule that calls .item(), .numpy() or .tolist() cannot be differentiated again. "
                "Write it with NumPy's functions on the arrays that it is given."
            )
        return self._value

    def _replace(self, value: Value, writer: object = None) -> None:
        """Hold `value` from now on. The old array is left as it is, for graphs that share it."""
        self._value, self._writer = value, writer

    def _like_self(self, data: Any, role: str) -> Value:
        if isinstance(data, Tensor) and (data._node or isinstance(data, Argument)):
            data._refuse_to_drop_gradient(
                f"Using a Tensor as the {role}", "Compute with it instead"
            )
        value = _copy(data, self.dtype)
        if value.shape != self.shape:
            raise ValueError(
                f"The {role} of a Tensor of shape {self.shape} must have that shape too, "
                f"not {value.shape}."
            )
        return value

    def _refuse_to_drop_gradient(self, action: str, remedy: str) -> None:
        if self._requires_grad and recording.get():
            raise NotRecordableError(
                f"{action} would lose its gradient. {remedy}. "
                "If only the value is wanted, call .item(), .numpy() or .detach()."
            )


class Argument(Tensor):
    """The leaf that a transform passes to a function. It is a variable there, not a weight."""

    __slots__ = ()


def wrap(value: Value, node: Node | None = None, cls: type[Tensor] = Tensor) -> Tensor:
    """A Tensor around `value` itself, which nobody may write to afterwards."""
    tensor = object.__new__(cls)
    tensor._value = value
    tensor._node = node
    tensor._requires_grad = node is not None
    tensor._serial = next(serials)
    tensor._writer = tensor._grad = tensor.name = None
    return tensor


def _copy(data: Any, dtype: DTypeLike | None = None) -> Value:
    if not isinstance(data, NumpyLike):
        return np.array(unmasked(data), dtype, order="C")
    if isinstance(data, Tensor):
        return _copy(data._value, dtype)
    return data if dtype is None else data.astype(dtype)

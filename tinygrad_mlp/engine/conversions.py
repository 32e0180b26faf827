"""The ways into and out of a Tensor. None of them loses a gradient without saying so."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import index
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.dispatch import (
    Array,
    NotRecordableError,
    NumpyLike,
    Value,
    as_value,
    opts_out,
    unmasked,
)
from tinygrad_mlp.engine.mode import in_rule, in_vmap, recording, transform
from tinygrad_mlp.engine.ownership import Holder, is_scalar
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.spellings import METHODS, missing_method, scipy_remedy

_READY = (float, int, np.generic, NumpyLike, str, type(None))
_TO_FILL = "For `array[i] = t`, make the array with np.zeros_like(t, shape=...) or tg.Tensor(array)"


def as_operand(arg: Any) -> Value:
    """What an op computes with. Python numbers stay as they are, so float32 stays float32."""
    return arg if type(arg) is np.ndarray or isinstance(arg, _READY) else as_value(arg)


def value_of(thing: Any) -> Any:
    """The array inside a Tensor; anything else as it is."""
    return thing.value if isinstance(thing, Holder) else thing


def real(out: Value) -> Value:
    if out.dtype.kind not in "fbiu":
        raise NotRecordableError(f"This op gave {out.dtype}; only real numbers will do.")
    return out


def real_array(data: Any, dtype: DTypeLike | None, requires_grad: bool) -> Value:
    """A copy of `data`, for a new Tensor."""
    if isinstance(data, Conversions):
        data.refuse_to_drop_gradient("Tensor(tensor)", "Use tensor.copy() or .astype()")
    value = _converted(data, dtype)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"A Tensor holds real numbers, not {value.dtype}. Convert the data.")
    if requires_grad and value.dtype.kind != "f":
        if dtype is not None:
            raise _not_floats(value.dtype)
        return value.astype(np.float64)
    return value


def refuse_effect_in_vmap(effect: str, remedy: str) -> None:
    if in_vmap.get():
        raise NotRecordableError(
            f"{effect} cannot be mapped, since vmap runs the function only once. {remedy}."
        )


def fits_in(result: Value, x: Value) -> bool:
    """Whether NumPy would let `x += ...` have this result."""
    return result.shape == x.shape and np.can_cast(result.dtype, x.dtype, "same_kind")


def _in_place(ufunc: np.ufunc) -> Callable[[Conversions, Value], Any]:
    """`t += x` makes a new Tensor, as `t = t + x` does, unless `t` is a weight being updated.

    A function that is being transformed was written for arrays, so there it assigns to `t`.
    """

    def operator(self: Conversions, other: Value) -> Any:
        if opts_out(other):
            return NotImplemented
        result = ufunc(self, other)
        if self.is_declared and self.requires_grad:
            if recording.get():
                raise NotRecordableError(
                    "A leaf Tensor that needs a gradient cannot change in place while ops are "
                    "recorded. Write `t = t + x` for a new Tensor, or `t.data += x` to update a "
                    "weight."
                )
            self.data = result
            return self
        call = transform.get()
        is_local = call and self.origin.serial > call.began
        if is_local and not is_scalar(self) and fits_in(result, self):
            self[...] = result
            return self
        return result

    return operator


class Conversions(Holder):
    """All that a Tensor offers besides its place in the graph, and its ops."""

    __slots__ = ("origin",)
    origin: Any
    contents = ("value", "writer", "origin")  # all that an assignment replaces

    @property
    def data(self) -> Array:
        """The array, yours to read or change. Graphs already recorded keep the old values."""
        self._note_release()
        return self._hand_to_user()  # type: ignore[no-any-return]

    @data.setter
    def data(self, data: Any) -> None:
        if data is not self.value:  # as it is after `t.data -= step`
            self.hold(self.conforming(data, "data"))

    @property
    def grad(self) -> Array | None:
        """The sum of the gradients that `backward` has brought to this leaf, or None."""
        return getattr(self.origin, "grad", None)

    @grad.setter
    def grad(self, grad: Any) -> None:
        if not self.is_leaf:
            if grad is not None:
                raise ValueError("Only a leaf has a .grad. Pass this gradient to backward().")
        elif grad is None or grad is not self.origin.grad:
            self.origin.grad = None if grad is None else self.conforming(grad, "grad")

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this Tensor are recorded. Set it to False to freeze a weight."""
        return self.origin.requires_grad  # type: ignore[no-any-return]

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise _not_floats(self.dtype)
        if self.is_leaf:
            self.origin.requires_grad, self.origin.declared = bool(wanted), True
        elif not wanted:
            raise ValueError("Only a leaf can be frozen. Use tensor.detach() to cut the graph.")

    @property
    def name(self) -> str | None:
        """What `explain` calls this Tensor."""
        return self.origin.name  # type: ignore[no-any-return]

    @name.setter
    def name(self, name: str | None) -> None:
        self.origin.name = name

    @property
    def is_leaf(self) -> bool:
        return not hasattr(self.origin, "op")

    @property
    def is_declared(self) -> bool:
        """Whether the user made this Tensor, as a weight or a constant. An op's result is not."""
        return getattr(self.origin, "declared", False)

    def item(self) -> Any:
        """The only element, as a Python number without a gradient."""
        self._note_release()
        return self.value.item()

    def numpy(self) -> Array:
        """A copy of the values, as an ndarray without a gradient."""
        self._note_release()
        return np.array(self.value)

    def tolist(self) -> Any:
        """The values as nested lists, without a gradient."""
        return self.numpy().tolist()

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __irshift__ = _in_place(np.bitwise_xor), _in_place(np.right_shift)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self.requires_grad:
            self.refuse_to_drop_gradient(
                "Turning a Tensor into an ndarray",
                scipy_remedy()
                or "Write np.stack([t, u]) for np.array([t, u]) or any other list of Tensors, "
                "`array @ t` for `array.dot(t)`, t * np.ones(shape) for np.full(shape, t), "
                f"and leave out np.asarray. {_TO_FILL}",
            )
        return np.array(self.value, dtype)

    def __float__(self) -> float:
        self.refuse_to_drop_gradient(
            "Turning a Tensor into a float",
            f"Use NumPy's functions rather than those of `math`. {_TO_FILL}",
        )
        return float(self.value.item())

    # Rounding and truth have a gradient of zero, so these lose nothing.
    def __int__(self) -> int:
        return int(self.value.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.value.item(), ndigits)

    def __floor__(self) -> int:
        return math.floor(self.value.item())  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self.value.item())  # type: ignore[no-any-return]

    __trunc__ = __int__

    def __index__(self) -> int:
        return index(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        value = self.value
        if not isinstance(value, NumpyLike):
            value = np.array2string(np.asarray(value), separator=", ", prefix="Tensor(")
        parts = [str(value)]
        if self.dtype != np.float64:
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"op={self.origin.op.name}")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in METHODS]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is a leaf: it takes the values, and leaves the graph behind."""
        state = {"requires_grad": self.requires_grad and self.is_leaf, "name": self.name}
        return type(self), (self.numpy(),), (None, state | {"grad": self.grad})

    def __copy__(self) -> Any:
        """Gradients flow back through a copy, as they do through `t.copy()`."""
        return self.copy() if self.requires_grad else self.__deepcopy__()

    def __deepcopy__(self, memo: object = None) -> Self:
        """A weight's deep copy is a new weight. A result's stays in the graph."""
        if not self.is_declared:
            return self.copy()  # type: ignore[no-any-return]
        twin = type(self)(self.value)  # type: ignore[call-arg]
        twin.requires_grad, twin.name, twin.grad = self.requires_grad, self.name, self.grad
        return twin

    # The rest serves the library's other packages.

    def conforming(self, data: Any, role: str) -> Value:
        """A copy of `data` in this Tensor's dtype. It must have this Tensor's shape."""
        refuse_effect_in_vmap(
            f"Setting the {role} of a Tensor", "Return the values; for BatchNorm, call model.eval()"
        )
        if isinstance(data, Conversions) and not data.is_declared:
            data.refuse_to_drop_gradient(f"Using a Tensor as the {role}", "Compute with it instead")
        value = _converted(data, self.dtype)
        if value.shape != self.shape:
            raise ValueError(
                f"The {role} of a Tensor of shape {self.shape} must have that shape too, "
                f"not {value.shape}."
            )
        return value

    def refuse_to_drop_gradient(self, action: str, remedy: str) -> None:
        if self.requires_grad and recording.get():
            raise NotRecordableError(
                f"{action} would lose its gradient. {remedy}. "
                "If only the value is wanted, call .item(), .numpy() or .detach()."
            )

    def as_plain_values(self) -> Value:
        """The values, to be assigned to an array's stand-in."""
        self.refuse_to_drop_gradient("Assigning a Tensor to part of an array", _TO_FILL)
        return self.value

    def become(self, new: Conversions) -> None:
        """Take the values of `new`, and its place in the graph. A weight stays a weight."""
        self.hold(new.value)
        if not self.is_declared or (new.requires_grad and not self.requires_grad):
            self.origin = new.origin

    def _starting_gradient(self, grad: Any) -> Value:
        refuse_effect_in_vmap("backward()", "Map tg.grad, or call backward() on vmap's result")
        if not self.origin.requires_grad:
            raise ValueError(
                "This Tensor depends on nothing that needs a gradient. Create its inputs with "
                "requires_grad=True, and compute it outside no_grad()."
            )
        if grad is not None:
            return self.conforming(grad, "grad")
        if self.value.size != 1:
            raise ValueError(
                f"backward() needs a single number, but this Tensor has shape {self.shape}. "
                "Call .sum() or .mean() first, or pass backward a gradient of that shape."
            )
        return np.array(1, self.value.dtype, ndmin=self.value.ndim)

    def _note_release(self) -> None:
        """Plain values are leaving the graph, which a transform may have to know."""
        if self.origin.requires_grad:
            if in_rule.get():
                raise NotRecordableError(
                    "A rule that calls .item(), .numpy() or .tolist() cannot be differentiated "
                    "again. Write it with NumPy's functions on the arrays that it is given."
                )
            if call := transform.get():
                call.released.append((self.origin, Site.here()))


for _name in METHODS:
    setattr(Conversions, _name, missing_method(_name))


def _converted(data: Any, dtype: DTypeLike | None) -> Value:
    data = value_of(data)
    if not isinstance(data, NumpyLike):
        return np.array(unmasked(data), dtype, order="C")
    return data.unshared() if dtype is None else data.astype(dtype)


def _not_floats(dtype: np.dtype[Any]) -> TypeError:
    return TypeError(f"Only floats have gradients, not {dtype}. Use a float dtype.")

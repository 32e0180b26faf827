"""The Buffer: state that a Module saves and never trains."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.conversions import refuse_effect_in_vmap, value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Value, as_value
from tinygrad_mlp.engine.ownership import Writer


def _in_place(ufunc: np.ufunc) -> Callable[[Any, Value], Any]:
    def operator(self: Any, other: Value) -> Any:
        self.data = ufunc(self.value, value_of(other))
        return self

    return operator


class Buffer(Tensor):
    """A Tensor that a Module saves and never trains, such as a running mean.

    `=` on the Module's attribute, `+=` and `.data =` all put new values in this same Buffer, in
    its shape and dtype, and without their graph.

    >>> model = tg.Dense(2, 2)
    >>> model.mean = mean = tg.Buffer(np.zeros(2))
    >>> model.mean = 0.5 * model.mean + 0.5 * model.bias + 1
    >>> model.mean is mean, mean
    (True, Buffer([1., 1.]))
    """

    __slots__ = ()
    is_in_state_dict = True

    def __init__(self, data: Any, *, dtype: DTypeLike | None = None, name: str | None = None):
        super().__init__(value_of(data), dtype=dtype, name=name)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise ValueError("A Buffer is never trained. Use tg.Tensor(..., requires_grad=True).")

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)

    def hold(self, value: Value, writer: Writer | None = None) -> None:
        refuse_effect_in_vmap(
            "Changing a Buffer, as Dropout, Random and BatchNorm do in training,",
            "Call model.eval() first, or draw the noise outside and map over it too",
        )
        super().hold(value, writer)

    def become(self, new: Value) -> None:
        self.data = new

    def conforming(self, data: Any, role: str) -> Value:
        value = as_value(value_of(data))
        if value.dtype.kind == "f" and self.dtype.kind != "f":
            raise TypeError(
                f"This Buffer holds {self.dtype}, and would round the {value.dtype} values that it "
                "is given. Create it from floats, as in tg.Buffer(0.0), or convert the values."
            )
        return super().conforming(value, role)


class StreamPosition(Buffer):
    """A place in a random stream. A file keeps it, but it does not move with the weights."""

    __slots__ = ()
    is_in_state_dict = False

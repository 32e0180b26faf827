"""How operators, methods and NumPy's own functions find their ops.

Given an object that it does not know, `np.tanh(x)` asks the object what to do, by calling its
`__array_ufunc__`; `np.sum(x)` calls `__array_function__`. We answer from one table.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from numbers import Real
from operator import eq, getitem, ne, setitem
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.engine.spellings import refuse_torch_keywords

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Any  # anything that ops accept: an ndarray, a number or a NumpyLike
Settings: TypeAlias = dict[str, Any]  # the keyword arguments of an op, such as axis=
Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}  # by name, so that we need not import SciPy


class NotRecordableError(TypeError):
    """The code did something to a Tensor that would have lost its gradient."""


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as what these NumPy functions mean for Tensors."""

    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, implementation))
        return implementation

    return register


def implementation_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """What a function of NumPy's, or a ufunc of SciPy's, means for Tensors."""
    if function in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[function]
    is_scipys = getattr(sys.modules.get("scipy.special"), function.__name__, None) is function
    return SCIPY_UFUNCS.get(function.__name__) if is_scipys else None


def is_elementwise_ufunc(function: object) -> bool:
    return isinstance(function, np.ufunc) and function.signature is None  # matmul has a signature


def unsupported(what: str) -> NotRecordableError:
    return NotRecordableError(
        f"{what} is not supported on Tensors. Write it with supported functions, or give it a "
        "derivative with tg.define_op; if no gradient is needed, pass tensor.numpy()."
    )


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    implementation = implementation_of(function)
    if implementation is None:
        raise unsupported(_name(function))
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        refuse_torch_keywords(kwargs)
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise unsupported(f"{_name(function)} with these arguments ({mismatch})") from None
        raise


def _name(function: Callable[..., Any]) -> str:
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{_name(ufunc)}.{function.__name__}"
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else function.__name__


def opts_out(operand: object) -> bool:
    """Whether `operand` asks, in NumPy's way, to answer for `array + operand` itself."""
    return getattr(operand, "__array_ufunc__", True) is None


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    def operator(self: Any, other: Any) -> Any:
        return NotImplemented if opts_out(other) else IMPLEMENTATIONS[function](self, other)

    return operator


def _equality(ufunc: np.ufunc, compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """With what is not numbers, such as None or pytest.approx, compare as an array would."""

    def operator(self: Any, other: Any) -> Any:
        if isinstance(other, Real | list | tuple | range) or hasattr(other, "__array__"):
            return IMPLEMENTATIONS[ufunc](self, other)
        return compare(np.asarray(getattr(self, "value", self)), other)

    return operator


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: IMPLEMENTATIONS[function](other, self)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(function, args, kwargs)


class NumpyLike:
    """The ndarray interface, for a class that supplies `shape` and `dtype`."""

    __slots__ = ()
    __pandas_priority__ = 5000  # so that `series * tensor` is ours to answer

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unshared(self) -> Any:
        """The same values, safe from any later `+=` on this."""
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc in IMPLEMENTATIONS:
            defers = len(args) > 1 and opts_out(args[1])
            return NotImplemented if defers else IMPLEMENTATIONS[ufunc](*args)
        if "out" in kwargs:
            raise unsupported(
                f"{_name(ufunc)} with out=, as in `array += tensor` (write `a = a + tensor`),"
            )
        if method == "__call__" and kwargs:
            raise unsupported(f"{_name(ufunc)} with {', '.join(kwargs)}=")
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function, args, kwargs)

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _operator(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _reflected(np.bitwise_xor)
    __rshift__ = _operator(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal, eq), _equality(np.not_equal, ne)
    __hash__ = object.__hash__  # by identity, although == compares elements
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)

    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    max, min, var, std = _method(np.max), _method(np.min), _method(np.var), _method(np.std)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all, cumsum = _method(np.any), _method(np.all), _method(np.cumsum)
    dot, trace, diagonal = _method(np.dot), _method(np.trace), _method(np.diagonal)
    ravel, squeeze = _method(np.ravel), _method(np.squeeze)
    swapaxes, take, repeat = _method(np.swapaxes), _method(np.take), _method(np.repeat)
    astype, copy, clip = _method(np.astype), _method(np.copy), _method(np.clip)
    round, cumprod, argsort = _method(np.round), _method(np.cumprod), _method(np.argsort)
    nonzero, searchsorted = _method(np.nonzero), _method(np.searchsorted)
    argpartition = _method(np.argpartition)
    conj = conjugate = _method(np.real)  # unlike np.conjugate, they give a real array itself
    real = property(_method(np.real))
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))  # noqa: N815

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return _call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self.ravel(*args, **kwargs).copy()

    def transpose(self, *axes: Any) -> Any:
        return _call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __getitem__(self, key: Any) -> Any:
        return IMPLEMENTATIONS[getitem](self, key)

    def __contains__(self, element: Any) -> bool:
        return bool(np.any(self == element))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        IMPLEMENTATIONS[setitem](self, key, value)


HAS_SHAPE = (np.ndarray, np.generic, NumpyLike)


class Detached(np.ndarray[Any, Any]):
    """What `jit` has computed from weights: an array in every way, but no graph takes it."""

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def refuse(self) -> NoReturn:
        raise NotRecordableError(
            "This array comes from a jitted function of weights, which would get no gradient "
            "through it. Put tg.jit around the whole step instead; or if it is meant as a "
            "constant, compute it under tg.no_grad(), or pass np.asarray of it."
        )


def as_value(data: Any) -> Value:
    """`data` as something with a shape and a dtype: lists and DataFrames become arrays."""
    if type(data) is np.ndarray or isinstance(data, (NumpyLike, Detached)):
        return data
    if isinstance(data, np.matrix):
        raise TypeError(
            "To np.matrix, * and ** mean other things than here. Pass np.asarray of it."
        )
    array = np.asarray(unmasked(data))
    if array.dtype.hasobject and array.ndim == 0:
        raise TypeError(
            f"Expected numbers, not {type(data).__name__}. Make a sparse matrix dense, and pass an "
            "op its other settings by keyword."
        )
    return array


def as_float(x: Any, dtype: np.dtype[Any] | None = None) -> Value:
    """`x` as an array or Tensor of floats: of `dtype`, if that is given."""
    x = as_value(x)
    held = x.dtype
    if held.kind == "f" and (dtype is None or held == dtype):
        return x
    if held.kind not in "fbiuO":  # astype would parse text and drop imaginary parts
        raise TypeError(f"Expected real numbers, not {held} values. Convert the data.")
    return x.astype(np.float64 if dtype is None else dtype)


def unmasked(data: Any) -> Any:
    """`data`, unless it has masked elements, whose hidden values a conversion would bring back."""
    if type(data) is not np.ndarray and hasattr(data, "recordmask") and np.ma.is_masked(data):
        raise ValueError("Masked arrays are not supported. Use .filled(value), or drop those rows.")
    return data

"""`x[mask]` while it is traced, when nobody knows how many elements that is.

That does not matter if they only go back where they came from, as in `h[mask] *= 0.1`: then all
the elements are computed, and `np.where` keeps the chosen ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tinygrad_mlp.engine.conversions import fits_in
from tinygrad_mlp.engine.dispatch import NumpyLike, Value, is_elementwise_ufunc
from tinygrad_mlp.ops.logic import assertion


class Selection(NDArrayOperatorsMixin):
    """The elements of `whole` where `mask` is set. It `refuses` all but elementwise ufuncs."""

    def __init__(self, whole: Value, mask: Value, refuse: Callable[[], Any]) -> None:
        self.whole, self.mask, self.refuse = whole, mask, refuse
        vars(self)["__array_ufunc__"] = None  # to a Tensor's operators; NumPy asks the class

    def under(self, mask: Value) -> Value:
        """`whole`, for use beside other elements that `mask` has chosen."""
        if mask.shape != self.mask.shape:
            self.refuse()
        if mask is not self.mask:
            assertion(np.all(mask == self.mask))  # if not, the call runs eagerly
        return self.whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs.keys() - {"out"} or not is_elementwise_ufunc(ufunc):
            self.refuse()
        whole = ufunc(*map(self._operand, args))
        for target in kwargs.get("out", ()):
            if not isinstance(target, Selection) or not fits_in(whole, target.whole):
                self.refuse()
            target.whole = whole.astype(target.whole.dtype)
            return target
        return Selection(whole, self.mask, self.refuse)

    def _operand(self, arg: Any) -> Value:
        if isinstance(arg, Selection) and arg.whole.ndim == self.whole.ndim:
            arg = arg.under(self.mask)
        elif isinstance(arg, Selection) or np.ndim(arg) > self.whole.ndim - self.mask.ndim:
            self.refuse()
        is_constant = not isinstance(arg, NumpyLike)
        # The other elements may turn out NaN, and must not send that back as a gradient.
        return arg if is_constant else np.where(lined_up(self.mask, self.whole.ndim), arg, 1)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse()

    __getattr__ = __getitem__ = __setitem__ = __len__ = __bool__ = __float__ = _refuse
    __array__ = __array_function__ = _refuse


def lined_up(mask: Value, ndim: int) -> Value:
    """A mask for leading axes, made to broadcast against an array of `ndim` axes."""
    return mask if mask.ndim == ndim else mask[(..., *(None,) * (ndim - mask.ndim))]

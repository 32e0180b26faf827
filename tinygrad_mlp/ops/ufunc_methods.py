"""`np.add.reduce`, `np.subtract.outer` and the like, which are other names for what we have."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, as_value, implements
from tinygrad_mlp.ops.softmax import logsumexp


def _along_first_axis(method: Any, function: Any) -> None:
    implements(method)(lambda array, axis=0, **options: function(array, axis, **options))


def _outer(ufunc: np.ufunc) -> None:
    @implements(ufunc.outer)
    def implementation(a: Value, b: Value) -> Value:
        a, b = as_value(a), as_value(b)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


_along_first_axis(np.add.reduce, np.sum)
_along_first_axis(np.multiply.reduce, np.prod)
_along_first_axis(np.maximum.reduce, np.max)
_along_first_axis(np.minimum.reduce, np.min)
_along_first_axis(np.logaddexp.reduce, logsumexp)
_along_first_axis(np.add.accumulate, np.cumsum)
_along_first_axis(np.multiply.accumulate, np.cumprod)
for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum):
    _outer(_ufunc)

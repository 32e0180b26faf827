"""How the walk adds up shares, when there are very many or they are zero almost everywhere.

The gradient of `x[i]` with respect to `x` is such a patch. Making a full array of each would turn a
loop over n rows into n * n work, so they pile up, and are assembled when their Node's turn comes.
"""

from collections.abc import Sequence
from operator import add

from tinygrad_mlp.engine.dispatch import Value

_RUN = 256


class Patch:
    """A rule may return one of these, with a `shape` and a `dtype`, in place of an array."""

    __array_ufunc__ = None  # so that `array + patch` is ours to answer

    @staticmethod
    def assemble(patches: Sequence["Patch"]) -> Value:
        """The sum of `patches`, as a full array."""
        raise NotImplementedError

    def dense(self) -> Value:
        return self.assemble([self])

    def __add__(self, share: Value) -> "Patch":
        return _Total().__add__(self).__add__(share)

    __radd__ = __add__


class _Total(Patch):
    """Patches that wait to be assembled, and the sum of the other shares."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self.sums: list[Value] = []  # of runs of shares: one long running total would round badly
        self.count = 0

    def __add__(self, share: Value) -> Patch:
        if isinstance(share, Patch):
            self.patches.append(share)
            return self
        self.sums.append(self.sums.pop() + share if self.count % _RUN else share)
        self.count += 1
        return self

    def dense(self) -> Value:
        parts = self.sums + ([self.patches[0].assemble(self.patches)] if self.patches else [])
        while len(parts) > 1:  # in pairs
            parts = [*map(add, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
        return parts[0]


def plus(total: Value, share: Value) -> Value:
    """`total + share`, to be finished by `dense`."""
    is_narrow = not isinstance(total, Patch) and total.dtype.itemsize < 8
    return _Total() + total + share if is_narrow and not isinstance(share, Patch) else total + share


def dense(gradient: Value) -> Value:
    """A gradient as a full array."""
    return gradient.dense() if isinstance(gradient, Patch) else gradient

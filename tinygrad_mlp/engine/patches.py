"""Gradients that are zero almost everywhere, such as that of `x[i]` with respect to `x`.

Making a full array of each would turn a loop over n rows into n * n work. So adding them only
piles them up, and the walk has the pile assembled in one go when its Node's turn comes.
"""

from collections.abc import Sequence

from tinygrad_mlp.engine.dispatch import Value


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
        return _Pile(self).__add__(share)

    __radd__ = __add__


class _Pile(Patch):
    """A running total: patches that wait to be assembled, and the sum of the other shares."""

    def __init__(self, first: Patch) -> None:
        self.patches, self.rest = [first], None

    def __add__(self, share: Value) -> Patch:
        if isinstance(share, Patch):
            self.patches.append(share)
        else:
            self.rest = share if self.rest is None else self.rest + share
        return self

    def dense(self) -> Value:
        assembled = self.patches[0].assemble(self.patches)
        return assembled if self.rest is None else self.rest + assembled


def dense(gradient: Value) -> Value:
    """A gradient as a full array."""
    return gradient.dense() if isinstance(gradient, Patch) else gradient

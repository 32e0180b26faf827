"""Gradients that are zero almost everywhere, such as that of `x[i]` with respect to `x`.

Making a full array of each would turn a loop over n rows into n * n work. So the walk lets them
pile up, and has them assembled in one go when their Tensor's turn comes.
"""

from collections.abc import Sequence

from tinygrad_mlp.engine.dispatch import Value


class Patch:
    """A rule may return one of these in place of an array."""

    @staticmethod
    def assemble(patches: Sequence["Patch"]) -> Value:
        """The sum of `patches`, as a full array."""
        raise NotImplementedError

    def dense(self) -> Value:
        return self.assemble([self])


class _Pile(Patch):
    """Patches that wait to be assembled, and the sum of any ordinary gradients among them."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self.rest: Value = None

    def add(self, share: Value) -> "_Pile":
        if isinstance(share, Patch):
            self.patches.append(share)
        else:
            self.rest = share if self.rest is None else self.rest + share
        return self

    def dense(self) -> Value:
        assembled = self.patches[0].assemble(self.patches)
        return assembled if self.rest is None else self.rest + assembled


def accumulate(total: Value, share: Value) -> Value:
    """`total + share`, where either may be a Patch."""
    if isinstance(total, _Pile):
        return total.add(share)
    if isinstance(total, Patch) or isinstance(share, Patch):
        return _Pile().add(total).add(share)
    return total + share

"""An array that is being assigned to, piece by piece.

Copying the array at each assignment would make a loop over n rows n * n work, and writing into it
would spoil the values that the graph has kept. So the assigned pieces are only noted. A read joins
those that it needs with ordinary ops, which is why assignment needs no derivative of its own.
"""

import numpy as np

from tinygrad_mlp.engine.dispatch import Array, Value

_MANY_PIECES = 8


class Draft:
    """Positions count the elements of the flattened array."""

    def __init__(self, start: Value) -> None:
        self.pieces = [start.reshape(-1)]
        self._piece = np.zeros(start.size, int)  # for each position, where its element is
        self._offset = np.arange(start.size)
        self._elements = start.size  # in all the pieces

    def write(self, positions: Array, values: Value) -> None:
        self._note(positions, values)
        if self._elements > 4 * len(self._piece):  # let go of what has been overwritten
            vars(self).update(vars(Draft(self._joined(np.arange(len(self._piece)))[0])))

    def read(self, positions: Array) -> Value:
        joined, pieces = self._joined(positions.ravel())
        if pieces > _MANY_PIECES:  # so that a loop over `out[:i]` joins two each time, and not i
            self.write(positions, joined)
        return joined.reshape(positions.shape)

    def _note(self, positions: Array, values: Value) -> None:
        positions = positions.ravel()  # of a repeated one, the last wins, as it does in NumPy
        self._piece[positions], self._offset[positions] = len(self.pieces), np.arange(values.size)
        self.pieces.append(values.reshape(-1))
        self._elements += values.size

    def _joined(self, positions: Array) -> tuple[Value, int]:
        piece, offset = self._piece[positions], self._offset[positions]
        if not len(piece):
            return self.pieces[0][:0], 0
        if (piece == piece[0]).all():
            return _taken(self.pieces[piece[0]], offset), 1
        order = np.argsort(piece, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(piece[order])) + 1)
        parts = [_taken(self.pieces[piece[group[0]]], offset[group]) for group in groups]
        return _taken(np.concatenate(parts), np.argsort(order, kind="stable")), len(parts)


def _taken(vector: Value, indices: Array) -> Value:
    """`vector[indices]`, by a slice if that will do."""
    start, stop = indices[0], indices[0] + len(indices)
    if (indices != np.arange(start, stop)).any():
        return vector[indices]
    return vector if len(indices) == len(vector) else vector[start:stop]

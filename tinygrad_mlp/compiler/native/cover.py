"""How whole vectors cover a row of any length.

They go in equal groups, so that a loop's body is written once. The row's last vector is moved back
to end where the row does, and spare vectors repeat its first. For 19 elements, in groups of
three vectors of four:

    group 0    0..3     0..3     4..7
    group 1    8..11   12..15   15..18

Vectors overlap only within a group, which loads all that it needs before it stores. So an element
that is computed twice gets the same value twice, even in place, and only sums need care.
"""

from typing import NamedTuple

from tinygrad_mlp.compiler.native.ir import Function, Index, Vector

# Relative time per vector, by the size of the group: few wait on their own results, and many run
# out of registers.
_GROUP_COSTS = {1: 1.6, 2: 1.2, 3: 1.07, 4: 1.0, 5: 1.04}
LARGEST_GROUP = max(_GROUP_COSTS)


class Window(NamedTuple):
    """One vector of a group. In group number `when` it is moved by `shift`, back into the row."""

    start: int
    when: int
    shift: int

    def offset(self, function: Function, group: Index) -> Index:
        return function.choose(group, self.when, self.start + self.shift, self.start)

    def without_repeats(self, vector: Vector, group: Index) -> Vector:
        """`vector`, with zero in the lanes that another window has too."""
        repeated = -self.shift if self.shift < 0 else vector.lanes
        lanes = [*range(repeated), *range(vector.lanes + repeated, 2 * vector.lanes)]
        trimmed = vector.like(0).pick(lanes, vector)
        is_moved = vector.function.let(f"icmp eq i64 {group}, {vector.function.number(self.when)}")
        return vector.let(f"select i1 {is_moved}, {trimmed}, {vector}")


class Cover(NamedTuple):
    lanes: int
    groups: int
    windows: list[Window]

    @classmethod
    def of(cls, length: int, lanes: int, largest_group: int) -> "Cover":
        lanes = min(lanes, 1 << (length.bit_length() - 1))
        vectors, overhang = -(-length // lanes), -length % lanes
        fewest = 2 if overhang else 1
        sizes = range(fewest, max(fewest, largest_group) + 1)
        size = min(sizes, key=lambda size: -(-vectors // size) * size * _GROUP_COSTS[size])
        groups, spare = -(-vectors // size), -vectors % size
        starts = [(k - spare) * lanes for k in range(size)]
        windows = [Window(start, 0, max(-start, 0)) for start in starts]
        if overhang:
            windows[-1] = Window(starts[-1], groups - 1, -overhang)
        return cls(lanes, groups, windows)

    @property
    def span(self) -> int:
        """The elements from one group to the next."""
        return self.lanes * len(self.windows)

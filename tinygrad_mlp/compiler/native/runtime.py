"""A native program is a table of calls.

    a kernel's address, words for that kernel ..., the next kernel's address, words ..., and so on

So only kernels go through LLVM, and a network of a thousand equal layers needs no more of them than
one of three. Each kernel ends by jumping to the next, until one returns: 0 at the end, FAILED for a
check that does not hold, or the position to resume from once NumPy has done a step for us.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.engine.dispatch import Array

FAILED = -1
WORD = 8  # bytes


class Kernel(NamedTuple):
    """A function of the arena and of some words: `numbers`, and then addresses in the arena."""

    name: str  # a digest of its text, so that equal kernels are one
    text: str
    declarations: frozenset[str]
    numbers: tuple[int, ...]


class Call(NamedTuple):
    kernel: Kernel
    addresses: list[int]
    scratch_bytes: int = 0  # if not 0, the kernel takes that much spare memory as well


def on_to_next(words: int | str) -> str:
    """The end of a kernel that has this many words: a jump to the kernel after it in the table."""
    return f"""%next_at = getelementptr i64, ptr %words, i64 {words}
    %next = load ptr, ptr %next_at
    %next_words = getelementptr i64, ptr %next_at, i64 1
    %outcome = musttail call i64 %next(ptr %arena, ptr %next_words)
    ret i64 %outcome"""


FUNCTIONS = f"""
define i64 @run(ptr %arena, ptr %words) nounwind {{
{on_to_next(0)}
}}

; Its word is the address of a condition.
define i64 @check(ptr %arena, ptr %words) nounwind {{
  %address = load i64, ptr %words
  %condition_at = getelementptr i8, ptr %arena, i64 %address
  %condition = load i8, ptr %condition_at
  %is_false = icmp eq i8 %condition, 0
  br i1 %is_false, label %failed, label %held
failed:
  ret i64 {FAILED}
held:
{on_to_next(1)}
}}

; Its word is what to return.
define i64 @leave(ptr %arena, ptr %words) nounwind {{
  %status = load i64, ptr %words
  ret i64 %status
}}
"""


class Table:
    """Calls under construction. The kernels' addresses are filled in when they are loaded."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.uses: dict[str, list[int]] = defaultdict(list)  # positions, by the kernel's name

    def call(self, name: str, words: Sequence[int]) -> int:
        """Add a call, and return the position of its words."""
        self.uses[name].append(len(self.words))
        self.words += [0, *words]
        return len(self.words) - len(words)

    def pause(self) -> int:
        """The position that a run returns when it gets here."""
        self.call("leave", [len(self.words) + 2])
        return len(self.words)

    def end(self) -> None:
        self.call("leave", [0])


class Linked:
    """A table with its kernels' addresses filled in. Through `address_of` it keeps them alive."""

    def __init__(
        self,
        words: list[int],
        uses: dict[str, list[int]],
        pauses: dict[int, Source],
        address_of: Callable[[str], int],
    ) -> None:
        self.address_of, self._pauses = address_of, pauses
        self._words = np.array(words, np.int64)
        for name, positions in uses.items():
            self._words[positions] = address_of(name)
        self._start: int = self._words.ctypes.data

    def address_at(self, position: int) -> int:
        return self._start + WORD * position

    def entered_by(self, enter: Callable[[int], int], arena: Array) -> Callable[[int], int]:
        """`enter`, resumed until it ends. NumPy's steps run from Python, so they can raise."""
        steps = {position: source.bind(arena) for position, source in self._pauses.items()}

        def run(start: int) -> int:
            while (status := enter(start)) > 0:
                steps[status]()
                start = self.address_at(status)
            return status

        return run

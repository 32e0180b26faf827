"""A native program is a table of calls, and one small loop that makes them.

    kernel's address, length of this call, words for the kernel ...
    kernel's address, length of this call, words for the kernel ...
    0

So only kernels go through LLVM, and a network of a thousand equal layers needs no more of them than
one of three. A kernel returns 0 to go on. Anything else ends the run: FAILED for a check that does
not hold, or the position from which to resume once NumPy has done a step that has no kernel.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.engine.dispatch import Array

FAILED = -1
WORD = 8  # bytes
Pauses = dict[int, tuple[Source, int]]  # by position: NumPy's steps, and that position's address

FUNCTIONS = f"""
define i64 @run(ptr %arena, ptr %first) nounwind {{
entry:
  br label %look
look:
  %call = phi ptr [%first, %entry], [%next, %make]
  %kernel = load ptr, ptr %call
  %is_over = icmp eq ptr %kernel, null
  br i1 %is_over, label %leave, label %make
make:
  %length_at = getelementptr i64, ptr %call, i64 1
  %length = load i64, ptr %length_at
  %next = getelementptr i64, ptr %call, i64 %length
  %words = getelementptr i64, ptr %call, i64 2
  %status = call i64 %kernel(ptr %arena, ptr %words)
  %went_well = icmp eq i64 %status, 0
  br i1 %went_well, label %look, label %leave
leave:
  %result = phi i64 [0, %look], [%status, %make]
  ret i64 %result
}}

; Its word is the address of a condition.
define i64 @check(ptr %arena, ptr %words) nounwind {{
  %address = load i64, ptr %words
  %condition_at = getelementptr i8, ptr %arena, i64 %address
  %condition = load i8, ptr %condition_at
  %is_false = icmp eq i8 %condition, 0
  %status = select i1 %is_false, i64 {FAILED}, i64 0
  ret i64 %status
}}

; Its word is the position of the next call.
define i64 @pause(ptr %arena, ptr %words) nounwind {{
  %position = load i64, ptr %words
  ret i64 %position
}}
"""


class Table:
    """Calls under construction. The kernels' addresses are filled in when they are loaded."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.uses: dict[str, list[int]] = defaultdict(list)  # positions, by the kernel's name

    def call(self, name: str, words: Sequence[int]) -> None:
        self.uses[name].append(len(self.words))
        self.words += [0, 2 + len(words), *words]

    @contextmanager
    def enclosing(self, name: str, words: Sequence[int]) -> Iterator[int]:
        """A call whose words go on with all that the block adds. Gives their position."""
        start = len(self.words)
        self.call(name, words)
        yield start + 2
        self.words[start + 1] = len(self.words) - start

    def pause(self) -> int:
        """The position that a run returns when it gets here."""
        self.call("pause", [len(self.words) + 3])
        return len(self.words)

    def end(self) -> None:
        self.words.append(0)


def through_pauses(
    enter: Callable[[Any], int], pauses: Pauses, arena: Array
) -> Callable[[Any], int]:
    """`enter`, resumed until it ends. NumPy's steps run from Python, so they can simply raise."""
    bound = {status: (source.bind(arena), address) for status, (source, address) in pauses.items()}

    def run(start: Any) -> int:
        while (status := enter(start)) > 0:
            steps, start = bound[status]
            steps()
        return status

    return run

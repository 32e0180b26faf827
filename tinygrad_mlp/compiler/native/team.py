"""Sharing work among cores.

The calling thread runs the program. At a round worth sharing it posts a job's pieces on a board in
the arena, and it and any helper threads take them one at a time. It waits only for pieces that a
helper has begun, so a busy machine costs little, and with no helpers it does them all itself.
Pieces never share an element of a result, so results do not depend on who did what.
"""

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread

import numpy as np

from tinygrad_mlp.compiler.memory import LINE
from tinygrad_mlp.compiler.native.runtime import Linked, on_to_next
from tinygrad_mlp.compiler.native.trials import Trials
from tinygrad_mlp.engine.dispatch import Array

# The board's fields. Pieces are numbered from the first ever posted, so the counts only rise.
_POSTED, _TAKEN, _JOB, _FIRST, _SHIFT, _FINISHED = 0, 8, 16, 24, 32, LINE
BOARD_BYTES = 2 * LINE
WORTH_WAKING_HELPERS = 1 << 23  # for a single run, in the units of `kernels.work`
_SPINS_BEFORE_YIELDING = 2000
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

FUNCTIONS = f"""
declare i32 @{_YIELD}()

; Do one piece, if one is waiting.
define internal i1 @take(ptr %arena, ptr %board) nounwind {{
  %posted_at = getelementptr i8, ptr %board, i64 {_POSTED}
  %taken_at = getelementptr i8, ptr %board, i64 {_TAKEN}
  %taken = load atomic i64, ptr %taken_at monotonic, align 8
  %posted = load atomic i64, ptr %posted_at acquire, align 8
  %is_waiting = icmp slt i64 %taken, %posted
  br i1 %is_waiting, label %claim, label %none
claim:
  %next = add i64 %taken, 1
  %attempt = cmpxchg ptr %taken_at, i64 %taken, i64 %next acq_rel monotonic
  %is_ours = extractvalue {{i64, i1}} %attempt, 1
  br i1 %is_ours, label %work, label %none
work:
  %job_at = getelementptr i8, ptr %board, i64 {_JOB}
  %first_at = getelementptr i8, ptr %board, i64 {_FIRST}
  %finished_at = getelementptr i8, ptr %board, i64 {_FINISHED}
  %job = load ptr, ptr %job_at
  %first = load i64, ptr %first_at
  %piece = sub i64 %taken, %first
  %offsets = getelementptr i64, ptr %job, i64 2
  %offset_at = getelementptr i64, ptr %offsets, i64 %piece
  %offset = load i64, ptr %offset_at
  %calls = getelementptr i64, ptr %job, i64 %offset
  %status = call i64 @run(ptr %arena, ptr %calls)
  %before = atomicrmw add ptr %finished_at, i64 1 release
  ret i1 true
none:
  ret i1 false
}}

; Take pieces until a field of the board equals %value, or until it no longer does.
define internal void @until(ptr %arena, ptr %board, i64 %field, i64 %value, i1 %equal) nounwind {{
entry:
  %field_at = getelementptr i8, ptr %board, i64 %field
  br label %look
look:
  %idle = phi i64 [0, %entry], [0, %try], [%longer, %wait], [%longer, %yield]
  %now = load atomic i64, ptr %field_at acquire, align 8
  %is_equal = icmp eq i64 %now, %value
  %is_over = icmp eq i1 %is_equal, %equal
  br i1 %is_over, label %leave, label %try
try:
  %worked = call i1 @take(ptr %arena, ptr %board)
  br i1 %worked, label %look, label %wait
wait:
  %longer = add i64 %idle, 1
  %is_long = icmp ugt i64 %idle, {_SPINS_BEFORE_YIELDING}
  br i1 %is_long, label %yield, label %look
yield:
  %status = call i32 @{_YIELD}()
  br label %look
leave:
  ret void
}}

; A job's words: the board's address; how many pieces there are; and how far on the calls of each
; begin, and then those that follow the job.
define i64 @share(ptr %arena, ptr %words) nounwind {{
  %address = load i64, ptr %words
  %board = getelementptr i8, ptr %arena, i64 %address
  %pieces_at = getelementptr i64, ptr %words, i64 1
  %pieces = load i64, ptr %pieces_at
  %posted_at = getelementptr i8, ptr %board, i64 {_POSTED}
  %job_at = getelementptr i8, ptr %board, i64 {_JOB}
  %first_at = getelementptr i8, ptr %board, i64 {_FIRST}
  %first = load atomic i64, ptr %posted_at monotonic, align 8
  %posted = add i64 %first, %pieces
  store ptr %words, ptr %job_at
  store i64 %first, ptr %first_at
  store atomic i64 %posted, ptr %posted_at release, align 8
  call void @until(ptr %arena, ptr %board, i64 {_FINISHED}, i64 %posted, i1 true)
  %offsets = getelementptr i64, ptr %words, i64 2
  %length_at = getelementptr i64, ptr %offsets, i64 %pieces
  %length = load i64, ptr %length_at
{on_to_next("%length")}
}}

define void @help(ptr %arena, ptr %board, i64 %shift) nounwind {{
  call void @until(ptr %arena, ptr %board, i64 {_SHIFT}, i64 %shift, i1 false)
  ret void
}}
"""
_HELP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Team:
    """Helper threads for some compiled programs."""

    def __init__(self, table: Linked, board: int, helpers: int, work_per_step: int) -> None:
        self._trials = Trials(work_per_step)
        self._table, self._board, self._helpers = table, board, helpers
        self._help = _HELP(table.address_of("help"))

    def run(self, arena: Array, call: Callable[[], int]) -> int:
        """Make a native call that works on `arena`, with helpers on duty until it returns."""
        shift = arena[self._board + _SHIFT :][:8].view(np.int64)
        try:
            for _ in range(self._helpers):
                _crew(os.getpid(), self._helpers).put(
                    partial(self._work_shift, arena, int(shift[0]))
                )
            return call()
        finally:
            shift += 1

    def run_many(self, arena: Array, run: Callable[[range], int], count: int) -> int:
        """Take `count` steps; `run` takes some of them, and says how many went well."""
        done = 0
        while done < count:
            steps, is_helped = self._trials.next_stretch(count - done)
            stretch, began = partial(run, range(done, done + steps)), time.perf_counter()
            went_well = self.run(arena, stretch) if is_helped else stretch()
            if went_well < steps:
                return done + went_well
            self._trials.note(steps, time.perf_counter() - began)
            done += steps
        return done

    def _work_shift(self, arena: Array, shift: int) -> None:
        # The arena and the code stay alive through this frame, however late the helper leaves.
        self._help(arena.ctypes.data, arena.ctypes.data + self._board, shift)


@cache
def _crew(process: int, size: int) -> SimpleQueue[Callable[[], None]]:
    """A queue of work for `size` threads; a new one in each process, as a fork loses them.

    Ctrl-C in the middle of a ThreadPoolExecutor's `submit` can leave it locked for good.
    """
    queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            queue.get()()

    with suppress(RuntimeError):  # once the main thread has ended, there are no new ones
        for _ in range(size):
            Thread(target=serve, name="tinygrad_mlp", daemon=True).start()
    return queue

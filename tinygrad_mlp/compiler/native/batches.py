"""The loop over batches, in native code, so that thousands of steps are one call from Python."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tinygrad_mlp.compiler.memory import MemoryMap, Place
from tinygrad_mlp.compiler.native.ir import Function
from tinygrad_mlp.compiler.native.runtime import WORD, Call, Linked
from tinygrad_mlp.compiler.native.team import Team
from tinygrad_mlp.engine.dispatch import Array

# The loop's orders are words in the arena: these, and then the address of each table.
_FIELDS = (
    *("rows", "done", "count", "first", "per_pass", "order", "pass_bytes", "batch_bytes"),
    *("results", "result_bytes", "full_calls", "last_calls", "full_result", "last_result"),
)
_DONE, _COUNT, _FIRST, _RESULTS = map(_FIELDS.index, ("done", "count", "first", "results"))
_MISMATCH = "These tables and rows are not those that the loop was compiled for."
_READ_FIELDS = "\n".join(
    f"  %{name}_at = getelementptr i64, ptr %orders, i64 {k}\n  %{name} = load i64, ptr %{name}_at"
    for k, name in enumerate(_FIELDS)
)

FUNCTIONS = f"""
; Take steps until `done` is `count`, a result is not finite, or a run ends early. Give the last
; run's status. The first step starts from %resumed, unless that is 0.
define i64 @batches(ptr %arena, ptr %orders, i64 %resumed) nounwind {{
entry:
{_READ_FIELDS}
  %is_single = icmp eq i64 %result_bytes, 4
  br label %step
step:
  %taken = phi i64 [%done, %entry], [%one_more, %finished]
  %resume = phi i64 [%resumed, %entry], [0, %finished]
  %number = add i64 %first, %taken
  %pass = udiv i64 %number, %per_pass
  %batch = urem i64 %number, %per_pass
  %to_pass = mul i64 %pass, %pass_bytes
  %to_batch = mul i64 %batch, %batch_bytes
  %pass_rows = add i64 %order, %to_pass
  %batch_rows = add i64 %pass_rows, %to_batch
  store i64 %batch_rows, ptr %rows_at
  %next_batch = add i64 %batch, 1
  %is_last = icmp eq i64 %next_batch, %per_pass
  %calls = select i1 %is_last, i64 %last_calls, i64 %full_calls
  %is_resumed = icmp ne i64 %resume, 0
  %start = select i1 %is_resumed, i64 %resume, i64 %calls
  %start_at = inttoptr i64 %start to ptr
  %status = call i64 @run(ptr %arena, ptr %start_at)
  %result = select i1 %is_last, i64 %last_result, i64 %full_result
  %result_at = getelementptr i8, ptr %arena, i64 %result
  %all_results = inttoptr i64 %results to ptr
  %went_well = icmp eq i64 %status, 0
  br i1 %went_well, label %keep, label %leave
keep:
  br i1 %is_single, label %single, label %double
single:
  %narrow = load float, ptr %result_at
  %narrow_to = getelementptr float, ptr %all_results, i64 %taken
  store float %narrow, ptr %narrow_to
  %widened = fpext float %narrow to double
  br label %kept
double:
  %wide = load double, ptr %result_at
  %wide_to = getelementptr double, ptr %all_results, i64 %taken
  store double %wide, ptr %wide_to
  br label %kept
kept:
  %value = phi double [%widened, %single], [%wide, %double]
  %zero_or_nan = fsub double %value, %value
  %is_finite = fcmp oeq double %zero_or_nan, 0.0
  br i1 %is_finite, label %finished, label %leave
finished:
  %one_more = add i64 %taken, 1
  store i64 %one_more, ptr %done_at
  %is_over = icmp eq i64 %one_more, %count
  br i1 %is_over, label %leave, label %step
leave:
  ret i64 %status
}}
"""
_BATCHES = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def can_loop(inputs: list[Place], outputs: list[Place]) -> bool:
    """Whether a program takes rows of tables, and gives one float."""
    return (
        len({place.shape[:1] for place in inputs}) == 1
        and all(p.shape and 0 not in p.shape and not p.dtype.hasobject for p in inputs)
        and [(out.shape, out.dtype.char in "fd") for out in outputs] == [((), True)]
    )


def orders_bytes(tables: int) -> int:
    return WORD * (len(_FIELDS) + tables)


def fetch(inputs: list[Place], orders: int) -> Call:
    """The call that copies a batch's rows from the tables to the program's inputs."""
    f = Function()
    fields = [0, *range(len(_FIELDS), len(_FIELDS) + len(inputs))]
    rows, *tables = (f.let(f"load ptr, ptr {f.advance('%p0', k, WORD)}") for k in fields)
    with f.loop(inputs[0].shape[0]) as i:
        row = f.let(f"load i64, ptr {f.advance(rows, i, WORD)}")
        for k, (table, place) in enumerate(zip(tables, inputs, strict=True), start=1):
            length = math.prod(place.shape[1:]) * place.dtype.itemsize
            f.copy(f.advance(table, row, length), f.advance(f"%p{k}", i, length), length)
    return Call(f.kernel(1 + len(inputs)), [orders, *(place.address for place in inputs)])


class BatchLoop:
    """The compiled loop. It trusts its arguments, so they are all checked here.

    The first program takes a full batch, and the last takes the last batch of each pass. `starts`
    has the position of each one's calls.
    """

    def __init__(
        self,
        calls: Linked,
        memory: MemoryMap,
        starts: Sequence[int],
        orders: int,
        team: Team | None,
    ) -> None:
        self._function, self._orders, self._team = (
            _BATCHES(calls.address_of("batches")),
            orders,
            team,
        )
        self._calls = calls
        self._full, self._last = memory.inputs[0], memory.inputs[-1]
        (full_result,), (last_result,) = memory.outputs[0], memory.outputs[-1]
        self._result = full_result.dtype
        self._fixed = {
            "batch_bytes": WORD * self._full[0].shape[0],
            "result_bytes": self._result.itemsize,
            "full_calls": calls.address_at(starts[0]),
            "last_calls": calls.address_at(starts[-1]),
            "full_result": full_result.address,
            "last_result": last_result.address,
        }

    def __call__(
        self, arena: Array, tables: Sequence[Array], order: Array, first: int, results: Array
    ) -> int:
        return self.bound(arena, tables, order)(first, results)

    def bound(
        self, arena: Array, tables: Sequence[Array], order: Array
    ) -> Callable[[int, Array], int]:
        """`run(first, results)`, which takes a step for each result, and says how many went well.

        Each row of `order` lists the tables' rows for one pass; `first` counts batches from the
        start of `order`. A step goes badly if a check fails or its result is not finite.
        """
        full, last, passes = self._full, self._last, len(order)
        per_pass = -(-order.shape[1] // full[0].shape[0])
        is_repeated = order.strides[0] == 0
        rows = np.array(
            order[:1] if is_repeated else order, order="C"
        )  # ours, so it stays as checked
        if not (
            all(
                (t.dtype, t.shape[1:], t.flags.c_contiguous) == (p.dtype, p.shape[1:], True)
                for t, p in zip(tables, full, strict=True)
            )
            and rows.dtype == np.int64
            and rows.shape[1] == (per_pass - 1) * full[0].shape[0] + last[0].shape[0]
            and rows.view(np.uint64).max() < min(map(len, tables))
        ):
            raise ValueError(_MISMATCH)
        fields = self._fixed | {"per_pass": per_pass, "order": rows.ctypes.data}
        fields["pass_bytes"] = 0 if is_repeated else rows[0].nbytes
        addresses = [table.ctypes.data for table in tables]
        standing = np.array([*(fields.get(name, 0) for name in _FIELDS), *addresses], np.int64)
        orders = arena[self._orders :][: standing.nbytes].view(np.int64)
        enter = partial(self._function, arena.ctypes.data, orders.ctypes.data)
        finish = self._calls.entered_by(enter, arena)

        def take(first: int, results: Array, steps: range, held: object = (*tables, rows)) -> int:
            # `held` keeps alive the arrays whose addresses are among the orders.
            into = results.ctypes.data + steps.start * results.itemsize
            orders[:] = standing
            orders[_FIRST], orders[_COUNT], orders[_RESULTS] = first + steps.start, len(steps), into
            finish(0)
            return int(orders[_DONE])

        def run(first: int, results: Array) -> int:
            is_writable = results.dtype == self._result and results.flags.carray
            if not (is_writable and 0 <= first < first + results.size <= per_pass * passes):
                raise ValueError(_MISMATCH)
            if self._team is None:
                return take(first, results, range(results.size))
            return self._team.run_many(arena, partial(take, first, results), results.size)

        return run

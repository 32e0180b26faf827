"""The loop over batches, in native code, so that thousands of steps are one call from Python."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native.ir import Function, Module
from tinygrad_mlp.compiler.native.team import Team
from tinygrad_mlp.engine.dispatch import Array

_SIGNATURE = (
    "i64 @batches(ptr %arena, ptr %tables, ptr %order, ptr %results, "
    "i64 %pass_bytes, i64 %per_pass, i64 %first, i64 %count)"
)
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)


def can_loop(plans: Sequence[Plan]) -> bool:
    """Whether each plan takes rows of tables, and gives one float."""
    return all(
        len({place.shape[:1] for place in plan.inputs} - {()}) == 1
        and all(place.shape and 0 not in place.shape for place in plan.inputs)
        and [(out.shape, out.dtype.char in "fd") for out in plan.outputs] == [((), True)]
        for plan in plans
    )


def define_loop(module: Module, plans: Sequence[Plan], functions: Sequence[str]) -> None:
    """The first plan takes a full batch; the last takes the last batch of each pass."""
    f = Function()
    result = plans[0].outputs[0].dtype
    with f.loop("%count") as done:
        step = f.let(f"add i64 %first, {done}")
        passes, batch = f.let(f"udiv i64 {step}, %per_pass"), f.let(f"urem i64 {step}, %per_pass")
        start = f.advance("%order", f.let(f"mul i64 {passes}, %pass_bytes"), 1)
        rows = f.advance(start, batch, 8 * plans[0].inputs[0].shape[0])
        is_last = f.let(f"icmp eq i64 {f.let(f'add i64 {batch}, 1')}, %per_pass")
        labels, after = [f.fresh() for _ in plans], f.fresh()
        f.do(f"br i1 {is_last}, label %{labels[-1]}, label %{labels[0]}")
        for label, plan, function in zip(labels, plans, functions, strict=True):
            f.start_block(label)
            _gather(f, plan, rows)
            f.return_if(
                f.let(f"icmp ne i32 {f.let(f'call i32 {function}(ptr %arena)')}, 0"), f"i64 {done}"
            )
            value = f.load(f.advance("%arena", plan.outputs[0].address, 1), result, 1)
            value.store(f.advance("%results", done, result.itemsize))
            f.return_if(abs(value).compare("eq", math.inf, if_nan=True).scalar(), f"i64 {done}")
            f.do(f"br label %{after}")
        f.start_block(after)
    f.do("ret i64 %count")
    module.define(_SIGNATURE, f)


def _gather(f: Function, plan: Plan, rows: str) -> None:
    tables = [f.let(f"load ptr, ptr {f.advance('%tables', k, 8)}") for k in range(len(plan.inputs))]
    with f.loop(plan.inputs[0].shape[0]) as i:
        row = f.let(f"load i64, ptr {f.advance(rows, i, 8)}")
        for table, place in zip(tables, plan.inputs, strict=True):
            length = math.prod(place.shape[1:]) * place.dtype.itemsize
            to = f.advance(f.advance("%arena", place.address, 1), i, length)
            f.copy(f.advance(table, row, length), to, length)


class BatchLoop:
    """The compiled loop. It trusts its arguments, so they are all checked here."""

    def __init__(self, engine: Any, plans: Sequence[Plan], team: Team | None) -> None:
        self._team = team
        self._function = _PROTOTYPE(engine.get_function_address("batches"))
        self._plans = plans

    def __call__(
        self, arena: Array, tables: Sequence[Array], order: Array, first: int, results: Array
    ) -> int:
        """Run a step for each of `results`, and return how many went well.

        Each row of `order` lists the tables' rows for one pass; `first` counts batches from the
        start of `order`. A step goes badly if a check fails or its result is not finite.
        """
        full, last = (self._plans[k].inputs for k in (0, -1))
        per_pass = -(-order.shape[1] // full[0].shape[0])
        used = order[:1] if order.strides[0] == 0 else order
        if not (
            all(
                (t.dtype, t.shape[1:], t.flags.c_contiguous) == (p.dtype, p.shape[1:], True)
                for t, p in zip(tables, full, strict=True)
            )
            and order.dtype == np.int64
            and order[0].flags.c_contiguous
            and order.shape[1] == (per_pass - 1) * full[0].shape[0] + last[0].shape[0]
            and used.view(np.uint64).max() < min(map(len, tables))
            and 0 <= first < first + len(results) <= per_pass * len(order)
            and (results.dtype, results.flags.c_contiguous)
            == (self._plans[0].outputs[0].dtype, True)
        ):
            raise ValueError("These tables and rows are not those that the loop was compiled for.")
        addresses = (ctypes.c_void_p * len(tables))(*(table.ctypes.data for table in tables))
        pointers = (arena.ctypes.data, addresses, order.ctypes.data)

        def run(steps: range) -> int:
            into = results[steps.start :].ctypes.data
            sizes = (order.strides[0], per_pass, first + steps.start, len(steps))
            return int(self._function(*pointers, into, *sizes))

        if self._team is None:
            return run(range(len(results)))
        return self._team.run_many(arena, run, len(results))

"""Programs compiled into this process, or brought back from the cache."""

import ctypes
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tinygrad_mlp.compiler.memory import MemoryMap
from tinygrad_mlp.compiler.native import cache, library, planning, team
from tinygrad_mlp.compiler.native.assembly import Assembly, Calls
from tinygrad_mlp.compiler.native.batches import BatchLoop
from tinygrad_mlp.compiler.native.library import RUNTIME, Library
from tinygrad_mlp.compiler.native.runtime import Linked
from tinygrad_mlp.compiler.native.target import Target, host
from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.engine.dispatch import Array

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_MOST_CONSTANTS_KEPT = 1 << 20  # bytes


class NativeCode:
    """A way to run each program on an arena; and if they allow, the loop over batches."""

    def __init__(
        self,
        memory: MemoryMap,
        calls: Calls,
        pauses: dict[int, Source],
        libraries: list[Library],
        cores: int,
    ) -> None:
        self.memory, self._calls = memory, calls
        self.is_whole = not pauses  # whether NumPy has no part in it
        homes = {name: each for each in libraries for name in each.names}
        runtime = homes[RUNTIME.name]
        self._table = table = Linked(
            calls.words, calls.uses, pauses, lambda name: homes.get(name, runtime).address(name)
        )
        self._run = _RUN(table.address_of("run"))
        self._team = self.loop = None
        if calls.board is not None:
            self._team = team.Team(table, calls.board, cores - 1, calls.work[0])
        if calls.orders is not None:
            self.loop = BatchLoop(table, memory, calls.fetching_starts, calls.orders, self._team)

    def bind(self, number: int, arena: Array) -> Callable[[], Any]:
        """A function that runs that program on `arena`, and returns true if a check fails."""
        enter = partial(self._run, arena.ctypes.data_as(ctypes.c_void_p))
        start = self._table.address_at(self._calls.starts[number])
        call = partial(self._table.entered_by(enter, arena), start)
        is_long = self._calls.work[number] >= team.WORTH_WAKING_HELPERS
        return partial(self._team.run, arena, call) if self._team and is_long else call


def compile_natively(
    programs: Sequence[Program], structure: Any, state: int, target: Target | None, in_bursts: bool
) -> NativeCode:
    """The cache lists a program's libraries; and unless Python has a part in it, all the rest."""
    target = target or host()
    settings = (target.processor, target.cores, planning.largest_product(target), state, in_bursts)
    key = cache.key(settings, [_without_ops(*parts) for parts in structure])
    entry = json.loads(cache.read(key) or '{"libraries": []}')
    restored = [library.restored(name, target) for name in entry["libraries"]]
    if "calls" in entry and all(restored):
        memory, calls = MemoryMap.from_json(entry["memory"]), Calls(*entry["calls"])
        return NativeCode(memory, calls, {}, [*filter(None, restored)], target.cores)

    assembly = Assembly(programs, state, target, in_bursts)
    libraries = library.providing([RUNTIME, *assembly.kernels.values()], target)
    fresh: dict[str, Any] = {"libraries": [each.key for each in libraries]}
    if not assembly.pauses and _is_plain(programs, assembly.memory):
        fresh |= {"memory": assembly.memory.to_json(), "calls": assembly.calls}
    files = {each.key: each.contents for each in libraries if cache.lacks(each.key)}
    if files or fresh != entry:
        cache.write(files | {key: json.dumps(fresh).encode()})
    return NativeCode(assembly.memory, assembly.calls, assembly.pauses, libraries, target.cores)


def _without_ops(inputs: Any, steps: Any, outputs: Any) -> Any:
    """A program's structure, with names in place of objects that differ between processes."""
    named = [(op.name, *rest) if op.is_built_in else None for op, *rest in steps]
    return inputs, named, outputs


def _is_plain(programs: Sequence[Program], memory: MemoryMap) -> bool:
    """Whether the programs' key says all that there is to say, and their entry would be small."""
    variables = [var for program in programs for var in program.inputs + program.steps]
    return (
        all(var.kind != "foreign" and var.dtype.kind in "biuf" for var in variables)
        and all(array.dtype.kind in "biuf" for _, array in memory.constants)
        and sum(array.nbytes for _, array in memory.constants) <= _MOST_CONSTANTS_KEPT
    )

"""Programs compiled into this process, or brought back from the cache."""

import ctypes
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.memory import MemoryMap
from tinygrad_mlp.compiler.native import cache, library, planning, team
from tinygrad_mlp.compiler.native.assembly import Assembly, Calls
from tinygrad_mlp.compiler.native.batches import BatchLoop
from tinygrad_mlp.compiler.native.library import RUNTIME, Library
from tinygrad_mlp.compiler.native.runtime import WORD, through_pauses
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
        self._libraries = libraries  # which hold the code that the table points to
        homes = {name: each for each in libraries for name in each.names}
        runtime = homes[RUNTIME.name]
        self._table = np.array(calls.words, np.int64)
        for name, positions in calls.uses.items():
            self._table[positions] = homes.get(name, runtime).address(name)
        self._first_word = self._table.ctypes.data
        self._pauses = {k: (source, self._address(k)) for k, source in pauses.items()}
        self._run = _RUN(runtime.address("run"))

        self._team = self.loop = None
        if calls.board is not None:
            self._team = team.Team(runtime, calls.board, cores - 1, calls.work[0])
        if calls.orders is not None:
            starts = [*map(self._address, calls.fetching_starts)]
            self.loop = BatchLoop(
                runtime.address("batches"), memory, starts, calls.orders, self._team, self._pauses
            )

    def bind(self, number: int, arena: Array) -> Callable[[], Any]:
        """A function that runs that program on `arena`, and returns true if a check fails."""
        enter = partial(self._run, ctypes.c_void_p(arena.ctypes.data))
        start = ctypes.c_void_p(self._address(self._calls.starts[number]))
        call = partial(through_pauses(enter, self._pauses, arena) if self._pauses else enter, start)
        call.__dict__["keeps_alive"] = self, arena
        is_long = self._calls.work[number] >= team.WORTH_WAKING_HELPERS
        return partial(self._team.run, arena, call) if self._team and is_long else call

    def _address(self, position: int) -> int:
        return int(self._first_word + WORD * position)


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

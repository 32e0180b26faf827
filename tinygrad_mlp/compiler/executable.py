"""Programs made ready to run, and the cache that spares us making them twice."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinygrad_mlp import extras
from tinygrad_mlp.compiler.canonical import Canonicalizer
from tinygrad_mlp.compiler.layout import Arrangement
from tinygrad_mlp.compiler.memory import MemoryMap, Plan, new_arena
from tinygrad_mlp.compiler.numpy_source import Source, narrow_matrices
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.tasks import schedule
from tinygrad_mlp.compiler.trace import trace
from tinygrad_mlp.engine.dispatch import Array, Value

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.native.backend import NativeCode
    from tinygrad_mlp.compiler.native.target import Target

_CACHED_PROGRAMS = 64


class NativeUnavailableError(RuntimeError):
    """Native code cannot be made or run here. The message names the cause and the remedy."""


class Routine(NamedTuple):
    """One program: fill `inputs`, call `run`, and unless it reports a failed check, read on."""

    inputs: list[Array]
    run: Callable[[], Any]
    outputs: list[Array]


class Executable:
    """Compiled code, with memory to run in."""

    def __init__(self, code: Code) -> None:
        self.code = code
        memory = code.memory
        self.arena = arena = new_arena(memory.size)
        self.state = [place.view(arena) for place in memory.state]
        self.updated = memory.updated
        for place, constant in memory.constants:
            place.view(arena)[...] = constant
        self.routines = []
        for number, ends in enumerate(zip(memory.inputs, memory.outputs, strict=True)):
            inputs, outputs = ([place.view(arena) for place in places] for places in ends)
            self.routines.append(Routine(inputs, code.bind(number, arena), outputs))

    def all_or_nothing(self, number: int) -> Routine:
        """That routine, made so that Ctrl-C cannot leave the state partly updated."""
        routine = self.routines[number]
        if self.code.native is not None:  # it writes state only after its last return to Python
            return routine
        state = self.arena[: self.code.memory.state_bytes]
        backup = np.empty_like(state)

        def run() -> Any:
            backup[...] = state
            try:
                return routine.run()
            except BaseException:
                state[...] = backup
                raise

        return routine._replace(run=run)


class Code(NamedTuple):
    """What compiling gives: where the arrays are, and a way to run each program on an arena."""

    memory: MemoryMap
    bind: Callable[[int, Array], Callable[[], Any]]
    native: NativeCode | None = None


def compile_programs(
    programs: Sequence[Program],
    state: int,
    backend: str,
    target: Target | None = None,
    in_bursts: bool = False,
) -> Code:
    """Compile programs that share their first `state` inputs. Code holds no arena, so it is cheap.

    `in_bursts` says that the first will be run many times in a row, on batches of rows.
    With the "native" back end, every failure to compile is a NativeUnavailableError.
    """
    structure = tuple(program.structure() for program in programs)
    return _compile(_Request(structure, state, backend, target, in_bursts, list(programs)))


@dataclass(frozen=True)
class _Request:
    structure: Any
    state: int
    backend: str
    target: Target | None
    in_bursts: bool
    programs: list[Program] = field(compare=False)


@lru_cache(_CACHED_PROGRAMS)
def _compile(request: _Request) -> Code:
    programs = request.programs.copy()
    request.programs.clear()  # the request stays in the cache, as the key
    with np.errstate(all="ignore"), collector_paused():
        if request.backend == "numpy":
            return _compile_for_numpy(programs, request.state)
        with _explaining_native_failures():
            from tinygrad_mlp.compiler.native.backend import compile_natively

            native = compile_natively(
                programs, request.structure, request.state, request.target, request.in_bursts
            )
        return Code(native.memory, native.bind, native)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large program is millions of objects and no cycles. Searching them doubles the time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _explaining_native_failures() -> Iterator[None]:
    """Whatever goes wrong, callers meet one error, after which they can go on with NumPy."""
    install = extras.how_to_install("llvmlite")
    try:
        from llvmlite.binding import check_jit_execution
    except Exception as error:
        raise NativeUnavailableError(
            f"Native code needs llvmlite, which could not be loaded ({error}). {install}"
        ) from error
    try:
        check_jit_execution()  # LLVM itself would carry on, and the first call would crash
    except OSError as error:
        raise NativeUnavailableError(
            "This process may not make memory executable, which native code needs. Allow that in "
            "its security policy (SELinux, seccomp, systemd's MemoryDenyWriteExecute), or use "
            'backend="numpy".'
        ) from error
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])
        raise NativeUnavailableError(
            f'Compiling to native code failed ({cause}). Use backend="numpy", or see that '
            f"llvmlite is a supported version. {install}"
        ) from error


def _compile_for_numpy(programs: list[Program], state: int) -> Code:
    plans: list[Plan] = []
    sources = []
    for traced in programs:
        program = Canonicalizer().run(traced)
        by_columns = narrow_matrices(program, program.inputs[state:])
        layouts = Arrangement(program, by_columns, in_vectors=lambda step: False)
        tasks = schedule(layouts, lambda step: False, lambda step: step.kind == "assertion")
        plans.append(plan := Plan(layouts, tasks, state, plans[-1].end if plans else 0))
        sources.append(source := Source(plan))
        for task in plan.tasks:
            source.add_step(task.steps[0])
    return Code(MemoryMap.of(plans), lambda number, arena: sources[number].bind(arena))


def compile_function(
    fn: Callable[..., Sequence[Value]],
    examples: Sequence[Any],
    backend: str,
    target: Target | None = None,
) -> Callable[..., list[Array]]:
    """Compile a pure function from arrays like `examples` to a list of arrays."""
    program = trace(fn, [np.asarray(example) for example in examples])
    executable = Executable(compile_programs([program], 0, backend, target))

    def compiled(*arrays: Any) -> list[Array]:
        inputs, run, outputs = executable.routines[0]
        for place, array in zip(inputs, map(np.asarray, arrays), strict=True):
            if (array.shape, array.dtype) != (place.shape, place.dtype):
                raise ValueError(f"Compiled for {place.dtype}{list(place.shape)}, got {array!r}.")
            place[...] = array
        if run():
            fn(*arrays)  # the check that failed raises its own error
        return [output.copy() for output in outputs]

    return compiled

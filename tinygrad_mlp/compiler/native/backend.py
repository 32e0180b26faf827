"""From programs to native functions. What has no kernel here is left to NumPy, in between."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from tinygrad_mlp.compiler.layout import Arrangement, fastest_axis, is_view, row_wise
from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import kernels, primitives, team
from tinygrad_mlp.compiler.native.batches import BatchLoop, can_loop, define_loop
from tinygrad_mlp.compiler.native.ir import Function, Module
from tinygrad_mlp.compiler.native.loops import LONG_STEPS
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.target import MOST_CORES, Target, host, load
from tinygrad_mlp.compiler.native.transpose import crosses
from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task, schedule
from tinygrad_mlp.engine.dispatch import Array

# Counted in multiplications. BLAS's threads and ours would compete for the cores, so a program
# either keeps all its products, or hands BLAS all but the small ones and runs on one core itself.
_SMALL_PRODUCT = 1 << 21
_WORTH_A_TEAM = 3 << 19
_WORTH_WAKING_IT = 1 << 23  # for a single run
_NARROW = 16  # columns
_SEGMENT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


class Assembly:
    """The IR of some programs. Each is a list of parts: a function's name, or a step for NumPy."""

    def __init__(self, programs: Sequence[Program], state: int, target: Target) -> None:
        self.module = Module()
        self.plans: list[Plan] = []
        self.parts: list[list[str | Var]] = []
        self.board: int | None = None  # where the team's board is, if there is a team
        self._target = target
        lowered = [Lowering().run(program) for program in programs]
        self._largest = _largest_product(target)
        self._is_whole = all(is_view(s) or self._is_native(s) for p in lowered for s in p.steps)
        if not self._is_whole:
            self._largest = _SMALL_PRODUCT
        for program in lowered:
            self._add(program, state)
        whole = [parts[0] for parts in self.parts if len(parts) == 1 and isinstance(parts[0], str)]
        self.has_loop = state > 0 and len(whole) == len(programs) and can_loop(self.plans)
        if self.has_loop:
            define_loop(self.module, self.plans, [f"@{name}" for name in whole])

    def _add(self, program: Program, state: int) -> None:
        rows = row_wise(program, program.inputs[state:])
        narrow = {var for var in rows if var.ndim == 2 and var.shape[1] < _NARROW}
        choices = [
            Arrangement(program, chosen, self._in_vectors) for chosen in (set(), narrow, rows)
        ]
        layouts = min(choices, key=self._cycles)
        tasks = schedule(layouts, partial(_fuses, layouts=layouts))
        plan = Plan(layouts, tasks, state, self.plans[-1].end if self.plans else 0)
        self.plans.append(plan)
        self.parts.append([])
        for is_native, group in groupby(plan.tasks, lambda task: self._is_native(task.steps[0])):
            if is_native:
                self.parts[-1].append(self._segment(list(group), plan))
            else:
                self.parts[-1] += [task.steps[0] for task in group]

    def _in_vectors(self, step: Var) -> bool:
        if step.kind != "matmul" or step.dtype.kind != "f" or not primitives.fits_in_vectors(step):
            return primitives.is_supported(step)
        a, b = step.args
        is_matrix = a.ndim == b.ndim == 2 and min(step.shape) > 1
        return bool(is_matrix and step.size * a.shape[1] <= self._largest)

    def _is_native(self, step: Var) -> bool:
        return self._in_vectors(step) or (step.kind == "holds" and primitives.fits_in_vectors(step))

    def _cycles(self, layouts: Arrangement) -> float:
        """A rough estimate, good only for comparing two arrangements of one program."""
        total = 0.0
        for step in layouts.program.steps:
            if is_view(step) or not self._in_vectors(step):
                continue
            whole = step.args[0] if step.kind in primitives.COMBINERS else step
            if (axis := fastest_axis(layouts[whole].strides)) is None:
                continue
            lanes = self._target.vector_bytes // max(4, whole.dtype.itemsize)
            runs = whole.size // whole.shape[axis]
            vectors = runs * -(-whole.shape[axis] // lanes)
            if step.kind == "matmul":
                total += vectors * step.args[0].shape[1] / 2
            elif whole is not step and axis in step.settings["axis"]:
                total += vectors + 4 * step.size
            elif step.kind in LONG_STEPS:  # a short run is over before its steps can overlap
                total += 14 * vectors + 30 * runs * (whole.shape[axis] < 4 * lanes)
            else:
                total += vectors * (3 if step.kind == "copy" else 0.7)
        return total

    def _segment(self, tasks: list[Task], plan: Plan) -> str:
        """Define a function that runs `tasks` on an arena, and returns 1 if a check fails."""
        name, segment = f"segment{len(self.plans)}_{len(self.parts[-1])}", Function()
        has_team = self._is_whole and sum(map(kernels.work, tasks)) >= _WORTH_A_TEAM
        cores = self._target.cores if has_team else 1
        work = [
            [] if t.steps[0].kind == "holds" else kernels.calls(t, plan, self._target, cores)
            for t in tasks
        ]
        most = max((call.scratch_bytes for calls in work for call in calls), default=0)
        self.scratch = [plan.reserve(most) for _ in range(cores)]
        for task, calls in zip(tasks, work, strict=True):
            if not calls:
                place = plan[task.steps[0].args[0]]
                held = segment.load(segment.advance("%arena", place.address, 1), place.dtype, 1)
                segment.return_if(held.compare("eq", 0).scalar(), "i32 1")
            elif len(calls) == 1:
                self._call(segment, calls[0], 0)
            else:
                self.board = self.board or plan.reserve(team.BOARD_BYTES)
                job = self._job(f"@{name}_{segment.fresh()}", calls)
                team.share(self.module, segment, self.board, job, len(calls))
        segment.do("ret i32 0")
        self.module.define(f"i32 @{name}(ptr %arena)", segment)
        return name

    def _job(self, name: str, calls: list[kernels.Call]) -> str:
        """Define a function that makes one of `calls`."""
        job = Function()
        cases = " ".join(f"i64 {piece}, label %piece{piece}" for piece in range(len(calls)))
        job.do(f"switch i64 %piece, label %piece0 [{cases}]")
        for piece, call in enumerate(calls):
            job.start_block(f"piece{piece}")
            self._call(job, call, piece)
            job.do("ret void")
        self.module.define(f"internal void {name}(ptr %arena, i64 %piece)", job)
        return name

    def _call(self, caller: Function, call: kernels.Call, piece: int) -> None:
        addresses = call.addresses + [self.scratch[piece]] * (call.scratch_bytes > 0)
        pointers = [f"ptr {caller.advance('%arena', address, 1)}" for address in addresses]
        name = self.module.kernel(call.function, len(pointers))
        caller.do(f"call void {name}({', '.join(pointers)})")


class NativeCode:
    """Programs compiled into this process."""

    def __init__(self, programs: Sequence[Program], state: int, target: Target | None) -> None:
        target = target or host()
        assembly = Assembly(programs, state, target)
        self.plans = assembly.plans
        self._engine = load(assembly.module.text, target)
        self._team = None
        if assembly.board is not None:
            self._team = team.Team(self._engine, assembly.board, target.cores - 1)
        self.binders = [*map(self._binder, self.plans, assembly.parts)]
        self.loop = BatchLoop(self._engine, self.plans, self._team) if assembly.has_loop else None

    def _binder(self, plan: Plan, parts: list[str | Var]) -> Callable[[Array], Callable[[], Any]]:
        if len(parts) == 1 and isinstance(parts[0], str):
            is_long = sum(map(kernels.work, plan.tasks)) >= _WORTH_WAKING_IT
            return partial(_bind, self._function(parts[0]), self._team if is_long else None)
        source = Source(plan)
        for part in parts:
            if isinstance(part, str):
                source.add_native(self._function(part))
            else:
                source.add_step(part)
        return source.bind

    def _function(self, name: str) -> Any:
        return _SEGMENT(self._engine.get_function_address(name))


def _largest_product(target: Target) -> int:
    if not target.triple.startswith("x86"):  # BLAS may have matrix units there
        return _SMALL_PRODUCT
    return 1 << 31 if target.cores < MOST_CORES else 1 << 26  # and here, more cores than we use


def _bind(function: Any, helpers: team.Team | None, arena: Array) -> Callable[[], Any]:
    call = partial(function, ctypes.c_void_p(arena.ctypes.data))
    return call if helpers is None else partial(helpers.run, arena, call)


def _fuses(step: Var, layouts: Arrangement) -> bool:
    if step.kind != "copy" or step.dtype.itemsize < 4:
        return primitives.is_supported(step)
    is_transposing = crosses(layouts[step.args[0]].strides, layouts[step].strides)
    return primitives.is_supported(step) and not is_transposing

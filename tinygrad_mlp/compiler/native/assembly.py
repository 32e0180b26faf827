"""From plans to the IR of functions that call their kernels in turn."""

from collections.abc import Sequence
from itertools import groupby

from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import kernels, team
from tinygrad_mlp.compiler.native.batches import can_loop, define_loop
from tinygrad_mlp.compiler.native.ir import Function, Module
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.planning import Planner
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task

_WORTH_A_TEAM = 3 << 19  # in the units of `kernels.work`


class Assembly:
    """The IR of some programs. Each is a list of parts: a function's name, or a step for NumPy."""

    def __init__(self, programs: Sequence[Program], state: int, target: Target) -> None:
        self.module = Module()
        self.plans: list[Plan] = []
        self.parts: list[list[str | Var]] = []
        self.board: int | None = None  # where the team's board is, if there is a team
        self._target = target
        self._scratch: list[int] = []  # spare memory for each piece of the current segment's tasks
        lowered = [Lowering().run(program) for program in programs]
        self._planner = Planner(lowered, target)
        for program in lowered:
            self._add(self._planner.plan(program, state, self.plans[-1].end if self.plans else 0))
        self.is_one_call = all([type(part) for part in parts] == [str] for parts in self.parts)
        self.has_loop = state > 0 and self.is_one_call and can_loop(self.plans)
        if self.has_loop:
            define_loop(self.module, self.plans, [f"@{name}" for (name,) in self.parts])

    def _add(self, plan: Plan) -> None:
        self.plans.append(plan)
        self.parts.append([])
        for is_native, group in groupby(plan.tasks, lambda t: self._planner.is_native(t.steps[0])):
            if is_native:
                self.parts[-1].append(self._segment(list(group), plan))
            else:
                self.parts[-1] += [task.steps[0] for task in group]

    def _segment(self, tasks: list[Task], plan: Plan) -> str:
        """Define a function that runs `tasks` on an arena, and returns 1 if a check fails."""
        name, segment = f"segment{len(self.plans)}_{len(self.parts[-1])}", Function()
        has_team = self._planner.is_whole and sum(map(kernels.work, tasks)) >= _WORTH_A_TEAM
        cores = self._target.cores if has_team else 1
        work = [
            [] if t.steps[0].kind == "holds" else kernels.calls(t, plan, self._target, cores)
            for t in tasks
        ]
        most = max((call.scratch_bytes for calls in work for call in calls), default=0)
        self._scratch = [plan.reserve(most) for _ in range(cores)]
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
        addresses = call.addresses + [self._scratch[piece]] * (call.scratch_bytes > 0)
        pointers = [f"ptr {caller.advance('%arena', address, 1)}" for address in addresses]
        name = self.module.kernel(call.function, len(pointers))
        caller.do(f"call void {name}({', '.join(pointers)})")

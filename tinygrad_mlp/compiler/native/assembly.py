"""From plans to the IR of functions that call their kernels in turn."""

from collections.abc import Sequence
from itertools import chain, count, groupby

from tinygrad_mlp.compiler.memory import Place, Plan
from tinygrad_mlp.compiler.native import kernels, team
from tinygrad_mlp.compiler.native.batches import can_loop, define_loop
from tinygrad_mlp.compiler.native.ir import Function, Module
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.planning import Planner
from tinygrad_mlp.compiler.native.rounds import Round, deal
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task

_WORTH_A_TEAM = 3 << 19  # in the units of `kernels.work`


class Assembly:
    """The IR of some programs. Each is a list of parts: a function's name, or a step for NumPy."""

    def __init__(
        self, programs: Sequence[Program], state: int, target: Target, in_bursts: bool = False
    ) -> None:
        self.module = Module()
        self.plans: list[Plan] = []
        self.parts: list[list[str | Var]] = []
        self.board: int | None = None  # where the team's board is, if there is a team
        self._target = target
        self._scratch: dict[int, range] = {}  # spare memory for each piece of a job
        self._jobs = count()
        lowered = [Lowering().run(program) for program in programs]
        self._planner = Planner(lowered, target)
        least_work = 0 if in_bursts else team.WORTH_WAKING_HELPERS
        lowered[0] = self._planner.in_shards(lowered[0], state, least_work)
        for program in lowered:
            self._add(self._planner.plan(program, state, self.plans[-1].end if self.plans else 0))
        self.is_one_call = all([type(part) for part in parts] == [str] for parts in self.parts)
        self.has_loop = in_bursts and self.is_one_call and can_loop(self.plans)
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
        is_large = self._planner.is_whole and sum(map(kernels.work, tasks)) >= _WORTH_A_TEAM
        has_shards = any(task.shard is not None for task in tasks)
        cores = self._target.cores if is_large or has_shards else 1
        for is_check, group in groupby(tasks, lambda task: task.steps[0].kind == "assertion"):
            if is_check:
                for check in group:
                    _leave_unless(segment, plan[check.steps[0].args[0]])
            else:
                for dealt in deal(list(group), plan, self._target, cores):
                    self._run(segment, dealt, plan, shared=cores > 1 and dealt.is_worth_sharing)
        segment.do("ret i32 0")
        self.module.define(f"i32 @{name}(ptr %arena)", segment, only_calls=True)
        return name

    def _run(self, segment: Function, dealt: Round, plan: Plan, shared: bool) -> None:
        """Make a round's calls from `segment`, or post them as a job with a piece per worker."""
        pieces = [calls for _, calls in sorted(dealt.calls.items())]
        if not shared:
            for call in chain(*pieces):
                self._call(segment, call, 0, plan)
            return
        job = Function()
        cases = " ".join(f"i64 {piece}, label %piece{piece}" for piece in range(len(pieces)))
        job.do(f"switch i64 %piece, label %piece0 [{cases}]")
        for piece, calls in enumerate(pieces):
            job.start_block(f"piece{piece}")
            for call in calls:
                self._call(job, call, piece, plan)
            job.do("ret void")
        name = f"@job{next(self._jobs)}"
        self.module.define(f"internal void {name}(ptr %arena, i64 %piece)", job, only_calls=True)
        self.board = self.board or plan.reserve(team.BOARD_BYTES)
        team.share(self.module, segment, self.board, name, len(pieces))

    def _call(self, caller: Function, call: kernels.Call, piece: int, plan: Plan) -> None:
        addresses = call.addresses
        if call.scratch_bytes:
            spare = self._scratch.get(piece, range(0))
            if len(spare) < call.scratch_bytes:
                plan.reserve(call.scratch_bytes)
                spare = self._scratch[piece] = plan.reserved[-1]
            addresses = [*addresses, spare.start]
        pointers = [f"ptr {caller.advance('%arena', address, 1)}" for address in addresses]
        name = self.module.kernel(call.function, len(pointers))
        caller.do(f"call void {name}({', '.join(pointers)})")


def _leave_unless(segment: Function, condition: Place) -> None:
    held = segment.load(segment.advance("%arena", condition.address, 1), condition.dtype, 1)
    segment.return_if(held.compare("eq", 0).scalar(), "i32 1")

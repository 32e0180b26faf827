"""From programs to one table of kernel calls."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple

from tinygrad_mlp.compiler.memory import MemoryMap, Plan
from tinygrad_mlp.compiler.native import batches, kernels, team
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.planning import Planner
from tinygrad_mlp.compiler.native.rounds import Round, deal
from tinygrad_mlp.compiler.native.runtime import Call, Kernel, Table
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.compiler.tasks import Task

_WORTH_A_TEAM = 3 << 19  # in the units of `kernels.work`


class Calls(NamedTuple):
    """The table, and what it takes to run it. These are plain numbers, which a cache can keep."""

    words: list[int]
    uses: dict[str, list[int]]  # where each kernel's address belongs
    starts: list[int]  # where each program's calls begin,
    fetching_starts: list[int]  # or the calls before them that fetch a batch
    work: list[int]
    board: int | None  # the arena address of the team's board, if there is a team
    orders: int | None  # and that of the orders for the loop over batches


class Assembly:
    """The calls of some programs, their kernels, and by position the pauses for NumPy."""

    def __init__(
        self, programs: Sequence[Program], state: int, target: Target, in_bursts: bool = False
    ) -> None:
        self.kernels: dict[str, Kernel] = {}
        self.pauses: dict[int, Source] = {}
        self._target, self._table = target, Table()
        self._board: int | None = None
        self._scratch: dict[int, range] = {}  # spare memory for each piece of a job
        lowered = [Lowering().run(program) for program in programs]
        self._planner = Planner(lowered, target)
        least_work = 0 if in_bursts else team.WORTH_WAKING_HELPERS
        lowered[0] = self._planner.in_shards(lowered[0], state, least_work)

        self.plans: list[Plan] = []
        for program in lowered:
            start = self.plans[-1].end if self.plans else 0
            self.plans.append(self._planner.plan(program, state, start))
        orders = None
        if in_bursts and all(batches.can_loop(plan.inputs, plan.outputs) for plan in self.plans):
            orders = self.plans[-1].reserve(batches.orders_bytes(len(self.plans[0].inputs)))

        table, starts, fetching_starts, work = self._table, [], [], []
        for plan in self.plans:
            fetching_starts.append(len(table.words))
            if orders is not None:
                self._call(batches.fetch(plan.inputs, orders))
            starts.append(len(table.words))
            work.append(sum(map(kernels.work, plan.tasks)))
            self._add(plan, work[-1])
        self.memory = MemoryMap.of(self.plans)
        self.calls = Calls(
            table.words, table.uses, starts, fetching_starts, work, self._board, orders
        )

    def _add(self, plan: Plan, work: int) -> None:
        is_large = work >= _WORTH_A_TEAM and not self._planner.uses_blas
        has_shards = any(task.shard is not None for task in plan.tasks)
        cores = self._target.cores if is_large or has_shards else 1
        for role, group in groupby(plan.tasks, _role):
            if role == "kernels":
                for dealt in deal(list(group), plan, self._target, cores):
                    self._run(dealt, shared=cores > 1 and dealt.is_worth_sharing)
            elif role == "checks":
                for task in group:
                    self._table.call("check", [plan[task.steps[0].args[0]].address])
            else:
                source = self.pauses[self._table.pause()] = Source(plan)
                for task in group:
                    source.add_step(task.steps[0])
        self._table.end()

    def _run(self, dealt: Round, shared: bool) -> None:
        """Make a round's calls in turn, or post them as a job with a piece per worker."""
        pieces, table = [calls for _, calls in sorted(dealt.calls.items())], self._table
        if not shared:
            for call in chain(*pieces):
                self._call(call)
            return
        self._board = self._board or self.plans[-1].reserve(team.BOARD_BYTES)
        job = table.call("share", [self._board, len(pieces), *[0] * (len(pieces) + 1)])
        for piece, calls in enumerate(pieces):
            table.words[job + 2 + piece] = len(table.words) - job
            for call in calls:
                self._call(call, piece)
            table.end()
        table.words[job + 2 + len(pieces)] = len(table.words) - job

    def _call(self, call: Call, piece: int = 0) -> None:
        words = [*call.kernel.numbers, *call.addresses]
        if call.scratch_bytes:
            if len(self._scratch.get(piece, ())) < call.scratch_bytes:
                self.plans[-1].reserve(call.scratch_bytes)
                self._scratch[piece] = self.plans[-1].reserved[-1]
            words.append(self._scratch[piece].start)
        self.kernels[call.kernel.name] = call.kernel
        self._table.call(call.kernel.name, words)


def _role(task: Task) -> str:
    if not task.can_stop:
        return "kernels"
    return "checks" if task.steps[0].kind == "assertion" else "numpy"

"""Deal tasks out to workers, in rounds. Within a round, no worker has to wait for another."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import groupby

from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import kernels
from tinygrad_mlp.compiler.native.runtime import Call
from tinygrad_mlp.compiler.native.target import Target
from tinygrad_mlp.compiler.tasks import Task

_WORTH_HANDING_OVER = 1 << 13  # in the units of `kernels.work`


class Round:
    """The calls that each worker makes, in order, and how much work they come to."""

    def __init__(self) -> None:
        self.calls: dict[int, list[Call]] = defaultdict(list)
        self.work: dict[int, float] = defaultdict(float)
        # By an array's address: the workers, and the tasks that several share, that touch it.
        self._readers: dict[int, set[Hashable]] = defaultdict(set)
        self._writers: dict[int, set[Hashable]] = defaultdict(set)

    @property
    def is_worth_sharing(self) -> bool:
        return sum(self.work.values()) - max(self.work.values()) >= _WORTH_HANDING_OVER

    def admit(self, task: Task, pieces: list[kernels.Piece], plan: Plan, cores: int) -> bool:
        """Add `task`, unless it would have to wait for another worker."""
        reads = {plan.home(var) for var in task.operands}
        writes = {plan.home(step) for step in task.steps if plan.is_stored(step)}
        # Whoever writes what this task touches, or reads what it writes, has to finish first.
        ahead = {who for address in reads | writes for who in self._writers[address]}
        ahead |= {who for address in writes for who in self._readers[address]}

        if len(pieces) > 1:
            who: Hashable = task
            workers = list(range(len(pieces)))
        else:
            who = self._worker_for(task, ahead, cores)
            workers = [who]
        if not ahead <= {who}:  # only a worker's own earlier calls are sure to have finished
            return False
        for worker, calls in zip(workers, pieces, strict=True):
            self.calls[worker] += calls
            self.work[worker] += kernels.work(task) / len(pieces)
        for addresses, users in ((reads, self._readers), (writes, self._writers)):
            for address in addresses:
                users[address].add(who)
        return True

    def _worker_for(self, task: Task, ahead: set[Hashable], cores: int) -> int:
        if task.shard is not None:
            return task.shard
        if followed := [who for who in ahead if isinstance(who, int)]:
            return followed[0]
        if kernels.work(task) < _WORTH_HANDING_OVER:
            return 0
        return min(range(cores), key=lambda worker: self.work.get(worker, 0))


def deal(tasks: list[Task], plan: Plan, target: Target, cores: int) -> list[Round]:
    """Each worker keeps the order of `tasks`. A new round begins wherever one must."""
    rounds, writer = [], kernels.Kernels(plan, target)
    if cores == 1:  # there is nobody to wait for
        rounds.append(Round())
        rounds[0].calls[0] = [call for task in tasks for call in writer.pieces(task, 1)[0]]
        return rounds
    for is_common, stage in groupby(tasks, lambda task: task.shard is None):
        rounds.append(Round())
        for task in stage:
            pieces = writer.pieces(task, cores if is_common else 1)
            while not rounds[-1].admit(task, pieces, plan, cores):
                rounds.append(Round())
    return rounds

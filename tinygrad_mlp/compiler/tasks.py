"""Group steps into tasks. Steps that run over the same elements can share one loop.

Within a loop, values pass from step to step in registers, so a chain such as an optimizer's whole
update reads and writes memory once.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tinygrad_mlp.compiler.layout import Arrangement, fastest_axis, is_view
from tinygrad_mlp.compiler.program import Var

_CACHED_ELEMENTS = 8192  # an array this small stays in cache, whichever way a loop crosses it
_MOST_STEPS = 96  # in one loop, which LLVM compiles in one go, deaf to Ctrl-C


@dataclass(eq=False)
class Task:
    """One step by itself, or a loop of elementwise steps and reductions over one shape."""

    steps: list[Var] = field(default_factory=list)
    domain: tuple[tuple[int, ...], int | None] | None = None  # a loop's shape and fastest axis
    reduced: tuple[int, ...] | None = None  # the axes that a loop's reductions all reduce
    rank: tuple[int, ...] = ()  # tasks run in the order of their ranks
    can_stop: bool = False  # whether a run may end here

    @property
    def shard(self) -> int | None:
        return self.steps[-1].shard

    @cached_property
    def operands(self) -> list[Var]:
        """What the task reads from memory, once it has all its steps."""
        own = set(self.steps)
        return list(dict.fromkeys(v for step in self.steps for v in step.sources if v not in own))


def schedule(
    arrangement: Arrangement, fuses: Callable[[Var], bool], can_stop: Callable[[Var], bool]
) -> list[Task]:
    """The tasks of a program, in an order in which they can run."""
    return _Scheduler(arrangement, fuses).tasks(can_stop)


class _Scheduler:
    """An elementwise step waits until its value is needed in memory. Then it, and the waiting
    steps behind it, join the loop that makes their last operand, or start one just after it."""

    def __init__(self, arrangement: Arrangement, fuses: Callable[[Var], bool]) -> None:
        self.layouts = arrangement
        self.fuses = fuses
        self.program = arrangement.program
        self.position = {step: k for k, step in enumerate(self.program.steps)}
        self.uses = Counter(var for step in self.program.steps for var in step.sources)
        self.task_of: dict[Var, Task] = {}
        self.waiting: set[Var] = set()
        self.ranks = itertools.count()

    def tasks(self, can_stop: Callable[[Var], bool]) -> list[Task]:
        for step in self.program.steps:
            if self.layouts[step].base is not step:
                continue
            if is_view(step) or not self.fuses(step):
                self._require(step.sources)
                self.task_of[step] = Task([step], rank=(next(self.ranks),), can_stop=can_stop(step))
                continue
            self._require([var for var in step.sources if not self._in_step_with(var, step)])
            self.waiting.add(step)
            if not step.is_elementwise:
                self._place(step)
        self._require(self.program.outputs)
        tasks = sorted(set(self.task_of.values()), key=lambda task: task.rank)
        return self._shards_together(self._stops_first(tasks))

    def _makers(self, task: Task) -> list[Task]:
        bases = (self.layouts[var].base for var in task.operands)
        return [self.task_of[base] for base in bases if base in self.task_of]

    def _shards_together(self, tasks: list[Task]) -> list[Task]:
        """Stages of common tasks alternate with stages of the shards', as few as can be."""
        stage: dict[Task, int] = {}
        for task in tasks:
            earliest = max((stage[maker] for maker in self._makers(task)), default=0)
            is_shards_turn = earliest % 2 == 1
            stage[task] = earliest if is_shards_turn == (task.shard is not None) else earliest + 1
        return sorted(tasks, key=stage.__getitem__)

    def _stops_first(self, tasks: list[Task]) -> list[Task]:
        """State can be updated in place only once the run is sure to reach its end."""
        urgent = {task for task in tasks if task.can_stop}
        for task in reversed(tasks):
            if task in urgent:
                urgent.update(self._makers(task))
        return sorted(tasks, key=lambda task: task not in urgent)

    def _require(self, variables: list[Var]) -> None:
        for var in variables:
            if (base := self.layouts[var].base) in self.waiting:
                self._place(base)

    def _domain(self, step: Var) -> tuple[tuple[int, ...], int | None]:
        whole = step if step.is_elementwise else step.args[0]
        return whole.shape, fastest_axis(self.layouts[whole].strides)

    def _in_step_with(self, source: Var, step: Var) -> bool:
        """Whether `step` could take each element of `source` as soon as it is computed."""
        if not source.is_elementwise or self._domain(source) != self._domain(step):
            return False
        return not self._crosses_large_array(step) or self.uses[source] == 1

    def _crosses_large_array(self, step: Var) -> bool:
        """A reduction down the slow axis jumps through memory; other work should not follow it."""
        if step.is_elementwise or step.args[0].size <= _CACHED_ELEMENTS:
            return False
        return self._domain(step)[1] not in step.settings["axis"]

    def _place(self, last: Var) -> None:
        steps, unvisited = [], [last]
        while unvisited:
            if (step := unvisited.pop()) in self.waiting:
                self.waiting.remove(step)
                steps.append(step)
                unvisited += step.sources
        steps.sort(key=self.position.__getitem__)
        for start in range(0, len(steps), _MOST_STEPS):
            self._join_or_start(steps[start : start + _MOST_STEPS])

    def _join_or_start(self, steps: list[Var]) -> None:
        last = steps[-1]
        reduced = None if last.is_elementwise else last.settings["axis"]

        makers = {
            (var, step): maker
            for step in steps
            for var in step.sources
            if (maker := self.task_of.get(self.layouts[var].base))
        }
        task = max(makers.values(), key=lambda maker: maker.rank, default=Task(rank=(-1,)))
        joins = (
            task.domain == self._domain(last)
            and len(task.steps) + len(steps) <= _MOST_STEPS
            and (reduced is None or task.reduced in (None, reduced))
            and not any(map(self._crosses_large_array, [last, *task.steps]))
            and all(self._in_step_with(*use) for use, maker in makers.items() if maker is task)
        )
        if not joins:
            task = Task(domain=self._domain(last), rank=(*task.rank, next(self.ranks)))
        task.steps += steps
        task.reduced = task.reduced if reduced is None else reduced
        self.task_of.update(dict.fromkeys(steps, task))

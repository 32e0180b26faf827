"""Give every array its place in one block of memory, the arena.

A program's first inputs are its state, and its first outputs are that state's next values. They
stay at the front of the arena from one run to the next, and are updated in place.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.layout import Arrangement
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.tasks import Task
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.ops.define import OPS

# A cache line. One spare line follows each array, so that arrays whose sizes are powers of two
# do not all compete for the same cache sets.
LINE = 64


class Place(NamedTuple):
    """An array in the arena."""

    address: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype[Any]

    @property
    def byte_strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    def view(self, arena: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, arena, self.address, self.byte_strides)

    def part(self, axis: int, run: range) -> "Place":
        address = self.address + run.start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], len(run), *self.shape[axis + 1 :])
        return self._replace(address=address, shape=shape)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Place":
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return Place(self.address, shape, strides, self.dtype)

    def transposed(self) -> "Place":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def matrix(self) -> "Place":
        """The first matrix of a stack."""
        return self._replace(shape=self.shape[-2:], strides=self.strides[-2:])


class Plan:
    """Tasks, and the places of what they read and write. All but the state is after `start`."""

    def __init__(self, layouts: Arrangement, tasks: list[Task], state: int, start: int) -> None:
        self.tasks = tasks
        self._layouts = layouts
        self._addresses: dict[Var, int] = {}
        self.reserved: list[range] = []
        self.end = 0
        program = layouts.program
        for var in program.inputs[:state]:
            self._addresses[var] = self._fresh(var)
        self.state_bytes, self.end = self.end, max(self.end, start)

        self._last_reader = {layouts[v].base: task for task in tasks for v in task.operands}
        self.constants = [var for var in self._last_reader if var.constant is not None]
        for var in program.inputs[state:] + self.constants:
            self._addresses[var] = self._fresh(var)
        updates = list(zip(program.inputs[:state], program.outputs[:state], strict=True))
        self.updated = [old is not new for old, new in updates]
        copies = self._update_in_place([(old, new) for old, new in updates if old is not new])
        self._allocate({layouts[var].base for var in program.outputs})
        for old, new in copies:
            copy = Var(new.shape, new.dtype, OPS["copy"], (new,))
            self._addresses[copy] = self._addresses[old]
            tasks.append(Task([copy]))

        self.state = [self[var] for var in program.inputs[:state]]
        self.inputs = [self[var] for var in program.inputs[state:]]
        self.outputs = [self[var] for var in program.outputs[state:]]

    def __getitem__(self, var: Var) -> Place:
        base, offset, strides = self._layouts[var]
        address = self._addresses[base] + offset * var.dtype.itemsize
        return Place(address, var.shape, strides, var.dtype)

    def home(self, var: Var) -> int:
        """The address of the whole array of which `var` is a view."""
        return self._addresses[self._layouts[var].base]

    def is_stored(self, step: Var) -> bool:
        """Whether the step's result goes to memory, rather than only to others in its loop."""
        return step in self._addresses

    def reserve(self, size: int) -> int:
        """The address of `size` bytes that nothing else uses."""
        address, self.end = self.end, self.end + -(-size // LINE) * LINE + LINE
        self.reserved.append(range(address, address + size))
        return address

    def _fresh(self, var: Var) -> int:
        return self.reserve(_footprint(var))

    def _update_in_place(self, updates: list[tuple[Var, Var]]) -> list[tuple[Var, Var]]:
        """Put each new value where the old one is, if nothing reads that later and the run can
        no longer stop. Return the others, which have to be copied there at the end."""
        turn = {step: k for k, task in enumerate(self.tasks) for step in task.steps}
        last_stop = max((k for k, task in enumerate(self.tasks) if task.can_stop), default=-1)
        others = []
        for old, new in updates:
            base, reader = self._layouts[new].base, self._last_reader.get(old)
            task = self.tasks[turn[base]]
            is_free = reader is None or turn[reader.steps[0]] < turn[base]
            is_free = is_free or (reader is task and self._can_replace(old, base, task))
            if is_free and turn[base] > last_stop and base not in self._addresses:
                self._addresses[base] = self._addresses[old]
            else:
                others.append((old, new))
        return others

    def _can_replace(self, old: Var, new: Var, task: Task) -> bool:
        """Whether `task` reads each element of `old` only to make that same element of `new`."""
        if new.kind == "add_to_rows":  # of its arguments, that is true only of the table
            if old in (self._layouts[arg].base for arg in new.args[:2]):
                return False
        elif not new.is_elementwise:
            return False
        if (old.size, old.dtype) != (new.size, new.dtype):
            return False
        wanted = (new.shape, 0, self._layouts[new].strides)
        readings = [var for var in task.operands if self._layouts[var].base is old]
        return all((var.shape, *self._layouts[var][1:]) == wanted for var in readings)

    def _allocate(self, outputs: set[Var]) -> None:
        """Hand memory on as soon as it is free: what was just used is still in the cache.

        Each shard reuses only its own, or it would have to wait for the others.
        """
        free: dict[tuple[int, int | None], list[int]] = defaultdict(list)
        for task in self.tasks:
            bases = dict.fromkeys(self._layouts[var].base for var in task.operands)
            dying = [v for v in bases if v.op and self._last_reader[v] is task and v not in outputs]
            for step in task.steps:
                is_needed = step in self._last_reader or step in outputs or task.domain is None
                if step in self._addresses or not is_needed:
                    continue
                if heir := next((old for old in dying if self._can_replace(old, step, task)), None):
                    dying.remove(heir)
                    self._addresses[step] = self._addresses[heir]
                else:
                    spare = free[_footprint(step), task.shard]
                    self._addresses[step] = spare.pop() if spare else self._fresh(step)
            for var in dying:
                free[_footprint(var), var.shard].append(self._addresses[var])


class MemoryMap(NamedTuple):
    """What a caller has to know of the plans of some programs that share their state."""

    size: int
    state_bytes: int
    updated: list[bool]  # whether any program changes that part of the state
    state: list[Place]
    inputs: list[list[Place]]
    outputs: list[list[Place]]
    constants: list[tuple[Place, Array]]

    @classmethod
    def of(cls, plans: list[Plan]) -> "MemoryMap":
        return cls(
            plans[-1].end,
            plans[0].state_bytes,
            [any(flags) for flags in zip(*(plan.updated for plan in plans), strict=True)],
            plans[0].state,
            [plan.inputs for plan in plans],
            [plan.outputs for plan in plans],
            [(plan[var], np.asarray(var.constant)) for plan in plans for var in plan.constants],
        )

    def to_json(self) -> list[Any]:
        def rows(places: list[Place]) -> list[Any]:
            return [(*place[:-1], place.dtype.str) for place in places]

        return [
            *(self.size, self.state_bytes, self.updated, rows(self.state)),
            *([*map(rows, self.inputs)], [*map(rows, self.outputs)]),
            rows([place for place, _ in self.constants]),
            [array.tobytes().hex() for _, array in self.constants],
        ]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "MemoryMap":
        def places(rows: list[Any]) -> list[Place]:
            return [Place(at, tuple(n), tuple(by), np.dtype(code)) for at, n, by, code in rows]

        size, state_bytes, updated, state, inputs, outputs, constants, contents = fields
        filled = [
            (place, np.frombuffer(bytes.fromhex(digits), place.dtype).reshape(place.shape))
            for place, digits in zip(places(constants), contents, strict=True)
        ]
        ends = [*map(places, inputs)], [*map(places, outputs)]
        return cls(size, state_bytes, updated, places(state), *ends, filled)


def _footprint(var: Var) -> int:
    return var.size * var.dtype.itemsize


def new_arena(size: int) -> Array:
    """Zeroed memory that starts on a cache line."""
    memory = np.zeros(size + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + size]

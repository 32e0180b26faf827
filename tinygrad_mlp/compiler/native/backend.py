"""Programs compiled into this process. What has no kernel is left to NumPy, in between."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import kernels, team
from tinygrad_mlp.compiler.native.assembly import Assembly
from tinygrad_mlp.compiler.native.batches import BatchLoop
from tinygrad_mlp.compiler.native.target import Target, host, load
from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.dispatch import Array

_SEGMENT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


class NativeCode:
    """For each program a plan and a way to run it; and if they allow, the loop over batches."""

    def __init__(
        self, programs: Sequence[Program], state: int, target: Target | None, in_bursts: bool
    ) -> None:
        target = target or host()
        assembly = Assembly(programs, state, target, in_bursts)
        self.plans, self.is_one_call = assembly.plans, assembly.is_one_call
        self._engine = load(assembly.module.text, target)
        self._team = None
        if assembly.board is not None:
            self._team = team.Team(
                self._engine, assembly.board, target.cores - 1, _work(self.plans[0])
            )
        self.binders = [*map(self._binder, self.plans, assembly.parts)]
        self.loop = BatchLoop(self._engine, self.plans, self._team) if assembly.has_loop else None

    def _binder(self, plan: Plan, parts: list[str | Var]) -> Callable[[Array], Callable[[], Any]]:
        if len(parts) == 1 and isinstance(parts[0], str):
            is_long = _work(plan) >= team.WORTH_WAKING_HELPERS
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


def _work(plan: Plan) -> int:
    return sum(map(kernels.work, plan.tasks))


def _bind(function: Any, helpers: team.Team | None, arena: Array) -> Callable[[], Any]:
    call = partial(function, ctypes.c_void_p(arena.ctypes.data))
    return call if helpers is None else partial(helpers.run, arena, call)

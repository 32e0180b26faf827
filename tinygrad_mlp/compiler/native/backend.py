"""From programs to native functions. What has no kernel here is left to NumPy, in between."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from tinygrad_mlp.compiler.layout import Arrangement, fastest_axis, is_view, row_wise
from tinygrad_mlp.compiler.memory import Plan
from tinygrad_mlp.compiler.native import primitives
from tinygrad_mlp.compiler.native.batches import BatchLoop, can_loop, define_loop
from tinygrad_mlp.compiler.native.ir import Function, Module
from tinygrad_mlp.compiler.native.loops import LoopKernel
from tinygrad_mlp.compiler.native.lowering import Lowering
from tinygrad_mlp.compiler.native.matmul import matmul_kernel
from tinygrad_mlp.compiler.native.target import Target, host, load
from tinygrad_mlp.compiler.native.transpose import transpose_kernel
from tinygrad_mlp.compiler.numpy_source import Source
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.tasks import Task, schedule

LARGEST_PRODUCT = 1 << 21  # multiplications; beyond this, BLAS and its threads are faster
_SEGMENT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


class Assembly:
    """The IR of some programs. Each is a list of parts: a function's name, or a step for NumPy."""

    def __init__(self, programs: Sequence[Program], state: int, target: Target) -> None:
        self.module = Module()
        self.plans: list[Plan] = []
        self.parts: list[list[str | Var]] = []
        self._target = target
        for program in programs:
            layouts = self._arrange(Lowering().run(program), state)
            tasks = schedule(layouts, partial(_fuses, layouts=layouts))
            plan = Plan(layouts, tasks, state, self.plans[-1].end if self.plans else 0)
            self.plans.append(plan)
            self.parts.append([])
            for is_native, group in groupby(plan.tasks, _is_native):
                if is_native:
                    self.parts[-1].append(self._segment(list(group), plan))
                else:
                    self.parts[-1] += [task.steps[0] for task in group]
        whole = [parts[0] for parts in self.parts if len(parts) == 1 and isinstance(parts[0], str)]
        self.has_loop = state > 0 and len(whole) == len(programs) and can_loop(self.plans)
        if self.has_loop:
            define_loop(self.module, self.plans, [f"@{name}" for name in whole])

    def _arrange(self, program: Program, state: int) -> Arrangement:
        """Lay the batch's matrices out by rows or by columns, whichever fills vectors better."""
        rows = row_wise(program, program.inputs[state:])
        choices = [Arrangement(program, chosen, _in_vectors) for chosen in (set(), rows)]
        return min(choices, key=self._cycles)

    def _cycles(self, layouts: Arrangement) -> float:
        """A rough estimate, good only for comparing two arrangements of one program."""
        total = 0.0
        for step in layouts.program.steps:
            if is_view(step) or not _in_vectors(step):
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
            else:
                total += vectors * {"copy": 3, "exp": 6, "tanh": 8}.get(step.kind, 0.7)
        return total

    def _segment(self, tasks: list[Task], plan: Plan) -> str:
        """Define a function that runs `tasks` on an arena, and returns 1 if a check fails."""
        segment = Function()
        for task in tasks:
            step = task.steps[0]
            if step.kind == "holds":
                place = plan[step.args[0]]
                held = segment.load(segment.advance("%arena", place.address, 1), place.dtype, 1)
                segment.return_if(held.compare("eq", 0).scalar(), "i32 1")
                continue
            kernel, addresses = self._kernel(task, plan)
            pointers = [f"ptr {segment.advance('%arena', address, 1)}" for address in addresses]
            name = self.module.kernel(kernel, len(pointers))
            segment.do(f"call void {name}({', '.join(pointers)})")
        segment.do("ret i32 0")
        name = f"segment{len(self.plans)}_{len(self.parts[-1])}"
        self.module.define(f"i32 @{name}(ptr %arena)", segment)
        return name

    def _kernel(self, task: Task, plan: Plan) -> tuple[Function, list[int]]:
        step = task.steps[0]
        if step.kind == "matmul":
            a, b, out = plan[step.args[0]], plan[step.args[1]], plan[step]
            if out.strides[1] > 1:  # a transposed product is the reversed product of transposes
                a, b, out = b.transposed(), a.transposed(), out.transposed()
            return matmul_kernel(a, b, out, self._target), [a.address, b.address, out.address]
        if task.domain is None and _crosses(plan[step.args[0]].strides, plan[step].strides):
            source, out = plan[step.args[0]], plan[step]
            return transpose_kernel(source, out, self._target), [source.address, out.address]
        loop = LoopKernel(task, plan, self._target)
        return loop.function, loop.addresses


class NativeCode:
    """Programs compiled into this process."""

    def __init__(self, programs: Sequence[Program], state: int, target: Target | None) -> None:
        target = target or host()
        assembly = Assembly(programs, state, target)
        self.plans = assembly.plans
        self._engine = load(assembly.module.text, target)
        self.runners = [*map(self._runner, self.plans, assembly.parts)]
        self.loop = BatchLoop(self._engine, self.plans) if assembly.has_loop else None

    def _runner(self, plan: Plan, parts: list[str | Var]) -> Any:
        if len(parts) == 1 and isinstance(parts[0], str):
            return self._function(parts[0])
        source = Source(plan)
        for part in parts:
            if isinstance(part, str):
                source.add_native(self._function(part))
            else:
                source.add_step(part)
        source.finish()
        return source

    def _function(self, name: str) -> Any:
        return _SEGMENT(self._engine.get_function_address(name))


def _is_small_product(step: Var) -> bool:
    if step.kind != "matmul" or step.dtype.kind != "f" or not primitives.fits_in_vectors(step):
        return False
    a, b = step.args
    return bool(
        a.ndim == b.ndim == 2 and a.size * b.shape[1] <= LARGEST_PRODUCT and min(step.shape) > 1
    )


def _in_vectors(step: Var) -> bool:
    return primitives.is_supported(step) or _is_small_product(step)


def _crosses(source: tuple[int, ...], out: tuple[int, ...]) -> bool:
    """Whether matrices with these strides have their adjacent elements along different axes."""
    return len(out) == 2 and 0 not in source + out and source[1 - out.index(1)] == 1


def _fuses(step: Var, layouts: Arrangement) -> bool:
    if step.kind != "copy" or step.dtype.itemsize < 4:
        return primitives.is_supported(step)
    is_transposing = _crosses(layouts[step.args[0]].strides, layouts[step].strides)
    return primitives.is_supported(step) and not is_transposing


def _is_native(task: Task) -> bool:
    step = task.steps[0]
    return _in_vectors(step) or (step.kind == "holds" and primitives.fits_in_vectors(step))

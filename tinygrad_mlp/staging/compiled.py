"""Traces as compiled code, and the Tensors that live in its memory."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter, is_
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.executable import (
    Code,
    Executable,
    NativeUnavailableError,
    collector_paused,
    compile_programs,
)
from tinygrad_mlp.compiler.program import Program
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.trees import Tree, leaves, leaves_with_paths, map_leaves
from tinygrad_mlp.staging.numbers import lift_settings
from tinygrad_mlp.staging.stage import Staged

CHECK_FAILED = object()
_value = attrgetter("value")


class _Build(NamedTuple):
    code: Code
    settings: list[Array]  # they follow the Tensors in its state
    used: list[int]  # the positions of the Tensors that it reads or updates


@collector_paused()
def _build(staged: Staged, backend: str, in_bursts: bool) -> _Build:
    (first, *others), count = staged.traces, len(staged.guard.tensors)
    if (key := (backend, in_bursts, *others)) not in first.builds:
        programs, settings = lift_settings([trace.program for trace in staged.traces], count)
        code = compile_programs(programs, count + len(settings), backend, in_bursts=in_bursts)
        used = sorted({k for program in programs for k in _used(program, count)})
        first.builds[key] = _Build(code, settings, used)
    return first.builds[key]  # type: ignore[no-any-return]


def _used(program: Program, count: int) -> list[int]:
    read = {var for step in program.steps for var in step.sources}
    for k, out in enumerate(program.outputs):
        if out not in program.inputs[k : k + 1] or k >= count:
            read.update([out, *program.inputs[k : k + 1] * (k < count)])
    return [k for k in range(count) if program.inputs[k] in read]


class Compiled:
    """`backend` is "numpy", "native", or "auto" for native code unless there is a `reason`.

    The Tensors that it updates come to live in its memory, so a run of calls copies nothing.
    Anyone else who reads or replaces them gets a copy, which `take_tensors` then notices.
    """

    def __init__(self, staged: Staged, backend: str, in_bursts: bool = False) -> None:
        self.guard, self.trace = staged.guard, staged.traces[0]
        self.lock = RLock()  # to hold from `take_tensors` to the end of a run
        self.reason: str | None = None
        try:
            self.backend = "native" if backend == "auto" else backend
            build = _build(staged, self.backend, in_bursts)
        except NativeUnavailableError as error:
            if backend != "auto":
                raise
            self.backend, self.reason = "numpy", str(error)
            build = _build(staged, self.backend, in_bursts)
        self.executable = Executable(build.code)
        self.routines = self.executable.routines
        tensors, used, updated = self.guard.tensors, build.used, self.executable.updated
        for place, value in zip(self.executable.state[len(tensors) :], build.settings, strict=True):
            place[...] = value
        self._tensors = [tensors[k] for k in used]
        self._places = [(self.executable.state[k], updated[k]) for k in used]
        self._expected: list[Any] = [None] * len(used)

    def suits_gradients(self) -> bool:
        return self.trace.suits(self.guard.tensors)

    def take_tensors(self) -> None:
        """Bring in each Tensor that is not as the last run left it."""
        expected = self._expected
        if all(map(is_, map(_value, self._tensors), expected)):
            return
        for k, tensor in enumerate(self._tensors):
            if (value := tensor.value) is not expected[k]:
                place, is_updated = self._places[k]
                place[...] = value
                if is_updated:
                    tensor.hold(place, writer=self.lock)
                    expected[k] = place
                else:  # an array that someone can write to has to be read every time
                    expected[k] = value if tensor.writer is None else None

    def release_tensors(self) -> None:
        """Give each Tensor an array of its own again, so that our memory can be freed."""
        with self.lock:
            for tensor, (place, _) in zip(self._tensors, self._places, strict=True):
                if tensor.value is place:
                    tensor.hold(place.copy())

    @cached_property
    def call(self) -> Callable[[Tree, Sequence[Any]], Any]:
        """A function of the arguments and their leaves. If a check fails it changes nothing."""
        trace, tensors, lock, take = self.trace, self.guard.tensors, self.lock, self.take_tensors
        inputs, run, outputs = self.executable.all_or_nothing(0)
        places, results = iter(inputs), iter(outputs)
        arguments = [(next(places), k) for k in trace.arguments]
        old_grads = [(next(places), tensors[k].origin) for k, had in trace.had_grad.items() if had]
        result = _reader(trace.result, results)
        changes = [(k, in_place, next(results)) for k, in_place in trace.changes]
        new_grads = [(tensors[k].origin, next(results) if gets else None)
                     for k, gets in trace.gets_grad.items()]  # fmt: skip
        overwritten = [k for k, in_place in trace.changes if in_place]
        cleared = [leaf for leaf, place in new_grads if place is None]
        filled = [(leaf, place) for leaf, place in new_grads if place is not None]

        def call(args: Tree, given: Sequence[Any]) -> Any:
            if overwritten and self._is_aliased(overwritten, given):
                return CHECK_FAILED
            with lock:
                take()
                for place, k in arguments:
                    place[...] = given[k]
                for place, leaf in old_grads:
                    place[...] = leaf.grad
                try:
                    if run():
                        return CHECK_FAILED
                except Exception:  # from a NumPy step. The function itself may well catch it.
                    return CHECK_FAILED
                for leaf in cleared:
                    leaf.grad = None
                for leaf, place in filled:
                    leaf.grad = place.copy()
                if changes:
                    _change(args, changes)
                return result()

        return call

    def _is_aliased(self, overwritten: list[int], given: Sequence[Any]) -> bool:
        """Whether an argument that changes in place shares its memory with anything else."""
        held = [*given, *self.guard.watch.arrays, *map(_value, self.guard.tensors)]
        arrays = [(k, array) for k, array in enumerate(held) if isinstance(array, np.ndarray)]
        return any(
            np.may_share_memory(given[k], x) for k in overwritten for n, x in arrays if n != k
        )


def _reader(template: Tree, outputs: Any) -> Callable[[], Tree]:
    """A function that copies the result out of its places."""
    if callable(template):
        place = next(outputs)
        return lambda: template(place)
    readers = map_leaves(lambda x: _reader(x, outputs) if callable(x) else lambda: x, template)
    if type(readers) in (list, tuple) and all(map(callable, readers)):
        return lambda: type(readers)([read() for read in readers])
    return lambda: map_leaves(lambda read: read(), readers)


def _change(args: Tree, changes: list[tuple[int, bool, Any]]) -> None:
    """Do to the caller's arguments what the function would have done."""
    given = leaves(args)
    for k, in_place, new in changes:
        if isinstance(given[k], Tensor):
            given[k].data = new
        elif in_place:
            given[k][...] = new
        else:
            *way, key = next(path for n, (path, _) in enumerate(leaves_with_paths(args)) if n == k)
            holder = args
            for step in way:
                holder = holder[step]
            holder[key] = value_of(new.copy() if new.ndim else new[()])

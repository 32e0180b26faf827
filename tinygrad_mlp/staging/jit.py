"""`jit`: run each kind of call eagerly or compiled, whichever pays."""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import update_wrapper
from types import MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Detached
from tinygrad_mlp.engine.mode import in_step, interpreter, predicting, recording, transform
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.guard.purity import PLAIN
from tinygrad_mlp.staging import costs
from tinygrad_mlp.staging.calls import array, is_array
from tinygrad_mlp.staging.compiled import CHECK_FAILED, Compiled
from tinygrad_mlp.staging.stage import Staged, stage

_VARIANTS_KEPT = 256
_KNOWN_BY_CONTENT = (list, tuple, dict, Tensor, np.ndarray, np.generic)
_NAMED = ("numpy", "native")


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of arrays and numbers, or of lists, tuples and dicts of them.

    It may read weights, call `backward` and step an optimizer; all that happens at every call. Its
    results are plain arrays. Whatever else it reads is watched, so it is never stale. If it cannot
    be inspected or traced, the first call raises TraceError, with the line.

    >>> slope = tg.jit(tg.grad(lambda x, power: np.sum(x**power)))
    >>> [slope(np.array([1.0, 2.0]), power) for power in (1.0, 2.0, 3.0)][-1]
    array([ 3., 12.])
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function, not {fn!r}.")
    return _Function(fn)


class _Function:
    """What `jit` returns. It binds, copies and pickles as the function itself would."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        update_wrapper(self, fn, updated=())
        self._jitted = Jitted(fn, "jit")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._jitted.call(args, kwargs)
        if self._jitted.drops_graph and recording.get():
            return map_leaves(_detached, result)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        fn = self._jitted.fn
        named: Any = sys.modules.get(getattr(fn, "__module__", ""))
        for name in getattr(fn, "__qualname__", "").split("."):
            named = getattr(named, name, None)
        return fn.__qualname__ if named is self else (jit, (fn,))


@dataclass(slots=True, eq=False)
class _Variant:
    """The calls whose arguments are alike."""

    calls: int = 0
    due: int = 0  # the call at which to think again about compiling
    compiled: Compiled | None = None
    spare: Compiled | None = None  # a step that accumulates gradients has two forms
    compiled_at: int | None = None
    pause: int = 0  # the calls to let pass after a change, if changes come often
    passes_graph: bool = False


class Jitted:
    """`fn`, compiled as `backend` says. Afterwards `last` and `reason` say what ran, and why.

    "numpy", "native"  at once; what cannot be compiled raises, and side effects stop
    "jit"              once a kind of call recurs; what cannot be compiled raises
    "auto"             once the calls have taken a while; what cannot be compiled runs eagerly
    """

    guard_reads = ("fn",)

    def __init__(self, fn: Callable[..., Any], backend: str) -> None:
        self.fn, self.backend = fn, backend
        self.last = backend if backend in _NAMED else "eager"
        self.reason: str | None = None
        self._variants: dict[Hashable, _Variant] = {}
        self._numbers: tuple[type, ...] = (float, int)  # those that may vary without a new trace
        self._calls = self._compiled_calls = self._compilations = 0
        self._seconds = 0.0  # that compiled code saves a call, once that is known
        self.drops_graph = False  # whether results depend on weights that get no gradient
        self._validated: set[bool] = set() if backend == "jit" else {False, True}  # by `recording`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], expected: int = 0) -> Any:
        """`expected` is how many such calls the caller means to make, if it knows."""
        if self.backend == "eager":
            return self._eagerly(args, kwargs)
        if interpreter.get() or in_step.get() or transform.get():  # they must see every op
            self.last = "eager"
            return self.fn(*args, **kwargs)
        given: list[Any] = []
        key: list[Any] = [recording.get(), predicting.get(), len(args)]
        if not (
            self._describe(args, given, key)
            and (not kwargs or self._describe([kwargs], given, key))
        ):
            return self.fn(*args, **kwargs)
        variant = self._variants.get(signature := tuple(key)) or self._add(signature)
        variant.calls += 1
        self._calls += 1

        if (
            (compiled := variant.compiled)
            and compiled.trace.had_grad
            and not compiled.suits_gradients()
        ):
            variant.compiled, variant.spare, variant.due = variant.spare, variant.compiled, 0
            if (compiled := variant.compiled) and not compiled.suits_gradients():
                self._drop(variant)
                compiled = None
        if compiled and compiled.guard.changed():
            self._drop(variant)
            compiled = None
        if not compiled and (variant.calls >= variant.due or expected > 2 * variant.due):
            numbers = self._numbers
            compiled = self._review(variant, (args, kwargs), max(variant.calls, expected))
            if numbers != self._numbers:  # then calls are told apart differently
                return self.call(args, kwargs, expected)
        if compiled and (result := compiled.call((args, kwargs), given)) is not CHECK_FAILED:
            self.last, self._compiled_calls = compiled.backend, self._compiled_calls + 1
            return result
        if variant.passes_graph:
            return self.fn(*args, **kwargs)
        return self._eagerly(args, kwargs)  # a check that has failed fails here too, and says why

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.last, token = "eager", in_step.set(True)
        try:
            return map_leaves(_released, self.fn(*args, **kwargs))
        finally:
            in_step.reset(token)

    def _describe(self, branches: Iterable[Any], given: list[Any], key: list[Any]) -> bool:
        """Add the leaves to `given`, and what cannot vary to `key`. False if a graph comes in."""
        for leaf in branches:
            kind: Any = type(leaf)
            if kind is np.ndarray:
                given.append(leaf)
                key += (leaf.shape, leaf.dtype)
            elif kind in self._numbers:
                given.append(leaf)
                key.append(kind)
            elif kind not in PLAIN and not isinstance(leaf, _KNOWN_BY_CONTENT):  # as a model is not
                given.append(leaf)
                key.append(id(leaf))
            elif isinstance(leaf, (list, tuple, dict)):
                key += (kind, repr([*leaf]) if isinstance(leaf, dict) else len(leaf))
                if not self._describe(
                    leaf.values() if isinstance(leaf, dict) else leaf, given, key
                ):
                    return False
            elif isinstance(leaf, Tensor) and leaf.requires_grad and not leaf.is_declared:
                return False
            elif is_array(leaf):
                given.append(leaf.value if kind is Tensor else leaf)
                key += (kind, leaf.shape, leaf.dtype)
            else:
                given += [] if leaf is None else [leaf]
                key += (kind, repr(leaf) if kind in PLAIN else id(leaf))
        return True

    def _add(self, signature: Hashable) -> _Variant:
        if len(self._variants) >= _VARIANTS_KEPT:
            self._variants.pop(min(list(self._variants.items()), key=lambda v: v[1].calls)[0], None)
        return self._variants.setdefault(signature, _Variant())

    def _drop(self, variant: _Variant) -> None:
        has_lasted = variant.calls - (variant.compiled_at or 0) >= costs.WORTH_TRACING
        variant.compiled, variant.due = None, variant.calls + variant.pause * (not has_lasted)
        variant.pause = 0 if has_lasted else 2 * variant.pause + 1
        self.reason = "Something that it reads has just changed."
        if self.backend in _NAMED:
            variant.due = 0

    def _review(self, variant: _Variant, call: Tree, calls: int) -> Compiled | None:
        is_named = self.backend in _NAMED
        is_known = is_named or variant.compiled_at is not None
        variant.due = 0 if is_named else calls + 1 + calls // 8
        if recording.get() in self._validated and not is_known and not self._pays(variant, calls):
            self.reason = self.reason or "There have been too few such calls to repay compiling."
            return None
        try:
            staged = self._stage(call, is_named)
        except Exception as error:
            if self.backend != "auto":
                variant.due = 0
                raise
            self.reason, variant.due = str(error), 4 * calls
            return None
        if staged is None:
            return None
        self._validated.add(recording.get())
        self._seconds = _seconds_saved(staged)
        self.drops_graph |= staged.traces[0].drops_graph
        if staged.traces[0].passes_graph:
            variant.due, variant.passes_graph = 1 << 62, True
        elif is_known or self._pays(variant, calls):
            compiled = Compiled(staged, self.backend if is_named else "auto")
            self._compilations += not is_known
            variant.compiled, variant.compiled_at, self.reason = (
                compiled,
                variant.calls,
                compiled.reason,
            )
        return variant.compiled

    def _stage(self, call: Tree, effects_may_stop: bool) -> Staged | None:
        """None if the call needs some numbers as they are, and so is of another kind."""
        fn, kinds = self.fn, {type(leaf) for leaf in leaves(call)}
        numbers = self._numbers
        while True:
            try:
                staged = stage(lambda args, kw: fn(*args, **kw), [call], numbers, effects_may_stop)
                break
            except Exception:
                if not kinds.intersection(numbers):
                    raise
                numbers = numbers[:-1]
        if numbers == self._numbers:
            return staged
        self._numbers, self._variants = numbers, {}
        return None

    def _pays(self, variant: _Variant, calls: int) -> bool:
        """The commonest kinds of call are compiled soon, the rest out of the time that saves."""
        if self._seconds < 0:
            return False
        spent = calls * self._seconds
        is_common = calls >= 2 and calls * min(calls, 3) > self._calls + 1
        if self.backend == "jit" and is_common:
            return True
        if is_common and not self._seconds:
            return calls >= costs.WORTH_TRACING
        saved = self._compiled_calls * self._seconds - self._compilations * costs.COMPILING
        has_earned = calls >= 8 and spent + max(saved, 0) >= costs.COMPILING
        return has_earned or (is_common and spent >= costs.WORTH_NATIVE)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.fn, self.backend)


def _seconds_saved(staged: Staged) -> float:
    """Compiled code compares captured arrays at each call, and fetches others' weights."""
    program, tensors = staged.traces[0].program, staged.guard.tensors
    watch = staged.guard.watch
    kept = zip(tensors, program.inputs, program.outputs, strict=False)
    fetched = sum(t.value.nbytes for t, old, new in kept if old is new and t.writer is not None)
    extra = costs.seconds_to_copy(fetched + watch.bytes + 10 * watch.bytes_to_checksum)
    return costs.seconds_on_numpy(program) - extra


def _detached(leaf: Any) -> Any:
    is_float = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind == "f"
    return np.asarray(leaf).view(Detached) if is_float else leaf


def _released(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return array(leaf.value)
    return leaf[()] if type(leaf) is np.ndarray and not leaf.ndim else leaf

"""`jit`: run each kind of call eagerly or compiled, whichever pays."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.mode import in_step, interpreter, predicting, recording, transform
from tinygrad_mlp.engine.trees import Tree, leaves, map_leaves
from tinygrad_mlp.guard.purity import PLAIN
from tinygrad_mlp.staging import costs
from tinygrad_mlp.staging.compiled import CHECK_FAILED, Compiled
from tinygrad_mlp.staging.stage import Staged, array, is_array, stage

_VARIANTS_KEPT = 256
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
    jitted = Jitted(fn, "jit")

    @wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return jitted.call(args, kwargs)

    return compiled


@dataclass(slots=True, eq=False)
class _Variant:
    """The calls whose arguments are alike."""

    calls: int = 0
    due: int = 0  # the call at which to think again about compiling
    compiled: Compiled | None = None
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
        self._is_validated = backend != "jit"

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
        key: list[Any] = [recording.get(), predicting.get()]
        if not (
            self._describe(args, given, key)
            and (not kwargs or self._describe([kwargs], given, key))
        ):
            return self.fn(*args, **kwargs)
        variant = self._variants.get(signature := tuple(key)) or self._add(signature)
        variant.calls += 1
        self._calls += 1

        compiled = variant.compiled
        if compiled and (
            compiled.guard.changed() or not compiled.trace.suits(compiled.guard.tensors)
        ):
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
            elif _is_known_by_identity(kind):
                given.append(leaf)
                key.append(id(leaf))
            elif isinstance(leaf, (list, tuple, dict)):
                key += (kind, tuple(leaf) if isinstance(leaf, dict) else len(leaf))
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
        if self._is_validated and not is_known and not self._pays(variant, calls):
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
        self._is_validated, self._seconds = True, _seconds_saved(staged)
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
        """None if it has to be tried again, with fewer kinds of number as inputs."""
        fn = self.fn
        try:
            return stage(
                lambda args, kwargs: fn(*args, **kwargs), [call], self._numbers, effects_may_stop
            )
        except Exception:
            kinds = {type(leaf) for leaf in leaves(call)}
            if not kinds.intersection(self._numbers):
                raise
            self._numbers, self._variants = self._numbers[:-1], {}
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


@lru_cache(256)
def _is_known_by_identity(kind: type) -> bool:
    """As a model or a function is."""
    return kind not in PLAIN and not issubclass(
        kind, (list, tuple, dict, Tensor, np.ndarray, np.generic)
    )


def _seconds_saved(staged: Staged) -> float:
    """Compiled code compares captured arrays at each call, and fetches others' weights."""
    program, tensors = staged.traces[0].program, staged.guard.tensors
    watch = staged.guard.watch
    kept = zip(tensors, program.inputs, program.outputs, strict=False)
    fetched = sum(t.value.nbytes for t, old, new in kept if old is new and t.writer is not None)
    extra = costs.seconds_to_copy(fetched + watch.bytes + 10 * watch.bytes_to_checksum)
    return costs.seconds_on_numpy(program) - extra


def _released(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return array(leaf.value)
    return leaf[()] if type(leaf) is np.ndarray and not leaf.ndim else leaf

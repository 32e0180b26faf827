"""One training step: as it runs eagerly, and that same code traced and compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tinygrad_mlp.compiler.executable import Executable
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.trace import ShapeTracing, TraceError, Tracing
from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.engine.graph import Site
from tinygrad_mlp.engine.mode import recording, setting
from tinygrad_mlp.engine.tensor import Tensor
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.train.watch import Watch

Loss: TypeAlias = Callable[..., Any]
BACKENDS = ("auto", "eager", "numpy", "native")


def check_arguments(model: Any, loss: Any, optimizer: Any, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    if not callable(model):
        raise TypeError(f"model must be a Module such as tg.MLP([4, 8, 3]), not {model!r}.")
    if not callable(loss):
        raise TypeError(f"loss must be a function such as tg.mse, not {loss!r}.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be one such as tg.Adam(model.parameters()), not {optimizer!r}."
        )


class Step:
    """Forward, backward and update, for a model as it is now. Gradients are not kept."""

    def __init__(self, model: Any, loss: Loss, optimizer: Optimizer, checks: Any = None) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.checks = checks
        self.watch = Watch(model, loss, optimizer)
        self.tensors = self.watch.tensors
        self._counters = [tensor for tensor in self.tensors if tensor.dtype.kind != "f"]

    def renewed(self) -> "Step":
        return Step(self.model, self.loss, self.optimizer, self.checks)

    def evaluate(self, *batch: Value) -> Tensor:
        if self.checks:
            self.checks(*batch)
        loss = self.loss(self.model(batch[0]), *batch[1:])
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any weight that can be trained. Unfreeze a weight, "
                "and compute the loss from the model's outputs without .numpy() or .item()."
            )
        if loss._value.size != 1:
            raise ValueError(f"The loss must be one number, not shape {loss.shape}. Take its mean.")
        return loss

    def __call__(self, *batch: Value) -> Value:
        counts = [tensor._value for tensor in self._counters]
        token = recording.set(True)
        try:
            self._forget_gradients()
            loss = self.evaluate(*batch)
            loss.backward()
            if all(param._grad is None for param in self.optimizer.params):
                raise ValueError(
                    "None of the optimizer's weights affects the loss. Build it from this "
                    "model's parameters()."
                )
            self.optimizer.step()
        except Exception:  # a refused batch must not use up a dropout mask
            for tensor, count in zip(self._counters, counts, strict=True):
                tensor._replace(count.copy())
            raise
        finally:
            recording.reset(token)
            self._forget_gradients()
        return loss._value.reshape(()) if loss._value.ndim else loss._value

    def _forget_gradients(self) -> None:
        for tensor in self.tensors:
            tensor._grad = None

    def trace(self, batch: Sequence[Array]) -> Program:
        """The program from (*tensors, *batch) to (*tensors, loss)."""
        if self.watch.is_pure:
            return self._trace(ShapeTracing(), batch)
        first, second = _SitedTracing(), _SitedTracing()
        program, again = self._trace(first, batch), self._trace(second, batch)
        if program.structure() != again.structure():
            _refuse_impure(program, again, first.sites | second.sites)
        self.watch = Watch(self.model, self.loss, self.optimizer)  # the user's code has just run
        return program

    def _trace(self, tracing: Tracing, batch: Sequence[Array]) -> Program:
        def step(*tracers: Value) -> list[Value]:
            state = list(zip(self.tensors, tracers, strict=False))
            for tensor, tracer in state:
                tensor._replace(tracer)
            loss = self(*tracers[len(state) :])
            return [*(_as(tensor._value, tracer.dtype) for tensor, tracer in state), loss]

        try:
            with self._leaving_no_mark():
                return tracing.run(step, [*(tensor._value for tensor in self.tensors), *batch])
        except TraceError as error:
            error.args = (f'{error} Or run the code as it is, with backend="eager".',)
            raise

    def raise_failed_check(self, batch: Sequence[Array]) -> NoReturn:
        """Compiled code can only say that a check failed. Run eagerly, the check says why."""
        with self._leaving_no_mark(), setting(recording, True):
            self.evaluate(*batch)
        raise ValueError("A check on this batch failed by a rounding error. Clean up its values.")

    @contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        held = [(tensor._value, tensor._writer) for tensor in self.tensors]
        try:
            yield
        finally:
            for tensor, (value, writer) in zip(self.tensors, held, strict=True):
                tensor._replace(value, writer)


def _as(value: Value, dtype: np.dtype[Any]) -> Value:
    return value if value.dtype == dtype else value.astype(dtype)


class CompiledStep:
    """A Step compiled for some batch shapes.

    The Tensors that it updates come to live in its memory, so a run of steps copies nothing.
    Anyone else who reads or replaces them gets a copy, which `take_tensors` then notices.
    """

    def __init__(self, step: Step, batches: Sequence[Sequence[Array]], backend: str) -> None:
        programs = [step.trace(batch) for batch in batches]
        self.executable = Executable(programs, len(step.tensors), backend)
        self.routines = self.executable.routines
        self._tensors = step.tensors
        self._expected: list[Any] = [None] * len(step.tensors)

    def take_tensors(self) -> None:
        """Bring in each Tensor that is not as the last step left it."""
        for k, tensor in enumerate(self._tensors):
            if tensor._value is not self._expected[k]:
                place = self.executable.state[k]
                place[...] = tensor._value
                if self.executable.updated[k]:
                    tensor._replace(place, writer=_COMPILED)
                    self._expected[k] = place
                else:  # an array that someone can write to has to be read every time
                    self._expected[k] = tensor._value if tensor._writer is None else None

    def release_tensors(self) -> None:
        """Give each Tensor an array of its own again, so that our memory can be freed."""
        for tensor, place in zip(self._tensors, self.executable.state, strict=True):
            if tensor._value is place:
                tensor._replace(place.copy())


_COMPILED = object()


class _SitedTracing(Tracing):
    """Also notes the user's line for each step."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[Var, Site] = {}

    def note(self, *args: Any) -> Value:
        result = super().note(*args)
        self.sites[self.steps[-1]] = Site.here()
        return result


def _refuse_impure(first: Program, second: Program, sites: dict[Var, Site]) -> NoReturn:
    summaries = [zip(p.steps, p.structure()[1], strict=True) for p in (first, second)]
    pairs = zip_longest(*summaries, fillvalue=(None, None))
    step = next((a or b for (a, one), (b, other) in pairs if one != other), None)
    site = Site.here() if step is None else sites[step]
    raise TraceError(
        f"Two traces of this step differ, first at {site}:\n    {site.text}\n"
        "It uses something that changes by itself, such as a random draw or a counter, and "
        'compiling would freeze that. Use tg.Dropout or a Tensor for it, or backend="eager".'
    )


def weight_dtype(step: Step) -> np.dtype[Any]:
    """The dtype that the model computes in: that of its first weight."""
    return next((t.dtype for t in step.tensors if t.dtype.kind == "f"), np.dtype(np.float64))

"""From a model to one Program that is right for any number of rows."""

import inspect
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.common.backup import restoring
from tinygrad_mlp.compiler.printer.generalize import Generalization, MismatchError, arithmetic
from tinygrad_mlp.compiler.program import Program, Var, fingerprint
from tinygrad_mlp.compiler.trace import TraceError, Tracer, Tracing
from tinygrad_mlp.engine.conversions import value_of
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.dispatch import Array, Settings, Value
from tinygrad_mlp.engine.mode import no_grad, predicting, setting
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import leaves, leaves_with_paths
from tinygrad_mlp.export.lowering import RECIPES, operand_dtypes
from tinygrad_mlp.nn.module import Module

_BATCH_SIZES = (2, 3, 4, 5, 16, 100, 1024)  # three give each formula, and the others test it
_FIXED = "Or pass fixed_shapes=True, for a file that takes only the example's shapes."


@dataclass
class NamedProgram:
    steps: list[Var]
    inputs: dict[str, Var]
    outputs: dict[str, Var]
    weights: dict[Var, tuple[str, Array]]
    checks: list[str]  # for each assertion, the function that made it


def general_program(
    model: Callable[..., Any], example: dict[str, Array], fixed_shapes: bool
) -> NamedProgram:
    """What `model` computes in evaluation mode. The model is left as it was."""
    arrays = [*example.values()] if fixed_shapes else _some_rows([*example.values()])
    with restoring(model), no_grad(), setting(predicting, True):
        outputs, weights = _run(model, arrays)

        def trace(inputs: Sequence[Array]) -> _Trace:
            return _Trace(model, inputs, [*weights.values()])

        first = trace(arrays)
        is_repeatable = trace(arrays).program.structure() == first.program.structure()
        if not (is_repeatable and _gives(first.program, [*arrays, *weights.values()], outputs)):
            raise TraceError(
                "Cannot export this model: its outputs differ from one call to the next. It may "
                "draw random numbers, count its calls, or treat traced arrays differently from "
                "real ones. Make whatever varies an input."
            )
        if fixed_shapes:
            general = Generalization({0: first.program})
        else:
            general = _for_any_batch(lambda inputs: trace(inputs).program, arrays, first.program)

    program = general.program
    stored = [*weights.items(), *(("constant", array) for array in general.captured.values())]
    return NamedProgram(
        program.steps,
        dict(zip(example, program.inputs, strict=False)),
        dict(zip(outputs, program.outputs, strict=True)),
        dict(zip(program.inputs[len(example) :], stored, strict=True)),
        first.checks,
    )


def _some_rows(arrays: list[Array]) -> list[Array]:
    if len({len(array) for array in arrays}) != 1 or not len(arrays[0]):
        raise ValueError(f"Give each array of the example the same rows, at least one. {_FIXED}")
    return [array[: _BATCH_SIZES[-1]] for array in arrays]


def _run(
    model: Callable[..., Any], arrays: Sequence[Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs and the weights. It runs eagerly, so that a mistake gets its usual error."""
    tensors = model.named_tensors() if isinstance(model, Module) else {}
    before = {name: fingerprint(tensor.value) for name, tensor in tensors.items()}
    outputs = {
        "_".join(["output", *map(str, path)]): np.array(value_of(output))
        for path, output in leaves_with_paths(model(*(array.copy() for array in arrays)))
    }
    if not outputs or any(output.dtype.kind not in "biuf" for output in outputs.values()):
        raise TypeError("To be exported, a model must return Tensors, or a tuple or dict of them.")
    if changed := [name for name in tensors if fingerprint(tensors[name].value) != before[name]]:
        raise TraceError(
            f"Cannot export a model that changes {changed[0]!r} when it predicts: an ONNX file "
            "keeps no state. Draw noise and update Buffers only `if self.training`, or make that "
            "value an input."
        )
    return outputs, {name: tensor.value for name, tensor in tensors.items()}


class _Trace(Tracing):
    """A trace in the ops that ONNX has. The weights are its last inputs, so none is copied."""

    def __init__(
        self, model: Callable[..., Any], arrays: Sequence[Array], weights: Sequence[Array]
    ) -> None:
        super().__init__()
        self.checks: list[str] = []
        self._weights: dict[int, Tracer] = {}
        self._lowering: set[Op] = set()

        def outputs(*tracers: Tracer) -> list[Value]:
            self._weights = dict(zip(map(id, weights), tracers[len(arrays) :], strict=True))
            return leaves(model(*tracers[: len(arrays)]))

        self.program: Program = self.run(outputs, [*arrays, *weights])

    def note(self, op: Op, values: Sequence[Value], settings: Settings) -> Value:
        values = [self._weights.get(id(value), value) for value in values]
        out = super().note(op, values, settings)
        step = self.steps[-1]
        step.site = Site.here()
        if step.kind == "assertion":
            self.checks.append(_asserting_function())
        if step.kind not in RECIPES or op in self._lowering:
            return out
        operands = map(self._traced, values, operand_dtypes(step))
        self._lowering.add(op)  # within its own recipe, an op stands for ONNX's version of it
        out.symbol = RECIPES[step.kind](*operands, **settings).symbol
        self._lowering.remove(op)
        return out

    def _traced(self, value: Value, dtype: np.dtype[Any]) -> Value:
        if isinstance(value, Tracer):
            return value if value.dtype == dtype else value.astype(dtype)
        array = np.asarray(value).astype(dtype)
        return Tracer(self, Var.of(array), array)


def _asserting_function() -> str:
    frame = inspect.currentframe()
    while frame and "assertion" not in frame.f_code.co_names:
        frame = frame.f_back
    return frame.f_code.co_qualname if frame else "the model"


def _gives(program: Program, inputs: list[Array], outputs: dict[str, Array]) -> bool:
    """Whether the program computes these outputs, allowing amply for rounding."""
    with np.errstate(all="ignore"):
        values = program.evaluate(*inputs)

    def is_near(var: Var, wanted: Array) -> bool:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        tolerance = scale / 100 if wanted.dtype.kind == "f" else 0
        found: Value = values.get(var, var.constant)
        return var.shape == wanted.shape and np.allclose(found, wanted, 0, tolerance, True)

    return all(map(is_near, program.outputs, outputs.values()))


def _for_any_batch(
    trace: Callable[[Sequence[Array]], Program], arrays: Sequence[Array], example: Program
) -> Generalization:
    rows = len(arrays[0])

    def with_rows(size: int) -> Program:
        try:
            return trace([array.take(np.arange(size), axis=0, mode="wrap") for array in arrays])
        except Exception as error:
            raise TraceError(
                f"Cannot export for any batch size: the model takes the example's {rows} rows, but "
                f"with {size} it raises {error!r}. The first axis must list the samples. {_FIXED}"
            ) from error

    traces = {size: with_rows(size) for size in _BATCH_SIZES}
    traces |= {rows: example} if rows > 1 else {}
    try:
        general = Generalization(traces)
    except MismatchError:
        raise _depends_on_batch_size(traces) from None
    # One row may have other shapes, as after `squeeze`, but it must have the same arithmetic.
    with suppress(TraceError):
        traces[1] = with_rows(1)
    if not _agree(outlines := {size: arithmetic(program) for size, program in traces.items()}):
        raise _depends_on_batch_size(outlines)
    return general


def _agree(traces: Mapping[int, Program]) -> bool:
    with suppress(MismatchError):
        Generalization(traces)
        return True
    return False


def _depends_on_batch_size(traces: Mapping[int, Program]) -> TraceError:
    """The error, which cites the first step that no formula in the batch size accounts for."""

    def differ_up_to(last: int) -> bool:
        starts = {n: replace(p, steps=p.steps[: last + 1], outputs=[]) for n, p in traces.items()}
        return not _agree(starts)

    steps = max((program.steps for program in traces.values()), key=len)
    rest = steps[bisect(range(len(steps)), False, key=differ_up_to) :]
    place = f", first at {site}:\n    {site.text}\n" if rest and (site := rest[0].site) else ". "
    return TraceError(
        f"Cannot export for any batch size: what the model does depends on the number of rows"
        f"{place}Treat all rows alike, with no loop over them and no branch on len(x). In "
        f"place of `h[:, k] = value`, use np.where or np.concatenate. {_FIXED}"
    )

"""Export to ONNX. The file is written from a traced Program, so nothing here knows any layer.

tracing.py    trace the model, at several batch sizes, to get one program for all of them
lowering.py   while tracing, spell out the ops that ONNX lacks in terms of those that it has
graph.py      write each step of the program as ONNX nodes
"""

import inspect
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from tinygrad_mlp.export.tracing import general_program
from tinygrad_mlp.extras import require
from tinygrad_mlp.nn.data import as_numbers
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.storage.file import METADATA_KEY, as_texts, checked_metadata, replace_file

__all__ = ["export_onnx"]


def export_onnx(
    model: Callable[..., Any],
    path: str | PathLike[str],
    example: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    fixed_shapes: bool = False,
) -> None:
    """Write an ONNX file that computes `model.predict_raw`, or what a plain function returns.

    `example` is a batch of input, or a tuple with one for each argument of `forward`. The file
    takes those dtypes and any number of rows; with `fixed_shapes`, only the example's shapes.
    What a file cannot compute raises TraceError, and then nothing has been written.
    """
    require("onnx", "tg.export_onnx")
    from tinygrad_mlp.export.graph import serialized

    if not callable(model):
        remedy = " An estimator's network is its model_." if hasattr(model, "fit") else ""
        raise TypeError(f"export_onnx needs a tg.Module, not a {type(model).__name__}.{remedy}")
    if getattr(model, "__func__", None) in (
        Module.predict,
        Module.predict_proba,
        Module.predict_raw,
    ):
        raise TypeError(
            "Export the model itself, or for probabilities, tg.Sequential(model, tg.softmax)."
        )
    entries = checked_metadata(metadata)
    schema = model.data_schema if isinstance(model, Module) else Schema()
    given = schema.match_inputs(example if isinstance(example, tuple) else (example,), "example")
    arrays = [as_numbers(part, "example") for part in given]
    arrays = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
    names = _input_names(getattr(model, "forward", model), len(arrays))
    program = general_program(model, dict(zip(names, arrays, strict=True)), fixed_shapes)
    texts = as_texts({**entries, METADATA_KEY: schema.record()})
    replace_file(path, serialized(program, type(model).__name__, texts))


def _input_names(forward: Callable[..., Any], count: int) -> list[str]:
    """The names of the function's own parameters, as far as they go."""
    parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else [f"input_{k}" for k in range(count)]

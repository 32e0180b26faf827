"""Which layer, loss or NumPy function each op ran in, from the caller that its Node notes."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from types import CodeType
from typing import NamedTuple

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.core import Node
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.explain.recording import Recording


class Layer(NamedTuple):
    kind: str  # "LayerNorm", "mse" or "np.diag"
    name: str  # "model.layers.1", if its weights tell
    line: str  # the line that ran, if it is the library's and not the user's


def layers_of(recording: Recording, labels: Mapping[Var, str]) -> dict[Var, Layer]:
    """The Layer of each step that ran in one. `labels` has the names of the weights."""
    layers = {}
    for steps in _calls(recording):
        used = [source for step in steps for source in step.sources if not source.op]
        owners = {labels[var].rpartition(".")[0] for var in used if var in recording.grads}
        name = owners.pop() if len(owners) == 1 else ""
        for step in steps:
            code, users_offset, built_in, offset = recording.given[step].caller
            if built_in:
                kind = built_in.co_qualname.removesuffix(".forward")
                layers[step] = Layer(kind, name, Site.at((built_in, offset)).text)
            elif (called := _called(code, users_offset)) and not called.endswith(f".{step.kind}"):
                layers[step] = Layer(called, "", "")
            elif code.co_qualname.endswith(".forward"):
                layers[step] = Layer(code.co_qualname.split(".")[-2], "", "")
    return layers


def _called(code: CodeType, offset: int) -> str:
    """The function that the user's code calls at `offset`, if it is written as `np.diag` is."""
    line, last_line, start, end = next(islice(code.co_positions(), offset // 2, None))
    if line is None or line != last_line:
        return ""
    text = linecache.getline(code.co_filename, line).encode()[start:end].decode(errors="replace")
    try:
        call = ast.parse(text, mode="eval").body
    except SyntaxError:  # the source is gone, or has been edited since
        return ""
    name = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
    return name if re.fullmatch(r"(np|numpy)(\.\w+)+", name) else ""


def _calls(recording: Recording) -> Iterator[list[Var]]:
    """The steps, in runs that each come from one call of a built-in layer."""
    run: list[Var] = []
    for step in recording.program.steps:
        if run and not _continues(recording.given[run[-1]], recording.given[step]):
            yield run
            run = []
        run.append(step)
    yield run


def _continues(earlier: Node, later: Node) -> bool:
    """Whether `later` ran further on in the same function, during the same call by the user."""
    return earlier.caller[:3] == later.caller[:3] and earlier.caller[3] <= later.caller[3]

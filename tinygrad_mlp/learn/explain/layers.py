"""Which layer or loss each op ran in, read from the callers that the engine notes down."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.core import Node
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.explain.recording import Recording


class Layer(NamedTuple):
    kind: str  # "LayerNorm", or "mse"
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
            code, _, built_in, offset = recording.given[step].caller
            if built_in:
                kind = built_in.co_qualname.removesuffix(".forward")
                layers[step] = Layer(kind, name, Site.at((built_in, offset)).text)
            elif code.co_qualname.endswith(".forward"):
                layers[step] = Layer(code.co_qualname.split(".")[-2], "", "")
    return layers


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

"""The page of a Walkthrough: index.html, with its style, its scripts and the data inside it."""

import json
import math
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.learn.explain.page.layout import lay_out
from tinygrad_mlp.learn.explain.pictures import number, picture, rms
from tinygrad_mlp.learn.explain.recording import Recording, Share
from tinygrad_mlp.learn.explain.steps import WalkStep


def page(recording: Recording, steps: Sequence[WalkStep]) -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    data = json.dumps(_Data(recording).of(steps), separators=(",", ":"), allow_nan=False)
    return Template(read("index.html")).substitute(
        style=read("style.css"),
        script="\n".join(map(read, ["data.js", "graph.js", "detail.js", "controls.js"])),
        data=data.replace("<", "\\u003c"),  # or a name could close the script element
    )


class _Data:
    """What the scripts read. Vertices and arrays are listed once, and referred to by number."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.numbers = {var: number for number, var in enumerate(recording.values)}
        self.pictures: list[dict[str, Any]] = []
        self._pictured: dict[int, int] = {}

    def of(self, steps: Sequence[WalkStep]) -> dict[str, Any]:
        places = lay_out(list(self.numbers))
        return {
            "vertices": [self._vertex(var) | places[var]._asdict() for var in self.numbers],
            "steps": list(map(self._step, steps)),
            "layers": list(map(self._layer, self.recording.layers())),
            "arrays": self.pictures,
        }

    def _array(self, array: Array | None) -> int | None:
        if array is not None and id(array) not in self._pictured:
            self._pictured[id(array)] = len(self.pictures)
            self.pictures.append(picture(array))
        return self._pictured.get(id(array))

    def _vertex(self, var: Var) -> dict[str, Any]:
        return {
            "name": self.recording.names[var],
            "op": var.op and var.op.name,
            "inputs": [self.numbers[source] for source in var.sources],
            "value": self._array(self.recording.values[var]),
            "grad": self._array(self.recording.grads.get(var)),
        }

    def _step(self, step: WalkStep) -> dict[str, Any]:
        return {
            "phase": step.phase,
            "vertex": self.numbers[step.var],
            "formula": step.formula.lines,
            "reads": [self.numbers[var] for var in step.formula.reads],
            "site": step.site and {"place": str(step.site), "text": step.site.text},
            "share": step.share and self._share(step.share),
        }

    def _share(self, share: Share) -> dict[str, Any]:
        return {
            "source": self.numbers[share.source],
            "input": sum(isinstance(arg, Var) for arg in share.consumer.args[: share.position]),
            "summedAxes": share.summed_axes,
            "returned": self._array(share.returned if share.summed_axes else None),
            "amount": self._array(share.amount),
            "total": self._array(share.total),
        }

    def _layer(self, var: Var) -> dict[str, Any]:
        size = rms(self.recording.grads[var])
        exponent = math.log10(size) if 0 < size < math.inf else None
        return {"vertex": self.numbers[var], "size": number(size), "exponent": exponent}

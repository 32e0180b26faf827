"""The page of a Walkthrough: index.html, with its style, its scripts and the data inside it."""

import json
import math
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.learn.arrays import number, picture, rms
from tinygrad_mlp.learn.page.layout import lay_out
from tinygrad_mlp.learn.recording import Recording, Share, Vertex
from tinygrad_mlp.learn.steps import Step, layers_of


def page(recording: Recording, steps: Sequence[Step]) -> str:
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
        self.numbers = {vertex: number for number, vertex in enumerate(recording.vertices)}
        self.pictures: list[dict[str, Any]] = []
        self._pictured: dict[int, int] = {}

    def of(self, steps: Sequence[Step]) -> dict[str, Any]:
        places = lay_out(self.recording.vertices)
        return {
            "vertices": [self._vertex(v) | places[v]._asdict() for v in self.recording.vertices],
            "steps": list(map(self._step, steps)),
            "layers": list(map(self._layer, layers_of(self.recording))),
            "arrays": self.pictures,
        }

    def _array(self, array: Array | None) -> int | None:
        if array is not None and id(array) not in self._pictured:
            self._pictured[id(array)] = len(self.pictures)
            self.pictures.append(picture(array))
        return self._pictured.get(id(array))

    def _vertex(self, vertex: Vertex) -> dict[str, Any]:
        return {
            "name": vertex.name,
            "op": vertex.node.op.name if vertex.node else None,
            "inputs": [self.numbers[source] for source in vertex.inputs.values()],
            "value": self._array(vertex.value),
            "grad": self._array(vertex.grad),
        }

    def _step(self, step: Step) -> dict[str, Any]:
        return {
            "phase": step.phase,
            "vertex": self.numbers[step.vertex],
            "formula": step.formula.lines,
            "reads": [self.numbers[vertex] for vertex in step.formula.reads],
            "site": step.site and {"place": str(step.site), "text": step.site.text},
            "share": step.share and self._share(step.share),
        }

    def _share(self, share: Share) -> dict[str, Any]:
        return {
            "source": self.numbers[share.source],
            "input": list(share.consumer.inputs).index(share.position),
            "summedAxes": share.summed_axes,
            "returned": self._array(share.returned if share.summed_axes else None),
            "amount": self._array(share.amount),
            "total": self._array(share.total),
        }

    def _layer(self, vertex: Vertex) -> dict[str, Any]:
        assert vertex.grad is not None
        size = rms(vertex.grad)
        exponent = math.log10(size) if 0 < size < math.inf else None
        return {"vertex": self.numbers[vertex], "size": number(size), "exponent": exponent}

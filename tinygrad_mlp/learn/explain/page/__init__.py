"""The page of a Walkthrough: index.html, with its style, its scripts and the data inside it."""

import json
import math
import re
from importlib.resources import files
from string import Template
from typing import Any

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.explain.layers import layers_of
from tinygrad_mlp.learn.explain.page.arrays import Arrays
from tinygrad_mlp.learn.explain.page.layout import lay_out
from tinygrad_mlp.learn.explain.page.recipes import Recipes
from tinygrad_mlp.learn.explain.recording import GraphTooLargeError, Share
from tinygrad_mlp.learn.explain.steps import Story, WalkStep
from tinygrad_mlp.learn.explain.summaries import number, rms
from tinygrad_mlp.learn.explain.trend import compared_weights, trend
from tinygrad_mlp.learn.explain.working import Quantity, Working, shortened

MOST_BYTES = 5_000_000

_SCRIPTS = [
    "dom.js",  # building elements
    "data.js",  # what Python recorded, and where the reader is in it
    "arrays.js",  # reading and printing numbers
    "arithmetic.js",  # writing out one element
    "graph.js",  # this and the next six each draw one part of the page
    "sizes.js",
    "flaws.js",
    "heatmap.js",
    "figures.js",
    "detail.js",
    "element.js",
    "controls.js",  # moving about
]


def page(story: Story) -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    def written() -> str:
        text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
        return Template(read("index.html")).substitute(
            style=read("style.css"),
            script="\n".join(map(read, _SCRIPTS)),
            data=text.replace("<", "\\u003c"),  # or a name could close the script element
        )

    data = _Data(story)
    contents = data.contents()
    without_numbers = written()
    line_ends = without_numbers.count("\n")  # which take two bytes on Windows
    room = MOST_BYTES - len(without_numbers.encode()) - line_ends
    if not data.arrays.fill(room):
        raise GraphTooLargeError(
            f"The names and formulas of this graph alone would take more than the page's "
            f"{MOST_BYTES / 1e6:g} MB. Print it instead, or explain a part of it."
        )
    return written()


class _Data:
    """What the scripts read. Vertices, quantities and arrays are referred to by number."""

    def __init__(self, story: Story) -> None:
        self.story, self.recording, self.arrays = story, story.recording, Arrays()
        self._layers = layers_of(story.recording, story.names.labels)
        self._vertex_numbers = {var: number for number, var in enumerate(story.values)}
        self._quantity_numbers: dict[Quantity, int] = {}
        self._quantities: list[dict[str, Any]] = []

    def contents(self) -> dict[str, Any]:
        places = lay_out(list(self._vertex_numbers))
        return {
            "vertices": [self._vertex(var) | places[var]._asdict() for var in self._vertex_numbers],
            "steps": list(map(self._step, self.story.steps)),
            "weights": list(map(self._weight, compared_weights(self.recording))),
            "trend": trend(self.recording),
            "quantities": self._quantities,
            "arrays": self.arrays.entries,
            "mostBytes": MOST_BYTES,
        }

    def _quantity(self, quantity: Quantity) -> int:
        if quantity not in self._quantity_numbers:
            self._quantity_numbers[quantity] = len(self._quantities)
            array = self.arrays.number_of(quantity.value)
            self._quantities.append(
                {"name": quantity.name, "array": array, "isGradient": quantity.is_gradient}
            )
        return self._quantity_numbers[quantity]

    def _vertex(self, var: Var) -> dict[str, Any]:
        gradient, layer = self.story.gradients.get(var), self._layers.get(var)
        return {
            "name": self.story.names.labels[var],
            "op": var.op and var.op.name,
            "layer": layer and layer._asdict(),
            "inputs": [self._vertex_numbers[source] for source in var.sources],
            "value": self._quantity(self.story.values[var]),
            "grad": gradient and self._quantity(gradient),
        }

    def _step(self, step: WalkStep) -> dict[str, Any]:
        insides = self.story.writer.insides(step.working)
        return {
            "phase": step.phase,
            "vertex": self._vertex_numbers[step.var],
            "site": step.site and _site(step.site),
            "working": self._working(step.working),
            "insides": [
                self._working(inside) | {"op": var.op and var.op.name}
                for var, inside in insides.items()
            ],
            "share": step.share and self._share(step.share),
            "addition": step.addition and self._working(step.addition),
        }

    def _working(self, working: Working) -> dict[str, Any]:
        """Also gives the quantities their recipes. One from inside an op replaces the call's."""
        if working.program is not None:
            for quantity, recipe in Recipes(working, self.arrays, self._quantity):
                self._quantities[self._quantity(quantity)]["recipe"] = recipe
        return {
            "lines": working.lines,
            "reads": list(map(self._quantity, working.reads)),
            "parts": list(map(self._quantity, working.parts.values())),
            "result": self._quantity(working.result),
        }

    def _share(self, share: Share) -> dict[str, Any]:
        return {
            "source": self._vertex_numbers[share.source],
            "input": sum(isinstance(arg, Var) for arg in share.consumer.args[: share.position]),
            "summedAxes": share.summed_axes,
            "usedAs": share.returned_shape,
        }

    def _weight(self, var: Var) -> dict[str, Any]:
        size = rms(self.recording.grads[var])
        exponent = math.log10(size) if 0 < size < math.inf else None
        return {"vertex": self._vertex_numbers[var], "size": number(size), "exponent": exponent}


def _site(site: Site) -> dict[str, str]:
    place = re.sub(r"^\d{6,}\.py", "a cell", str(site))  # Jupyter names a cell by a hash
    return {"place": place, "text": shortened(site.text)}

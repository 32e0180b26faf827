"""A recording as a story: every op forward, the seed, and every rule backward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.learn.formulas import Formula, backward_formula, forward_formula
from tinygrad_mlp.learn.recording import Recording, Share, Vertex


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One line of the table, and one view of the page."""

    phase: str  # "forward" or "backward"
    vertex: Vertex  # whose op or rule runs
    formula: Formula
    result: Array  # the value, or the gradient so far
    share: Share | None = None

    @property
    def site(self) -> Site | None:
        is_seed = self.phase == "backward" and self.share is None
        return None if is_seed or self.vertex.node is None else self.vertex.node.site

    @property
    def remarks(self) -> Iterator[str]:
        if self.share and self.share.summed_axes:
            yield f"broadcast: summed from {self.share.returned.shape}"
        if self.share and len(self.share.source.shares) > 1:
            yield f"share {self.share.order} of {len(self.share.source.shares)}"


def steps_of(recording: Recording) -> Iterator[Step]:
    for vertex in recording.vertices:
        if vertex.node:
            yield Step("forward", vertex, forward_formula(vertex), vertex.value)
    root = recording.vertices[-1]
    yield Step("backward", root, Formula([f"d_{root.name} = 1"], []), np.ones_like(root.value))
    for share in recording.shares:
        yield Step("backward", share.consumer, backward_formula(share), share.total, share)


def layers_of(recording: Recording) -> list[Vertex]:
    """The weight matrices from first to last, or if there are not several, all the weights."""
    weights = [v for v in recording.vertices if v.node is None and v.grad is not None]
    matrices = [weight for weight in weights if weight.value.ndim > 1]
    return matrices if len(matrices) > 1 else weights

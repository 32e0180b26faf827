"""`explain`: a backward pass, recorded to be read.

recording.py   watches the pass
naming.py      finds what to call each array, and layers.py which layer made it
steps.py       tells the pass as a story, with formulas from working.py and tracing.py
trend.py       says whether the gradient vanishes or explodes
page/          draws it all
"""

from __future__ import annotations

import html
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.printer.names import one_line
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import user_frame
from tinygrad_mlp.learn.explain.naming import Names
from tinygrad_mlp.learn.explain.page import page
from tinygrad_mlp.learn.explain.recording import Recording, Share
from tinygrad_mlp.learn.explain.steps import Story
from tinygrad_mlp.learn.explain.summaries import brief, rms
from tinygrad_mlp.learn.explain.trend import compared_weights


class Walkthrough:
    """One forward and backward pass. It prints as a table, and in a notebook shows as a page."""

    def __init__(self, recording: Recording, variables: Mapping[str, Any]) -> None:
        self._recording = recording
        self._story = Story(recording, Names(recording, variables))

    def grad(self, tensor: Tensor) -> Array:
        """The gradient at any Tensor of the graph, a weight or an intermediate result."""
        var = self._recording.var_of.get(tensor.origin) if isinstance(tensor, Tensor) else None
        if var is None:
            raise ValueError(
                "No gradient reaches this: it needs none, or the loss was not computed from it. "
                "Pass the very Tensor that went into the loss, made with requires_grad=True."
            )
        return np.array(self._recording.grads[var])

    def gradient_sizes(self) -> dict[str, float]:
        """The root mean square of the gradient of each layer's weights, from first to last."""
        names, grads = self._story.names.labels, self._recording.grads
        return {names[var]: rms(grads[var]) for var in compared_weights(self._recording)}

    def to_html(self) -> str:
        """One page that needs no network."""
        return page(self._story)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file, to be opened in a browser."""
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with each value and gradient."""
        names = self._story.names.labels
        values, grads = self._recording.values, self._recording.grads
        numbers = {var: number for number, var in enumerate(values)}
        lines = ["digraph {", "  node [shape=box];"]
        for var, number in numbers.items():
            label = [
                f"{names[var]} = {var.op.name}" if var.op else names[var],
                f"{var.shape}: {brief(values[var])}",
                *([f"grad: {brief(grads[var])}"] if var in grads else []),
            ]
            style = "rounded" if var.op else "solid" if var in grads else "dashed"
            lines.append(f"  n{number} [label={_dot_string(label)}, style={style}];")
            lines += [f"  n{numbers[source]} -> n{number};" for source in var.sources]
        return "\n".join([*lines, "}\n"])

    def __repr__(self) -> str:
        rows = [("step", "pass", "where", "shape", "result", "formula")]
        for number, step in enumerate(self._story.steps, 1):
            lines = [*step.working.lines]
            if step.share and (remarks := "; ".join(self._remarks(step.share))):
                lines[-1] += f"  # {remarks}"
            first, *rest = lines
            result, site = step.result.value, one_line(str(step.site or ""))
            rows.append((str(number), step.phase, site, str(result.shape), brief(result), first))
            rows += [("", "", "", "", "", line) for line in rest]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _remarks(self, share: Share) -> Iterator[str]:
        if share.summed_axes:
            yield f"broadcast: summed from {share.returned_shape}"
        if (count := len(self._recording.shares_of[share.source])) > 1:
            yield f"share {share.order} of {count}"

    def _repr_html_(self) -> str:
        # In a frame of its own, the page shares no styles, names or keys with the notebook.
        return (
            f'<iframe title="Forward and backward, step by step" sandbox="allow-scripts" '
            f'style="width: 100%; height: 700px; border: 0" srcdoc="{html.escape(self.to_html())}">'
            "</iframe>"
        )


def explain(loss: Tensor) -> Walkthrough:
    """Record the backward pass from `loss`, a single number. No `.grad` changes.

    >>> x = tg.Tensor(3.0, requires_grad=True)
    >>> h = x * x
    >>> walk = tg.explain(h * h + h)
    >>> walk.grad(h), walk.grad(x)
    (array(19.), array(114.))
    """
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError(
            "explain needs a Tensor that depends on something that needs a gradient. Create the "
            "inputs with tg.Tensor(..., requires_grad=True), and compute outside no_grad()."
        )
    if loss.size != 1:
        raise ValueError(
            f"explain needs a single number, but this Tensor has shape {loss.shape}. "
            "Call .sum() or .mean() first."
        )
    caller = user_frame()
    return Walkthrough(Recording(loss), {**caller.f_globals, **caller.f_locals})


def _dot_string(lines: Sequence[str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(one_line(line).translate(escapes) for line in lines) + '"'

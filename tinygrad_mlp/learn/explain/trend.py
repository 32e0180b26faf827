"""What becomes of the gradient on its way back through the layers."""

import math

from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.learn.explain.recording import Recording
from tinygrad_mlp.learn.explain.summaries import number, rms

_FEWEST_LAYERS = 3
_STEEP = 1000  # a change by this factor is worth a word
_TINY, _HUGE = 1e-8, 1e4
_SIDE_BY_SIDE = ("add", "subtract", "concatenate", "scatter_add")  # these put nothing in series


def compared_weights(recording: Recording) -> list[Var]:
    """The weight matrices from first to last, or if there are not several, all the weights."""
    weights = [var for var in recording.program.inputs if var in recording.grads]
    matrices = [weight for weight in weights if weight.ndim > 1]
    return matrices if len(matrices) > 1 else weights


def trend(recording: Recording) -> str:
    """A sentence on depth; or nothing, if the weights do not lie one behind another."""
    layers = _longest_series(recording)
    if len(layers) < _FEWEST_LAYERS:
        return ""
    sizes = [rms(recording.grads[weight]) for weight in layers]
    first, last = sizes[0], sizes[-1]
    if not any(sizes):
        return "It vanishes: it is 0 in every layer."
    if not math.isfinite(last):
        return f"It is {number(last)} already in the last layer."
    verb = "vanishes" if first * _STEEP < last else "explodes" if first > last * _STEEP else "goes"
    level = "huge" if min(sizes) > _HUGE else "tiny" if max(sizes) < _TINY else ""
    remark = f" It is {level} in every layer." if level else ""
    return f"On the way back it {verb} from {number(last)} to {number(first)}.{remark}"


def _longest_series(recording: Recording) -> list[Var]:
    """The most weights that a signal passes through in turn, from first to last."""
    weights = set(compared_weights(recording))
    series: dict[Var, list[Var]] = {}
    height: dict[Var, int] = {}
    for var in recording.values:
        height[var] = 1 + max((height[source] for source in var.sources), default=0)
        if not var.sources:
            series[var] = [var] if var in weights else []
            continue
        signal = max(var.sources, key=lambda source: (len(series[source]), height[source]))
        beside = [] if var.kind in _SIDE_BY_SIDE else [series[source] for source in var.sources]
        added = [s[0] for s in beside if len(s) == 1 and s[0] not in series[signal]]
        series[var] = series[signal] + added[:1]
    return series[recording.root]

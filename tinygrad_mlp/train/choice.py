"""What "auto" picks: the back end that would finish first, compiling included.

The estimate depends only on sizes, never on a clock or on what happens to be compiled already.
Back ends differ in rounding, and a seed must reproduce a run exactly.
"""

from typing import NamedTuple

from tinygrad_mlp import extras
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.train.step import Step


class _Cost(NamedTuple):
    """Microseconds, as measured on a 3 GHz x86 core."""

    start: float
    start_per_tensor: float
    step: float
    step_per_tensor: float
    step_per_element: float  # of the weights, the optimizer's state and the activations


_COSTS = {
    "eager": _Cost(0, 0, 50, 16, 0.003),
    "numpy": _Cost(2_000, 450, 8, 3.5, 0.002),
    "native": _Cost(150_000, 1_500, 0, 0.02, 0.0005),
}


def choose_backend(step: Step, steps: int, batch_size: int, batch_shapes: int = 1) -> str:
    """The fastest way to take `steps` steps."""
    if not step.watch.is_pure or interpreter.get() is not None:
        return "eager"
    tensors = len(step.tensors)
    widths = sum(tensor.shape[1] for tensor in step.optimizer.params if tensor.ndim == 2)
    elements = sum(tensor.size for tensor in step.tensors) + 3 * batch_size * widths

    def total(backend: str) -> float:
        cost = _COSTS[backend]
        start = (cost.start + cost.start_per_tensor * tensors) * (1 + batch_shapes) / 2
        each = cost.step + cost.step_per_tensor * tensors + cost.step_per_element * elements
        return start + steps * each

    best = min(_COSTS, key=total)
    if best == "native" and not extras.installed("llvmlite"):
        return min(("eager", "numpy"), key=total)
    return best

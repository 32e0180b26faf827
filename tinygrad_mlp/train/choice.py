"""What "auto" picks: the back end that would finish first, compiling included.

The estimate depends only on sizes, never on a clock or on what happens to be compiled already.
Back ends differ in rounding, and a seed must reproduce a run exactly.
"""

from typing import NamedTuple

from tinygrad_mlp import extras
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.train.step import Step


class _Cost(NamedTuple):
    """Microseconds on a 3 GHz x86 core, leaving out the matrix products that all back ends do."""

    start: float
    start_per_tensor: float
    start_per_matrix_shape: float
    step: float
    step_per_tensor: float
    step_per_stored_byte: float  # of the weights and the optimizer's state
    step_per_activation_byte: float


_COSTS = {
    "eager": _Cost(0, 0, 0, 150, 20, 0.0008, 0.0015),
    "numpy": _Cost(3_000, 550, 0, 18, 4.3, 0.0005, 0.0005),
    "native": _Cost(100_000, 2_800, 35_000, 0, 0, 0, 0),
}
_SECOND_SHAPE = 0.6  # what compiling for a short last batch adds to the start


def choose_backend(step: Step, steps: int, batch_size: int, batch_shapes: int = 1) -> str:
    """The fastest way to take `steps` steps."""
    if not step.watch.is_pure or interpreter.get() is not None:
        return "eager"
    tensors = len(step.tensors)
    matrices = [param for param in step.optimizer.params if param.ndim == 2]
    shapes = len({matrix.shape for matrix in matrices})
    stored = sum(tensor.size * tensor.dtype.itemsize for tensor in step.tensors)
    activations = batch_size * sum(matrix.shape[1] * matrix.dtype.itemsize for matrix in matrices)

    def total(backend: str) -> float:
        cost = _COSTS[backend]
        start = cost.start + cost.start_per_tensor * tensors + cost.start_per_matrix_shape * shapes
        each = cost.step + cost.step_per_tensor * tensors + cost.step_per_stored_byte * stored
        each += cost.step_per_activation_byte * activations
        return start * (1 + _SECOND_SHAPE * (batch_shapes - 1)) + steps * each

    best = min(_COSTS, key=total)
    if best == "native" and not extras.installed("llvmlite"):
        return min(("eager", "numpy"), key=total)
    return best

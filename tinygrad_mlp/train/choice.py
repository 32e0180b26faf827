"""What "auto" picks: the back end that would finish first, compiling included.

The estimate depends only on sizes, never on a clock or on what happens to be compiled already.
Back ends differ in rounding, and a seed must reproduce a run exactly. Times are microseconds on a
3 GHz x86 core, and leave out the matrix products that all back ends do.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_mlp import extras
from tinygrad_mlp.compiler.canonical import Canonicalizer
from tinygrad_mlp.compiler.layout import is_view
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.mode import interpreter
from tinygrad_mlp.train.step import Step
from tinygrad_mlp.train.tracing import trace_step


class _Guess(NamedTuple):
    """A cost that is known without tracing, which would itself take as long as ten steps."""

    start: float
    start_per_tensor: float
    step: float
    step_per_tensor: float
    step_per_stored_byte: float  # of the weights and the optimizer's state
    step_per_activation_byte: float


_EAGER = _Guess(0, 0, 120, 16, 0.0008, 0.0015)
_NUMPY = _Guess(3_000, 550, 18, 4.3, 0.0005, 0.0005)
_LEAST_NATIVE = _Guess(100_000, 2_800, 0, 0, 0, 0)
_WORST_UNDERESTIMATE = 6  # of a NumPy step by its guess, as with GELU and dropout
_SECOND_SHAPE = 0.6  # what compiling for a short last batch adds to the start

# Halfway between a fit to 90 networks on one processor and timings on a slower one.
# First, what native code takes to compile, over NumPy source:
_TO_START, _PER_OPERATION, _PER_PRODUCT_SHAPE = 105_000, 350, 10_800
_PER_PRODUCT_SHAPE_IN_UNEQUAL_SHARDS = 30_000
# and what it then saves, on a step and on each operation:
_PER_STEP = 6
_PER_CALL, _PER_PRODUCT, _PER_BYTE, _PER_BYTE_BY_ROWS = 0.7, 2.2, 4e-5, 1e-4
_MORE_PER_BYTE = {"tanh": 1e-3, "where": 9e-4, "exp": 1.8e-4, "log": 1.8e-4, "log1p": 1.8e-4}


class Chooser:
    """Chooses for one Step and one size of batch, as often as the outlook changes."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._break_even: float | None = None

    def backend(self, steps: int, batch: Sequence[Array], has_short_batch: bool = False) -> str:
        """The fastest way to take `steps` steps."""
        if not self._step.watch.is_pure or interpreter.get() is not None:
            return "eager"
        starts = 1 + _SECOND_SHAPE * has_short_batch

        def total(cost: _Guess, steps: int) -> float:
            start = cost.start + cost.start_per_tensor * len(self._step.tensors)
            return starts * start + steps * self._guess_step(cost, len(batch[0]))

        if total(_EAGER, steps) <= total(_NUMPY, steps):
            return "eager"
        # Tracing tells more, but is only worth its time if native code stands a chance.
        is_short = total(_NUMPY, steps * _WORST_UNDERESTIMATE) < total(_LEAST_NATIVE, steps)
        if is_short or not extras.installed("llvmlite"):
            return "numpy"
        if self._break_even is None:
            program = Canonicalizer().run(trace_step(self._step, batch))
            work = [var for var in program.steps if not is_view(var)]
            saving = _PER_STEP + sum(map(_saving, work))
            self._break_even = _compiling(work, len(batch[0])) / saving
        return "native" if steps > starts * self._break_even else "numpy"

    def _guess_step(self, cost: _Guess, rows: int) -> float:
        tensors = self._step.tensors
        matrices = [param for param in self._step.optimizer.params if param.ndim == 2]
        stored = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)
        activations = rows * sum(matrix.shape[1] * matrix.dtype.itemsize for matrix in matrices)
        by_size = cost.step_per_stored_byte * stored + cost.step_per_activation_byte * activations
        return cost.step + cost.step_per_tensor * len(tensors) + by_size


def _compiling(work: list[Var], rows: int) -> float:
    """Each shape of matrix product needs kernels of its own, unless it is of a single row."""
    products = [var for var in work if var.kind == "matmul"]
    shapes = len({(var.args[0].shape, var.shape) for var in products}) if rows > 1 else 0
    # Only a guess, since asking the native back end would mean loading LLVM.
    multiplications = sum(var.size * var.args[0].shape[-1] for var in products)
    has_unequal_shards = rows % 2 and rows > 16 and multiplications > 300_000
    each = _PER_PRODUCT_SHAPE_IN_UNEQUAL_SHARDS if has_unequal_shards else _PER_PRODUCT_SHAPE
    return _TO_START + _PER_OPERATION * len(work) + each * shapes


def _saving(operation: Var) -> float:
    if operation.kind == "matmul":
        return _PER_PRODUCT
    arrays = [operation, *(var for var in operation.sources if var.size > 1)]
    goes_by_rows = len({var.shape for var in arrays}) > 1  # a broadcast or a reduction
    rate = _PER_BYTE_BY_ROWS if goes_by_rows else _PER_BYTE
    size = max(var.size * var.dtype.itemsize for var in arrays)
    return _PER_CALL + size * (rate + _MORE_PER_BYTE.get(operation.kind, 0))

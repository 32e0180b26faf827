"""Whether compiling pays.

The answer depends on sizes alone, never on a clock or on what is in a cache: back ends differ in
rounding, and a seed must reproduce a run. The figures need only be right to a factor of two.
"""

from tinygrad_mlp.compiler.program import Program

WORTH_NATIVE = 0.004  # seconds on NumPy. A run this long is likely to be repeated, from the cache.
WORTH_TRACING = 32  # a trace takes about as long as this many eager runs of a small function
COMPILING = 0.1  # seconds

_PER_CALL, _PER_BYTE, _PER_MULTIPLICATION = 5e-7, 1e-10, 3e-11


def seconds_on_numpy(program: Program) -> float:
    products = (s.size * s.sources[0].shape[-1] for s in program.steps if s.kind == "matmul")
    sizes = (step.size * step.dtype.itemsize for step in program.steps)
    return (
        _PER_CALL * len(program.steps)
        + seconds_to_copy(sum(sizes))
        + seconds_to_multiply(sum(products))
    )


def seconds_to_copy(size: int) -> float:
    return _PER_BYTE * size


def seconds_to_multiply(count: int) -> float:
    return _PER_MULTIPLICATION * count

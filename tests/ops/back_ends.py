"""Run one function of arrays eagerly or compiled."""

import numpy as np

from tinygrad_mlp.compiler.executable import compile_function

BACK_ENDS = ["eager", "numpy", "native"]


def run_on(backend, fn, *arrays):
    if backend == "eager":
        return np.asarray(fn(*arrays))
    ordinary = [np.ones_like(array) for array in arrays]  # so that no choice is made in tracing
    return compile_function(lambda *xs: [fn(*xs)], ordinary, backend)(*arrays)[0]

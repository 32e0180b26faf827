"""Machines on which native code cannot be had: one clear error, and NumPy still works."""

import subprocess
import sys

import numpy as np
import pytest

from tinygrad_mlp.compiler.executable import NativeUnavailableError, compile_function
from tinygrad_mlp.compiler.native import library

SKIP = 77
TRY_BOTH_BACK_ENDS = """
import numpy as np
from tinygrad_mlp.compiler.executable import NativeUnavailableError, compile_function

x = np.arange(3.0)
try:
    compile_function(lambda x: [x * 3], [x], "native")(x)
except NativeUnavailableError as error:
    print(error)
assert compile_function(lambda x: [x * 3], [x], "numpy")(x)[0].tolist() == [0, 3, 6]

import tinygrad_mlp as tg

history = tg.fit(tg.MLP([4, 8, 3], seed=0), *tg.datasets.iris(), epochs=200, seed=0)
assert history.backend == "numpy" and history.loss[-1] < history.loss[0] / 2
print("fit:", history.reason)
triple = tg.jit(lambda x: x * 3)
assert [triple(x).tolist() for _ in range(3)] == [[0, 3, 6]] * 3
"""
FORBID_EXECUTABLE_MEMORY = f"""
import ctypes, sys

PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # since Linux 6.3
flags = map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))
if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, *flags):
    sys.exit({SKIP})
"""
COMPILE_ONCE = """
from tinygrad_mlp.compiler.executable import compile_function

compile_function(lambda x: [x + 1], [1.0], "native")
"""
HIDE_LLVMLITE = "import sys; sys.modules['llvmlite'] = None"
BREAK_LLVMS_LIBRARY = """
import ctypes, numpy

def refuse(name):
    raise OSError(f"{name}: invalid ELF header")

ctypes.CDLL = refuse
"""
MACHINES = {
    "no executable memory": (FORBID_EXECUTABLE_MEMORY, "may not make memory executable"),
    "none any more": (COMPILE_ONCE + FORBID_EXECUTABLE_MEMORY, "may not make memory executable"),
    "no llvmlite": (HIDE_LLVMLITE, 'pip install ".[fast]"'),
    "a broken llvmlite": (BREAK_LLVMS_LIBRARY, "could not be loaded"),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_error_names_the_cause_and_numpy_still_works(machine):
    setup, message = MACHINES[machine]
    command = [sys.executable, "-c", setup + TRY_BOTH_BACK_ENDS]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode == SKIP:
        pytest.skip("this system cannot forbid executable memory")
    assert child.returncode == 0, child.stderr
    assert all(message in part for part in child.stdout.split("fit:"))


def test_ir_that_llvm_rejects_spoils_no_later_compile(monkeypatch):
    x = np.arange(5.0)
    with monkeypatch.context() as patch:
        patch.setattr(library, "module_of", lambda kernels: "nonsense")
        with pytest.raises(NativeUnavailableError, match=r'parsing error.*backend="numpy"'):
            compile_function(lambda x: [x * 17], [x], "native")
    np.testing.assert_array_equal(compile_function(lambda x: [x * 17], [x], "native")(x), [x * 17])

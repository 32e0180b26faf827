"""From a Python function to compiled code that is never stale, for `jit` and `fit` alike.

stage.py      guard the function, trace it, and see that the run changed nothing but Tensors
calls.py      the trace of one call, and how it is wired to arguments, results and gradients
shadows.py    while that happens, Tensors hold tracers for this thread alone
numbers.py    Python numbers and settings become inputs, so new ones compile nothing
compiled.py   the program in machine code, and the Tensors that live in its memory
costs.py      whether compiling pays
jit.py        one function, many shapes of call: which to compile, and when
"""

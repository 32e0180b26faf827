"""The native back end: LLVM IR, written as text and compiled by llvmlite.

lowering/     recipes that leave fewer kinds of step
planning.py   which steps are ours, how many shards there are, and how the arrays lie
kernels.py    the calls that carry out a task, to kernels from:
  loops.py      fused elementwise work and reductions, of primitives.py, which draws on
                elementary.py, trigonometry.py, rounding.py and libm.py
  cover.py      how vectors cover a row of any length
  matmul.py     matrix products in register tiles
  transpose.py  copies across the grain
  rows.py       taking rows, adding to them, and running totals
rounds.py     which of those calls can be made at the same time
assembly.py   the table that lists them
runtime.py    how a table is run
team.py       the threads that share its calls
trials.py     whether those threads are any help at the moment
batches.py    the loop over batches, so that many steps are one call
library.py    kernels as machine code, shared by all programs
cache.py      the folder that keeps code and tables for later processes
backend.py    all of that, loaded and ready to call
ir.py         functions, loops and vectors as Python objects
cores.py      how many cores this process may use
target.py     the processor, and the calls to LLVM
"""

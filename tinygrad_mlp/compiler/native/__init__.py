"""The native back end: LLVM IR, written as text and compiled by llvmlite.

lowering.py   rewrites that leave fewer kinds of step
planning.py   which steps are ours, how many shards there are, and how the arrays lie
kernels.py    the calls that carry out a task, to kernels from:
  loops.py      fused elementwise work and reductions, of primitives.py and elementary.py
  cover.py      how vectors cover a row of any length
  matmul.py     matrix products in register tiles
  transpose.py  copies across the grain
rounds.py     which of those calls can be made at the same time
assembly.py   functions that make them
team.py       the threads that share them
trials.py     whether those threads are any help at the moment
batches.py    the loop over batches, so that many steps are one call
backend.py    all of that, loaded and ready to call
ir.py         functions, loops and vectors as Python objects
cores.py      how many cores this process may use
target.py     the processor, and the call to LLVM
"""

"""The native back end: LLVM IR, written as text and compiled by llvmlite.

backend.py    which steps are ours, and how a plan becomes functions
lowering.py   rewrites that leave fewer kinds of step
loops.py      fused elementwise work and reductions, from primitives.py and elementary.py
matmul.py     matrix products in register tiles; transpose.py, copies across the grain
batches.py    the loop over batches, so that many steps are one call
ir.py         functions, loops and vectors as Python objects
target.py     the processor, and the call to LLVM
"""

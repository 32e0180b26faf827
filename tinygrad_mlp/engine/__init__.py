"""Reverse-mode automatic differentiation. All of it is in one file:

core.py         the Tensor, the graph, applying an op, and the walk back

with the four ops of an MLP in ../ops/essentials.py. Then, as curiosity strikes:

transforms.py   `grad`, `vjp` and `jvp`, over the containers of trees.py
graph.py        a graph's ancestors, and how a walk is itself recorded
user_op.py      `define_op`: the same Op, guarded against code that writes to its arrays
dispatch.py     how `a @ b` and `np.tanh(a)` find their ops
conversions.py  `.data`, `.item()`, `+=`, pickling: the ways into and out of a Tensor
ownership.py    keeping the forward pass's values safe from later writes
patches.py      keeping the gradients of `x[i]` cheap
sums.py         keeping long sums accurate
mode.py         `no_grad`, and the hook through which tools watch ops run
sites.py        finding the user's line
objects.py      finding what a Python object holds
"""

"""Reverse-mode automatic differentiation. Best read in this order:

tensor.py      an array that remembers where it came from
op.py          an operation: computes its result and records a Node
graph.py       the Node, and the user's line that made it
backward.py    the walk from a result back to its inputs

and then, as curiosity strikes:

user_op.py     `define_op`: the same Op, guarded against code that writes to its arrays
patches.py     keeping the gradients of `x[i]` cheap
dispatch.py    how `a @ b` and `np.tanh(a)` find their ops
mode.py        `no_grad`, and the hook through which tools watch ops run
snapshot.py    keeping the forward pass's values safe from later writes
transforms.py  `grad` and its relatives, over the containers of trees.py
"""

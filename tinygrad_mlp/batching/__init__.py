"""From a function of one example to a function of many, with no loop over them.

vmap.py       trace one example, then run each step of that Program on the whole batch
rules.py      how each op makes room for the batch's axis
jacobians.py  `jacobian` and `hessian`: the backward walk, mapped over many gradients at once
"""

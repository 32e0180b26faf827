"""The four ops of an MLP, to be read beside engine/core.py.

    loss = cross_entropy(tanh(x @ w1 + b1) @ w2 + b2, targets, average=True)

A rule is given `grad`, the gradient at the op's output; then that output; then the op's arguments.
It returns the share of one argument. `op` and `ufunc_op` make an Op, and the second also enters it
in the table by which NumPy's function and its operator, such as `@`, find it.
"""

import math

import numpy as np

from tinygrad_mlp.engine.dispatch import Value
from tinygrad_mlp.ops.define import op, ufunc_op
from tinygrad_mlp.ops.matrices import ProductOp, left_share, product, right_share
from tinygrad_mlp.ops.reductions import mean, widened
from tinygrad_mlp.ops.softmax import expected, shifted_down, softmax_op

# A sum moves as fast as either term, so both get all of the gradient. Where a bias was broadcast
# over the rows, the engine sums its share afterwards.
add = ufunc_op(np.add, lambda grad, out, x, y: grad, lambda grad, out, x, y: grad)

# tanh'(x) = 1 - tanh(x)**2, and the forward pass has left us tanh(x).
tanh = ufunc_op(np.tanh, lambda grad, out, x: grad * (1 - out * out))


# In out = x @ w, the product x[i, j] * w[j, k] is a term of out[i, k]. So x[i, j] gets the sum over
# k of grad[i, k] * w[j, k], and w[j, k] gets the sum over i of x[i, j] * grad[i, k].
def _matmul_rule_for_x(grad: Value, out: Value, x: Value, w: Value) -> Value:
    if x.ndim == w.ndim == 2:
        return product(grad, w.T)  # grad @ w.T
    return left_share(grad, x, w)  # the same, for vectors and for stacks of matrices


def _matmul_rule_for_w(grad: Value, out: Value, x: Value, w: Value) -> Value:
    if x.ndim == w.ndim == 2:
        return product(x.T, grad)  # x.T @ grad
    return right_share(grad, x, w)


# ProductOp and `product` only pick NumPy's quickest call for `@`.
matmul = ufunc_op(np.matmul, _matmul_rule_for_x, _matmul_rule_for_w, kind=ProductOp)


def _cross_entropy(logits: Value, targets: Value, average: bool = False) -> Value:
    """Each row's -sum(targets * log(softmax(logits))), or their mean.

    softmax(z) is exp(z) / sum(exp(z)). A row of targets is one-hot, or other probabilities, and
    gets no gradient. Since it sums to one, the loss is log(sum(exp(z))) - sum(targets * z).
    """
    shifted = shifted_down(logits, -1)  # by each row's largest: the same loss, and no overflow
    total = np.exp(shifted).sum(axis=-1, keepdims=True)
    losses = np.log(total)[..., 0] - expected(shifted, targets)  # sum(targets * shifted)
    return mean.forward(losses, axis=None, keepdims=False) if average else losses


def _cross_entropy_rule(
    grad: Value, out: Value, logits: Value, targets: Value, average: bool = False
) -> Value:
    """The derivative of log(sum(exp(z))) by z[i] is exp(z[i]) / sum(exp(z)): the softmax."""
    per_row = widened(grad) / math.prod(logits.shape[:-1]) if average else grad[..., None]
    probabilities = softmax_op(logits, axis=-1)
    return per_row * (probabilities - targets)


cross_entropy = op("cross_entropy", _cross_entropy, _cross_entropy_rule)

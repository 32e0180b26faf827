"""A small autograd framework on NumPy: train networks, verify gradients, learn autodiff."""

from tinygrad_mlp import ops as ops  # registers the ops with NumPy's dispatch
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.engine.op import define_op
from tinygrad_mlp.engine.tensor import Tensor
from tinygrad_mlp.engine.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp
from tinygrad_mlp.nn.layers import MLP, Dense, Dropout, LayerNorm, Sequential
from tinygrad_mlp.nn.losses import huber, mae, mse, sigmoid_cross_entropy, softmax_cross_entropy
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.activations import gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh
from tinygrad_mlp.ops.softmax import log_softmax, logsumexp, one_hot, softmax
from tinygrad_mlp.optim import SGD, Adam, AdamW, CosineDecay, Optimizer, StepDecay

__all__ = [
    "MLP",
    "SGD",
    "Adam",
    "AdamW",
    "CosineDecay",
    "Dense",
    "Dropout",
    "LayerNorm",
    "Module",
    "NotRecordableError",
    "Optimizer",
    "Sequential",
    "StepDecay",
    "Tensor",
    "define_op",
    "gelu",
    "grad",
    "hessian",
    "huber",
    "jacobian",
    "jvp",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "mae",
    "mse",
    "no_grad",
    "one_hot",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "tanh",
    "value_and_grad",
    "vjp",
]

"""A small autograd framework on NumPy: train networks, verify gradients, learn autodiff."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tinygrad_mlp import datasets
from tinygrad_mlp import ops as ops  # registers the ops with NumPy's dispatch
from tinygrad_mlp.batching.jacobians import hessian, jacobian
from tinygrad_mlp.batching.vmap import vmap
from tinygrad_mlp.compiler.executable import NativeUnavailableError
from tinygrad_mlp.compiler.trace import TraceError
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import NotRecordableError
from tinygrad_mlp.engine.mode import no_grad
from tinygrad_mlp.engine.spellings import FUNCTIONS as _SPELLINGS
from tinygrad_mlp.engine.transforms import grad, jvp, value_and_grad, vjp
from tinygrad_mlp.engine.user_op import define_op
from tinygrad_mlp.guard import assume_pure
from tinygrad_mlp.nn.batch_norm import BatchNorm
from tinygrad_mlp.nn.buffer import Buffer
from tinygrad_mlp.nn.layers import MLP, Dense, Embedding, LayerNorm, Sequential
from tinygrad_mlp.nn.losses import huber, mae, mse, sigmoid_cross_entropy, softmax_cross_entropy
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.random import Dropout, Random
from tinygrad_mlp.ops.activations import gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh
from tinygrad_mlp.ops.softmax import log_softmax, logsumexp, one_hot, softmax
from tinygrad_mlp.optim import SGD, Adam, AdamW, CosineDecay, Optimizer, StepDecay
from tinygrad_mlp.staging.jit import jit
from tinygrad_mlp.train.compile_step import compile_step
from tinygrad_mlp.train.fit import fit
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.loop import DivergenceError
from tinygrad_mlp.train.minimize import minimize

if TYPE_CHECKING:
    from tinygrad_mlp.check import (
        Finding,
        Report,
        gradcheck,
        verify,
        verify_engine,
        verify_layer,
        verify_update,
    )
    from tinygrad_mlp.export import export_onnx
    from tinygrad_mlp.learn.anomaly import detect_anomaly
    from tinygrad_mlp.learn.derive import derive
    from tinygrad_mlp.learn.explain import explain
    from tinygrad_mlp.storage import load, load_metadata, save

__all__ = [
    # Tensors and transforms
    "Tensor", "no_grad", "define_op",
    "grad", "value_and_grad", "vjp", "jvp", "jacobian", "hessian", "vmap",
    "tanh", "relu", "leaky_relu", "sigmoid", "softplus", "gelu", "silu",
    "softmax", "log_softmax", "logsumexp", "one_hot",
    # Networks
    "Module", "Buffer", "Dense", "Sequential", "MLP",
    "Embedding", "LayerNorm", "BatchNorm", "Dropout", "Random",
    "softmax_cross_entropy", "sigmoid_cross_entropy", "mse", "mae", "huber",
    "Optimizer", "SGD", "Adam", "AdamW", "StepDecay", "CosineDecay",
    # Training
    "fit", "minimize", "compile_step", "History", "jit", "assume_pure",
    "save", "load", "load_metadata", "export_onnx", "datasets",
    # Checking and learning
    "gradcheck", "verify", "verify_layer", "verify_engine", "verify_update", "Report", "Finding",
    "explain", "derive", "detect_anomaly",
    # Errors
    "NotRecordableError", "TraceError", "DivergenceError", "NativeUnavailableError",
]  # fmt: skip

# Loaded on first use, so that a program that only trains starts sooner.
_LAZY = {
    "check": (
        "gradcheck",
        "verify",
        "verify_layer",
        "verify_engine",
        "verify_update",
        "Report",
        "Finding",
    ),
    "learn": ("explain", "derive", "detect_anomaly"),
    "storage": ("save", "load", "load_metadata"),
    "export": ("export_onnx",),
    "plot": (),
    "estimators": (),
    "testing": (),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name == module or name in names:
            loaded = import_module(f"{__name__}.{module}")
            return loaded if name == module else getattr(loaded, name)
    remedy = f". Write {_SPELLINGS[name]}." if name in _SPELLINGS else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{remedy}")


def __dir__() -> list[str]:
    return __all__

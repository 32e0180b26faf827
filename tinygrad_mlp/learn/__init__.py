"""Tools that show how autodiff works. All that they show comes from the real graph and rules.

explain/     a backward pass, step by step
derive/      a function's backprop as NumPy source
anomaly.py   the first NaN or infinity

The first two print with compiler/printer, and learn the user's names from variables.py.
"""

from tinygrad_mlp.learn.anomaly import AnomalyError, detect_anomaly
from tinygrad_mlp.learn.derive import Backprop, derive
from tinygrad_mlp.learn.derive.arguments import DeriveError
from tinygrad_mlp.learn.explain import Walkthrough, explain
from tinygrad_mlp.learn.explain.recording import GraphTooLargeError

__all__ = [
    "AnomalyError",
    "Backprop",
    "DeriveError",
    "GraphTooLargeError",
    "Walkthrough",
    "derive",
    "detect_anomaly",
    "explain",
]

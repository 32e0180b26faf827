"""Tools that show how autodiff works. All that they show comes from the real graph and rules.

explain.py   `explain`: recording.py watches a backward pass and formulas.py words its steps;
             page/ draws it
derive.py    `derive`: annotate.py traces, batch.py and sizes.py free the trace from its batch
             size, tidy.py simplifies it, and source.py writes it out
anomaly.py   `detect_anomaly`

The first two print programs with expressions.py and listing.py.
"""

from tinygrad_mlp.learn.anomaly import AnomalyError, detect_anomaly
from tinygrad_mlp.learn.arguments import DeriveError
from tinygrad_mlp.learn.derive import Backprop, derive
from tinygrad_mlp.learn.explain import Walkthrough, explain
from tinygrad_mlp.learn.recording import GraphTooLargeError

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

"""Metrics: functions from a model's outputs and the targets to a number."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.nn.losses import mae, mse

Metric: TypeAlias = Callable[[Array, Array], Any]


def accuracy(outputs: Array, targets: Array) -> float:
    """The share of rows whose likeliest class is right. One output is a yes-or-no logit."""
    if outputs.ndim == 1 or outputs.shape[-1] == 1:
        return float(np.mean((outputs.ravel() > 0) == (targets.ravel() > 0.5)))
    chosen = outputs.argmax(axis=-1)
    labels = targets.argmax(axis=-1) if targets.shape == outputs.shape else targets
    return float(np.mean(chosen == labels.reshape(chosen.shape)))


def binary_accuracy(outputs: Array, targets: Array) -> float:
    """The share of right answers, when each output is a yes-or-no logit of its own."""
    return accuracy(outputs.ravel(), targets)


def r2(outputs: Array, targets: Array) -> float:
    """The share of the targets' variance that is explained, averaged over the columns."""
    errors = mse(outputs, targets, "none").reshape(len(targets), -1).mean(axis=0, dtype=np.float64)
    spread = targets.reshape(len(targets), -1).var(axis=0, dtype=np.float64)
    return float(
        np.mean(np.where(spread > 0, 1 - errors / np.where(spread, spread, 1), errors == 0))
    )


_METRICS: dict[str, Metric] = {f.__name__: f for f in (accuracy, binary_accuracy, r2, mae, mse)}
HIGHER_IS_BETTER = ("accuracy", "binary_accuracy", "r2")


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """`metrics` as a dict, given one, or names and functions."""
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    pairs: Iterable[tuple[str, Any]]
    if isinstance(metrics, Mapping):
        pairs = metrics.items()
    else:
        pairs = ((getattr(m, "__name__", str(m)), m) for m in metrics or ())
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric) and metric not in _METRICS:
            raise ValueError(f"Unknown metric {metric!r}. Use a function, or one of {[*_METRICS]}.")
        if name in named or name == "loss" or name.startswith("val_"):
            raise ValueError(f"The name {name!r} is taken. Pass metrics as a dict to name them.")
        named[name] = metric if callable(metric) else _METRICS[metric]
    return named

"""Softmax and its relatives. Each subtracts the largest input first, so exp cannot overflow."""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.dispatch import Value, as_float, as_value
from tinygrad_mlp.engine.spellings import with_numpys_keywords
from tinygrad_mlp.ops.define import op
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.reductions import Axis, as_axis, line_up, summed


def by_columns(x: Value) -> Value:
    """The same numbers. NumPy crosses many short rows several times faster in this layout."""
    is_narrow = isinstance(x, np.ndarray) and x.ndim == 2 and len(x) >= 32 and x.shape[1] <= 16
    return np.asfortranarray(x) if is_narrow else x


def shifted_down(x: Value, axis: Axis) -> Value:
    x = by_columns(x)
    return x - x.max(axis=axis, keepdims=True)


def _softmax(x: Value, axis: Axis) -> Value:
    exps = np.exp(shifted_down(x, axis))
    return exps / summed(exps, axis, keepdims=True)


def _log_softmax(x: Value, axis: Axis) -> Value:
    shifted = shifted_down(x, axis)
    return shifted - np.log(summed(np.exp(shifted), axis, keepdims=True))


def _logsumexp(x: Value, axis: Axis, keepdims: bool) -> Value:
    peak = x.max(axis=axis, keepdims=True) if x.size else x.sum(axis=axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would be NaN
    with np.errstate(divide="ignore", over="ignore"):
        total = np.log(summed(np.exp(x - peak), axis, keepdims))
    return total + peak.reshape(total.shape)


# An input of -inf is masked: it has probability 0, even in a row where all are, and `out` is 0 / 0.


def _softmax_rule(grad: Value, out: Value, x: Value, axis: Axis) -> Value:
    probabilities = np.where(x != -np.inf, out, 0)
    return probabilities * (grad - summed(grad * probabilities, axis, keepdims=True))


def _log_softmax_rule(grad: Value, out: Value, x: Value, axis: Axis) -> Value:
    probabilities = np.exp(np.where(x != -np.inf, out, -np.inf))
    return grad - probabilities * summed(grad, axis, keepdims=True)


def _logsumexp_rule(grad: Value, out: Value, x: Value, axis: Axis, keepdims: bool) -> Value:
    has_terms = line_up(out, x, axis, keepdims) != -np.inf
    probabilities = softmax(np.where(has_terms, x, 0), axis)
    return np.where(has_terms, line_up(grad, x, axis, keepdims), 0) * probabilities


def expected(scores: Value, targets: Value) -> Value:
    """Each row's scores, weighted by its targets. A target of 0 adds nothing, even at log 0."""
    return (targets * np.where(targets != 0, scores, 0)).sum(axis=-1)


softmax_op = op("softmax", _softmax, _softmax_rule)
log_softmax_op = op("log_softmax", _log_softmax, _log_softmax_rule)
logsumexp_op = op("logsumexp", _logsumexp, _logsumexp_rule)


@with_numpys_keywords
def softmax(x: Any, axis: Axis = -1) -> Any:
    """Turn logits into probabilities that sum to one along `axis`.

    >>> tg.softmax([0.0, 1.0]).round(4)
    array([0.2689, 0.7311])
    """
    x = as_float(x)
    return softmax_op(x, axis=as_axis(axis)) if x.size else x.copy()


@with_numpys_keywords
def log_softmax(x: Any, axis: Axis = -1) -> Any:
    """The logarithm of `softmax`, accurate even where the probability underflows."""
    x = as_float(x)
    return log_softmax_op(x, axis=as_axis(axis)) if x.size else x.copy()


@with_numpys_keywords
def logsumexp(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` without overflow."""
    return logsumexp_op(as_float(x), axis=as_axis(axis), keepdims=keepdims)


def one_hot(labels: Any, num_classes: int, dtype: Any = np.float64) -> Any:
    """A row for each label, with 1 at that class and 0 elsewhere.

    >>> tg.one_hot([0, 2], 3)
    array([[1., 0., 0.],
           [0., 0., 1.]])
    """
    labels = as_value(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    return class_mask(labels, num_classes).astype(dtype)


def class_mask(labels: Value, num_classes: int) -> Value:
    """True at each label's class, along a new last axis."""
    if labels.dtype.kind not in "biufO":
        raise _bad_label(labels, num_classes)
    mask = labels[..., None] == np.arange(num_classes)
    if not assertion(np.count_nonzero(mask) == labels.size):
        raise _bad_label(labels, num_classes)
    return mask


def _bad_label(labels: Value, num_classes: int) -> ValueError:
    classes = range(num_classes)
    label = next((label for label in labels.ravel().tolist() if label not in classes), None)
    return ValueError(
        f"Label {label!r} is not a class number: with {num_classes} classes, labels are whole "
        f"numbers from 0 to {num_classes - 1}. Give the model one output per class, and number "
        "the classes with np.unique(labels, return_inverse=True)."
    )

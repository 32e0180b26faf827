"""Losses. Each takes a model's outputs and the targets, and gives one number by default.

`reduction` is "mean", "sum" or "none". A row with a `sample_weight` of 3 counts as three such rows,
and `class_weight` does the same for each class's part of the loss.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Op, Tensor
from tinygrad_mlp.engine.dispatch import Value, as_float, as_value
from tinygrad_mlp.nn.data import as_exact_floats, require_aligned
from tinygrad_mlp.ops.activations import sigmoid_op, softplus
from tinygrad_mlp.ops.essentials import cross_entropy
from tinygrad_mlp.ops.logic import assertion
from tinygrad_mlp.ops.reductions import mean
from tinygrad_mlp.ops.softmax import by_columns, class_mask, expected, log_softmax, softmax_op

_SUM_TOLERANCE = 1e-3  # probabilities rounded to a few decimals are still probabilities


def softmax_cross_entropy(
    logits: Any,
    labels: Any,
    reduction: str = "mean",
    *,
    class_weight: Any = None,
    sample_weight: Any = None,
    label_smoothing: float = 0.0,
) -> Any:
    """The loss for choosing one class of several. It applies softmax itself, stably.

    `labels` are class numbers, or rows of probabilities. `class_weight` is a weight per class,
    as a sequence or a dict. `label_smoothing` spreads that much of each target over all classes.

    >>> float(tg.softmax_cross_entropy([[1000.0, 0.0]], [1]))
    1000.0
    """
    require_aligned(logits=logits, labels=labels, sample_weight=sample_weight)
    _refuse_probabilities(logits, softmax_op)
    logits = as_float(logits)
    given = _class_targets(logits, as_value(labels))
    classes = logits.shape[-1]
    targets = _smoothed(given, label_smoothing, classes)
    shares = None
    if class_weight is not None:
        weights = class_weights(class_weight, classes).astype(logits.dtype)
        targets, shares = targets * weights, (given * weights).sum(axis=-1)

    if isinstance(targets, Tensor) and targets.requires_grad:
        losses = -expected(log_softmax(logits), targets)
    elif class_weight is not None:  # the op wants rows that sum to one
        mass = targets.sum(axis=-1)
        losses = mass * cross_entropy(logits, targets / _nonzero(mass)[..., None])
    elif reduction == "mean" and sample_weight is None and targets.size:
        return cross_entropy(logits, targets, average=True)
    else:
        losses = cross_entropy(logits, targets)
    return _reduce(losses, reduction, sample_weight, shares)


def sigmoid_cross_entropy(
    logits: Any,
    labels: Any,
    reduction: str = "mean",
    *,
    class_weight: Any = None,
    sample_weight: Any = None,
    label_smoothing: float = 0.0,
) -> Any:
    """The loss for yes-or-no answers, one per output. It applies sigmoid itself, stably.

    `labels` lie between 0 and 1. `class_weight` is the weights of "no" and "yes".
    """
    _refuse_probabilities(logits, sigmoid_op)
    logits, given = _paired(logits, labels, sample_weight)
    if not assertion(np.all((given >= 0) & (given <= 1))):
        label = next(label for label in given.ravel().tolist() if not 0 <= label <= 1)
        raise ValueError(f"Label {label} is outside 0 to 1. Write no as 0 and yes as 1.")
    yes = _smoothed(given, label_smoothing, 2)
    no, shares = 1 - yes, None
    if class_weight is not None:
        weights = class_weights(class_weight, 2).astype(logits.dtype)
        no, yes = no * weights[0], yes * weights[1]
        shares = (1 - given) * weights[0] + given * weights[1]
    # An answer with no weight adds nothing, even where its logit is infinitely wrong.
    losses = yes * softplus(_unless_zero(yes, -logits)) + no * softplus(_unless_zero(no, logits))
    return _reduce(losses, reduction, sample_weight, shares)


def mse(outputs: Any, targets: Any, reduction: str = "mean", *, sample_weight: Any = None) -> Any:
    """The squared error of each element."""
    outputs, targets = _paired(outputs, targets, sample_weight)
    return _reduce(np.square(outputs - targets), reduction, sample_weight)


def mae(outputs: Any, targets: Any, reduction: str = "mean", *, sample_weight: Any = None) -> Any:
    """The absolute error of each element."""
    outputs, targets = _paired(outputs, targets, sample_weight)
    return _reduce(abs(outputs - targets), reduction, sample_weight)


def huber(
    outputs: Any,
    targets: Any,
    reduction: str = "mean",
    *,
    delta: float = 1.0,
    sample_weight: Any = None,
) -> Any:
    """Half the squared error up to `delta`, and linear beyond it, so outliers pull less."""
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}.")
    outputs, targets = _paired(outputs, targets, sample_weight)
    error = outputs - targets
    capped = np.clip(error, -float(delta), float(delta))
    return _reduce(capped * (error - 0.5 * capped), reduction, sample_weight)


# Three losses on the scale that scikit-learn gives them, for the estimators.


def half_squared_error(outputs: Value, targets: Value, reduction: str = "mean") -> Value:
    return 0.5 * mse(outputs, targets, reduction)


def half_poisson_deviance(log_rates: Value, counts: Value, reduction: str = "mean") -> Value:
    counts = counts.astype(log_rates.dtype)
    log_counts = np.log(np.where(counts > 0, counts, 1))
    losses = counts * (log_counts - log_rates) - counts + np.exp(log_rates)
    return losses if reduction == "none" else losses.mean()


def multilabel_log_loss(logits: Value, labels: Value, reduction: str = "mean") -> Value:
    """Summed over a row's labels, where `sigmoid_cross_entropy` would take their mean."""
    return logits.shape[1] * sigmoid_cross_entropy(logits, labels, reduction)


CROSS_ENTROPIES = (softmax_cross_entropy, sigmoid_cross_entropy)
LOSSES = (*CROSS_ENTROPIES, mse, mae, huber)


def class_weights(class_weight: Any, classes: int) -> Value:
    """One weight per class, from a sequence, or from a dict in which the default is 1."""
    if isinstance(class_weight, str):
        raise ValueError(f"class_weight is a weight per class, or a dict, not {class_weight!r}.")
    if hasattr(class_weight, "items"):  # a dict, or a Series whose index has the classes
        class_weight = dict(class_weight.items())
        if unknown := [label for label in class_weight if label not in range(classes)]:
            raise ValueError(f"class_weight names {unknown}; the classes are 0 to {classes - 1}.")
        class_weight = [class_weight.get(label, 1.0) for label in range(classes)]
    return _weights(class_weight, "class_weight", [(classes,)])


def along_rows(weights: Value, values: Value) -> Value:
    """`weights` shaped so that each multiplies all of its row of `values`."""
    return weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))


def _weights(weights: Any, name: str, shapes: list[tuple[int, ...]]) -> Value:
    weights = as_float(weights)
    if weights.shape not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, not {weights.shape}.")
    if not assertion(np.all((weights >= 0) & np.isfinite(weights))):
        raise ValueError(f"{name} must be finite and not negative.")
    return weights


def _refuse_probabilities(logits: Any, squashing: Op) -> None:
    if isinstance(logits, Tensor) and not logits.is_leaf and logits.origin.op is squashing:
        raise ValueError(
            f"{squashing.name}_cross_entropy takes logits and applies {squashing.name} itself, "
            f"but it was given the output of {squashing.name} ({logits.origin.site}). Remove that."
        )


def _class_targets(logits: Value, labels: Value) -> Value:
    """The labels as rows of probabilities, shaped like the logits."""
    shape = logits.shape
    if not shape or labels.shape not in (shape[:-1], shape, (*shape[:-1], 1)):
        raise ValueError(
            f"Logits of shape {shape} need a class number for each row, shape {shape[:-1]}, or a "
            f"row of probabilities for each; the labels have shape {labels.shape}."
        )
    if labels.shape != shape:
        numbers = labels if labels.ndim < len(shape) else labels.reshape(shape[:-1])
        return by_columns(class_mask(numbers, shape[-1])).astype(logits.dtype)
    rows = as_float(labels, logits.dtype)
    sums = rows.sum(axis=-1, keepdims=True)
    if not assertion(np.all((rows >= 0) & (abs(sums - 1) <= _SUM_TOLERANCE))):
        raise ValueError(
            "Labels shaped like the logits must be probabilities: not negative, with each row "
            "summing to 1. For independent yes-or-no answers, use sigmoid_cross_entropy."
        )
    return rows if isinstance(rows, Tensor) and rows.requires_grad else rows / sums


def _smoothed(targets: Value, smoothing: float, classes: int) -> Value:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}.")
    return targets * float(1 - smoothing) + float(smoothing / classes) if smoothing else targets


def _paired(outputs: Any, targets: Any, sample_weight: Any) -> tuple[Value, Value]:
    """Outputs and targets of one shape. Broadcasting would compare every row with every other."""
    require_aligned(outputs=outputs, targets=targets, sample_weight=sample_weight)
    outputs = as_float(outputs)
    targets = as_exact_floats(targets, outputs.dtype, "y")
    if outputs.shape == (*targets.shape, 1):
        outputs = outputs.reshape(targets.shape)
    elif targets.shape == (*outputs.shape, 1):
        targets = targets.reshape(outputs.shape)
    elif outputs.shape != targets.shape:
        raise ValueError(
            f"The outputs have shape {outputs.shape} but the targets {targets.shape}. Give the "
            "model one output per target column, or turn class numbers into rows with tg.one_hot."
        )
    return outputs, targets


def _unless_zero(weight: Value, logits: Value) -> Value:
    return np.where((weight == 0) & (logits == np.inf), 0, logits)


def _nonzero(divisor: Value) -> Value:
    """Where all weights are zero the numerator is zero too, and the answer should be."""
    return np.where(divisor == 0, 1, divisor)


def _reduce(losses: Value, reduction: str, sample_weight: Any, shares: Value = None) -> Value:
    """`shares` is how much each loss counts in the mean; the losses already include it."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if sample_weight is not None:
        weights = _weights(sample_weight, "sample_weight", [losses.shape[:1], losses.shape])
        weights = along_rows(weights.astype(losses.dtype), losses)
        losses = losses * weights
        shares = np.broadcast_to(weights, losses.shape) if shares is None else shares * weights
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if 0 in losses.shape:
        raise ValueError("The mean loss of no rows is undefined. Pass at least one row.")
    if shares is None:
        return mean(losses, axis=None, keepdims=False)
    return losses.sum() / _nonzero(shares.sum())

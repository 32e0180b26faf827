"""The estimator that predicts labels."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.estimators.base import BaseMLP
from tinygrad_mlp.estimators.objectives import subset_accuracy
from tinygrad_mlp.estimators.settings import FUNCTION, Rule, one_of
from tinygrad_mlp.estimators.solvers import Problem
from tinygrad_mlp.nn.losses import class_weights, multilabel_log_loss, softmax_cross_entropy
from tinygrad_mlp.ops.activations import sigmoid, softplus
from tinygrad_mlp.ops.softmax import log_softmax, softmax
from tinygrad_mlp.train.step import Loss


@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A multi-layer perceptron that predicts labels. Scale its inputs.

    `y` is one label per row, of any type, or a table of 0 and 1 with a column per label.

    hidden_layer_sizes: the width of each hidden layer.
    activation: the name of one of the library's, "identity", "logistic", or a function.
    loss: "log_loss", or a function of the logits and the labels' positions in `classes_`.
    class_weight: "balanced", or a dict from label to weight.
    solver: "adam", "sgd", or "lbfgs", which takes all the rows at once and uses no dropout.
    alpha: the strength of an L2 penalty on the weights, as in scikit-learn's MLP.
    dropout: the share of the hidden units that each step silences.
    learning_rate_init: the learning rate of "adam" and "sgd".
    weight_decay, beta_1, beta_2, epsilon: for "adam", which is AdamW.
    learning_rate, power_t, momentum, nesterovs_momentum: for "sgd", as in scikit-learn's MLP.
    max_fun: for "lbfgs", the most evaluations of the loss. Its `tol` is for the gradient.
    batch_size: rows per step: 200 for "auto", and all for None.
    max_iter, tol, n_iter_no_change: training ends after `max_iter` epochs, or once the loss has
        failed to improve by `tol` in `n_iter_no_change` epochs running. The best epoch is kept.
    early_stopping: judge that by the loss on a held-out `validation_fraction` of the rows.
    shuffle, random_state: whether to reorder the rows each epoch; the seed of all randomness.
    warm_start: whether `fit` continues from the last fit.
    verbose, backend: whether to show a progress bar; the back end, as in `tg.fit`.

    Fitting sets the attributes that scikit-learn's MLP has, and also `model_` (a tg.Module) and
    `history_` (the last call's History).

    >>> from tinygrad_mlp.estimators import MLPClassifier
    >>> x, y = tg.datasets.xor()
    >>> MLPClassifier(random_state=0).fit(x, np.array(["same", "different"])[y]).predict([[0, 1]])
    array(['different'], dtype='<U9')
    """

    loss: str | Loss = "log_loss"
    class_weight: str | dict[Any, float] | None = None

    _rules: ClassVar[dict[str, Rule]] = BaseMLP._rules | {
        "loss": one_of(["log_loss"]) | FUNCTION,
        "class_weight": one_of(["balanced", None]) | Rule(lambda v: isinstance(v, dict), "a dict"),
    }

    score = BaseMLP.score  # in place of the mixin's

    @available_if(BaseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(
        self,
        X: Any,  # noqa: N803
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Train for one epoch on these rows. The first call lists all the `classes` there are."""
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if self.class_weight == "balanced":
            raise ValueError(
                'class_weight="balanced" needs all the rows at once. For partial_fit, pass a dict, '
                "which sklearn.utils.compute_class_weight can estimate from a sample."
            )
        self._learn(X, y, sample_weight, is_partial=True, classes=classes)
        return self

    def predict(self, X: Any) -> Array:  # noqa: N803
        """The most likely label for each row or, if there are several per row, 0 or 1 for each."""
        logits = self._outputs(X)[:, : len(self.classes_)]
        return (logits > 0).astype(int) if self._is_multilabel else self.classes_[logits.argmax(1)]

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        """The probability of each of `classes_`, for each row."""
        logits = self._outputs(X)[:, : len(self.classes_)]
        return np.asarray(sigmoid(logits) if self._is_multilabel else softmax(logits))

    def predict_log_proba(self, X: Any) -> Array:  # noqa: N803
        """The logarithm of `predict_proba`, finite even where that rounds to zero."""
        logits = self._outputs(X)[:, : len(self.classes_)]
        return np.asarray(-softplus(-logits) if self._is_multilabel else log_softmax(logits))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _problem(self, y: Array, weights: Array | None, is_new: bool, **options: Any) -> Problem:
        check_classification_targets(y)
        is_multilabel = type_of_target(y) == "multilabel-indicator"
        y = y if is_multilabel else column_or_1d(y, warn=True)
        self._settle_classes(y, options.get("classes"), is_multilabel, is_new)
        count = len(self.classes_)
        self._centre, self._spread = np.zeros(1), np.ones(1)
        self.out_activation_ = "logistic" if is_multilabel or count <= 2 else "softmax"
        if is_multilabel:
            if self.class_weight is not None:
                raise ValueError("class_weight needs one label per row. Use sample_weight.")
            if unknown := sorted(set(np.unique(y).tolist()) - {0, 1}):
                raise ValueError(f"A y of several columns must hold 0 and 1, not {unknown}.")
            loss = self.loss if callable(self.loss) else multilabel_log_loss
            return Problem(y > 0, count, loss, {"accuracy": subset_accuracy})

        positions = np.searchsorted(self.classes_, y)
        loss = self.loss if callable(self.loss) else softmax_cross_entropy
        metric = {"accuracy": "accuracy"}
        problem = Problem(positions, count, loss, metric, self._weights_of_classes())
        if count > 2:
            return problem
        self._spread = _as_two_logits(self._spread)
        return problem._replace(outputs=1, head=(_as_two_logits,))

    def _weights_of_classes(self) -> Array | str | None:
        if not isinstance(self.class_weight, dict):
            return self.class_weight
        given, known = self.class_weight, self.classes_.tolist()
        # A spare label is a slip, unless no class lacks a weight: a fold may miss a rare class.
        if (spare := given.keys() - set(known)) and set(known) - given.keys():
            raise ValueError(f"class_weight names {list(spare)}, but the classes are {known}.")
        weights = [given.get(label, 1) for label in known] + [1] * (len(known) == 1)
        return np.asarray(class_weights(weights, len(weights)))

    def _settle_classes(self, y: Array, declared: Any, is_multilabel: bool, is_new: bool) -> None:
        """Fix the classes on the first call, and hold every later call to them."""
        present = unique_labels(y)
        declared = None if declared is None else unique_labels(declared)
        if is_new:
            self.classes_: Array = present if declared is None else declared
            self._is_multilabel = is_multilabel
        known = self.classes_.tolist()
        if declared is not None and declared.tolist() != known:
            raise ValueError(f"classes is {declared.tolist()}, but must stay {known}.")
        if is_multilabel != self._is_multilabel or (is_multilabel and present.tolist() != known):
            form = f"{len(known)} columns of 0 and 1" if self._is_multilabel else "one column"
            raise ValueError(f"y must be {form}, to match classes_, but has shape {y.shape}.")
        if unknown := sorted(set(present.tolist()) - set(known)):
            raise ValueError(
                f"y has the labels {unknown}, which are not among the classes {known}. "
                "Name every class in the first partial_fit, or start afresh with fit."
            )


def _as_two_logits(log_odds: Value) -> Value:
    """Two classes need one output, as in scikit-learn: the first class's logit is always zero."""
    return log_odds * np.arange(2, dtype=log_odds.dtype)

"""From the same weights, each solver must take the steps that scikit-learn's takes."""

import copy
import itertools

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import scale

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
since_1_7 = pytest.mark.skipif(sklearn.__version__.startswith("1.6."), reason="new in 1.7")

X, CLASSES = datasets.load_iris(return_X_y=True)
X = scale(X)
COUNTS = np.random.default_rng(0).poisson(np.exp(X[:, :2]))
WEIGHTS = np.random.default_rng(0).uniform(1, 5, len(X))
TASKS = {
    "classes": (MLPClassifier, CLASSES, {}),
    "binary": (MLPClassifier, np.where(CLASSES == 1, "yes", "no"), {}),
    "labels": (MLPClassifier, (X[:, :3] > 0).astype(int), {}),
    "number": (MLPRegressor, X[:, 0] * X[:, 1], {}),
    "numbers": (MLPRegressor, X[:, :2] * X[:, 2:], {}),
    "count": (MLPRegressor, COUNTS[:, 0], {"loss": "poisson"}),
    "counts": (MLPRegressor, COUNTS, {"loss": "poisson"}),
}
SOLVERS = [
    {"solver": "adam", "beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.01},
    {"solver": "sgd", "momentum": 0},
    {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
    {"solver": "sgd", "learning_rate": "invscaling", "nesterovs_momentum": False},
]


def fitted_alike(task, sample_weight=None, **settings):
    """Ours and scikit-learn's, each trained from the same weights with a new optimizer."""
    estimator, y, loss = TASKS[task]
    common = {"hidden_layer_sizes": (5,), "activation": "tanh", "shuffle": False, **loss}
    theirs = getattr(neural_network, estimator.__name__)(max_iter=1, random_state=0, **common)
    ours = estimator(max_iter=1, solver="lbfgs", weight_decay=0, **common)
    ours.set_params(**{"scale_targets": False} if estimator is MLPRegressor else {})
    ours.fit(X, y), theirs.fit(X, y)
    ours.coefs_, ours.intercepts_ = theirs.coefs_, theirs.intercepts_
    theirs.t_, theirs.best_loss_ = 0, np.inf
    settings = {"alpha": 0.3, "learning_rate_init": 0.01, "tol": 0, "warm_start": True} | settings
    for each in (ours, theirs):
        each.loss_curve_ = []
        each.set_params(**settings)
        each.fit(X, y, **{} if sample_weight is None else {"sample_weight": sample_weight})
    return ours, theirs


def assert_same_network(ours, theirs, tolerance=1e-9):
    pairs = zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True)
    for our_array, their_array in pairs:
        assert our_array.shape == their_array.shape
        assert_allclose(our_array, their_array, atol=tolerance)
    predict = "predict_proba" if hasattr(ours, "classes_") else "predict"
    assert_allclose(getattr(ours, predict)(X), getattr(theirs, predict)(X), atol=10 * tolerance)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: "-".join(map(str, s.values())))
@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=since_1_7 if "count" in task else ()) for task in TASKS]
)
def test_the_stochastic_solvers(task, solver):
    ours, theirs = fitted_alike(task, max_iter=3, batch_size=64, **solver)
    assert_same_network(ours, theirs)
    for name in ("t_", "n_layers_", "n_outputs_", "out_activation_", "validation_scores_"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (ours.n_iter_, ours.history_.best_epoch) == (3, 2)
    if task not in ("numbers", "counts"):  # where the penalty has another share in the report
        assert_allclose(ours.loss_curve_, theirs.loss_curve_)
        assert ours.best_loss_ == pytest.approx(theirs.best_loss_)


def test_the_loss_of_several_targets():
    ours, theirs = fitted_alike("numbers", solver="sgd", alpha=0, max_iter=3)
    assert_allclose(ours.loss_curve_, theirs.loss_curve_)


@pytest.mark.parametrize("task", ["classes", "binary", "labels", "number"])
def test_lbfgs(task):
    ours, theirs = fitted_alike(task, solver="lbfgs", max_iter=15)
    assert_same_network(ours, theirs, 1e-6)
    assert (ours.n_iter_, ours.loss_) == (theirs.n_iter_, pytest.approx(theirs.loss_))
    assert not hasattr(ours, "partial_fit")


@since_1_7
@pytest.mark.parametrize("solver", ["sgd", "adam", "lbfgs"])
def test_sample_weights_with_a_penalty(solver):
    assert_same_network(*fitted_alike("classes", WEIGHTS, solver=solver, max_iter=4), 1e-8)


def test_the_adaptive_rate_falls_at_the_same_epochs():
    settings = {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.02, "n_iter_no_change": 2}
    ours, theirs = fitted_alike("classes", max_iter=200, **settings)
    assert_allclose(ours.loss_curve_, theirs.loss_curve_)
    assert 20 < ours.n_iter_ < 200


@pytest.mark.parametrize(
    ("task", "linear"),
    [
        ("binary", LogisticRegression(C=1 / 3, tol=1e-10)),
        ("numbers", Ridge(alpha=3)),
        ("count", PoissonRegressor(alpha=3 / len(X), tol=1e-10)),
    ],
)
def test_without_hidden_layers_lbfgs_finds_the_penalized_linear_model(task, linear):
    estimator, y, loss = TASKS[task]
    ours = estimator((), solver="lbfgs", alpha=3, tol=1e-9, random_state=0, **loss).fit(X, y)
    assert_allclose(ours.coefs_[0].T, np.atleast_2d(linear.fit(X, y).coef_), atol=1e-3)


def test_balanced_classes_under_lbfgs():
    classifier = MLPClassifier((), solver="lbfgs", class_weight="balanced", tol=1e-8)
    classifier.fit(np.zeros((100, 1)), [0] * 10 + [1] * 90)
    assert_allclose(classifier.predict_proba([[0]]), 0.5, atol=1e-4)


@pytest.mark.parametrize("task", ["binary", "count"])
def test_the_model_is_saved_alone(task, tmp_path):
    estimator, y, loss = TASKS[task]
    fitted = estimator(early_stopping=True, random_state=0, **loss).fit(X, y)
    tg.save(fitted.model_, tmp_path / "model")
    loaded = tg.load(tmp_path / "model")
    if task == "binary":
        assert_array_equal(fitted.classes_[loaded.predict(X)], fitted.predict(X))
    else:
        assert_array_equal(loaded.predict_raw(X)[:, 0], fitted.predict(X))
    assert fitted.best_validation_score_ == max(fitted.validation_scores_) > 0.3


def test_the_penalty_is_no_part_of_the_validation_loss():
    regressor = MLPRegressor((), alpha=1e6, early_stopping=True, max_iter=1, random_state=0)
    history = regressor.fit(X, X[:, 0]).history_
    assert history.val_loss[0] < 10 < history.loss[0]


def test_every_way_to_change_the_weights_reaches_the_network():
    regressor = MLPRegressor((), max_iter=1).fit(X, 100 + 7 * X[:, 0])
    kept, copied = regressor.coefs_[0], copy.deepcopy(regressor.coefs_)
    regressor.coefs_[0] = np.zeros((4, 1))
    regressor.coefs_[0][1] = 2
    regressor.intercepts_ = [np.array([5])]
    assert_allclose(regressor.predict(X), 2 * X[:, 1] + 5)
    assert_array_equal(kept, copied[0])
    regressor.set_params(learning_rate_init=1e-20).partial_fit(X, X[:, 0])
    assert_allclose(regressor.predict(X), 2 * X[:, 1] + 5)
    with pytest.raises(ValueError, match=r"shapes \[\(4, 1\)\], not \[\(4,\)\]"):
        regressor.coefs_ = [np.zeros(4)]


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_single_class(early_stopping):
    classifier = MLPClassifier(early_stopping=early_stopping, max_iter=1).fit(X, ["a"] * len(X))
    assert set(classifier.predict(X)) == {"a"}
    assert_array_equal(classifier.predict_proba(X), np.ones((len(X), 1)))


def test_divergence_keeps_the_epoch_that_validated_best():
    regressor = MLPRegressor(5, "identity", solver="sgd", learning_rate_init=5, random_state=0)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        regressor.set_params(early_stopping=True).fit(X, CLASSES)
    first_epoch = clone(regressor).set_params(max_iter=1).fit(X, CLASSES)
    assert_allclose(regressor.predict(X), first_epoch.predict(X))
    assert np.isnan(regressor.validation_scores_[-1])


def test_ctrl_c_keeps_the_best_point_of_lbfgs():
    calls = itertools.count()

    def loss(outputs, targets):
        if next(calls) == 12:
            raise KeyboardInterrupt
        return tg.mse(outputs, targets)

    with pytest.warns(UserWarning, match="interrupted"):
        regressor = MLPRegressor(solver="lbfgs", loss=loss, random_state=0).fit(X, CLASSES)
    assert 0 < regressor.n_iter_ < 12
    assert regressor.score(X, CLASSES) == pytest.approx(1 - regressor.loss_)


def test_poisson_refuses_negative_counts_and_a_change_of_loss():
    with pytest.raises(ValueError, match="0 or more"):
        MLPRegressor(loss="poisson").fit(X, X[:, 0])
    with pytest.raises(ValueError, match='to or from "poisson"'):
        MLPRegressor().partial_fit(X, CLASSES).set_params(loss="poisson").partial_fit(X, CLASSES)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("task", ["binary", "labels", "number", "count"])
def test_every_loss_is_compiled_by_default(task, solver):
    estimator, y, loss = TASKS[task]
    fitted = estimator(solver=solver, alpha=0.1, tol=0, random_state=0, **loss).fit(X, y)
    assert (fitted.history_.backend, fitted.history_.reason) == ("native", None)

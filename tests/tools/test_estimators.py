import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, NUMBERS = datasets.load_iris(return_X_y=True)
X = scale(X)
SPECIES = np.array(["setosa", "versicolor", "virginica"])
NAMES = SPECIES[NUMBERS]
TARGETS = np.column_stack([1e9 + 1000 * X[:, 0] * X[:, 1], 1e-6 * X[:, 2]])


@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("ours", "load"),
    [
        (MLPClassifier, datasets.load_iris),
        (MLPClassifier, datasets.load_wine),
        (MLPClassifier, datasets.load_breast_cancer),
        (MLPClassifier, datasets.load_digits),
        (MLPRegressor, datasets.load_diabetes),
    ],
)
def test_the_defaults_score_as_well_as_scikit_learns(ours, load):
    def score(estimator):
        pipeline = make_pipeline(StandardScaler(), estimator(random_state=0))
        folds = KFold(5, shuffle=True, random_state=0)
        return cross_val_score(pipeline, *load(return_X_y=True), cv=folds).mean()

    assert score(ours) >= score(getattr(neural_network, ours.__name__)) - 0.01


def test_string_labels_with_early_stopping():
    classifier = MLPClassifier(early_stopping=True, random_state=0).fit(X, NAMES)
    assert set(classifier.predict(X)) == set(SPECIES)
    assert classifier.score(X, NAMES) > 0.9
    assert len(classifier.validation_scores_) == len(classifier.loss_curve_) < 200
    assert classifier.history_.best_epoch == np.argmin(classifier.history_.val_loss)


def test_the_attributes_describe_the_network_that_predicts():
    classifier = MLPClassifier((6, 5), "logistic", max_iter=5, dropout=0.5).fit(X, NAMES)
    values = X
    for weight, bias in zip(classifier.coefs_, classifier.intercepts_, strict=True):
        logits = values @ weight + bias
        values = 1 / (1 + np.exp(-logits))
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert [weight.shape for weight in classifier.coefs_] == [(4, 6), (6, 5), (5, 3)]
    assert_allclose(classifier.predict_proba(X), expected)
    assert (classifier.n_iter_, classifier.loss_) == (5, classifier.loss_curve_[4])


def test_the_loss_curve_is_the_weighted_log_loss():
    weights = np.random.default_rng(0).uniform(size=len(X))
    classifier = MLPClassifier(class_weight={"setosa": 7})
    classifier.partial_fit(X, NAMES, SPECIES)
    total = weights * np.where(NUMBERS == 0, 7, 1)
    expected = log_loss(NAMES, classifier.predict_proba(X), sample_weight=total)
    classifier.partial_fit(X, NAMES, sample_weight=weights)
    assert classifier.loss_curve_[1] == pytest.approx(expected)


def test_balanced_class_weights_give_a_rare_class_an_even_chance():
    x, y = np.zeros((100, 1)), ["rare"] * 10 + ["common"] * 90
    for class_weight, chance in [(None, 0.1), ("balanced", 0.5)]:
        classifier = MLPClassifier(class_weight=class_weight, learning_rate_init=0.1, tol=0)
        classifier.set_params(weight_decay=0, n_iter_no_change=200, random_state=0).fit(x, y)
        assert classifier.predict_proba([[0]])[0, 1] == pytest.approx(chance, abs=0.01)


def test_several_labels_per_row():
    labels = (X[:, :3] > 0).astype(int)
    classifier = MLPClassifier(random_state=0, early_stopping=True).fit(X, labels)
    assert np.mean(classifier.predict(X) == labels) > 0.95
    assert_allclose(np.exp(classifier.predict_log_proba(X)), classifier.predict_proba(X))
    for other in (labels[:, :2], NUMBERS):
        with pytest.raises(ValueError, match="3 columns of 0 and 1"):
            classifier.partial_fit(X, other)


def test_partial_fit_on_batches_that_each_lack_classes():
    classifier = MLPClassifier(random_state=0)
    for _ in range(30):
        for rows in np.split(np.arange(150), 3):
            classifier.partial_fit(X[rows], NAMES[rows], classes=SPECIES[::-1])
    assert classifier.score(X, NAMES) > 0.9
    assert len(classifier.loss_curve_) == 90


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
def test_training_in_pieces_with_pickling_between_is_one_run(estimator):
    settings = {"random_state": 0, "dropout": 0.2, "batch_size": 32, "backend": "eager"}
    whole = estimator(max_iter=6, **settings).fit(X, NUMBERS)
    pieces = estimator(max_iter=2, warm_start=True, **settings).fit(X, NUMBERS).fit(X, NUMBERS)
    for _ in range(2):
        pieces = pickle.loads(pickle.dumps(pieces)).partial_fit(X, NUMBERS)
    assert pieces.loss_curve_ == whole.loss_curve_


def test_targets_in_any_units_and_a_model_that_is_saved_alone(tmp_path):
    x = X.astype(np.float32)
    regressor = MLPRegressor(random_state=0).fit(x, TARGETS)
    assert r2_score(TARGETS, regressor.predict(x), multioutput="raw_values").min() > 0.98
    assert regressor.coefs_[0].dtype == np.float32
    tg.save(regressor.model_, tmp_path / "model")
    assert_array_equal(tg.load(tmp_path / "model").predict_raw(x), regressor.predict(x))


def test_a_constant_target():
    regressor = MLPRegressor(random_state=0).fit(X, np.full(150, 42))
    assert_allclose(regressor.predict(X), 42, atol=0.2)


def pinball(outputs, targets, quantile):
    errors = targets - outputs
    return np.maximum(quantile * errors, (quantile - 1) * errors).mean()


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("squared_error", 10.9), ("absolute_error", 1), (partial(pinball, quantile=0.95), 100)],
)
def test_each_loss_finds_its_own_centre(loss, expected):
    x, y = np.zeros((100, 1)), [1] * 90 + [100] * 10
    regressor = MLPRegressor(
        (), loss=loss, weight_decay=0, max_iter=800, tol=0, random_state=0
    ).fit(x, y)
    assert regressor.predict([[0]])[0] == pytest.approx(expected, abs=0.3)


def test_without_scaling_the_loss_is_in_the_units_of_the_targets():
    regressor = MLPRegressor(scale_targets=False).partial_fit(X, 100 * NUMBERS)
    expected = np.mean((regressor.predict(X) - 100 * NUMBERS) ** 2) / 2
    assert regressor.partial_fit(X, 100 * NUMBERS).loss_ == pytest.approx(expected)


def test_a_search_in_two_processes_matches_one_in_this_process():
    table = pd.DataFrame(X, columns=list("abcd"))
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=0, max_iter=20))
    grid = {"mlpclassifier__dropout": [0, 0.5]}
    serial, parallel = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs, scoring="neg_log_loss")
        .fit(table, pd.Series(NAMES))
        .cv_results_["mean_test_score"]
        for jobs in (1, 2)
    )
    assert_allclose(parallel, serial)
    assert serial[0] != serial[1]


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
def test_two_fits_in_two_threads_match_the_same_fits_in_turn(backend):
    def curve(seed):
        classifier = MLPClassifier(8, dropout=0.1, batch_size=10, max_iter=20, backend=backend)
        return classifier.set_params(random_state=seed).fit(X, NAMES).loss_curve_

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(curve, [0, 1])) == [curve(0), curve(1)]


def test_only_an_unfinished_fit_warns(recwarn):
    MLPClassifier(tol=0.1).fit(X, NAMES).partial_fit(X, NAMES)
    assert not recwarn
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        MLPClassifier(max_iter=3).fit(X, NAMES)


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({}, lambda c: c.partial_fit(X[:2], ["setosa", "rose"]), r"\['rose'\], which are not"),
        ({}, lambda c: c.partial_fit(X, NAMES, SPECIES[:2]), "must stay"),
        ({}, lambda c: c.fit(X[:, :2], X[:, 0]), "Unknown label type"),
        ({"solver": "newton"}, lambda c: c.fit(X, NUMBERS), "'solver' parameter"),
        ({"alpha": np.nan}, lambda c: c.fit(X, NUMBERS), "'alpha' parameter"),
        ({}, lambda c: c.fit(X, NUMBERS, -np.ones(150)), "Negative"),
        ({"hidden_layer_sizes": (5, 0)}, lambda c: c.fit(X, NUMBERS), "at least 1"),
        ({"dropout": 1}, lambda c: c.fit(X, NUMBERS), "'dropout' parameter"),
        ({"dropout": 0.5}, lambda c: c.partial_fit(X, NAMES), "cannot change"),
        ({"class_weight": "balanced"}, lambda c: c.partial_fit(X, NAMES), "pass a dict"),
        ({"class_weight": {0: 2}}, lambda c: c.fit(X, X > 0), "one label per row"),
        ({"learning_rate_init": 1e200}, lambda c: c.fit(X, NUMBERS), "diverged"),
    ],
)
def test_a_refused_call_leaves_the_fitted_classifier_as_it_was(settings, call, message):
    classifier = MLPClassifier(max_iter=3).fit(X, NAMES).set_params(**settings)
    before = classifier.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        call(classifier)
    assert_array_equal(classifier.predict_proba(X), before)
    assert_array_equal(classifier.classes_, SPECIES)
    assert len(classifier.loss_curve_) == 3


def interrupted_at(step):
    steps = itertools.count()

    def loss(outputs, targets):
        if next(steps) == step:
            raise KeyboardInterrupt
        return tg.mse(outputs, targets)

    return loss


@pytest.mark.parametrize("earlier_fits", [0, 1])
def test_ctrl_c_keeps_the_fit_so_far(earlier_fits):
    def regressor():
        made = MLPRegressor(
            loss=tg.mse, warm_start=True, max_iter=10, batch_size=75, random_state=0
        )
        return made.fit(X, TARGETS) if earlier_fits else made

    stopped = regressor().set_params(loss=interrupted_at(6))
    with pytest.warns(UserWarning, match="interrupted"):
        stopped.fit(X, TARGETS)
    expected = regressor().set_params(max_iter=3).fit(X, TARGETS)
    assert_allclose(stopped.predict(X), expected.predict(X), rtol=1e-9)
    assert (stopped.n_iter_, len(stopped.loss_curve_)) == (3, 3 + 10 * earlier_fits)


def test_ctrl_c_in_the_first_step_leaves_a_network_that_predicts():
    with pytest.warns(UserWarning, match="interrupted"):
        regressor = MLPRegressor(loss=interrupted_at(0)).fit(X, TARGETS)
    assert (regressor.n_iter_, regressor.predict(X).shape) == (0, (150, 2))


def test_ctrl_c_in_partial_fit_reaches_the_users_loop():
    regressor = MLPRegressor().partial_fit(X, TARGETS)
    before = regressor.predict(X)
    with pytest.raises(KeyboardInterrupt):
        regressor.set_params(loss=interrupted_at(0)).partial_fit(X, TARGETS)
    assert_array_equal(regressor.predict(X), before)


@pytest.mark.parametrize("pieces", [2, 6])
def test_warm_starts_on_full_batches_lose_no_step(pieces):
    whole = MLPClassifier(max_iter=6, random_state=0, backend="eager").fit(X, NAMES)
    parts = clone(whole).set_params(max_iter=6 // pieces, warm_start=True)
    for _ in range(pieces):
        parts.fit(X, NAMES)
    assert_array_equal(parts.predict_proba(X), whole.predict_proba(X))


@pytest.mark.parametrize("by_class", [True, False])
def test_weights_count_from_one_partial_fit_to_the_next(by_class):
    classifier = MLPClassifier((), learning_rate_init=0.02, weight_decay=0, random_state=0)
    classifier.set_params(class_weight={1: 4} if by_class else None)
    for label in [0, 1] * 250:
        classifier.partial_fit([[0]], [label], [0, 1], None if by_class else [1 + 3 * label])
    assert classifier.predict_proba([[0]])[0, 1] == pytest.approx(4 / 5, abs=0.02)


def test_class_weights_mean_what_they_mean_to_a_smoothed_loss():
    loss = partial(tg.softmax_cross_entropy, label_smoothing=0.2)
    classifier = MLPClassifier(loss=loss, class_weight={"setosa": 9}).partial_fit(X, NAMES, SPECIES)
    weights, targets = np.array([9, 1, 1]), 0.8 * np.eye(3)[NUMBERS] + 0.2 / 3
    total = -(weights * targets * classifier.predict_log_proba(X)).sum()
    assert classifier.partial_fit(X, NAMES).loss_ == pytest.approx(total / weights[NUMBERS].sum())


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_regressors_first_batch_need_not_be_representative(unit):
    y = unit * (3 + X[:, 0] - X[:, 1])
    regressor = MLPRegressor(random_state=0).partial_fit(X[:1], y[:1])
    for _ in range(100):
        regressor.partial_fit(X, y)
    assert regressor.score(X, y) > 0.95


def test_a_new_scale_of_the_targets_does_not_itself_move_the_predictions():
    regressor = MLPRegressor(random_state=0).partial_fit(X, NUMBERS)
    before = regressor.predict(X)
    regressor.set_params(learning_rate_init=1e-20).partial_fit(X, 50 + 10 * NUMBERS)
    assert_allclose(regressor.predict(X), before, atol=1e-9)


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
def test_indexes_in_different_orders_are_refused(estimator, method):
    x, y = pd.DataFrame(X), pd.Series(NUMBERS)
    call = getattr(estimator(max_iter=1).fit(x, y), method)
    with pytest.raises(ValueError, match="X and y hold the same labels"):
        call(x, y[::-1])
    with pytest.raises(ValueError, match="X and sample_weight hold the same labels"):
        call(x, y, sample_weight=1 + y[::-1])


def test_integers_that_the_network_would_round_are_refused():
    ids = 10**9 + np.arange(600).reshape(150, 4)
    narrow = MLPRegressor(max_iter=1).fit(X.astype(np.float32), NUMBERS)
    for call in [
        lambda: narrow.predict(ids),
        lambda: narrow.partial_fit(ids, NUMBERS),
        lambda: MLPRegressor().fit(ids + 2**60, NUMBERS),
        lambda: MLPRegressor().fit(X, ids + 2**60),
        lambda: MLPRegressor(scale_targets=False).fit(X.astype(np.float32), ids),
    ]:
        with pytest.raises(ValueError, match="would round"):
            call()


def test_a_refused_first_call_leaves_it_unfitted():
    classifier = MLPClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        classifier.partial_fit(X, NAMES)
    with pytest.raises(ValueError, match="virginica"):
        classifier.partial_fit(X, NAMES, SPECIES[:2])
    with pytest.raises(NotFittedError):
        classifier.predict(X)


def test_a_regressor_keeps_its_number_of_targets_until_it_starts_afresh():
    regressor = MLPRegressor(max_iter=1).partial_fit(X, TARGETS)
    with pytest.raises(ValueError, match="1 columns, but training began with 2"):
        regressor.partial_fit(X, NUMBERS)
    assert clone(regressor).fit(X, NUMBERS).predict(X).shape == (150,)


def test_without_scikit_learn_the_import_says_what_to_install():
    script = "import sys; sys.modules['sklearn'] = None; import tinygrad_mlp.estimators"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in run.stderr


def test_class_weights_for_labels_that_look_like_numbers():
    def chances(labels, class_weight):
        classifier = MLPClassifier(class_weight=class_weight, max_iter=5, random_state=0)
        return classifier.fit(X, labels).predict_proba(X)

    expected = chances(NUMBERS, {1: 9})
    assert_array_equal(chances(NUMBERS.astype(str), {"1": 9}), expected)
    assert_array_equal(chances(NUMBERS, {0: 1, 1: 9, 2: 1, 3: 5}), expected)


@pytest.mark.parametrize(
    ("class_weight", "y", "message"),
    [
        ({"setsoa": 2}, NAMES, r"class_weight names \['setsoa'\]"),
        ({"setosa": -1}, NAMES, "class_weight must be finite and not negative"),
        (None, np.eye(3)[NUMBERS] + 1, "must hold 0 and 1"),
        (None, np.eye(3)[NUMBERS] * 2 - 1, "must hold 0 and 1"),
    ],
)
def test_wrong_class_weights_and_label_tables_are_named(class_weight, y, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(class_weight=class_weight).fit(X, y)


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
def test_dropout_is_on_in_every_fit_and_off_between_them(estimator):
    fitted = estimator(dropout=0.5, max_iter=2, warm_start=True, random_state=0).fit(X, NUMBERS)
    assert_allclose(fitted.model_(X).numpy(), fitted.model_.predict_raw(X))
    masks_drawn = fitted.model_[1].counter.item()
    assert fitted.fit(X, NUMBERS).model_[1].counter.item() == masks_drawn + 2


def test_a_loss_curve_that_was_handed_out_stays_as_it_was():
    regressor = MLPRegressor().partial_fit(X, TARGETS)
    earlier = regressor.loss_curve_
    regressor.partial_fit(X, TARGETS)
    assert (len(earlier), len(regressor.loss_curve_)) == (1, 2)


def test_divergence_is_explained_in_the_estimators_own_terms():
    regressor = MLPRegressor(learning_rate_init=1e30, random_state=0)
    with pytest.raises(tg.DivergenceError, match=r"epoch 3\..*learning_rate_init"):
        regressor.fit(X, NUMBERS)
    assert not hasattr(regressor, "model_")

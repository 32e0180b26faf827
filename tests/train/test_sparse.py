import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X, Y = rng.poisson(0.3, (70, 9)), rng.integers(0, 3, 70)


@pytest.mark.parametrize("backend", ["eager", "numpy", "native"])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_the_same_as_dense(backend, kind):
    def results(x):
        model = tg.MLP([9, 4, 3], seed=0)
        options = {"validation_fraction": 0.2, "metrics": ["accuracy"], "backend": backend}
        history = tg.fit(model, x, Y, epochs=3, batch_size=16, seed=0, **options)
        tg.compile_step(model, tg.softmax_cross_entropy, tg.Adam(model.parameters()), backend)(x, Y)
        return np.hstack([*history.curves.values(), model.predict_proba(x).ravel()])

    assert_allclose(results(kind(X)), results(X), rtol=1e-12)


def test_beside_a_dense_input():
    class Model(tg.Module):
        def __init__(self):
            self.wide, self.table = tg.Dense(9, 3, seed=0), tg.Embedding(3, 3, seed=0)

        def forward(self, counts, ids):
            return self.wide(counts) + self.table(ids)

    def outputs(x):
        tg.fit(model := Model(), (x, Y), Y, epochs=2, seed=0, backend="native")
        return model.predict_raw((x, Y))

    assert_allclose(outputs(sparse.csr_array(X)), outputs(X))


def test_bad_values_are_named():
    model, spoilt = tg.MLP([9, 3], dtype=np.float32), X.astype(float)
    spoilt[41, 5] = np.inf
    for x, message in [(spoilt, "inf at row 41, column 5"), (X * (2**30 + 1), "would round")]:
        with pytest.raises(ValueError, match=message):
            tg.fit(model, sparse.csc_array(x), Y)
        with pytest.raises(ValueError, match=message):
            model.predict(sparse.csc_array(x))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_the_estimators_learn_the_same_as_from_dense(solver):
    def chances(x):
        classifier = MLPClassifier(5, solver=solver, max_iter=8, alpha=0.1, random_state=0)
        return classifier.fit(x, Y).predict_proba(x)

    assert_allclose(chances(sparse.csr_array(X)), chances(X), rtol=1e-8)


def test_a_text_pipeline():
    texts, moods = ["good film", "bad film", "very good", "very bad"], ["+", "-", "+", "-"]
    pipeline = make_pipeline(TfidfVectorizer(), MLPClassifier(random_state=0)).fit(texts, moods)
    assert pipeline.predict(["good", "bad"]).tolist() == ["+", "-"]


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_memory_does_not_grow_with_rows_times_columns(solver):
    rows, columns = 1000, 100_000  # 800 MB if dense
    places = np.arange(rows).repeat(10), rng.integers(0, columns, 10 * rows)
    x, y = sparse.csr_array((np.ones(10 * rows), places), (rows, columns)), np.arange(rows) % 2
    classifier = MLPClassifier((), solver=solver, batch_size=16, max_iter=1, early_stopping=True)
    tracemalloc.start()
    try:
        classifier.fit(x, y).predict(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200e6

"""Exported models, as ONNX Runtime computes them."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
from tinygrad_mlp.engine.trees import leaves
from tinygrad_mlp.ops.activations import ACTIVATIONS

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

ROUNDING = {np.float64: 1e-12, np.float32: 1e-5}
X = np.random.default_rng(0).normal(0, 2, (1500, 4))
IDS = np.random.default_rng(1).integers(5, size=(1500, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def export(model, path, example, **options):
    tg.export_onnx(model, path, example, **options)
    onnx.checker.check_model(path, full_check=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(path, options)


def run(session, *arrays):
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_agrees(model, path, *arrays, sizes=(1, 2, 9, 1500), rows=3):
    session = export(model, path, tuple(x[:rows] for x in arrays))
    if isinstance(model, tg.Module):
        model.eval()
    for size in sizes:
        batch = [x[len(x) - size :] for x in arrays]
        with tg.no_grad():
            outputs = map(np.asarray, leaves(model(*batch)))
            for found, expected in zip(run(session, *batch), outputs, strict=True):
                tolerance = ROUNDING.get(expected.dtype.type, 0)
                assert_allclose(found, expected, tolerance, tolerance, strict=True)
    return session


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, tg.softmax, tg.log_softmax, np.cos])
def test_each_activation(activation, dtype, path):
    model = tg.MLP([4, 6, 3], activation, seed=0, dtype=dtype, dropout=0.5)
    assert_agrees(model, path, X.astype(dtype), sizes=(0, 1, 9, 1500))


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("ids", [IDS, IDS.astype(np.int32), IDS.astype(np.float32)])
def test_each_layer_after_training(ids, dtype, path):
    model = tg.Sequential(
        tg.Embedding(5, 4, seed=0, dtype=dtype),
        tg.BatchNorm(3, dtype=dtype),
        lambda h: h.reshape(len(h), 12),
        tg.Dense(12, 6, seed=0, dtype=dtype, bias=False),
        tg.BatchNorm(6, dtype=dtype),
        tg.Dropout(),
        tg.LayerNorm(6, dtype=dtype),
    )
    tg.fit(model, ids[:64], ids[:64, 0], epochs=3, seed=0, backend="eager")
    assert_agrees(model, path, ids, sizes=(0, 1, 9, 1500))
    assert "layers.0.weight" in [weight.name for weight in onnx.load(path).graph.initializer]


@pytest.mark.parametrize("x", [X, IDS[:, [0, 1, 2, 0]], X > 0])
def test_the_file_takes_the_examples_dtype(x, path):
    assert_agrees(tg.MLP([4, 3], seed=0, dtype=np.float32), path, x, rows=1)


class TwoHeads(tg.Module):
    """Attention over ids, a recurrence over numbers, and a tied weight."""

    def __init__(self, dtype=np.float64):
        self.embedding = tg.Embedding(5, 6, seed=0, dtype=dtype)
        self.cell = tg.Dense(7, 6, "tanh", seed=0, dtype=dtype)
        self.rng = tg.Random(0)

    def forward(self, numbers, ids):
        h = self.embedding(ids)
        scores = np.where(np.tri(3, dtype=bool), h @ h.mT / 6**0.5, -np.inf)
        state = self.last = (tg.softmax(scores) @ h)[:, -1]
        for t in range(4):
            state = self.cell(np.concatenate([state, numbers[:, t : t + 1]], axis=1))
        if self.training:
            state = self.rng.normal(state)
        logits = state @ self.embedding.weight.T
        return logits, logits[np.arange(len(ids)), ids[:, 0]], logits.argmax(1)


@pytest.mark.parametrize("dtype", ROUNDING)
def test_a_custom_module_with_several_inputs_and_outputs(dtype, path):
    session = assert_agrees(TwoHeads(dtype), path, X.astype(dtype), IDS)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [
        ("numbers", ["n", 4]),
        ("ids", ["n", 3]),
    ]
    assert [x.name for x in session.get_outputs()] == ["output_0", "output_1", "output_2"]


def in_place(x):
    h = same = x * 2
    same += np.log1p(x * x)
    return h


W = tg.Tensor(X[:4], requires_grad=True)
ACROSS_ROWS = {
    "a mean": lambda x: (x - x.mean(axis=0)) / (1 + x.var()),
    "zeros": lambda x: np.hstack([np.zeros((len(x), 1)), x, np.full((len(x), 2), 1 / len(x))]),
    "pairs": lambda x: (x @ x.T * (1 - np.eye(len(x)))).ravel() / np.sqrt(len(x)),
    "rows": lambda x: (x[::-1], x[1:], x[len(x) - 1], x.cumsum(0), np.sort(x, axis=0)),
    "a gradient": lambda x: tg.grad(lambda x: np.tanh(x @ W)[:, 1].sum())(x),
    "a row for each": lambda x: np.stack([np.tile(W[0], (len(x), 1)), x], 1),
    "in place": in_place,
    "its input": lambda x: {"same": x, "again": x, "weight": W * 2},
    "scales": lambda x: ((x * 0.1) @ W * 0.3, 1 / (x + 9) * x, x / np.sqrt(x * x + 1e-5)),
}


@pytest.mark.parametrize("fn", ACROSS_ROWS.values(), ids=ACROSS_ROWS)
def test_formulas_in_the_batch_size(fn, path):
    assert_agrees(fn, path, X, sizes=(1, 2, 9, 300))


def test_a_squeezed_output_keeps_its_row(path):
    model = tg.Sequential(tg.Dense(4, 1), np.squeeze)
    assert_allclose(run(export(model, path, X[:1]), X[:1])[0], [model(X[:1]).item()], strict=True)


def test_an_example_may_have_the_other_byte_order(path):
    session = export(lambda x: -x, path, X[:3].astype(X.dtype.newbyteorder()))
    assert_array_equal(run(session, X)[0], -X)


def test_the_model_is_left_as_it_was(path):
    model = TwoHeads()
    before = dict(vars(model))
    tg.export_onnx(model, path, (X[:3], IDS[:3]))
    assert vars(model) == before
    assert model.training


@pytest.mark.parametrize("bad", [5, -1, 0.5, np.nan])
def test_a_bad_id_is_an_error_in_the_runtime_too(bad, path):
    session = export(tg.Embedding(5, 2), path, [0.0, 1.0])
    with pytest.raises(Exception, match=r"the input failed a check in Embedding\.forward"):
        run(session, np.array([0, bad], float))


def test_columns_and_metadata_are_in_the_file(path):
    frame, model = pd.DataFrame(X[:9], columns=[*"abcé"]), tg.MLP([4, 2], seed=0)
    tg.fit(model, frame, IDS[:9, 0] % 2, epochs=1)
    session = export(
        model, path, frame[[*"écba"]], metadata={"by": "Zoë", "classes": ["no", "yes"]}
    )
    stored = session.get_modelmeta().custom_metadata_map
    assert (stored["by"], stored["classes"]) == ("Zoë", '["no", "yes"]')
    assert json.loads(stored["tinygrad_mlp"])["x_columns"] == [*"abcé"]
    assert_allclose(run(session, X)[0], model.predict_raw(X), 1e-12, 1e-12)


class AlwaysNoisy(tg.Module):
    def __init__(self):
        self.rng = tg.Random(0)

    def forward(self, x):
        return self.rng.normal(x)


BY_BATCH_SIZE = {
    "a loop": lambda x: np.stack([row * 2 for row in x]),
    "large batches": lambda x: x * 2 if len(x) > 500 else x * 3,
    "one row": lambda x: x + 1 if len(x) == 1 else x - 1,
    "every other row": lambda x: x[::2],
}
REFUSED = {
    **{name: (fn, r"any batch size.*test_onnx\.py") for name, fn in BY_BATCH_SIZE.items()},
    "three rows only": (lambda x: x.reshape(12), "with 2 it raises"),
    "a branch": (lambda x: x if x.sum() > 0 else -x, "a branch on a value"),
    "an op": (lambda x: np.spacing(x), r"the op spacing at test_onnx\.py"),
    "state": (AlwaysNoisy(), "changes 'rng.counter'"),
    "NumPy's noise": (lambda x: x + np.random.rand(), "random numbers"),
    "faint noise": (lambda x: x + 1e-12 * np.random.rand(), "random numbers"),
    "arrays only": (lambda x: x + (type(x) is np.ndarray), "differently from real ones"),
    "no output": (lambda x: None, "must return Tensors"),
    "a prediction": (tg.Dense(4, 2).predict_proba, "the model itself"),
    "no model": ("model.safetensors", "needs a tg.Module"),
}


@pytest.mark.parametrize(("model", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_file_cannot_compute_is_refused_and_the_old_file_stays(model, message, path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=message):
        tg.export_onnx(model, path, X[:3])
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("fn", BY_BATCH_SIZE.values(), ids=BY_BATCH_SIZE)
def test_fixed_shapes_serve_the_examples_size_and_no_other(fn, path):
    session = export(fn, path, X[:3], fixed_shapes=True)
    assert_array_equal(run(session, X[3:6])[0], fn(X[3:6]))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(session, X[:4])


def test_assigning_to_a_column_is_refused_with_a_remedy_that_works(path):
    def assigning(x):
        x[:, 0] = 0
        return x

    with pytest.raises(tg.TraceError, match=r"np\.where"):
        tg.export_onnx(assigning, path, X[:3])
    session = export(lambda x: np.where(np.arange(x.shape[1]) == 0, 0, x), path, X[:3])
    assert_array_equal(run(session, X)[0], assigning(X.copy()))


@pytest.mark.parametrize("example", [X[:0], (X[:2], X[:3]), ()])
def test_an_example_needs_one_number_of_rows(example, path):
    with pytest.raises(ValueError, match="the same rows"):
        tg.export_onnx(lambda *xs: W, path, example)

"""From a DataFrame with categories and missing values to a saved model, and to ONNX Runtime.

    python examples/table_to_onnx.py [folder to keep the files in]

Needs pandas, onnxruntime, and the extras "fast" and "onnx". The table is the Palmer penguins.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import tinygrad_mlp as tg

NUMBERS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
CATEGORIES = ["island", "sex"]
TARGET = "species"


def penguins():
    return pd.read_csv(Path(__file__).with_name("penguins.csv"), comment="#")


def learn_encoding(table):
    """All that it takes to turn rows into inputs, and outputs into names. It is plain JSON."""
    return {
        "medians": table[NUMBERS].median().to_dict(),
        "categories": {name: sorted(table[name].dropna().unique()) for name in CATEGORIES},
        "classes": sorted(table[TARGET].unique()),
    }


def encode(table, encoding):
    """Floats and ids. A missing number becomes the median, and a missing or new category id 0."""
    ids = {
        name: pd.Index(known).get_indexer(table[name]) + 1
        for name, known in encoding["categories"].items()
    }
    return table[NUMBERS].fillna(encoding["medians"]), pd.DataFrame(ids, table.index)


class TableModel(tg.Module):
    def __init__(self, encoding, width=4, hidden=32):
        rng = np.random.default_rng(0)
        counts = [len(known) + 1 for known in encoding["categories"].values()]
        self.scale = tg.BatchNorm(len(NUMBERS))  # so the model takes raw millimetres and grams
        self.embeddings = [tg.Embedding(count, width, rng) for count in counts]
        inputs = len(NUMBERS) + width * len(counts)
        self.head = tg.MLP([inputs, hidden, len(encoding["classes"])], "relu", rng)

    def forward(self, numbers, ids):
        embedded = [embedding(ids[:, k]) for k, embedding in enumerate(self.embeddings)]
        return self.head(np.concatenate([self.scale(numbers), *embedded], axis=1))


def train(table, folder):
    encoding = learn_encoding(table)
    x, y = encode(table, encoding), pd.Index(encoding["classes"]).get_indexer(table[TARGET])
    model = TableModel(encoding)
    history = tg.fit(
        model, x, y, epochs=500, seed=0, validation_fraction=0.2, metrics=["accuracy"], patience=20
    )
    best = history.best_epoch
    print(f"Kept epoch {best + 1} of {len(history.loss)}, trained on: {history.backend}")
    print(f"validation accuracy: {history['val_accuracy'][best]:.1%}")

    tg.save(model, folder / "penguins.safetensors", metadata={"encoding": encoding})
    tg.export_onnx(model, folder / "penguins.onnx", x)
    return model, encoding


def main(folder):
    table = penguins()
    # Validation rows choose the epoch, which flatters their score. Test rows choose nothing.
    test = table.groupby(TARGET).sample(frac=0.2, random_state=0)
    model, encoding = train(table.drop(test.index), folder)
    logits = model.predict_raw(encode(test, encoding))

    # Another Python program needs the file, the model's class and `encode`.
    path = folder / "penguins.safetensors"
    encoding = tg.load_metadata(path)["encoding"]
    numbers, ids = encode(test, encoding)
    loaded = tg.load(path, into=TableModel(encoding))
    np.testing.assert_array_equal(loaded.predict_raw((numbers, ids)), logits)

    # ONNX Runtime needs none of tinygrad_mlp. It takes columns by position.
    session = onnxruntime.InferenceSession(folder / "penguins.onnx")
    (deployed,) = session.run(None, {"numbers": numbers.to_numpy(), "ids": ids.to_numpy()})
    np.testing.assert_allclose(deployed, logits, atol=1e-9)

    predicted = pd.Series(np.take(encoding["classes"], deployed.argmax(axis=1)), test.index)
    print("The saved file and ONNX Runtime give the same predictions.")
    print(f"test accuracy: {(predicted == test[TARGET]).mean():.1%}\n")
    print(pd.crosstab(test[TARGET], predicted.rename("predicted")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        main(folder)

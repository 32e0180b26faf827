"""From a DataFrame to a validated model in a file, and from the file to predictions.

    python examples/table_to_saved_model.py [folder to keep the model in]

Needs pandas. To use your own table, replace `flowers()` with `pd.read_csv(...)`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import tinygrad_mlp as tg


def flowers():
    x, y = tg.datasets.iris()
    table = pd.DataFrame(x, columns=["sepal length", "sepal width", "petal length", "petal width"])
    return table.assign(species=[("setosa", "versicolor", "virginica")[k] for k in y])


def standardizer(features):
    """(x - mean) / spread as a frozen layer, so that the saved model takes raw measurements."""
    spread = features.std().replace(0, 1)
    layer = tg.Dense(len(spread), len(spread))
    layer.load_state_dict({"weight": np.diag(1 / spread), "bias": -features.mean() / spread})
    return layer.requires_grad_(False)


def train(table, target, folder):
    features = table.drop(columns=target)
    labels, classes = pd.factorize(table[target], sort=True)
    network = tg.MLP([features.shape[1], 32, len(classes)], "relu", dropout=0.1, seed=0)
    model = tg.Sequential(standardizer(features), network)
    history = tg.fit(
        model,
        features,
        labels,
        optimizer=tg.AdamW(network.parameters(), lr=0.01),
        epochs=500,
        seed=0,
        class_weight="balanced",
        validation_fraction=0.2,
        metrics=["accuracy"],
        patience=20,
    )
    best = history.best_epoch
    print(f"Kept epoch {best + 1} of {len(history.loss)}.")
    print(f"Validation accuracy: {history['val_accuracy'][best]:.1%}")

    tg.save(model, folder / "model.safetensors")
    names = {"columns": features.columns.tolist(), "classes": classes.tolist()}
    (folder / "names.json").write_text(json.dumps(names))


def predict(table, folder):
    """All that a program needs to use the model: the two files, and none of the code above."""
    model = tg.load(folder / "model.safetensors")
    names = json.loads((folder / "names.json").read_text())
    chances = model.predict_proba(table[names["columns"]])
    return pd.DataFrame(chances, index=table.index, columns=names["classes"])


def main(folder):
    table = flowers()
    # Validation rows choose the epoch, which flatters their score. Test rows choose nothing.
    test = table.groupby("species").sample(frac=0.2, random_state=0)
    train(table.drop(test.index), "species", folder)

    predicted = predict(test, folder).idxmax(axis="columns").rename("predicted")
    print(f"Test accuracy of the saved model: {(predicted == test['species']).mean():.1%}\n")
    print(pd.crosstab(test["species"], predicted))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        main(folder)

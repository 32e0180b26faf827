"""Read handwritten digits with native code. Needs the `fast` and `sklearn` extras."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_mlp as tg

pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels / 16, digits, stratify=digits, random_state=0)

model = tg.MLP([64, 64, 32, 10], activation="relu", dropout=0.1, seed=0, dtype=np.float32)
optimizer = tg.AdamW(model.parameters(), lr=tg.CosineDecay(0.005, epochs=100))
history = tg.fit(model, x, y, optimizer=optimizer, epochs=100, seed=0, backend="native")

print(history)
print(f"held-out accuracy: {np.mean(model.predict(x_test) == y_test):.1%}")

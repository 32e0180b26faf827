"""Train a small network on Fisher's irises, one flower at a time."""

import numpy as np

import tinygrad_mlp as tg

x, y = tg.datasets.iris()
held_out = np.arange(len(x)) % 5 == 0
x = (x - x[~held_out].mean(axis=0)) / x[~held_out].std(axis=0)

model = tg.MLP([4, 8, 8, 3], activation=["tanh", "sigmoid"], seed=0)
optimizer = tg.SGD(model.parameters(), lr=0.02)
history = tg.fit(model, x[~held_out], y[~held_out], optimizer=optimizer, batch_size=1, seed=0)

right = model.predict(x) == y
print(model)
print(f"loss {history.loss[0]:.3f} -> {history.loss[-1]:.3f}, on the {history.backend} back end")
print(f"training accuracy: {right[~held_out].mean():.1%}")
print(f"held-out accuracy: {right[held_out].mean():.1%}")

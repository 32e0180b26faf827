"""Watch backprop in a small network: as a table, as a page to step through, and as NumPy code.

python examples/watch_backward.py
"""

import numpy as np

import tinygrad_mlp as tg


def network(params, x, labels):
    w1, b1, w2, b2 = params
    hidden = np.tanh(x @ w1 + b1)
    logits = hidden @ w2 + b2
    loss = tg.softmax_cross_entropy(logits, labels, reduction="sum")
    return loss  # noqa: RET504 (explain and derive use the name)


rng = np.random.default_rng(0)
x = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
labels = np.array([0, 1, 1, 0])
start = {
    "w1": rng.standard_normal((2, 3)),
    "b1": np.zeros(3),
    "w2": rng.standard_normal((3, 2)),
    "b2": np.zeros(2),
}

weights = [tg.Tensor(value, requires_grad=True, name=name) for name, value in start.items()]
walk = tg.explain(network(weights, x, labels))
print(walk, end="\n\n")

params = list(start.values())
backprop = tg.derive(network, params, x, labels)
print(backprop.source)

# The derived code is all that training needs.
for _ in range(500):
    loss, grads = backprop(params, x, labels)
    params = [param - 0.2 * grad for param, grad in zip(params, grads, strict=True)]
print(f"After 500 steps with that code, the loss is {loss:.4f}.")

walk.save("walk.html")
print("Open walk.html in a browser. Step with the arrow keys, and click a number to follow it.")

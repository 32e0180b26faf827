"""Find mislabelled rows by the size of each one's own gradient.

The network is plain NumPy, written for one row. `vmap` of `grad` gives all their gradients.
"""

from typing import Any

import numpy as np

import tinygrad_mlp as tg

Params = dict[str, Any]


def initial_params(features: int = 10, hidden: int = 32) -> Params:
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, features**-0.5, (features, hidden)),
        "b1": np.zeros(hidden),
        "w2": rng.normal(0, hidden**-0.5, hidden),
    }


def loss(params: Params, row: Any, sign: Any) -> Any:
    hidden = np.tanh(row @ params["w1"] + params["b1"])
    return np.logaddexp(0, -sign * (hidden @ params["w2"]))


def observations(count: int = 512) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(1).standard_normal((count, 10))
    x[:, 0] += np.sign(x[:, 0])
    return x, np.sign(x[:, 0])


def main() -> None:
    params, (x, signs) = initial_params(), observations()
    flipped = [3, 77, 140, 301, 450]
    signs[flipped] *= -1

    per_row = tg.jit(tg.vmap(tg.grad(loss), in_axes=(None, 0, 0)))
    for _ in range(60):
        grads = per_row(params, x, signs)
        params = {name: params[name] - 0.2 * grads[name].mean(axis=0) for name in params}

    sizes = sum(np.sum(g.reshape(len(x), -1) ** 2, axis=1) for g in grads.values())
    print(f"rows with the largest gradients: {sorted(np.argsort(sizes)[-5:].tolist())}")
    print(f"rows whose labels were flipped:  {flipped}")


if __name__ == "__main__":
    main()

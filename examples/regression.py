"""Fit a curve through noisy points, some of them wild. The Huber loss shrugs the wild ones off."""

import numpy as np

import tinygrad_mlp as tg

EPOCHS = 300


def curve(x: np.ndarray) -> np.ndarray:
    return np.sin(3 * x) + 0.5 * x


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (400, 1))
    y = curve(x) + rng.normal(0, 0.1, x.shape)
    y[:20] += 10  # one reading in twenty is a glitch
    grid = np.linspace(-2, 2, 200).reshape(-1, 1)

    for loss in (tg.mse, tg.huber):
        model = tg.MLP([1, 32, 32, 1], activation="tanh", seed=0)
        optimizer = tg.Adam(model.parameters(), tg.CosineDecay(0.01, EPOCHS))
        tg.fit(model, x, y, loss, optimizer, epochs=EPOCHS, batch_size=50, seed=0)
        error = np.sqrt(tg.mse(model.predict_raw(grid), curve(grid)))
        print(f"trained with {loss.__name__}: RMS distance from the true curve {error:.3f}")


if __name__ == "__main__":
    main()

"""Gaussian process regression: choose the kernel's settings by maximizing the likelihood.

The likelihood is plain NumPy. Its gradient comes back through a Cholesky factor and a solve.
"""

from typing import Any

import numpy as np

import tinygrad_mlp as tg

NOISE = 0.1


def kernel(log_settings: Any, a: np.ndarray, b: np.ndarray) -> Any:
    amplitude, length = np.exp(log_settings[:2])
    return amplitude**2 * np.exp(-0.5 * (a[:, None] - b) ** 2 / length**2)


def noisy_kernel(log_settings: Any, x: np.ndarray) -> Any:
    return kernel(log_settings, x, x) + np.exp(2 * log_settings[2]) * np.eye(len(x))


def negative_log_likelihood(log_settings: Any, x: np.ndarray, y: np.ndarray) -> Any:
    lower = np.linalg.cholesky(noisy_kernel(log_settings, x))
    whitened = np.linalg.solve(lower, y)
    log_volume = np.sum(np.log(np.diag(lower)))
    return 0.5 * whitened @ whitened + log_volume + 0.5 * len(x) * np.log(2 * np.pi)


def observations(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, count)
    return x, np.sin(x) + NOISE * rng.standard_normal(count)


def main() -> None:
    x, y = observations(40)
    log_settings = np.zeros(3)
    value_and_grad = tg.value_and_grad(negative_log_likelihood)
    for step in range(201):
        loss, gradient = value_and_grad(log_settings, x, y)
        log_settings = log_settings - 0.01 * gradient
        if step % 50 == 0:
            print(f"step {step:3}: negative log likelihood {loss:.3f}")

    amplitude, length, noise = np.exp(log_settings)
    print(f"amplitude {amplitude:.2f}, length {length:.2f}, noise {noise:.3f} (truly {NOISE})")
    grid = np.linspace(-4, 4, 100)
    mean = kernel(log_settings, grid, x) @ np.linalg.solve(noisy_kernel(log_settings, x), y)
    print(f"largest distance from the true curve: {np.abs(mean - np.sin(grid)).max():.3f}")


if __name__ == "__main__":
    main()

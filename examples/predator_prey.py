"""Fit the four rates of the Lotka-Volterra equations to noisy counts of prey and predators.

The solver is a plain NumPy loop, and the gradient comes back through every one of its steps.
"""

from typing import Any

import numpy as np

import tinygrad_mlp as tg

TRUE_RATES = np.array([1.1, 0.4, 0.1, 0.4])
START = np.array([5.0, 2.0])
STEPS, DT = 20, 0.4


def growth(populations: Any, rates: Any) -> Any:
    prey, predators = populations
    birth, predation, feeding, death = rates
    return np.stack([prey * (birth - predation * predators), predators * (feeding * prey - death)])


def simulate(rates: Any) -> Any:
    """The classical Runge-Kutta method."""
    path = [START]
    for _ in range(STEPS):
        now = path[-1]
        k1 = growth(now, rates)
        k2 = growth(now + DT / 2 * k1, rates)
        k3 = growth(now + DT / 2 * k2, rates)
        k4 = growth(now + DT * k3, rates)
        path.append(now + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return np.stack(path)


def misfit(log_rates: Any, counts: np.ndarray) -> Any:
    return np.mean((simulate(np.exp(log_rates)) - counts) ** 2)


def observations() -> np.ndarray:
    return simulate(TRUE_RATES) + np.random.default_rng(0).normal(0, 0.05, (STEPS + 1, 2))


def main() -> None:
    counts = observations()
    log_rates, velocity = np.log([0.9, 0.5, 0.12, 0.3]), np.zeros(4)
    for step in range(151):
        loss, gradient = tg.value_and_grad(misfit)(log_rates, counts)
        velocity = 0.9 * velocity - 0.005 * gradient
        log_rates = log_rates + velocity
        if step % 30 == 0:
            print(f"step {step:3}: mean squared error {loss:.4f}")
    print(f"rates {np.exp(log_rates).round(2)}, truly {TRUE_RATES}")


if __name__ == "__main__":
    main()

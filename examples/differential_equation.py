"""A network learns to solve a damped oscillator's equation, without ever seeing the solution.

    u'' + 2 * DAMPING * u' + FREQUENCY**2 * u = 0,    u(0) = 1,    u'(0) = 0

The loss is how far the network is from satisfying it. That loss holds a second derivative with
respect to time, so its gradient with respect to the weights is a third derivative.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tinygrad_mlp as tg

DAMPING, FREQUENCY, DURATION = 0.5, 4.0, 2.0
STEPS = 1500


def derivative(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Each row of the output depends on its own row alone, so one gradient gives every slope."""
    return tg.grad(lambda t: np.sum(fn(t)))


def exact(t: np.ndarray) -> np.ndarray:
    ringing = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(ringing * t) + DAMPING / ringing * np.sin(ringing * t))


def main() -> None:
    model = tg.MLP([1, 24, 24, 1], activation="tanh", seed=0)

    def position(t: Any) -> Any:
        return 1 + np.tanh(t) ** 2 * model(2 * t - DURATION)  # it starts right by construction

    velocity = derivative(position)
    acceleration = derivative(velocity)

    t = np.linspace(0, DURATION, 40).reshape(-1, 1)
    optimizer = tg.Adam(model.parameters(), tg.CosineDecay(0.02, STEPS))
    for step in range(STEPS):
        residual = acceleration(t) + 2 * DAMPING * velocity(t) + FREQUENCY**2 * position(t)
        loss = np.mean(residual**2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        optimizer.epoch += 1
        if step % 300 == 0:
            print(f"step {step:4}: mean squared residual {loss:.2e}")

    between = np.linspace(0, DURATION, 500).reshape(-1, 1)
    error = np.abs(position(between).numpy() - exact(between)).max()
    print(f"largest distance from the exact solution: {error:.1e}")


if __name__ == "__main__":
    main()

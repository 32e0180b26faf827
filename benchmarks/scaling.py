"""How the engine's time and memory grow with the size of a graph and the length of a run.

    python benchmarks/scaling.py

Each measurement runs in a process of its own, so that it starts from a clean heap. Times are
processor time, and memory is the growth of the peak resident size (Linux and macOS).
"""

import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import tinygrad_mlp as tg


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def chain(nodes: int) -> None:
    """Build a chain of additions, walk it, and free it."""
    x = y = tg.Tensor(0.0, requires_grad=True)
    for _ in range(nodes):
        y = y + 1
    y.backward()
    assert x.grad == 1


def row_loop(rows: int) -> None:
    """Take a Tensor apart row by row. A full-size gradient for each row would be quadratic."""
    x = tg.Tensor(np.ones((rows, 16)), requires_grad=True)
    sum(x[i].sum() for i in range(rows)).backward()
    assert np.all(x.grad == 1)


def cost(work: Callable[[int], None], size: int) -> tuple[float, int]:
    start, memory = time.process_time(), peak_bytes()
    work(size)
    return time.process_time() - start, peak_bytes() - memory


def peaks_while_training(checkpoints: list[int]) -> list[int]:
    x, y = tg.datasets.iris()
    model = tg.MLP([4, 8, 3], seed=0)
    optimizer = tg.Adam(model.parameters())
    rng, peaks = np.random.default_rng(0), []
    for step in range(1, max(checkpoints) + 1):
        batch = rng.integers(len(x), size=64)
        optimizer.zero_grad()
        tg.softmax_cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        if step in checkpoints:
            peaks.append(peak_bytes())
    return peaks


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    for work, unit, sizes in [
        (chain, "node", [100_000, 300_000, 1_000_000]),
        (row_loop, "row", [10_000, 30_000, 100_000]),
    ]:
        print(f"{unit + 's':>10} {'seconds':>8} {'us per ' + unit:>12} {'bytes per ' + unit:>15}")
        for size in sizes:
            seconds, memory = in_new_process(cost, work, size)
            print(f"{size:10,} {seconds:8.2f} {seconds / size * 1e6:12.1f} {memory / size:15.0f}")
        print()

    checkpoints = [1_000, 10_000, 100_000]
    print(f"{'steps':>10} {'peak MB':>8}")
    peaks = in_new_process(peaks_while_training, checkpoints)
    for step, peak in zip(checkpoints, peaks, strict=True):
        print(f"{step:10,} {peak / 1e6:8.2f}")


if __name__ == "__main__":
    main()

"""What runs in each contender's own process."""

import importlib
import time

import numpy as np
from harness import REPEATS
from jobs.problems import JOBS


def measure(contender, name):
    """The seconds of the first run, those of the best later one, and what each run returned."""
    job = getattr(importlib.import_module(f"jobs.{contender}"), name)
    problem, times, results = JOBS[name](np.random.default_rng(0)), [], []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        results.append(job(problem))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:]), results

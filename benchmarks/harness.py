"""Timing, one process per measurement, and tables."""

import multiprocessing
import os
import platform
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata

RUN_SECONDS = 1.0
REPEATS = 3

# So that each first run compiles, as the peers' do. A benchmark of the cache names a folder.
if multiprocessing.current_process().name == "MainProcess":
    os.environ["TINYGRAD_MLP_CACHE"] = "off"


def new_process():
    """A fresh interpreter, so that no contender inherits another's threads or caches."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function, *args):
    with new_process() as process:
        return process.submit(function, *args).result()


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def long_enough(run, units=1):
    """How many units, at least those given, make `run(units)` long enough to time."""
    # Twice, since a longer run than before may have had something new to compile.
    while (taken := min(seconds(run, units), seconds(run, units))) < RUN_SECONDS:
        units = max(units + 1, int(units * min(30, 1.2 * RUN_SECONDS / taken)))
    return units


def seconds_each(run):
    """The time per unit of `run(units)`: the best of several runs."""
    units = long_enough(run)
    return min(seconds(run, units) for _ in range(REPEATS)) / units


def seconds_per_call(function, *args):
    def run(calls):
        for _ in range(calls):
            function(*args)

    return seconds_each(run)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def print_row(*cells):
    print(
        "| " + " | ".join(c if isinstance(c, str) else figure(c) for c in cells) + " |", flush=True
    )


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_geometric_mean(what, ratios):
    print(f"\nGeometric mean of {what}: {statistics.geometric_mean(ratios):.2f}x", flush=True)


def print_machine():
    packages = ["numpy", "llvmlite", "jax", "torch", "scikit-learn", "autograd"]
    print(f"{platform.machine()}, {os.cpu_count()} cores; Python {platform.python_version()}")
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))

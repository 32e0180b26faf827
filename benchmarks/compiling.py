"""Time what compiling costs, and how well "auto" chooses.

    python benchmarks/compiling.py [repeated] [search] [single] [deep] [--against CHECKOUT]

Each measurement has its own process. Importing the package and making the data are outside it.
"""

import argparse
import math
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

import harness
import numpy as np
from contenders import our_fit, our_parts
from workloads import LARGE, SMALL, Workload


@contextmanager
def empty_cache():
    """Processes that start in this block share a new cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TINYGRAD_MLP_CACHE"] = folder
        yield


def from_cold(function, *args):
    with empty_cache():
        return harness.in_own_process(function, *args)


def _numpy_step_seconds(work):
    fit = our_fit(work, "numpy")
    return min(harness.seconds(fit, 1) for _ in range(3)) / work.batches


def _runs_lasting(work, durations):
    """For each duration, a workload and its epochs, up to ten, that take so long on NumPy."""
    step = from_cold(_numpy_step_seconds, work)
    for duration in durations:
        steps = math.ceil(duration / step)
        batches = math.ceil(steps / 10)
        yield replace(work, batches=batches), math.ceil(steps / batches)


def _new_fit(work, epochs, backend="auto"):
    """A call of `fit` on a new model, ready to be timed."""
    import tinygrad_mlp as tg

    model, loss, optimizer = our_parts(work)
    options = {"epochs": epochs, "batch_size": work.batch, "backend": backend, "seed": 0}
    return partial(tg.fit, model, *work.data(), loss, optimizer, **options)


def _one_fit(*run):
    fit, start = _new_fit(*run), time.perf_counter()
    history = fit()
    return time.perf_counter() - start, history.backend


def _epoch_seconds(work, epochs):
    fit, times = _new_fit(work, epochs), [time.perf_counter()]
    fit(callback=lambda history: times.append(time.perf_counter()))
    return np.diff(times)


def _seconds_before_first_step(work, epochs):
    """The time to the end of the first epoch, less that of an ordinary epoch."""
    first, *later = np.min([_epoch_seconds(work, epochs) for _ in range(9)], axis=0)
    return first - statistics.median(later)


def _repeated(work, epochs):
    turns = [[_one_fit(work, epochs, name) for name in ("auto", "native")] for _ in range(10)]
    (auto, backend), (native, _) = map(min, zip(*turns[1:], strict=True))
    on_numpy = min(_one_fit(work, epochs, "numpy")[0] for _ in range(2))
    before = _seconds_before_first_step(work, epochs)
    return on_numpy * 1e3, backend, auto * 1e3, native * 1e3, auto / native, before * 1e3


def repeated():
    columns = '"numpy"', "back end", '"auto"', '"native"', "ratio", "before the first step"
    title = "Milliseconds for the same fit on a new model, best of nine"
    harness.print_header(title, "workload", "steps", *columns)
    for standard in [*SMALL, LARGE[0]]:
        for work, epochs in _runs_lasting(standard, [0.03, 0.2]):
            epochs = max(epochs, 2)
            harness.print_row(work.name, epochs * work.batches, *from_cold(_repeated, work, epochs))


def _search(checkout):
    if checkout:
        sys.path.insert(0, checkout)
    import tinygrad_mlp as tg

    if checkout and not tg.__file__.startswith(checkout):
        raise ValueError(f"There is no tinygrad_mlp in {checkout}.")
    x, y = tg.datasets.iris()
    folds = np.random.default_rng(0).permutation(len(x)) % 5
    accuracies, backends, start = [], set(), time.perf_counter()
    for width, depth, activation in product([4, 8, 16, 32, 64], [1, 2, 3], ["tanh", "relu"]):
        for held_out in (folds == fold for fold in range(5)):
            model = tg.MLP([4, *[width] * depth, 3], activation, seed=0)
            backends.add(tg.fit(model, x[~held_out], y[~held_out], seed=0).backend)
            accuracies.append(np.mean(model.predict(x[held_out]) == y[held_out]))
    return time.perf_counter() - start, ", ".join(sorted(backends)), np.mean(accuracies)


def search(against=None):
    title = "30 architectures on 5 folds of Iris, with an empty cache"
    harness.print_header(title, "code", "seconds", "back ends", "mean accuracy")
    harness.print_row("this", *from_cold(_search, None))
    if against:
        harness.print_row(against, *from_cold(_search, os.path.abspath(against)))


def _cold_and_warm(*run):
    with empty_cache():
        return [harness.in_own_process(_one_fit, *run) for _ in range(2)]


def single():
    columns = [
        f"{cache}: {what}" for cache in ("empty", "warm") for what in ('"auto"', '"native"', "lost")
    ]
    title = 'Seconds for the only fit of a process, by cache, and what "auto" loses to the best'
    harness.print_header(title, "workload", "steps", "back end", '"eager"', '"numpy"', *columns)
    for standard in [*SMALL, *LARGE]:
        for work, epochs in _runs_lasting(standard, [0.02, 0.15, 0.6]):
            uncompiled = [from_cold(_one_fit, work, epochs, name)[0] for name in ("eager", "numpy")]
            autos, natives = (_cold_and_warm(work, epochs, name) for name in ("auto", "native"))
            cells = []
            for (auto, _), (native, _) in zip(autos, natives, strict=True):
                cells += [auto, native, f"{auto - min(native, *uncompiled):+.3f}"]
            harness.print_row(work.name, epochs * work.batches, autos[0][1], *uncompiled, *cells)


def _deep_fit(layers):
    return _new_fit(Workload("deep", (*[16] * layers, 4), 32, 10, optimizer="adam"), 100)


def _first_epoch(layers):
    fit, start = _deep_fit(layers), time.perf_counter()
    history = fit(callback=lambda history: True)
    return time.perf_counter() - start, history.backend


def _interrupt_delay(layers, moment):
    """Counted from when the signal is due, since its thread may wait for the interpreter."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    fit, due = _deep_fit(layers), time.perf_counter() + moment
    threading.Timer(moment, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        fit(callback=lambda history: False)
    except KeyboardInterrupt:
        return time.perf_counter() - due
    return math.inf


def deep():
    shares = [0.1, 0.3, 0.5, 0.7, 0.9]
    columns = [f"Ctrl-C at {share:.0%}" for share in shares]
    title = "Seconds to the end of the first epoch, and to answer Ctrl-C during that time"
    harness.print_header(title, "layers", "first epoch", "back end", *columns)
    for layers in (1000, 2000):
        taken, backend = from_cold(_first_epoch, layers)
        delays = [from_cold(_interrupt_delay, layers, share * taken) for share in shares]
        harness.print_row(layers, taken, backend, *delays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*")
    parser.add_argument("--against", help="another checkout, on which to run the search too")
    options = parser.parse_args()
    suites = {
        "repeated": repeated,
        "search": partial(search, options.against),
        "single": single,
        "deep": deep,
    }
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    harness.print_machine()
    for suite in options.suites or suites:
        suites[suite]()

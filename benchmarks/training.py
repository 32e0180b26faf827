"""Time training side by side with JAX, PyTorch, scikit-learn and NumPy written by hand.

python benchmarks/training.py                 the six standard workloads
python benchmarks/training.py untuned         networks drawn from a fresh seed
python benchmarks/training.py widths --chart widths.png
"""

import argparse
import math
import secrets
import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import harness
import numpy as np
from contenders import CONTENDERS, PEERS
from workloads import LARGE, SMALL, drawn, of_width

FEWEST_STEPS = 100  # in a timed run, so that it is steady training that is timed
SETTLING_SECONDS = 0.15  # for the last contender's threads to stop spinning
WIDTHS = [8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048]
_this_process = {}  # in a contender's process, what to time


class Result(NamedTuple):
    step: float  # microseconds
    compiling: float  # seconds: how much longer the first epoch took than the second
    loss: float  # of the first epoch
    megabytes: float


def prepare(contender, work):
    """Make this process the contender's. Its step counts as endless until a turn is timed."""
    train = CONTENDERS[contender](work)
    if train is None:
        return None
    start = time.perf_counter()
    loss = train(1)
    compiling = time.perf_counter() - start - harness.seconds(train, 1)
    epochs = harness.long_enough(train, -(-FEWEST_STEPS // work.batches))
    _this_process.update(run=partial(train, epochs), steps=epochs * work.batches)
    return Result(math.inf, max(compiling, 0), loss, harness.peak_megabytes())


def take_turn():
    return harness.seconds(_this_process["run"]) / _this_process["steps"] * 1e6


def compare(work, contenders, rounds):
    """Each contender's best result. They take turns, so a slow spell cannot single one out."""
    results, processes = {}, {}
    with ExitStack() as running:
        for name in contenders:
            processes[name] = running.enter_context(harness.new_process())
            if result := processes[name].submit(prepare, name, work).result():
                results[name] = result
        for name in [*results] * rounds:
            time.sleep(SETTLING_SECONDS)
            step = processes[name].submit(take_turn).result()
            results[name] = results[name]._replace(step=min(step, results[name].step))
    # Equal losses show that all did the same work. Random masks and orders are each tool's own.
    losses = {n: r.loss for n, r in results.items() if n not in ("scikit-learn", "BLAS alone")}
    tolerance = 0.2 if work.shuffle or work.dropout else 1e-3
    if not all(math.isclose(loss, losses["fit"], rel_tol=tolerance) for loss in losses.values()):
        raise RuntimeError(f"The contenders disagree on {work.name}: {losses}")
    return results


def best_peer(results):
    """The fastest peer, and how many times faster `fit` is."""
    name = min(results.keys() & PEERS, key=results.get)
    return name, results[name].step / results["fit"].step


def standard(options):
    names, table = list(CONTENDERS), {}
    harness.print_header("Microseconds per step", "workload", *names, "native compile, s")
    for work in SMALL + LARGE:
        row = table[work.name] = compare(work, names, options.rounds)
        harness.print_row(work.name, *(row[n].step for n in names), row["fit, native"].compiling)

    pairs = [("eager", "PyTorch"), ("fit, NumPy", "NumPy by hand"), ("compile_step", "JAX jit")]
    pairs.append(("fit", "BLAS alone"))
    titles = ["fit / best peer", *(" / ".join(pair) for pair in pairs)]
    ratios = {
        name: [best_peer(row)[1], *(row[peer].step / row[ours].step for ours, peer in pairs)]
        for name, row in table.items()
    }
    harness.print_header("Times as fast", "workload", *titles)
    for name, row in ratios.items():
        harness.print_row(name, *row)
    means = np.exp(np.log([ratios[work.name] for work in SMALL]).mean(axis=0))
    harness.print_row("geometric mean of the small four", *means)

    names = ["fit, native", *PEERS]
    harness.print_header("Seconds compiling / peak megabytes", "workload", *names)
    for name, row in table.items():
        harness.print_row(
            name, *(f"{row[n].compiling:.2f} / {row[n].megabytes:.0f}" for n in names)
        )


def untuned(options):
    rng, ratios = np.random.default_rng(options.seed), []
    columns = "network", "fit", "best peer", "its time", "times as fast", "BLAS alone", "compile, s"
    harness.print_header(f"Microseconds per step, seed {options.seed}", *columns)
    for work in (drawn(rng) for _ in range(options.count)):
        row = compare(work, ["fit", "fit, native", *PEERS, "BLAS alone"], options.rounds)
        peer, ratio = best_peer(row)
        ratios.append(ratio)
        times = row[peer].step, ratio, row["BLAS alone"].step, row["fit, native"].compiling
        harness.print_row(work.name, row["fit"].step, peer, *times)
    harness.print_geometric_mean("times as fast", ratios)


def widths(options):
    names, rows = ["fit", "fit, native", *PEERS, "BLAS alone"], []
    title = "Microseconds per step of width-width-width-10, batch 128"
    harness.print_header(title, "width", *names, "fit / best peer", "fit / BLAS alone")
    for width in WIDTHS:
        rows.append(row := compare(of_width(width), names, options.rounds))
        ratios = best_peer(row)[1], row["BLAS alone"].step / row["fit"].step
        harness.print_row(str(width), *(row[name].step for name in names), *ratios)
    if options.chart:
        draw_chart(rows, options.chart)


def draw_chart(rows, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    limits = {"fit, native": "--", "BLAS alone": ":"}
    for name in [*PEERS, *limits]:
        style = {"color": "gray", "linestyle": limits[name]} if name in limits else {"marker": "."}
        axes.loglog(WIDTHS, [row[name].step / row["fit"].step for row in rows], label=name, **style)
    axes.axhline(1, color="black", linewidth=1.5, label="tg.fit")
    axes.minorticks_off()
    axes.set_xticks(ticks := [2**k for k in range(3, 12)], map(str, ticks))
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set(xlabel="layer width (batch 128, float32)", ylabel="time per step, relative to tg.fit")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=110)


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (standard, untuned, widths)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", nargs="?", choices=suites, default="standard")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--count", type=int, default=12, help="how many untuned networks")
    parser.add_argument("--chart", help="where to draw the widths")
    arguments = parser.parse_args()
    harness.print_machine()
    suites[arguments.suite](arguments)

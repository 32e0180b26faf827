"""Time ten whole jobs, written as users write them, beside JAX and PyTorch.

    python benchmarks/jobs [residual] [embedding] ...

All have the same first weights, dtype, optimizer and batch size, shuffle at each epoch, and read
its loss back. Each contender and job has its own process and default settings. Imports and data are
outside the timing. The first time starts with an empty cache, and counts everyone's compiling;
"again" is the best of three more runs in that process, each with a new model.
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import harness
from jobs.problems import JOBS
from jobs.timing import measure

CONTENDERS = {"ours": "ours", "JAX": "with_jax", "PyTorch": "with_pytorch"}
MARGIN = 0.1  # between final losses, since each contender has its own shuffling and noise


def run(name):
    """Everyone's first times, times again, and final losses by run; and our back end."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TINYGRAD_MLP_CACHE"] = folder
        runs = [harness.in_own_process(measure, module, name) for module in CONTENDERS.values()]
    first, again, (ours, *peers) = zip(*runs, strict=True)
    losses, backends = zip(*ours, strict=True)
    return first, again, [losses, *peers], "; ".join(dict.fromkeys(backends))


def main(names):
    if unknown := set(names) - set(JOBS):
        sys.exit(f"Unknown jobs: {', '.join(sorted(unknown))}. Choose from {', '.join(JOBS)}.")
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    harness.print_machine()
    columns = [f"{when}: {what}" for when in ("first", "again") for what in (*CONTENDERS, "ratio")]
    title = "Seconds, and the ratio of the fastest peer's time to ours"
    harness.print_header(title, "job", "our back end", *columns)
    first_ratios, again_ratios, final_losses = [], [], {}
    for name in names:
        first, again, final_losses[name], backend = run(name)
        first_ratios.append(min(first[1:]) / first[0])
        again_ratios.append(min(again[1:]) / again[0])
        harness.print_row(name, backend, *first, first_ratios[-1], *again, again_ratios[-1])
    harness.print_geometric_mean("the ratios, the first time", first_ratios)
    harness.print_geometric_mean("the ratios, again", again_ratios)

    harness.print_header("Final losses", "job", *CONTENDERS, f"all runs within {MARGIN:.0%}")
    agreements = []
    for name, losses in final_losses.items():
        every = [float(loss) for runs in losses for loss in runs]
        agreements.append(all(loss <= (1 + MARGIN) * min(every) for loss in every))
        harness.print_row(name, *(runs[-1] for runs in losses), "yes" if agreements[-1] else "NO")
    if not all(agreements):
        sys.exit("The losses disagree, so the contenders did not do the same work.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(JOBS))

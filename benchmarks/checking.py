"""How well and how fast gradients are checked.

python benchmarks/checking.py            everything
python benchmarks/checking.py speed      the timings only
python benchmarks/checking.py accuracy   a sample of the corpus of mistakes only
"""

import sys
import time
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp.extras import installed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "check"))
import corpus

MNIST = [784, 256, 128, 10]


def judged(program):
    report = program.check(tg)
    extras = {"patched": report.patch, "on its line": corpus.is_mended_in_place(program, report)}
    return [corpus.outcome(program, report), *(name for name, x in extras.items() if x)]


def accuracy(every=37):
    by_slip = defaultdict(Counter)
    for program in list(corpus.with_one_slip())[::every]:
        by_slip[program.slips[0][0]].update(judged(program))
    rows = {
        **by_slip,
        "ONE MISTAKE, in all": sum(by_slip.values(), Counter()),
        "TWO MISTAKES": Counter(x for p in corpus.with_two_slips(20) for x in judged(p)),
        "CORRECT": Counter(x for p in corpus.correct(1000) for x in judged(p)),
    }
    columns = ["named", "unknown", "misnamed", "missed", "passed", "false alarm"]
    columns += ["patched", "on its line"]
    print(f"{'':30}" + "".join(f"{column:>12}" for column in columns))
    for name, counts in rows.items():
        print(f"{name:30}" + "".join(f"{counts[column]:12}" for column in columns))
    print("\n'passed' counts programs whose gradient is right, some of them despite a slip.\n")


def network(sizes, batch):
    rng, params = np.random.default_rng(0), []
    for m, n in pairwise(sizes):
        params += [rng.normal(0, m**-0.5, (m, n)), rng.normal(0, 0.1, n)]
    targets = np.eye(sizes[-1])[rng.integers(sizes[-1], size=batch)]
    return params, rng.normal(size=(batch, sizes[0])), targets


def forward(params, x, xp=np):
    inputs = [x]
    for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        inputs.append(xp.tanh(inputs[-1] @ w + b))
    exps = xp.exp(inputs[-1] @ params[-2] + params[-1])
    return inputs, exps / exps.sum(1)[:, None]


def loss(params, x, targets, xp=np):
    return -(targets * xp.log(forward(params, x, xp)[1])).sum() / len(x)


def unrecordable_loss(params, x, targets):
    return loss([np.asarray(p) for p in params], x, targets)


SLOPES = {
    "none": lambda a: 1 - a**2,
    "sigmoid's derivative": lambda a: a * (1 - a),
    "a lost square": lambda a: 1 - a,
    "a wrong sign": lambda a: 1 + a**2,
}


def gradient_with(slip):
    slope = SLOPES[slip]

    def gradient(params, x, targets):
        inputs, y = forward(params, x)
        error, grads = (y - targets) / len(x), []
        for k in reversed(range(len(inputs))):
            grads = [inputs[k].T @ error, error.sum(0), *grads]
            if k:
                error = error @ params[2 * k].T * slope(inputs[k])
        return grads

    return gradient


def show(name, check, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = check()
        times.append(time.perf_counter() - start)
    verdict = "passes" if result else result.findings[0].kind
    print(f"{name:52}{np.median(times):8.3f} s   {verdict}")


def speed():
    data = network(MNIST, 128)
    print("verify: 784-256-128-10, batch 128")
    for slip in SLOPES:
        show(f"  mistake: {slip}", lambda slip=slip: tg.verify(loss, gradient_with(slip), *data))
    show(
        "  none, by finite differences",
        lambda: tg.verify(unrecordable_loss, gradient_with("none"), *data),
    )
    for sizes, batch in (([4, 16, 16, 3], 32), (MNIST, 128)):
        print(f"gradcheck: {'-'.join(map(str, sizes))}, batch {batch}")
        time_gradcheck(*network(sizes, batch))
    print("gradcheck: 8 units wide, batch 8")
    for depth in (50, 100, 200):
        params, x, targets = network([8] * (depth + 1), 8)
        show(
            f"  {depth} layers", partial(tg.gradcheck, partial(loss, x=x, targets=targets), params)
        )


def time_gradcheck(params, x, targets):
    show("  tinygrad_mlp", lambda: tg.gradcheck(lambda p: loss(p, x, targets), params))
    if not installed("torch"):
        return
    import torch

    data = torch.tensor(x), torch.tensor(targets)
    inputs = [torch.tensor(p, requires_grad=True) for p in params]

    def check(**options):
        return torch.autograd.gradcheck(lambda *p: loss(p, *data, torch), inputs, **options)

    show("  PyTorch, fast_mode=True (one direction per array)", lambda: check(fast_mode=True))
    if sum(p.size for p in params) < 10_000:  # it runs the loss twice for every weight
        show("  PyTorch, default (every element)", check)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "accuracy"]:
        {"speed": speed, "accuracy": accuracy}[part]()

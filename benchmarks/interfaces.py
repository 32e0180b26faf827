"""Time everything but steady training: prediction, transforms and starting up.

python benchmarks/interfaces.py [prediction] [transforms] [startup]
"""

import runpy
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import harness
import numpy as np
from contenders import our_parts
from workloads import SMALL


def _predict(tool, work, rows):
    x = np.random.default_rng(0).standard_normal((rows, work.sizes[0]), work.dtype)
    if tool == "ours":
        model = our_parts(work)[0]
    else:
        from sklearn.neural_network import MLPClassifier

        warnings.simplefilter("ignore")
        model = MLPClassifier(work.sizes[1:-1], activation="tanh", max_iter=1).fit(*work.data())
    seconds = harness.seconds_per_call(model.predict, x)
    tracemalloc.start()
    model.predict(x)
    return seconds * 1e6, tracemalloc.get_traced_memory()[1] / 2**20


def prediction():
    columns = "ours, us", "scikit-learn, us", "times as fast", "our MB", "their MB"
    harness.print_header("predict", "model", "rows", *columns)
    for work in (SMALL[0], SMALL[2]):
        for rows in (1, 1_000_000):
            ours, theirs = (harness.in_own_process(_predict, t, work, rows) for t in ("ours", "sk"))
            ratio = theirs[0] / ours[0]
            harness.print_row(work.name, rows, ours[0], theirs[0], ratio, ours[1], theirs[1])


def _example(name, xp):
    """The loss of one of the examples as it stands, with `xp` for its NumPy; and a point."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    if name == "gaussian_process":
        loss, (x, y), point = (
            example["negative_log_likelihood"],
            example["observations"](20),
            np.zeros(3),
        )
        data = {"x": x, "y": y}
    else:
        loss, data, point = (
            example["misfit"],
            {"counts": example["observations"]()},
            np.full(4, -1.0),
        )
    loss.__globals__["np"] = xp
    return partial(loss, **data), point


def _transform(tool, transform, name):
    if tool == "ours":
        import tinygrad_mlp as library

        xp = np
    else:
        import autograd as library
        import autograd.numpy as xp
    rng = np.random.default_rng(0)
    a, labels, point = rng.normal(size=(20, 6)), rng.choice([-1.0, 1.0], 20), rng.normal(size=6)
    functions = {
        "Rosenbrock": lambda x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        "logistic loss": lambda w: xp.mean(xp.log(1 + xp.exp(-labels * (a @ w)))) + xp.sum(w * w),
        "tanh layer": lambda x: xp.tanh(a @ x + 1),
        "softmax": lambda x: xp.exp(x) / xp.sum(xp.exp(x)),
    }
    function, point = (functions[name], point) if name in functions else _example(name, xp)
    transformed = getattr(library, transform)(function)
    return harness.seconds_per_call(transformed, point) * 1e6, transformed(point)


def transforms():
    harness.print_header("Microseconds per call", "", "of", "ours", "autograd", "times as fast")
    scalar, vector = ["Rosenbrock", "logistic loss"], ["tanh layer", "softmax"]
    programs = [*scalar, "gaussian_process", "predator_prey"]
    for transform, names in (("grad", programs), ("jacobian", vector), ("hessian", scalar)):
        for name in names:
            (ours, result), (theirs, expected) = (
                harness.in_own_process(_transform, tool, transform, name) for tool in ("ours", "ag")
            )
            np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12)
            harness.print_row(transform, name, ours, theirs, theirs / ours)


# Each trains 4-16-3 on Iris with Adam, for 100 epochs in batches of 32.
_LOAD = (
    "import numpy as np; data = np.load(sys.argv[1]); x, y = data[:, :4], data[:, 4].astype(int)"
)
_SCRIPTS = {
    "ours": "import tinygrad_mlp as tg; tg.fit(tg.MLP([4, 16, 3]), x, y)",
    "scikit-learn": """
from sklearn.neural_network import MLPClassifier
MLPClassifier([16], "tanh", batch_size=32, max_iter=100).fit(x, y)
""",
    "PyTorch": """
import torch
x, y = torch.tensor(x).float(), torch.tensor(y)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(100):
    for rows in torch.randperm(150).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
""",
    "JAX": """
import jax, jax.numpy as jnp
rng = np.random.default_rng(0)
w = [rng.normal(size=shape).astype("f") / 3 for shape in [(4, 16), (16,), (16, 3), (3,)]]
m = v = [np.zeros_like(weight) for weight in w]
def loss(w, x, y):
    z = jnp.tanh(x @ w[0] + w[1]) @ w[2] + w[3]
    return -jnp.mean(jax.nn.log_softmax(z)[np.arange(len(y)), y])
@jax.jit
def step(w, m, v, t, x, y):
    g = jax.grad(loss)(w, x, y)
    m = [0.9 * a + 0.1 * b for a, b in zip(m, g)]
    v = [0.999 * a + 0.001 * b * b for a, b in zip(v, g)]
    size = 1e-3 * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return [a - size * b / (jnp.sqrt(c) + 1e-8) for a, b, c in zip(w, m, v)], m, v
for epoch in range(100):
    for k, rows in enumerate(np.split(rng.permutation(150), [32, 64, 96, 128])):
        w, m, v = step(w, m, v, 5.0 * epoch + k + 1, x[rows], y[rows])
jax.block_until_ready(w)
""",
}


def startup():
    import tinygrad_mlp as tg

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/iris.npy", np.column_stack(tg.datasets.iris()))
        times = {}
        for name, script in _SCRIPTS.items():
            command = [sys.executable, "-W", "ignore", "-c", f"import sys; {_LOAD}\n{script}", path]
            times[name] = min(harness.seconds(subprocess.check_call, command) for _ in range(7))
    harness.print_header("A new process that trains Iris", "", "seconds", "times ours")
    for name, seconds in times.items():
        harness.print_row(name, seconds, seconds / times["ours"])


if __name__ == "__main__":
    harness.print_machine()
    suites = {suite.__name__: suite for suite in (prediction, transforms, startup)}
    for suite in sys.argv[1:] or suites:
        suites[suite]()

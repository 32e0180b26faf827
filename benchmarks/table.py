"""The model of examples/table_to_onnx.py, trained beside PyTorch and JAX.

    python benchmarks/table.py

Each starts from the same weights, and takes Adam's steps on shuffled batches with a validation loss
after each epoch. Each has its default dtype, which is float64 for us and float32 for the others.
"""

import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import REPEATS, figure, in_own_process, print_header, print_machine, print_row

EXAMPLE = str(Path(__file__).parent.parent / "examples" / "table_to_onnx.py")
EPOCHS, BATCH, RATE = 100, 32, 1e-3
GOALS = {"PyTorch": 3, "JAX": 2}


def problem():
    """The encoding, the first weights, and (numbers, ids, labels) to train and to validate on."""
    example = runpy.run_path(EXAMPLE)
    table = example["penguins"]().sample(frac=1, random_state=0)
    encoding = example["learn_encoding"](table)
    labels = np.searchsorted(encoding["classes"], table["species"].to_numpy(str))
    columns = [*(part.to_numpy().copy() for part in example["encode"](table, encoding)), labels]
    cut = 9 * BATCH  # whole batches, so that JAX can scan them
    weights = example["TableModel"](encoding).state_dict()
    return encoding, weights, [c[:cut] for c in columns], [c[cut:] for c in columns]


def ours(encoding, weights, training, validation):
    import tinygrad_mlp as tg

    model_class = runpy.run_path(EXAMPLE)["TableModel"]

    def job():
        model, (*x, y), (*val_x, val_y) = model_class(encoding), training, validation
        held_out = tuple(val_x), val_y
        history = tg.fit(model, tuple(x), y, epochs=EPOCHS, seed=0, validation_data=held_out)
        return history.val_loss[-1]

    return job


def pytorch(encoding, weights, training, validation):
    import torch
    from torch import nn

    torch.optim.Adam(nn.Linear(1, 1).parameters())  # its first use imports more of PyTorch
    first = {name: torch.tensor(array, dtype=torch.float32) for name, array in weights.items()}

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.BatchNorm1d(len(first["scale.bias"]))
            tables = (first[f"embeddings.{k}.weight"].clone() for k in range(2))
            self.embeddings = nn.ModuleList(nn.Embedding.from_pretrained(t, False) for t in tables)
            self.head = nn.Sequential(linear(0), nn.ReLU(), linear(1))

        def forward(self, numbers, ids):
            embedded = [embedding(ids[:, k]) for k, embedding in enumerate(self.embeddings)]
            return self.head(torch.cat([self.scale(numbers), *embedded], dim=1))

    def linear(k):
        weight, bias = (first[f"head.layers.{k}.{name}"] for name in ("weight", "bias"))
        layer = nn.Linear(*weight.shape)
        layer.load_state_dict({"weight": weight.T, "bias": bias})
        return layer

    def tensors(numbers, ids, labels):
        return torch.tensor(numbers, dtype=torch.float32), torch.tensor(ids), torch.tensor(labels)

    def job():
        torch.manual_seed(0)
        model, rows, held_out = Model(), tensors(*training), tensors(*validation)
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)

        def loss(numbers, ids, labels):
            return nn.functional.cross_entropy(model(numbers, ids), labels)

        for _ in range(EPOCHS):
            model.train()
            order = torch.randperm(len(rows[0]))
            for batch in zip(*(column[order].split(BATCH) for column in rows), strict=True):
                optimizer.zero_grad()
                loss(*batch).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                val_loss = loss(*held_out).item()
        return val_loss

    return job


def jax_scan(encoding, weights, training, validation):
    import jax
    import jax.numpy as jnp

    jnp.zeros(1).block_until_ready()  # starting its runtime counts as importing
    each = jax.tree.map

    def loss(w, mean, variance, numbers, ids, labels):
        scaled = (numbers - mean) / jnp.sqrt(variance + 1e-5) * w["scale.weight"] + w["scale.bias"]
        embedded = [w[f"embeddings.{k}.weight"][ids[:, k]] for k in range(2)]
        z = jnp.concatenate([scaled, *embedded], axis=1)
        z = jax.nn.relu(z @ w["head.layers.0.weight"] + w["head.layers.0.bias"])
        z = z @ w["head.layers.1.weight"] + w["head.layers.1.bias"]
        return -jnp.take_along_axis(jax.nn.log_softmax(z), labels[:, None], axis=1).mean()

    def step(state, batch):
        w, m, v, t, running_mean, running_var = state
        mean, variance = batch[0].mean(axis=0), batch[0].var(axis=0)
        value, grads = jax.value_and_grad(loss)(w, mean, variance, *batch)
        m = each(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = each(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
        a, b = RATE / (1 - 0.9**t), 1 / (1 - 0.999**t)
        w = each(lambda w, m, v: w - a * m / (jnp.sqrt(b * v) + 1e-8), w, m, v)
        running_var = 0.9 * running_var + 0.1 * variance * BATCH / (BATCH - 1)
        return (w, m, v, t + 1, 0.9 * running_mean + 0.1 * mean, running_var), value

    @partial(jax.jit, donate_argnums=0)
    def epoch(state, rows, held_out, order):
        state, losses = jax.lax.scan(step, state, [column[order] for column in rows])
        return state, losses.mean(), loss(state[0], *state[4:], *held_out)

    def job():
        w = {name: array.astype(np.float32) for name, array in weights.items()}
        running = w.pop("scale.running_mean"), w.pop("scale.running_var")
        state = (w, each(np.zeros_like, w), each(np.zeros_like, w), np.float32(1), *running)
        state, rows, held_out = jax.device_put((state, training, validation))
        rng = np.random.default_rng(0)
        for _ in range(EPOCHS):
            order = rng.permutation(len(training[0])).reshape(-1, BATCH)
            state, _, val_loss = epoch(state, rows, held_out, order)
            val_loss = float(val_loss)  # as early stopping would need it
        return val_loss

    return job


def measure(contender, given):
    """The seconds of the first run, the seconds of a later one, and the last validation loss."""
    job, times = contender(*given), []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        val_loss = job()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:]), val_loss


def main():
    print_machine()
    given = in_own_process(problem)
    columns = "first run, s", "again, s", "validation loss", "our speed-up: first, again", "goal"
    print_header(f"The penguins' model, {EPOCHS} epochs", "", *columns)
    for name, contender in {"tinygrad_mlp": ours, "PyTorch": pytorch, "JAX": jax_scan}.items():
        runs = [in_own_process(measure, contender, given) for _ in range(REPEATS)]
        *times, val_loss = map(statistics.median, zip(*runs, strict=True))
        if contender is ours:
            our_times = times
            print_row(name, *times, val_loss, "", "")
        else:
            ratios = np.divide(times, our_times)
            goal = f"{GOALS[name]}x: {'met' if min(ratios) >= GOALS[name] else 'MISSED'}"
            print_row(name, *times, val_loss, ", ".join(f"{figure(r)}x" for r in ratios), goal)


if __name__ == "__main__":
    main()

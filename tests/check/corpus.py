"""Hand-written backprop in many styles, with mistakes to switch on. It uses only NumPy."""

from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

LR = 0.1
DECAY = 0.02

# Each slip, and the kind that a report should give it.
SLIPS = {
    "sum for mean": "scale",
    "lost 2": "scale",
    "bias averaged": "scale",
    "divided at each layer": "scale",
    "target minus output": "sign",
    "operands swapped": "transposed",
    "bias not summed": "shape",
    "penalty only in the loss": "penalty",
    "penalty only in the gradient": "penalty",
    "never computed": "zero",
    "overflow": "nonfinite",
    "derivative left out": "missing_derivative",
    "mask of a >= 0": "missing_derivative",
    "dropout mask forgotten": "missing_derivative",
    "derivative of the activation": "wrong_derivative_argument",
    "formula in a given z": "wrong_derivative_argument",
    "derivative of the error": "wrong_derivative_argument",
    "output derivative again": "extra_derivative",
    "updated first": "updated_too_early",
    "= for += on a weight": "not_accumulated",
    "= for += on an index": "not_accumulated",
}
AT_THE_OUTPUT = {"sum for mean", "lost 2", "target minus output", "output derivative again"}

SPELLINGS = {
    "tanh": [np.tanh, lambda z: 2 / (1 + np.exp(-2 * z)) - 1],
    "sigmoid": [
        lambda z: 1 / (1 + np.exp(-z)),
        lambda z: 0.5 * (1 + np.tanh(z / 2)),
        lambda z: 1.0 / (1.0 + np.exp(-np.clip(z, -500, 500))),
    ],
    "relu": [lambda z: np.maximum(0, z), lambda z: z * (z > 0), lambda z: np.where(z > 0, z, 0)],
}
SLOPE_FROM_A = {
    "tanh": lambda a: 1 - a**2,
    "sigmoid": lambda a: a * (1 - a),
    "relu": lambda a: (a > 0).astype(a.dtype),
}


@dataclass(frozen=True)
class Program:
    """A student's network. `slips` pairs each slip with its layer, or with None for all."""

    depth: int
    activation: str
    objective: str  # "fused" or "spelled" cross-entropy, or "squared" error
    columns: bool
    dtype: type
    seed: int = 0
    slips: tuple = ()
    input_scale: float = 1.0
    kinks: bool = False
    guard: float = 0.0
    fused_loss: object = None  # the library's cross-entropy, for the "fused" objective

    def has(self, slip, layer=None):
        return any(s == slip and (None in (at, layer) or at == layer) for s, at in self.slips)

    def make(self):
        """The parameters and the data."""
        rng = np.random.default_rng(self.seed)
        width, batch = rng.integers(3, 7), rng.integers(7, 13)
        sizes = [rng.integers(3, 7) for _ in range(self.depth + 1)]
        sizes = [width] * len(sizes) if self.has("operands swapped") else sizes
        params = {}
        for k, (m, n) in enumerate(pairwise(sizes)):
            w = rng.normal(size=(m, n)) * 1.5 / np.sqrt(m)
            b = np.zeros((1, n)) if self.kinks else rng.normal(0.2, 0.3, (1, n))
            params[f"w{k}"] = w.T if self.columns else w
            params[f"b{k}"] = b.T if self.columns else b if self.seed % 2 else b[0]
        x = rng.normal(size=(batch, sizes[0])) * self.input_scale
        if self.kinks:
            x[0] = 0
        t = np.eye(sizes[-1])[rng.integers(sizes[-1], size=batch)]
        masks = [(rng.random((batch, n)) < 0.7) / 0.7 for n in sizes[1:-1]]
        if self.has("= for += on an index"):
            params["table"], x = x[:4], rng.integers(4, size=batch)
        x, t, *masks = (a.T if self.columns else a for a in (x, t, *masks))
        params = {name: array.astype(self.dtype) for name, array in params.items()}
        return params, x if x.ndim == 1 else x.astype(self.dtype), t.astype(self.dtype), masks

    def f(self, z):
        spellings = SPELLINGS[self.activation]
        return spellings[self.seed % len(spellings)](z)

    def softmax(self, z):
        axis = 0 if self.columns else 1
        e = np.exp(z - z.max(axis=axis, keepdims=True))
        return e / e.sum(axis=axis, keepdims=True)

    def forward(self, p, x, masks):
        if "table" in p:
            x = p["table"][x].T if self.columns else p["table"][x]
        inputs, zs = [x], []
        for k in range(self.depth):
            w, a = p[f"w{k}"], inputs[-1]
            zs.append((np.dot(w, a) if self.columns else a @ w) + p[f"b{k}"])
            if k < self.depth - 1:
                a = self.f(zs[-1])
                inputs.append(a * masks[k] if self.has("dropout mask forgotten") else a)
        return inputs, zs

    def batches(self, x, t, masks):
        """The whole batch, or two halves of it so that every weight is used twice."""
        if not self.has("= for += on a weight"):
            return [(x, t, masks)]

        def part(a, rows):
            return a[..., rows] if self.columns else a[rows]

        halves = (slice(4), slice(4, None))
        return [(part(x, h), part(t, h), [part(m, h) for m in masks]) for h in halves]

    def loss(self, p, x, t, masks):
        total, n = 0, t.shape[self.columns]
        for xs, ts, ms in self.batches(x, t, masks):
            z = self.forward(p, xs, ms)[1][-1]
            if self.objective == "squared":
                total += np.sum((z - ts) ** 2)
            elif self.objective == "fused":
                total += self.fused_loss(*((z.T, ts.T) if self.columns else (z, ts)), "sum")
            elif self.seed % 2:
                total -= np.sum(ts * np.log(self.softmax(z) + self.guard))
            else:
                total -= np.sum(ts * np.log(np.clip(self.softmax(z), self.guard, 1 - self.guard)))
        total = total / n
        if self.has("penalty only in the loss"):
            total += DECAY / 2 * sum(np.sum(p[f"w{k}"] ** 2) for k in range(self.depth))
        return float(total) if self.seed % 3 == 0 else total

    def gradient(self, p, x, t, masks, correct=False):
        def slip(name, layer=None):
            return not correct and self.has(name, layer)

        total = {}
        for xs, ts, ms in self.batches(x, t, masks):
            for name, g in self.backward(p, xs, ts, ms, t.shape[self.columns], slip).items():
                layer = 0 if name == "table" else int(name[1:])
                total[name] = g if slip("= for += on a weight", layer) else total.get(name, 0) + g
        for k in range(self.depth):
            forgotten = slip("penalty only in the loss", k)
            if self.has("penalty only in the loss") and not forgotten:
                total[f"w{k}"] = total[f"w{k}"] + DECAY * p[f"w{k}"]
            if slip("penalty only in the gradient", k):
                total[f"w{k}"] = total[f"w{k}"] + DECAY * p[f"w{k}"]
        return total

    def backward(self, p, x, t, masks, n, slip):
        inputs, zs = self.forward(p, x, masks)
        squared = self.objective == "squared"
        y = zs[-1] if squared else self.softmax(zs[-1])
        if slip("overflow"):
            y = y * np.exp(1000 + y) / np.exp(1000 + y)
        d = t - y if slip("target minus output") else y - t
        d = d * (2 if squared else 1) / (2 if slip("lost 2") else 1)
        if slip("output derivative again"):
            d = d * (SLOPE_FROM_A[self.activation](self.f(y)) if squared else y * (1 - y))
        # Some divide the error by N, and some divide each gradient.
        divisor = 1 if slip("sum for mean") else n
        d, divisor = (d / divisor, 1) if self.seed % 4 < 2 else (d, divisor)

        grads, axis = {}, 1 if self.columns else 0
        for k in reversed(range(self.depth)):
            w, a = p[f"w{k}"], inputs[k]
            dw = (d @ a.T if self.columns else a.T @ d) / divisor
            db = (d.mean if slip("bias averaged", k) else d.sum)(axis).reshape(p[f"b{k}"].shape)
            dw = dw.T if slip("operands swapped", k) else dw
            grads[f"w{k}"] = np.zeros_like(dw) if slip("never computed", k) else dw
            grads[f"b{k}"] = (d if slip("bias not summed", k) else db) / divisor
            if slip("updated first", k - 1) and k:
                w = w - LR * grads[f"w{k}"]
            d = w.T @ d if self.columns else d @ w.T
            if k:
                d = self.through_activation(
                    d, zs[k - 1], masks[k - 1], lambda s, k=k: slip(s, k - 1), n
                )
        if "table" in p:
            grads["table"], rows = np.zeros_like(p["table"]), (d.T if self.columns else d) / divisor
            if slip("= for += on an index"):
                grads["table"][x] += rows
            else:
                np.add.at(grads["table"], x, rows)
        return grads

    def through_activation(self, d, z, mask, slip, n):
        slope, a = SLOPE_FROM_A[self.activation], self.f(z)
        if self.has("dropout mask forgotten") and not slip("dropout mask forgotten"):
            d = d * mask
        if slip("divided at each layer"):
            d = d / n
        if slip("derivative left out"):
            return d
        if slip("mask of a >= 0") and self.activation == "relu":
            return d * (a >= 0)
        if slip("derivative of the activation"):
            return d * slope(self.f(a))
        if slip("formula in a given z"):
            return d * slope(z)
        if slip("derivative of the error"):
            return slope(self.f(d))
        return d * slope(a)

    def step(self, p, x, t, masks):
        return {name: p[name] - LR * g for name, g in self.gradient(p, x, t, masks).items()}

    def is_wrong(self):
        """Whether the slips change the gradient at all, judged in float64 by NumPy alone."""
        p, *data = self.make()
        p = {name: array.astype(np.float64) for name, array in p.items()}
        with np.errstate(all="ignore"):
            made, right = self.gradient(p, *data), self.gradient(p, *data, correct=True)
        return any(
            made[name].shape != g.shape or not np.allclose(made[name], g, rtol=1e-9, atol=1e-13)
            for name, g in right.items()
        )

    def check(self, library):
        """The library's report, on the gradient or, for every other seed or so, on the step."""
        program = replace(self, fused_loss=library.softmax_cross_entropy)
        if self.seed % 5 < 2:
            return library.verify_update(program.loss, program.step, *self.make(), lr=LR)
        return library.verify(program.loss, program.gradient, *self.make())


def styles():
    """Every combination of depth, activation, loss, layout and dtype."""
    return product(
        range(1, 6),
        SPELLINGS,
        ("fused", "spelled", "squared"),
        (False, True),
        (np.float32, np.float64),
    )


def with_one_slip():
    """Each slip in each style: in every layer, or in one. Harmless ones are included."""
    rng = np.random.default_rng(0)
    for slip, style in product(SLIPS, styles()):
        layer = None if rng.random() < 0.5 else int(rng.integers(max(style[0] - 1, 1)))
        guard = rng.choice([0, 1e-12, 1e-9, 1e-7]).item()
        yield Program(*style, seed=int(rng.integers(10**6)), slips=((slip, layer),), guard=guard)


def with_two_slips(count):
    """Programs with two harmful slips of different kinds, the one nearer the loss first."""
    rng = np.random.default_rng(1)
    deep = [style for style in styles() if style[0] >= 3]
    anywhere = [slip for slip in SLIPS if slip not in ("overflow", "= for += on an index")]
    inner = [slip for slip in anywhere if slip not in AT_THE_OUTPUT]
    while count:
        style = deep[rng.integers(len(deep))]
        near, far = str(rng.choice(anywhere)), str(rng.choice(inner))
        upper = int(rng.integers(1, style[0] - 1))
        lower = int(rng.integers(upper + (near in AT_THE_OUTPUT)))
        slips = ((near, None if near in AT_THE_OUTPUT else upper), (far, lower))
        program = Program(*style, seed=int(rng.integers(10**6)), slips=slips)
        # Layer -1 does not exist: such a slip shapes the network, but is never made.
        alone = replace(program, slips=(slips[0], (far, -1)))
        clash = {near, far} == {"bias not summed", "= for += on a weight"}  # NumPy would raise
        if SLIPS[near] != SLIPS[far] and not clash and alone.is_wrong():
            count -= 1
            yield program


def correct(count):
    """Right programs, many of them at kinks or with inputs scaled by up to a million."""
    rng = np.random.default_rng(2)
    choices = list(styles())
    for seed in range(count):
        yield Program(
            *choices[rng.integers(len(choices))],
            seed=seed,
            input_scale=10.0 ** rng.choice([0, 0, -6, -3, 1, 2, 3, 6]).item(),
            kinks=bool(rng.random() < 0.4),
            guard=rng.choice([0, 1e-15, 1e-9, 1e-7]).item(),
        )


def outcome(program, library):
    """ "named", "unknown", "misnamed" or "missed"; if it is right, "passed" or "false alarm"."""
    report = program.check(library)
    if not program.is_wrong():
        # Dead units can hide a slip at these weights that shows at others.
        others = (replace(program, seed=program.seed + 60 * k) for k in range(1, 4))
        if report.ok or not any(other.is_wrong() for other in others):
            return "passed" if report.ok else "false alarm"
    if report.ok:
        return "missed"
    kinds, made = [f.kind for f in report.findings], [SLIPS[slip] for slip, _ in program.slips]
    gradients = program.gradient(*program.make()) if "zero" in kinds else {}
    if any(not g.any() for g in gradients.values()):  # dead ReLUs can turn any slip into this one
        kinds = [made[0] if kind == "zero" else kind for kind in kinds]
    if not set(kinds) <= {*made, "unknown"} or kinds[0] not in (made[0], "unknown"):
        return "misnamed"
    return "unknown" if kinds[0] == "unknown" else "named"

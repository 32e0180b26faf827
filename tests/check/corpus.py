"""Hand-written backprop in many styles, with mistakes to switch on. It uses only NumPy."""

from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise, product

import numpy as np
from cells import typed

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
SLOPE_FROM_A = {"tanh": "1 - {a}**2", "sigmoid": "{a} * (1 - {a})", "relu": "{a} > 0"}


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
        return self.halves(x, t, masks) if self.has("= for += on a weight") else [(x, t, masks)]

    def halves(self, x, t, masks):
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

    def source(self, correct=False):
        """The gradient function as a student would type it, and the numbers of its faulty lines."""
        lines = self._lines(lambda name, layer=None: not correct and self.has(name, layer))
        faulty = set()
        if not correct:
            matcher = SequenceMatcher(None, self._lines(lambda *_: False), lines, autojunk=False)
            for tag, _, _, start, end in matcher.get_opcodes():
                faulty |= set(range(start + 1, max(end, start + 1) + 1) if tag != "equal" else ())
        return "\n".join(lines) + "\n", faulty

    def _lines(self, slip):
        def product(a, b):
            return f"np.dot({b}, {a})" if self.columns else f"{a} @ {b}"

        squared, axis = self.objective == "squared", int(self.columns)
        slope = SLOPE_FROM_A[self.activation].format
        # Some divide the error by N, and some divide each gradient.
        by_n = "" if slip("sum for mean") else " / n"
        first, last = (by_n, "") if self.seed % 4 < 2 else ("", by_n)
        error = "(t - y)" if slip("target minus output") else "(y - t)"
        error = (["2 * ", ""] if squared else ["", "0.5 * "])[slip("lost 2")] + error
        if slip("output derivative again"):
            error += f" * ({slope(a='f(y)')})" if squared else " * y * (1 - y)"
        body = [
            "inputs, zs = forward(p, x, masks)",
            f"y = {'zs[-1]' if squared else 'softmax(zs[-1])'}",
        ]
        body += ["y = y * np.exp(1000 + y) / np.exp(1000 + y)"] * slip("overflow")
        body.append(f"d{self.depth - 1} = {error}{first}")
        in_halves = self.has("= for += on a weight")
        for k in reversed(range(self.depth)):
            d, w = f"d{k}", f'p["w{k}"]'
            dw = product(f"inputs[{k}].T", d)
            dw = product(f"{d}.T", f"inputs[{k}]") if slip("operands swapped", k) else dw
            db = f"{d}.{'mean' if slip('bias averaged', k) else 'sum'}(axis={axis}, keepdims=True)"
            store = "+=" if in_halves and not slip("= for += on a weight", k) else "="
            dw = f"np.zeros_like({w})" if slip("never computed", k) else dw + last
            body.append(f'grads["w{k}"] {store} {dw}')
            body.append(f'grads["b{k}"] {store} {d if slip("bias not summed", k) else db}{last}')
            if k and slip("updated first", k - 1):
                body.append(f'{w} -= LR * grads["w{k}"]')
            back, a, z = product(d, f"{w}.T"), f"a{k - 1}", f"zs[{k - 1}]"
            if not k:
                continue
            if self.has("dropout mask forgotten") and not slip("dropout mask forgotten", k - 1):
                back += f" * masks[{k - 1}]"
            back += " / n" * slip("divided at each layer", k - 1)
            wrong = {
                "derivative left out": back,
                "mask of a >= 0": f"{back} * ({slope(a=a).replace('>', '>=')})",
                "derivative of the activation": f"{back} * ({slope(a=f'f({a})')})",
                "formula in a given z": f"{back} * ({slope(a=z)})",
                "derivative of the error": f"f_prime({back})",
            }
            made = [text for name, text in wrong.items() if slip(name, k - 1)]
            body += [
                f"{a} = f({z})",
                f"d{k - 1} = {made[0] if made else f'{back} * ({slope(a=a)})'}",
            ]
        if self.has("= for += on an index"):
            body.append(f'rows = ({product("d0", """p["w0"].T""")}){".T" * self.columns}{last}')
            is_lost = slip("= for += on an index")
            body.append(
                'grads["table"][x] += rows' if is_lost else 'np.add.at(grads["table"], x, rows)'
            )
        if in_halves:
            body = ["for x, t, masks in halves(x, t, masks):", *(f"    {line}" for line in body)]
        for k in range(self.depth):
            is_due = self.has("penalty only in the loss") and not slip(
                "penalty only in the loss", k
            )
            if is_due or slip("penalty only in the gradient", k):
                body.append(f'grads["w{k}"] = grads["w{k}"] + DECAY * p["w{k}"]')
        start = [
            f"n = t.shape[{axis}]",
            "grads = {name: 0 * np.atleast_2d(w) for name, w in p.items()}",
        ]
        helper = ["def f_prime(z):", f"    return 1.0 * ({slope(a='f(z)')})"]
        return [
            *helper,
            "def gradient(p, x, t, masks):",
            *(f"    {line}" for line in [*start, *body, "return grads"]),
        ]

    def gradient(self, correct=False):
        names = {"np": np, "LR": LR, "DECAY": DECAY}
        names |= {name: getattr(self, name) for name in ("f", "forward", "softmax", "halves")}
        return typed(self.source(correct)[0], names)["gradient"]

    def is_wrong(self):
        """Whether the slips change the gradient at all, judged in float64 by NumPy alone."""
        p, *data = self.make()
        p = {name: array.astype(np.float64) for name, array in p.items()}
        with np.errstate(all="ignore"):
            right, made = self.gradient(correct=True)(p, *data), self.gradient()(p, *data)
        return any(
            made[name].shape != g.shape or not np.allclose(made[name], g, rtol=1e-9, atol=1e-13)
            for name, g in right.items()
        )

    def check(self, library):
        """The library's report, on the gradient or, for every other seed or so, on the step."""
        program = replace(self, fused_loss=library.softmax_cross_entropy)
        gradient = self.gradient()
        if self.seed % 5 < 2:
            return library.verify_update(program.loss, step_with(gradient), *self.make(), lr=LR)
        return library.verify(program.loss, gradient, *self.make())


def step_with(gradient):
    source = """
def step(p, *data):
    grads = gradient({name: w.copy() for name, w in p.items()}, *data)
    return {name: p[name] - LR * grads[name] for name in p}
"""
    return typed(source, {"gradient": gradient, "LR": LR})["step"]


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


def outcome(program, report):
    """ "named", "unknown", "misnamed" or "missed"; if it is right, "passed" or "false alarm"."""
    if not program.is_wrong():
        # Dead units can hide a slip at these weights that shows at others.
        others = (replace(program, seed=program.seed + 60 * k) for k in range(1, 4))
        if report.ok or not any(other.is_wrong() for other in others):
            return "passed" if report.ok else "false alarm"
    if report.ok:
        return "missed"
    kinds, made = [f.kind for f in report.findings], [SLIPS[slip] for slip, _ in program.slips]
    gradients = program.gradient()(*program.make()) if "zero" in kinds else {}
    if any(not g.any() for g in gradients.values()):  # dead ReLUs can turn any slip into this one
        kinds = [made[0] if kind == "zero" else kind for kind in kinds]
    if not set(kinds) <= {*made, "unknown"} or kinds[0] not in (made[0], "unknown"):
        return "misnamed"
    return "unknown" if kinds[0] == "unknown" else "named"


def is_mended_in_place(program, report):
    """Whether there is a patch, and the first finding has one of the faulty lines."""
    return bool(report.patch) and report.findings[0].line in program.source()[1]

"""Programs as students write them, each in its own style. `slip` switches a mistake on.

Each returns the arguments for `verify`, or if its name ends in `_step`, for `verify_update`.
"""

import ast
import inspect
import math

import numpy as np
from cells import typed

LR = 0.1


def normal(seed, *shapes, scale=1.0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) * scale for shape in shapes]


def labels(n, classes):
    return np.random.default_rng(n).integers(classes, size=n)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def written_out(program, slip):
    """Runs `program` with its switches resolved. Otherwise, to mend it would be to flip one."""

    class Resolver(ast.NodeTransformer):
        def visit_If(self, node):
            match self.generic_visit(node).test:
                case ast.Compare(ast.Name("slip"), _, [name]):
                    return node.body if name.value == slip else node.orelse
            return node

        visit_IfExp = visit_If  # noqa: N815

        def visit_BinOp(self, node):
            match self.generic_visit(node):
                case ast.BinOp(x, ast.Mult() | ast.Div(), ast.Constant(1)):
                    return x
                case ast.BinOp(ast.Constant(1), ast.Mult(), x) | ast.BinOp(
                    x, ast.Add(), ast.Constant(0)
                ):
                    return x
            return node

    source = ast.unparse(Resolver().visit(ast.parse(inspect.getsource(program))))
    shared = {name: globals()[name] for name in ("np", "math", "LR", "normal", "labels", "sigmoid")}
    return typed(source + "\n", shared)[program.__name__](slip)


def columns_course(slip):
    """Samples in columns, tiny weights, binary cross-entropy, and a squeezed float."""
    w1, w2 = normal(0, (4, 2), (1, 4), scale=0.01)
    params = {"W1": w1, "W2": w2, "b1": np.zeros((4, 1)), "b2": np.zeros((1, 1))}

    def forward(p, x):
        a1 = np.tanh(np.dot(p["W1"], x) + p["b1"])
        return a1, sigmoid(np.dot(p["W2"], a1) + p["b2"])

    def cost(p, x, y):
        a2 = forward(p, x)[1]
        logprobs = np.multiply(np.log(a2), y) + np.multiply(1 - y, np.log(1 - a2))
        return float(np.squeeze(-np.sum(logprobs) / y.shape[1]))

    def backward(p, x, y):
        m, (a1, a2) = x.shape[1], forward(p, x)
        dz2 = (a2 - y) * (a2 * (1 - a2) if slip == "extra_derivative" else 1)
        dz1 = np.dot(p["W2"].T, dz2) * (1 if slip == "missing_derivative" else 1 - np.power(a1, 2))
        return {
            "W1": dz1 @ x.T / m,
            "W2": dz2 @ a1.T / m,
            "b1": dz1.sum(axis=1, keepdims=True) / m,
            "b2": dz2.sum(axis=1, keepdims=True) / (1 if slip == "scale" else m),
        }

    return cost, backward, params, *normal(1, (2, 30)), labels(30, 2)[None]


def vision_course(slip):
    """`x.dot(w)`, integer labels picked by index, an L2 penalty, and masks set in place."""
    params = (*normal(2, (5, 8), (8, 3), scale=0.5), np.zeros(8), np.zeros(3))

    def forward(params, x):
        w1, w2, b1, b2 = params
        hidden = np.maximum(0, x.dot(w1) + b1)
        scores = hidden.dot(w2) + b2
        scores -= np.max(scores, axis=1, keepdims=True)
        return hidden, np.exp(scores) / np.sum(np.exp(scores), axis=1, keepdims=True)

    def loss(params, x, y):
        data_loss = -np.log(forward(params, x)[1][range(len(x)), y]).mean()
        return data_loss + 0.05 * (np.sum(params[0] * params[0]) + np.sum(params[1] * params[1]))

    def gradient(params, x, y):
        hidden, dscores = forward(params, x)
        dscores[range(len(x)), y] -= 1
        dscores /= 1 if slip == "scale" else len(x)
        dhidden = dscores.dot(params[1].T)
        dhidden[hidden < 0 if slip == "missing_derivative" else hidden <= 0] = 0
        reg = 0.05 if slip == "penalty" else 0.1
        dw1, dw2 = x.T.dot(dhidden) + reg * params[0], hidden.T.dot(dscores) + reg * params[1]
        return dw1, dw2, dhidden.sum(0), dscores.sum(0, keepdims=True)

    return loss, gradient, params, *normal(3, (20, 5)), labels(20, 3)


def xor_step(slip):
    """No biases, integer data in a closure, and an update that adds."""
    x, y = np.array([[0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1]]), np.array([[0, 1, 1, 0]]).T

    def loss(syn):
        return 0.5 * ((y - sigmoid(np.dot(sigmoid(np.dot(x, syn[0])), syn[1]))) ** 2).sum()

    def slope(a):
        a = sigmoid(a) if slip == "wrong_derivative_argument" else a
        return a * (1 - a)

    def step(syn):
        l1 = sigmoid(np.dot(x, syn[0]))
        l2 = sigmoid(np.dot(l1, syn[1]))
        l2_delta = (l2 - y if slip == "sign" else y - l2) * slope(l2)
        old = syn[1] if slip == "updated_too_early" else syn[1].copy()
        syn[1] += LR * l1.T.dot(l2_delta)
        syn[0] += LR * x.T.dot(l2_delta.dot(old.T) * slope(l1))

    return loss, step, normal(4, (3, 4), (4, 1))


def one_sample_at_a_time(slip):
    """Lists of weights and of biases, column vectors, and a loop over (x, y) pairs."""
    params = {
        "weights": normal(5, (5, 3), (4, 5), (2, 4)),
        "biases": normal(6, (5, 1), (4, 1), (2, 1)),
    }

    def forward(p, a):
        zs, activations = [], [a]
        for w, b in zip(p["weights"], p["biases"], strict=True):
            zs.append(np.dot(w, activations[-1]) + b)
            activations.append(sigmoid(zs[-1]))
        return zs, activations

    def cost(p, data):
        return sum(0.5 * np.linalg.norm(forward(p, x)[1][-1] - y) ** 2 for x, y in data) / len(data)

    def gradient(p, data):
        nabla = {name: [np.zeros_like(a) for a in arrays] for name, arrays in p.items()}
        for x, y in data:
            zs, activations = forward(p, x)
            delta = activations[-1] - y
            for k in (2, 1, 0):
                slope = sigmoid(zs[k]) * (1 - sigmoid(zs[k]))
                delta = delta * (1 if slip == "missing_derivative" else slope)
                share = delta / (1 if slip == "scale" else len(data))
                if slip == "not_accumulated":
                    nabla["biases"][k] = share
                    nabla["weights"][k] = share @ activations[k].T
                else:
                    nabla["biases"][k] += share
                    nabla["weights"][k] += share @ activations[k].T
                delta = p["weights"][k].T @ delta
        return nabla

    return cost, gradient, params, [tuple(normal(k, (3, 1), (2, 1))) for k in range(7)]


def recurrent(slip):
    """Backpropagation through time, with weights that every step uses."""
    params = dict(
        zip(["Wxh", "Whh", "Why"], normal(7, (6, 4), (6, 6), (4, 6), scale=0.5), strict=True)
    )

    def forward(p, text):
        hs, ps = [np.zeros(6)], []
        for char in text[:-1]:
            hs.append(np.tanh(p["Wxh"] @ np.eye(4)[char] + p["Whh"] @ hs[-1]))
            e = np.exp(p["Why"] @ hs[-1])
            ps.append(e / np.sum(e))
        return hs, ps

    def loss(p, text):
        return sum(-np.log(q[char]) for q, char in zip(forward(p, text)[1], text[1:], strict=True))

    def gradient(p, text):
        (hs, ps), d = forward(p, text), {name: np.zeros_like(w) for name, w in p.items()}
        carried = np.zeros(6)
        for t in reversed(range(len(ps))):
            dy = ps[t] - np.eye(4)[text[t + 1]]
            d["Why"] = np.outer(dy, hs[t + 1]) + (0 if slip == "not_accumulated" else d["Why"])
            dh = p["Why"].T @ dy + carried
            raw = dh if slip == "missing_derivative" else (1 - hs[t + 1] ** 2) * dh
            d["Wxh"] += np.outer(raw, np.eye(4)[text[t]])
            d["Whh"] += np.outer(hs[t], raw) if slip == "transposed" else np.outer(raw, hs[t])
            carried = p["Whh"].T @ raw
        return d

    return loss, gradient, params, [0, 2, 1, 3, 3, 0, 1]


def flat_vector(slip):
    """All the weights in one vector, with the biases folded into the matrices."""

    def forward(theta, x):
        t1, t2 = theta[:20].reshape(5, 4), theta[20:].reshape(3, 6)
        a1 = np.hstack([np.ones((len(x), 1)), x])
        a2 = np.hstack([np.ones((len(x), 1)), sigmoid(a1 @ t1.T)])
        return t2, a1, a2, sigmoid(a2 @ t2.T)

    def cost(theta, x, y):
        h = np.clip(forward(theta, x)[-1], 1e-7, 1 - 1e-7)
        return (-y * np.log(h) - (1 - y) * np.log(1 - h)).sum().item() / len(x)

    def gradient(theta, x, y):
        t2, a1, a2, h = forward(theta, x)
        d3 = y - h if slip == "sign" else h - y
        d2 = ((d3 @ t2) * (1 if slip == "missing_derivative" else a2 * (1 - a2)))[:, 1:]
        return np.concatenate([(d2.T @ a1).ravel(), (d3.T @ a2).ravel()]) / len(x)

    return cost, gradient, *normal(8, 38, (12, 3)), np.eye(3)[labels(12, 3)]


def layer_objects_step(slip):
    """Layers that cache their inputs and update themselves, with a leaky ReLU and an ELU."""

    class Dense:
        def __init__(self, w, b):
            self.w, self.b = w, b

        def forward(self, x):
            self.x = x
            return x @ self.w + self.b

        def backward(self, error):
            onward = error @ self.w.T
            self.w -= LR * self.x.T @ error
            self.b -= LR * (error.sum() if slip == "shape" else error.sum(axis=0))
            return error @ self.w.T if slip == "updated_too_early" else onward

    class Activation:
        def __init__(self, f, slope):
            self.f, self.slope = f, slope

        def forward(self, z):
            self.z = z
            return self.f(z)

        def backward(self, error):
            return (
                self.slope(error)
                if slip == "wrong_derivative_argument"
                else error * self.slope(self.z)
            )

    def run(params, x):
        leaky = Activation(lambda z: np.maximum(z, 0.1 * z), lambda z: np.where(z > 0, 1, 0.1))
        elu = Activation(
            lambda z: np.where(z > 0, z, np.exp(z) - 1), lambda z: np.exp(np.minimum(z, 0))
        )
        layers = [Dense(*params[0]), leaky, Dense(*params[1]), elu, Dense(*params[2])]
        for layer in layers:
            x = layer.forward(x)
        return layers, x

    def loss(params, x, y):
        return np.mean(np.power(y - run(params, x)[1], 2)).item()

    def step(params, x, y):
        layers, out = run(params, x)
        error = 2 * (out - y) / (len(y) if slip == "scale" else y.size)
        for layer in reversed(layers):
            error = layer.backward(error)
        return np.mean((y - out) ** 2)

    params = [
        tuple(normal(k, (m, n), n, scale=0.6)) for k, (m, n) in enumerate([(4, 6), (6, 5), (5, 3)])
    ]
    return loss, step, params, *normal(9, (11, 4), (11, 3))


def dropout_in_float32(slip):
    """Everything cast to float32, and a mask drawn from a generator that is passed in."""

    def forward(p, x, rng):
        z = (x @ p[0] + p[1]).astype(np.float32)
        mask = rng.random(z.shape) < 0.8
        h = z * (z > 0) * mask / 0.8
        return z, mask, h, (h @ p[2] + p[3]).astype(np.float32)

    def loss(p, x, t, rng):
        logits = forward(p, x, rng)[-1]
        return np.mean(np.log(np.exp(logits).sum(1)) - (logits * t).sum(1))

    def gradient(p, x, t, rng):
        z, mask, h, logits = forward(p, x, rng)
        y = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        d = (y - t) / len(x) * (y * (1 - y) if slip == "extra_derivative" else 1)
        dz = d @ p[2].T * (1 if slip == "missing_derivative" else mask / 0.8) * (z > 0)
        return [x.T @ dz, dz.sum(0), h.T @ d, d.sum(0)]

    *params, x = (
        a.astype(np.float32) for a in normal(10, (4, 9), 9, (9, 3), 3, (16, 4), scale=0.7)
    )
    return loss, gradient, params, x, np.eye(3)[labels(16, 3)], np.random.default_rng(0)


def residual_with_batch_norm(slip):
    """A skip connection, and a bias before batch normalization, whose true gradient is zero."""

    def forward(p, x):
        z = x @ p["w_in"] + p["b_in"]
        spread = np.sqrt(z.var(axis=0) + 1e-5)
        h = (z - z.mean(axis=0)) / spread
        branch = np.tanh(h @ p["w_mid"])
        return spread, h, branch, ((h + branch) @ p["w_out"]).ravel()

    def loss(p, x, y):
        return np.mean((forward(p, x)[-1] - y) ** 2)

    def gradient(p, x, y):
        spread, h, branch, out = forward(p, x)
        d = ((1 if slip == "scale" else 2) * (out - y) / len(y))[:, None]
        top = d @ p["w_out"].T
        inner = top * (1 - (h @ p["w_mid"] if slip == "wrong_derivative_argument" else branch) ** 2)
        dh = inner @ p["w_mid"].T + (0 if slip == "not_accumulated" else top)
        dz = (dh - dh.mean(0) - h * (dh * h).mean(0)) / spread
        return {
            "w_in": x.T @ dz,
            "b_in": dz.sum(0),
            "w_mid": h.T @ inner,
            "w_out": (h + branch).T @ d,
        }

    names = ["w_in", "b_in", "w_mid", "w_out"]
    params = dict(zip(names, normal(11, (3, 5), 5, (5, 5), (5, 1)), strict=True))
    return loss, gradient, params, *normal(12, (10, 3), 10)


def scalars_and_math(slip):
    """Logistic regression in pure Python, which cannot be recorded."""

    def predict(p, row):
        return 1 / (1 + math.exp(-(sum(w * v for w, v in zip(p["w"], row, strict=True)) + p["b"])))

    def loss(p, rows, ys):
        pairs = zip(rows, ys, strict=True)
        return -sum(math.log(predict(p, r) if y else 1 - predict(p, r)) for r, y in pairs) / len(ys)

    def gradient(p, rows, ys):
        errors = np.array([predict(p, r) - y for r, y in zip(rows, ys, strict=True)])
        errors = (-errors if slip == "sign" else errors) / (1 if slip == "scale" else len(ys))
        return {"w": errors @ rows, "b": 0.0 if slip == "zero" else errors.sum()}

    return (
        loss,
        gradient,
        {"w": np.array([0.3, -1, 0.5, 2]), "b": 0.1},
        *normal(13, (9, 4)),
        labels(9, 2),
    )


def assigning_step(slip):
    """ReLU by item assignment, overconfident weights, a guarded logarithm, and a returned pair."""

    def forward(p, x):
        h = np.asarray(x @ p[0] + p[1])
        h[h < 0] = 0
        e = np.exp(h @ p[2] + p[3])
        return h, e / e.sum(axis=1)[:, None]

    def loss(p, x, t):
        return -np.sum(t * np.log(forward(p, x)[1] + 1e-8))

    def step(p, x, t):
        h, y = forward(p, x)
        d = (y - t) / (len(x) if slip == "scale" else 1)
        dh = d @ p[2].T * (1 if slip == "missing_derivative" else h > 0)
        grads = [x.T @ dh, dh if slip == "shape" else dh.sum(0), h.T @ d, d.sum(0)]
        return [w - LR * g for w, g in zip(p, grads, strict=True)], loss(p, x, t)

    *params, x = normal(14, (4, 10), 10, (10, 3), 3, (15, 4), scale=1.3)
    return loss, step, params, x, np.eye(3)[labels(15, 3)]


def embedding_with_softmax_and_squares(slip):
    """A lookup table, einsum, the tanh form of GELU, and squared error on a softmax."""

    def gelu(z):
        return 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z**3)))

    def forward(p, words):
        z = p["table"][words].mean(axis=1)
        e = np.exp(np.einsum("nd,cd->nc", gelu(z), p["out"]))
        return z, e / e.sum(-1, keepdims=True)

    def loss(p, words, t):
        return 0.5 * np.sum(np.square(forward(p, words)[1] - t))

    def gradient(p, words, t):
        z, y = forward(p, words)
        d = (
            y - t
            if slip == "missing_derivative"
            else y * (y - t - ((y - t) * y).sum(1, keepdims=True))
        )
        dz = d @ p["out"] * (gelu(z + 1e-20j).imag / 1e-20)
        table, shares = np.zeros_like(p["table"]), np.repeat(dz[:, None] / 3, 3, axis=1)
        if slip == "not_accumulated":
            table[words] += shares
        else:
            np.add.at(table, words, shares)
        return {"table": table, "out": d.T @ gelu(z)}

    params = dict(zip(["table", "out"], normal(15, (7, 4), (3, 4)), strict=True))
    return loss, gradient, params, labels(24, 7).reshape(8, 3), np.eye(3)[labels(8, 3)]


SLIPS = {
    columns_course: ["extra_derivative", "missing_derivative", "scale"],
    vision_course: ["scale", "missing_derivative", "penalty"],
    xor_step: ["wrong_derivative_argument", "sign", "updated_too_early"],
    one_sample_at_a_time: ["missing_derivative", "not_accumulated", "scale"],
    recurrent: ["not_accumulated", "missing_derivative", "transposed"],
    flat_vector: ["sign", "missing_derivative"],
    layer_objects_step: ["shape", "updated_too_early", "wrong_derivative_argument", "scale"],
    dropout_in_float32: ["extra_derivative", "missing_derivative"],
    residual_with_batch_norm: ["scale", "wrong_derivative_argument", "not_accumulated"],
    scalars_and_math: ["sign", "scale", "zero"],
    assigning_step: ["scale", "shape", "missing_derivative"],
    embedding_with_softmax_and_squares: ["missing_derivative", "not_accumulated"],
}

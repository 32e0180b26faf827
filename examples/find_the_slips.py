"""Find and mend three slips in a hand-written network that learns from one sample at a time.

`train_step` below makes all three. One call of `tg.verify_update` finds their lines, and we then
train again with the lines that it proposes.
"""

import inspect
import textwrap
from itertools import pairwise

import numpy as np

import tinygrad_mlp as tg

LR = 0.02
LAYERS = (1, 2, 3)


def tanh_derivative(z):
    return 1 - np.tanh(z) ** 2


def forward(params, x):
    """The input of each layer, what each computes before its activation, and the probabilities."""
    inputs, zs = {1: x}, {}
    for k in LAYERS:
        zs[k] = inputs[k] @ params[f"w{k}"] + params[f"b{k}"]
        if k < 3:
            inputs[k + 1] = np.tanh(zs[k])
    exps = np.exp(zs[3] - zs[3].max(axis=1, keepdims=True))
    return inputs, zs, exps / exps.sum(axis=1, keepdims=True)


def loss(params, x, target):
    return -np.sum(target * np.log(forward(params, x)[2]))


def train_step(params, x, target):
    inputs, _, y = forward(params, x)
    error = (y - target) * y * (1 - y)
    for k in reversed(LAYERS):
        params[f"w{k}"] -= LR * inputs[k].T @ error
        params[f"b{k}"] -= LR * error.sum(axis=0)
        onward = error @ params[f"w{k}"].T
        if k > 1:
            error = tanh_derivative(onward)


def initial_params():
    rng, params = np.random.default_rng(0), {}
    for k, (inputs, outputs) in zip(LAYERS, pairwise([4, 8, 8, 3]), strict=True):
        params[f"w{k}"] = rng.normal(0, inputs**-0.5, (inputs, outputs))
        params[f"b{k}"] = np.zeros(outputs)
    return params


def accuracy_after_training(x, targets, step):
    params, rng = initial_params(), np.random.default_rng(0)
    for _ in range(30):
        for row in rng.permutation(len(x)):
            step(params, x[[row]], targets[[row]])
    return np.mean(forward(params, x)[2].argmax(axis=1) == targets.argmax(axis=1))


def mended(function, findings):
    """What a student would get by typing in the proposed lines."""
    source = inspect.getsource(function)
    for finding in findings:
        first = next(x for x in source.splitlines() if x.strip() == finding.before.split("\n")[0])
        margin = first.removesuffix(first.lstrip())
        before, after = (textwrap.indent(x, margin) for x in (finding.before, finding.after))
        source = source.replace(before, after)
    namespace = dict(function.__globals__)
    exec(source, namespace)
    return namespace[function.__name__]


def main():
    x, labels = tg.datasets.iris()
    x, targets = (x - x.mean(axis=0)) / x.std(axis=0), tg.one_hot(labels, 3)
    print(f"Accuracy on Iris: {accuracy_after_training(x, targets, train_step):.0%}\n")

    report = tg.verify_update(loss, train_step, initial_params(), x[:1], targets[:1], lr=LR)
    print(report, report.patch, sep="\n\n")

    step = mended(train_step, report.findings)
    print(f"Accuracy once mended: {accuracy_after_training(x, targets, step):.0%}")


if __name__ == "__main__":
    main()

"""Find and fix three slips in a hand-written network that learns from one sample at a time.

`train_step` below makes all three. We ask `tg.verify_update` what is wrong, fix the first thing
that it names, and ask again, until it is content.
"""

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


def loss(params, x, target, slips):
    return -np.sum(target * np.log(forward(params, x)[2]))


def train_step(params, x, target, slips):
    inputs, zs, y = forward(params, x)
    error = y - target
    if "extra_derivative" in slips:
        error = error * y * (1 - y)  # y - target already includes the derivative of softmax

    for k in reversed(LAYERS):
        onward = error @ params[f"w{k}"].T
        params[f"w{k}"] -= LR * inputs[k].T @ error
        params[f"b{k}"] -= LR * error.sum(axis=0)
        if "updated_too_early" in slips:
            onward = error @ params[f"w{k}"].T  # these weights have just changed

        if k > 1 and "wrong_derivative_argument" in slips:
            error = tanh_derivative(onward)  # the derivative belongs at z, as a factor
        elif k > 1:
            error = onward * tanh_derivative(zs[k - 1])


def initial_params():
    rng, params = np.random.default_rng(0), {}
    for k, (inputs, outputs) in zip(LAYERS, pairwise([4, 8, 8, 3]), strict=True):
        params[f"w{k}"] = rng.normal(0, inputs**-0.5, (inputs, outputs))
        params[f"b{k}"] = np.zeros(outputs)
    return params


def accuracy_after_training(x, targets, slips):
    params, rng = initial_params(), np.random.default_rng(0)
    for _ in range(30):
        for row in rng.permutation(len(x)):
            train_step(params, x[[row]], targets[[row]], slips)
    return np.mean(forward(params, x)[2].argmax(axis=1) == targets.argmax(axis=1))


def main():
    x, labels = tg.datasets.iris()
    x, targets = (x - x.mean(axis=0)) / x.std(axis=0), tg.one_hot(labels, 3)
    slips = {"extra_derivative", "updated_too_early", "wrong_derivative_argument"}

    while True:
        accuracy = accuracy_after_training(x, targets, slips)
        print(f"=== Slips left: {len(slips)}. Accuracy on Iris: {accuracy:.0%}\n")
        report = tg.verify_update(
            loss, train_step, initial_params(), x[:1], targets[:1], slips, lr=LR
        )
        print(report, end="\n\n")
        if report:
            break
        slips.remove(report.findings[0].kind)  # where a student would edit the code


if __name__ == "__main__":
    main()

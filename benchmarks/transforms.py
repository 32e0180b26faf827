"""Compiled transforms against JAX's: the examples' gradients, a Hessian, per-sample gradients.

Both contenders run the same source, in float64. Each gets its own kind of array, and waits for its
result. Run it on a quiet machine: python benchmarks/transforms.py
"""

import importlib
import sys
from pathlib import Path

import numpy as np
from harness import in_own_process, print_header, print_machine, print_row, seconds_per_call

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def example(name, xp):
    module = importlib.import_module(name)
    module.np = xp
    return module


def gaussian_process(library, xp):
    args = np.zeros(3), *example("gaussian_process", np).observations(40)
    return library.grad(example("gaussian_process", xp).negative_log_likelihood), args


def predator_prey(library, xp):
    args = np.log([0.9, 0.5, 0.12, 0.3]), example("predator_prey", np).observations()
    return library.grad(example("predator_prey", xp).misfit), args


def rosenbrock_hessian(library, xp):
    def rosenbrock(x):
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return library.hessian(rosenbrock), (np.linspace(-1, 1, 20),)


def per_sample_gradients(library, xp):
    plain = example("per_sample_gradients", np)
    args = plain.initial_params(), *plain.observations(512)
    loss = example("per_sample_gradients", xp).loss
    return library.vmap(library.grad(loss), in_axes=(None, 0, 0)), args


JOBS = [gaussian_process, predator_prey, rosenbrock_hessian, per_sample_gradients]


def ours(job):
    import tinygrad_mlp as tg

    fn, args = job(tg, np)
    return measured(tg.jit(fn), args)


def with_jax(job):
    import jax

    jax.config.update("jax_enable_x64", True)
    fn, args = job(jax, jax.numpy)
    fast = jax.jit(fn)
    return measured(lambda *args: jax.block_until_ready(fast(*args)), jax.device_put(args))


def measured(fn, args):
    for _ in range(5):
        result = fn(*args)
    parts = [result[key] for key in sorted(result)] if isinstance(result, dict) else [result]
    return seconds_per_call(fn, *args), np.concatenate([np.ravel(part) for part in parts])


def main():
    print_machine()
    print_header("Microseconds per call under jit", "job", "tinygrad_mlp", "JAX", "speed-up")
    for job in JOBS:
        (mine, result), (theirs, expected) = (in_own_process(f, job) for f in (ours, with_jax))
        np.testing.assert_allclose(result, expected, rtol=1e-7, atol=1e-10)
        print_row(job.__name__.replace("_", " "), 1e6 * mine, 1e6 * theirs, theirs / mine)


if __name__ == "__main__":
    main()

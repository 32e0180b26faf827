"""Any Program can be printed, and the printed lines compute what it does."""

import numpy as np

from tinygrad_mlp.compiler.printer import formula
from tinygrad_mlp.compiler.printer.expressions import Code, express
from tinygrad_mlp.compiler.trace import trace


def test_a_program_becomes_lines_that_name_only_what_is_used_twice():
    def fn(x, unused, w):
        hidden = np.tanh(x @ w)
        return [hidden * (hidden - np.arange(2.0))]

    x, w = np.random.default_rng(0).standard_normal((2, 2, 2))
    program = trace(fn, [x, x, w])
    lines = formula(program, ["x", "unused", "w"], "y")
    assert lines == ["part = np.tanh(x @ w)", "y = part * (part - np.arange(2, dtype=np.float64))"]
    scope = {"np": np, "x": x, "w": w}
    exec("\n".join(lines), scope)
    np.testing.assert_equal(scope["y"], fn(x, x, w)[0])


def test_a_step_may_have_a_constant_array():
    (step,) = trace(lambda x: [x + np.array([1.0, 3.0])], [np.ones(2)]).steps
    assert express(step, lambda var: Code("x" if var.constant is None else "c")).text == "x + c"

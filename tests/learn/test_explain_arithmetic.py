"""The arithmetic that the page writes for an element, evaluated, is that element."""

import ast

import numpy as np
import pytest
import scipy.special
from op_table import CASES

import tinygrad_mlp as tg
from tinygrad_mlp.ops.define import OPS

FUNCTIONS = {name: op.forward for name, op in OPS.items()} | {"np": np, "scipy": scipy}
FUNCTIONS |= {"float": np.float64, "int": np.int64, "bool": np.bool_}
FUNCTIONS["number"] = lambda value: np.array(value)[()]
FUNCTIONS |= {"NaN": np.float64("nan"), "inf": np.float64("inf")}

CASES_ON_A_PAGE = 40  # far quicker than a page for each

# Ops that, forward or backward, have a line which cannot be written out for one element.
WITHOUT_ARITHMETIC = {"cholesky", "cofactors", "convolve", "det", "eigh", "inv", "pinv", "qr"}
WITHOUT_ARITHMETIC |= {"slogdet", "solve", "solve_vector", "svd"}

# Draws the equation of up to 8 elements of every array that a step makes, and reads it back.
READ_EQUATIONS = """() => {
  showsAllDigits = true;
  const made = quantities.filter(({ madeAt }) => madeAt !== undefined && madeAt !== seed);
  return made.flatMap((quantity) => {
    const size = sizeOf(quantity.array.shape);
    const count = Math.min(size, 8);
    return range(0, count).map((k) => {
      const element = { quantity, index: Math.ceil((k * (size - 1)) / Math.max(1, count - 1)) };
      const [op, tokens] = [steps[quantity.madeAt].vertex.op, arithmeticOf(element)];
      if (!tokens) return [op];
      const equation = drawEquation({ element, tokens });
      const text = (css) => [...equation.querySelectorAll(css)].map((e) => e.textContent).join("");
      return [op, ...[".subject", ".result", ".numbers"].map(text)];
    });
  });
}"""


class _NumpyNumbers(ast.NodeTransformer):
    """So that 1 / 0 is infinity and ~True is False, as they were in the arrays."""

    def visit_Constant(self, node):
        return ast.Call(ast.Name("number", ast.Load()), [node], [])

    def visit_keyword(self, node):
        return node


def evaluated(text):
    tree = ast.fix_missing_locations(_NumpyNumbers().visit(ast.parse(text, mode="eval")))
    with np.errstate(all="ignore"):
        return float(eval(compile(tree, "page", "eval"), FUNCTIONS))


def loss_of(case):
    inputs = [tg.Tensor(array, requires_grad=True) for array in case.inputs()]
    out = case.fn(*inputs)
    # Unequal gradients from above, so that a term from the wrong place would show.
    return np.sum(out * np.random.default_rng(1).uniform(1, 2, np.shape(out)))


@pytest.mark.parametrize("first", range(0, len(CASES), CASES_ON_A_PAGE), ids=lambda k: CASES[k].id)
def test_the_arithmetic_of_every_op_equals_its_element(show, first):
    anchor = tg.Tensor(1.0, requires_grad=True)
    loss = sum(map(loss_of, CASES[first : first + CASES_ON_A_PAGE]), anchor * 2)
    without = set()
    for op, *equation in show(tg.explain(loss)).evaluate(READ_EQUATIONS):
        if not equation:
            without.add(op)
            continue
        subject, result, numbers = equation
        expected = pytest.approx(evaluated(result), rel=1e-9, abs=1e-12, nan_ok=True)
        assert evaluated(numbers) == expected, f"{op}: {subject} = {numbers}"
    assert without <= WITHOUT_ARITHMETIC

"""Products, as those that the kernel takes: matrices, or stacks of them, with no side of one."""

import math
from collections.abc import Callable

from tinygrad_mlp.compiler.native.primitives import fits_in_vectors
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Value

_LARGEST_FOR_ONE_CORE = 1 << 18  # elements of a matrix that multiplies a vector
_NARROW = 64  # however long such a matrix is, our loops cross it as fast as BLAS


def recipe_for(step: Var) -> Callable[[Value, Value], Value] | None:
    a, b = step.args
    if a.ndim == 1:
        return lambda a, b: (a[None] @ b)[..., 0, :]
    if b.ndim == 1:
        return lambda a, b: (a @ b[:, None])[..., 0]
    if step.dtype.kind != "f":
        return None
    if a.shape[-1] == 1:
        return lambda a, b: a * b
    if step.ndim > 2 and math.prod(b.shape[:-2]) == 1:  # one matrix for all the rows of a stack
        return lambda a, b: (_rows(a) @ _rows(b)).reshape(step.shape)
    if 1 not in step.shape[-2:]:
        return None
    matrix = b if step.shape[-2] == 1 else a
    if math.prod(matrix.shape[-2:]) > _LARGEST_FOR_ONE_CORE and min(matrix.shape[-2:]) > _NARROW:
        return None
    # A matrix times a vector is a multiplication and a sum, taken whichever way the matrix lies.
    if matrix.kind == "transpose":
        across = _columns_times if matrix is a else _rows_times
        return lambda a, b: across(b.mT, a.mT).mT
    return _rows_times if matrix is a else _columns_times


def _rows_times(matrix: Value, column: Value) -> Value:
    return (matrix * column.mT).sum(axis=-1, keepdims=True)


def _columns_times(row: Value, matrix: Value) -> Value:
    return (matrix * row.mT).sum(axis=-2, keepdims=True)


def is_sum_of_products(step: Var) -> bool:
    """Whether `step` adds up a whole stack of products, as the gradient of a shared matrix does."""
    product = step.args[0]
    if product.kind != "matmul" or product.ndim < 3 or not fits_in_vectors(product):
        return False
    a, b = product.args
    is_whole = step.size == math.prod(product.shape[-2:]) and step.shape[-2:] == product.shape[-2:]
    return is_whole and a.shape[:-2] == b.shape[:-2]


def summed_over_stack(a: Value, b: Value) -> Value:
    return _rows(a.mT).T @ _rows(b)


def _rows(stack: Value) -> Value:
    return stack.reshape(-1, stack.shape[-1])

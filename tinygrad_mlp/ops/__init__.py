"""The ops by family, each derivative beside its forward function.

Importing a family registers it with NumPy's dispatch. The four ops of an MLP are `matmul`
(products.py), `add` and `tanh` (elementwise.py), and `cross_entropy` (softmax.py).
"""

from tinygrad_mlp.ops import (
    activations,
    einsum,
    elementwise,
    indexing,
    logic,
    products,
    reductions,
    shapes,
    softmax,
)

__all__ = [
    "activations",
    "einsum",
    "elementwise",
    "indexing",
    "logic",
    "products",
    "reductions",
    "shapes",
    "softmax",
]

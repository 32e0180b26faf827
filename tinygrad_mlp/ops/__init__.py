"""The ops by family, each derivative beside its forward function.

Importing a family registers it with NumPy's dispatch. Begin with essentials.py.
"""

from tinygrad_mlp.ops import (
    activations,
    einsum,
    elementwise,
    essentials,
    indexing,
    logic,
    norms,
    prod,
    products,
    reductions,
    shapes,
    softmax,
)

__all__ = [
    "activations",
    "einsum",
    "elementwise",
    "essentials",
    "indexing",
    "logic",
    "norms",
    "prod",
    "products",
    "reductions",
    "shapes",
    "softmax",
]

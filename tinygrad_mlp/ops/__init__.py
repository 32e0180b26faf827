"""The ops by family, each derivative beside its forward function.

Importing a family registers it with NumPy's dispatch. Begin with essentials.py.
"""

from tinygrad_mlp.ops import (  # noqa: F401
    activations,
    assignment,
    blanks,
    determinants,
    editing,
    einsum,
    elementwise,
    essentials,
    indexing,
    linalg,
    logic,
    missing,
    norms,
    numerical,
    prod,
    products,
    reductions,
    shapes,
    softmax,
    sorting,
    special,
    spectra,
    trigonometry,
    ufunc_methods,
    windows,
)

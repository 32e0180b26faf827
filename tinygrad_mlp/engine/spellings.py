"""What to write here, for those who reach for PyTorch's names or SciPy's functions."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import isfunction
from traceback import walk_stack
from typing import Any, NoReturn, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_KEYWORDS = {
    "dim": "axis=",
    "dims": "axis=",
    "keepdim": "keepdims=",
    "unbiased": "ddof=1 or ddof=0",
    "descending": "np.flip of the result",
    "start_dim": "t.reshape(len(t), -1)",
}
_NUMPYS = (
    *("abs", "exp", "expm1", "log", "log1p", "sqrt", "square", "sin", "cos", "tan", "sign"),
    *("floor", "ceil", "isnan", "median", "tril", "triu", "diag", "flip", "roll", "split"),
)
_OURS = ("relu", "sigmoid", "softmax", "log_softmax", "logsumexp")

METHODS = {
    **{name: f"np.{name}(t)" for name in (*_NUMPYS, "tanh")},
    **{name: f"tg.{name}(t)" for name in _OURS},
    **dict.fromkeys(("view", "view_as", "reshape_as"), "t.reshape(shape)"),
    **dict.fromkeys(("expand", "expand_as"), "np.broadcast_to(t, shape)"),
    **dict.fromkeys(("mm", "bmm", "mv", "matmul"), "t @ u"),
    **dict.fromkeys(("to", "type"), "t.astype(dtype); every Tensor is on the CPU"),
    **dict.fromkeys(("cpu", "cuda", "contiguous"), "just t"),
    **dict.fromkeys(("add_", "sub_", "mul_", "div_"), "t = t + u, or for a weight t.data += u"),
    **dict.fromkeys(("zero_", "fill_", "copy_"), "t.data[...] = value"),
    "unsqueeze": "np.expand_dims(t, axis)",
    "permute": "t.transpose(axes)",
    "t": "t.T",
    "dim": "t.ndim",
    "numel": "t.size",
    "clone": "t.copy()",
    "float": "t.astype(np.float32)",
    "double": "t.astype(np.float64)",
    "long": "t.astype(np.int64)",
    "pow": "t ** exponent",
    "norm": "np.linalg.norm(t)",
    "inverse": "np.linalg.inv(t)",
    "clamp": "t.clip(low, high)",
    "gather": "np.take_along_axis(t, indices, axis)",
    "masked_fill": "np.where(mask, value, t)",
    "chunk": "np.array_split(t, count, axis)",
    "sort": "t = np.sort(t)",
    "requires_grad_": "t.requires_grad = True",
    "retain_grad": "tg.grad of the rest of the function; only a leaf has a .grad",
}
FUNCTIONS = {
    **{name: f"np.{name}" for name in _NUMPYS},
    **{name: f"np.{name}" for name in ("sum", "mean", "max", "min", "argmax", "matmul", "einsum")},
    **{name: f"np.{name}" for name in ("stack", "where", "zeros", "ones", "eye", "arange")},
    **dict.fromkeys(("cross_entropy", "CrossEntropyLoss", "nll_loss"), "tg.softmax_cross_entropy"),
    **dict.fromkeys(
        ("binary_cross_entropy_with_logits", "BCEWithLogitsLoss"), "tg.sigmoid_cross_entropy"
    ),
    **dict.fromkeys(
        ("binary_cross_entropy", "BCELoss"), "tg.sigmoid_cross_entropy, and leave out the sigmoid"
    ),
    **dict.fromkeys(("mse_loss", "MSELoss"), "tg.mse"),
    **dict.fromkeys(("l1_loss", "L1Loss"), "tg.mae"),
    **dict.fromkeys(("huber_loss", "smooth_l1_loss", "HuberLoss"), "tg.huber"),
    **dict.fromkeys(("tensor", "from_numpy", "as_tensor"), "tg.Tensor(data)"),
    **dict.fromkeys(("rand", "randn", "manual_seed"), "np.random.default_rng(seed) and its draws"),
    **{name: f"tg.{name.lower()}" for name in ("ReLU", "Tanh", "Sigmoid", "GELU", "Softmax")},
    "Parameter": "tg.Tensor(data, requires_grad=True)",
    "Linear": "tg.Dense",
    "cat": "np.concatenate",
    "clamp": "np.clip",
}
# These turn their arguments into ndarrays, and never ask a Tensor what to do.
_SCIPY = {
    **{name: f"tg.{name}" for name in ("logsumexp", "softmax", "log_softmax")},
    **{
        name: f"np.linalg.{name}"
        for name in ("solve", "inv", "det", "eigh", "eigvalsh", "svd", "svdvals", "pinv", "lstsq")
    },
    "norm": "np.linalg.norm",
    "qr": "np.linalg.qr, whose default is SciPy's mode='economic'",
    "cholesky": "np.linalg.cholesky, which gives the lower factor unless upper=True",
    "cho_factor": "np.linalg.solve(a, b) for both cho_factor and cho_solve",
    "cho_solve": "np.linalg.solve(lower.T, np.linalg.solve(lower, b))",
    "solve_triangular": "np.linalg.solve(np.tril(a), b), or with np.triu",
    "sqrtm": "(v * np.sqrt(w)) @ v.T, where w, v = np.linalg.eigh(a), if a is symmetric",
    "convolve": "np.convolve, or in more dimensions sliding_window_view and np.einsum",
    "convolve2d": "np.lib.stride_tricks.sliding_window_view and np.einsum",
    "cdist": "np.linalg.norm(a[:, None] - b, axis=-1)",
}


def refuse_torch_keywords(keywords: Iterable[str]) -> None:
    if fixes := [f"{_KEYWORDS[word]} for {word}=" for word in keywords if word in _KEYWORDS]:
        raise TypeError(f"Arguments have NumPy's names here. Write {', and '.join(fixes)}.")


def with_numpys_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        refuse_torch_keywords(kwargs)
        return function(*args, **kwargs)

    return checked


def missing_method(name: str) -> property:
    """An attribute that is not there, and says why. A `__getattr__` would slow all the others."""

    def refuse(self: Any) -> NoReturn:
        raise AttributeError(f"A Tensor has no .{name}. Write {METHODS[name]}.")

    return property(refuse)


def scipy_remedy() -> str | None:
    """What to write instead of the SciPy function that is running, if one is."""
    names = []
    for frame, _ in walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "scipy":
            wrapped = [value for value in frame.f_locals.values() if isfunction(value)]
            names += [*(function.__name__ for function in wrapped), frame.f_code.co_name]
        elif package not in ("numpy", "tinygrad_mlp"):
            break
    for name in reversed(names):
        if name in _SCIPY:
            return f"SciPy's {name} does that. Write {_SCIPY[name]}"
    if names:
        return "SciPy does that. Write the formula in NumPy and the ufuncs of scipy.special"
    return None

"""Optional dependencies, and what to tell a user who lacks one."""

from importlib.util import find_spec

_EXTRA_OF = {
    "llvmlite": "fast",
    "matplotlib": "plot",
    "onnx": "onnx",
    "scipy": "scipy",
    "sklearn": "sklearn",
    "hypothesis": "test",
}


def installed(module: str) -> bool:
    """Whether `module` could be imported. It is not imported."""
    return find_spec(module) is not None


def how_to_install(module: str) -> str:
    caveat = " (on an Intel Mac, with Python 3.13 or older)" if module == "llvmlite" else ""
    return f'In a clone of tinygrad_mlp{caveat}, run: pip install ".[{_EXTRA_OF[module]}]"'


def require(module: str, purpose: str) -> None:
    """Raise, with the install command, unless `module` is installed."""
    if not installed(module):
        raise ImportError(
            f"{purpose} needs {module}, which is not installed. {how_to_install(module)}"
        )

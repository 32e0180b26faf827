"""How a built-in layer describes itself, so that a saved file can rebuild it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from tinygrad_mlp.engine.core import Tensor


class SavedConfig(Protocol):
    """A layer's `config` as a file has it. Each method checks what it reads."""

    def number(self, key: str) -> float: ...
    def sizes(self, count: int) -> list[int]: ...
    def has(self, key: str) -> bool: ...
    def function(self, key: str) -> Callable[..., Any]: ...
    def functions(self, key: str) -> list[Callable[..., Any]]: ...
    def tensor(
        self, key: str, shape: Sequence[int], dtype: str | None = None, cls: type[Tensor] = Tensor
    ) -> Any: ...


class Layer(Protocol):
    def config(self) -> dict[str, Any]:
        """What makes this layer: numbers, Tensors, Modules, functions, None, and lists of them."""

    @classmethod
    def from_config(cls, saved: SavedConfig) -> Self:
        """The layer around the file's own Tensors. It allocates nothing by a size in the file."""


LAYERS: dict[str, type[Layer]] = {}
_Class = TypeVar("_Class", bound=type[Layer])


def rebuildable(cls: _Class) -> _Class:
    """Let files name this class. Its subclasses may compute anything, so they are not included."""
    LAYERS[cls.__name__] = cls
    return cls

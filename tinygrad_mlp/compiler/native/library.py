"""Kernels as machine code in this process, where all programs share them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from tinygrad_mlp.compiler.native import batches, cache, runtime, team
from tinygrad_mlp.compiler.native.runtime import Kernel
from tinygrad_mlp.compiler.native.target import Target, compile_ir, load

RUNTIME = Kernel("run", runtime.FUNCTIONS + team.FUNCTIONS + batches.FUNCTIONS, frozenset(), ())
_LINES_AT_ONCE = 3000  # LLVM cannot be interrupted, and takes about 0.1 s for these


class Library:
    """One object file, loaded. It stays for as long as some program uses one of its kernels."""

    def __init__(self, names: list[str], object_code: bytes, target: Target) -> None:
        self.key = cache.key(target.processor, names)
        self.contents = json.dumps(names).encode() + b"\n" + object_code
        self._engine = load(object_code, target)
        self.names = names
        _by_key[self.key] = self
        _by_kernel.update({(target.processor, name): self for name in names})

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


_by_key: WeakValueDictionary[str, Library] = WeakValueDictionary()
_by_kernel: WeakValueDictionary[tuple[object, str], Library] = WeakValueDictionary()


def providing(kernels: Iterable[Kernel], target: Target) -> list[Library]:
    """Libraries that have all these kernels. Only those that none has yet are compiled."""
    found = {kernel: _by_kernel.get((target.processor, kernel.name)) for kernel in kernels}
    libraries = list(dict.fromkeys(filter(None, found.values())))
    for some in _in_portions(kernel for kernel, library in found.items() if library is None):
        names = [kernel.name for kernel in some]
        libraries.append(Library(names, compile_ir(module_of(some), target), target))
    return libraries


def restored(key: str, target: Target) -> Library | None:
    """The library with this key, if this process or the cache has it."""
    if (library := _by_key.get(key)) or (contents := cache.read(key)) is None:
        return library
    names, _, object_code = contents.partition(b"\n")
    return Library(json.loads(names), object_code, target)


def module_of(kernels: Sequence[Kernel]) -> str:
    declarations = {line for kernel in kernels for line in kernel.declarations}
    return "\n".join([*sorted(declarations), *(kernel.text for kernel in kernels)])


def _in_portions(kernels: Iterable[Kernel]) -> Iterator[list[Kernel]]:
    portion: list[Kernel] = []
    lines = 0
    for kernel in kernels:
        more = kernel.text.count("\n")
        if portion and lines + more > _LINES_AT_ONCE:
            yield portion
            portion, lines = [], 0
        portion.append(kernel)
        lines += more
    if portion:
        yield portion

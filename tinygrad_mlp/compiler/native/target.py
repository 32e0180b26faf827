"""The processor to compile for, and the call to LLVM."""

import os
import threading
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tinygrad_mlp.compiler.native.cores import usable_cores

_llvm_in_use = threading.Lock()
if os.name == "posix":  # a child born in the middle of a compile would wait for its end forever
    os.register_at_fork(
        before=_llvm_in_use.acquire,
        after_in_parent=_llvm_in_use.release,
        after_in_child=_llvm_in_use.release,
    )


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    cores: int = 1

    @property
    def processor(self) -> tuple[str, str, str]:
        """All that machine code depends on, given its IR."""
        return self.triple, self.cpu, self.features

    @property
    def vector_bytes(self) -> int:
        features = self.features + ","
        return 64 if "+avx512f," in features else 32 if "+avx," in features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    def machine(self) -> Any:
        _initialize(self.triple == llvm.get_process_triple())
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=2, jit=True
        )


@cache
def _initialize(is_host: bool) -> None:
    if is_host:  # which is quicker
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, usable_cores())


def parse(text: str) -> Any:
    """A module in a context of its own, so that Numba's, in the same process, is left alone."""
    if llvm.llvm_version_info[0] > 15:
        return llvm.parse_assembly(text, llvm.create_context())
    # llvmlite 0.44 reads the type `ptr` only on request, and its public switch is process-wide.
    return llvm.parse_assembly(text, llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True)))


def compile_ir(text: str, target: Target) -> bytes:
    """Object code.

    The IR is written already vectorized and unrolled, so it skips LLVM's optimizer, which would
    take longer than all the rest. It skips the instruction scheduler too, which would undo the
    overlapping of long chains in order to save a few registers.
    """
    with _llvm_in_use, parse(text) as module:  # closed here, while its context is sure to exist
        machine = _machine(target._replace(cores=1))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        try:
            llvm.set_option("", "-enable-misched=false")
            return bytes(machine.emit_object(module))
        finally:  # options hold for the whole process, and Numba may be using LLVM too
            llvm.set_option("", "-enable-misched=true")


_machine = cache(Target.machine)


def load(object_code: bytes, target: Target) -> Any:
    """Bring object code into this process. It lives as long as the engine that is returned."""
    with _llvm_in_use:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return engine

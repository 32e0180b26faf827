"""The processors that the tests compile for."""

import pytest

pytest.importorskip("llvmlite")

from tinygrad_mlp.compiler import executable
from tinygrad_mlp.compiler.native.target import Target, host
from tinygrad_mlp.staging import stage

_X86 = "x86_64-unknown-linux-gnu"
ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
AVX512 = Target(_X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f")

RUNNABLE = [host()]
if host().triple.startswith("x86_64"):
    RUNNABLE.append(Target(host().triple, "x86-64", ""))
    if {"+avx2", "+fma"} <= set(host().features.split(",")):
        RUNNABLE.append(Target(host().triple, "haswell", "+avx,+avx2,+fma"))


class WideVectors(Target):
    """The tiles and widths chosen for AVX-512, which LLVM splits to suit this processor."""

    vector_bytes, registers = 64, 32


RUNNABLE.append(WideVectors(host().triple, "generic", host().features))


def forget_compiled_programs():
    """So that the next are planned afresh, for whatever target a test has put in place."""
    executable._compile.cache_clear()
    stage._traces.clear()

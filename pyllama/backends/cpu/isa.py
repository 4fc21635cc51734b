"""The instruction sets that kernels are built for, and the choice among them."""

import importlib
import os
from functools import cache
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

from pyllama.errors import ArgumentError


class Isa(NamedTuple):
    """An instruction set that kernels are compiled for."""

    name: str
    lanes: int  # floats in a vector, and so rows in a weight panel
    registers: int
    dot: Literal["vnni", "maddubs", "sdot", "portable"]  # how bytes are multiplied and summed
    machine: str = ""  # the host's, if none is named
    llvm_cpu: str = ""
    features: tuple[str, ...] = ()
    prefetch_bytes: int = 1024  # how far ahead weights are asked for; cores with more bandwidth need more in flight

    @property
    def is_portable(self) -> bool:
        """Assume neither fused multiply-add nor F16 conversion."""
        return self.dot == "portable"

    @property
    def triple(self) -> str:
        """For the host's operating system."""
        machine, _, system = llvm.get_process_triple().partition("-")
        return f"{self.machine or machine.replace('arm64', 'aarch64')}-{system}"


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Fastest first. A fixed LLVM CPU for each keeps the code, and so the numbers, the same on every host.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni", 16, 32, "vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni"), 3072),
        Isa("avxvnni", 8, 16, "vnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni")),
        Isa("avx2", 8, 16, "maddubs", "x86_64", "x86-64-v3", _AVX2),
        Isa("neon", 4, 32, "sdot", "aarch64", "generic", ("neon", "dotprod")),
        Isa("portable", 4, 16, "portable"),
    )
}


@cache
def host_isas() -> tuple[Isa, ...]:
    """Those that this CPU runs, fastest first."""
    try:
        present = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on every platform
        present = {}
    # LLVM does not report Arm's dot product on every system. This is the table that numpy.show_runtime prints.
    if getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {}).get("ASIMDDP"):
        present = dict.fromkeys(ISAS["neon"].features, True)
    return tuple(isa for isa in ISAS.values() if all(present.get(feature) for feature in isa.features))


def choose_isa(name: str | None = None) -> Isa:
    """The set named, or the one in PYLLAMA_CPU, or else the fastest."""
    name = name or os.environ.get("PYLLAMA_CPU")
    for isa in host_isas():
        if not name or isa.name == name.strip().lower():
            return isa
    choices = ", ".join(isa.name for isa in host_isas())
    raise ArgumentError(f"PYLLAMA_CPU names {name!r}, but this CPU runs only: {choices}")


def target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.llvm_cpu, features, opt=3, jit=True)

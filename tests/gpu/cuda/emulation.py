"""Puts the emulated driver in the place of NVIDIA's, and builds kernels for it with g++."""

import ctypes
import hashlib
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from pyllama.files import cache_folder, writing

HERE = Path(__file__).parent
_ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)
_OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)\s*(?=[,:]|$)', re.DOTALL)
_KERNEL = re.compile(r"__launch_bounds__\((\d+), \d+\) (\w+)\(")
# A misaligned read is a fault on a GPU, and an index past a shared array may be.
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


class Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_long) for name in ("kernel_launches", "graph_launches", "graphs", "up", "down", "events")
    ]


def _built(source, *arguments):
    own = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    path = (
        cache_folder() / "emulated" / f"{hashlib.sha256(own + repr((source, arguments)).encode()).hexdigest()[:24]}.so"
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", f"-I{HERE}"]
        with writing(path) as file:
            command = ["g++", *flags, "-x", "c++", "-", "-x", "none", *map(str, arguments), "-o", file.name]
            subprocess.run(command, input=source, text=True, check=True)
    return path


@cache
def driver_library():
    """pycuda links to the whole API, so what driver.cpp lacks is defined to fail as not supported."""
    [extension] = Path(find_spec("pycuda").origin).parent.glob("_driver*.so")
    names = sorted(set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", extension.read_bytes())))
    others = "".join(f'extern "C" __attribute__((weak)) int {name.decode()}() {{ return 801; }}\n' for name in names)
    headers = next(Path(folder, "nvidia/cu13/include") for folder in sys.path if Path(folder, "nvidia/cu13").exists())
    sources = (HERE / "driver.cpp", HERE / "threads.cpp")
    return _built(others, *sources, f"-I{headers}", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1")


def _call(statement):
    """An `asm` statement, as a call of device.h's function for that instruction."""
    instruction, _, text = "".join(re.findall(r'"([^"]*)"', statement[1])).rstrip(";").partition(" ")
    values = _OPERAND.findall(statement[2])
    operands = re.findall(r"\{[^}]*\}|%\d+", text)
    if operands[0].startswith("{"):
        operands[0] = operands[0].replace("%", "&%")
    return f"{instruction.replace('.', '_')}({re.sub(r'%([0-9]+)', lambda n: values[int(n[1])], ', '.join(operands))});"


def kernel_library(source, architecture):
    entries = "".join(
        f"Entry {name}_entry = entry_of<{name}>({threads}, {name});\n" for threads, name in _KERNEL.findall(source)
    )
    text = f'#include "device.h"\n{_ASM.sub(_call, source)}\n{entries}int architecture = {architecture};\n'
    return _built(text, f"-D__CUDA_ARCH__={architecture}0", *_CHECKS, "-Wl,-Bsymbolic", driver_library())


@cache
def install():
    """Call this before anything looks for devices. Each kernel still goes through NVRTC too. Gives the counts."""
    library = ctypes.CDLL(str(driver_library()), ctypes.RTLD_GLOBAL)
    from pyllama.backends.cuda import compiler, device

    def emulated_code(source, architecture):
        compiler.machine_code(source, architecture)
        return bytes(kernel_library(source, architecture)) + b"\0"

    device.machine_code = emulated_code
    return Counts.in_dll(library, "emulated_counts")

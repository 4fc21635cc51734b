"""Puts the emulated driver in the place of NVIDIA's, and builds kernels for it with g++."""

import ctypes
import hashlib
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cuda.bindings import nvrtc

from pyllama.files import cache_folder, writing

HERE = Path(__file__).parent
_ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)\s*(?=[,:]|$)', re.DOTALL)
_KERNEL = re.compile(r"__launch_bounds__\((\d+)[^)]*\) (\w+)\(([^)]*)\) \{")
_SHARED = re.compile(r"__shared__ __align__\(16\) u8 (\w+)\[(\d+)\];")
_DYNAMIC = re.compile(r"u8 \*const (\w+) = all_shared \+ (\d+);  // (\d+) bytes")
_FLAGS = ["-std=c++20", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-march=native", "-pipe"]
_AS_ON_A_GPU = ["-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


class Counts(ctypes.Structure):
    """Launches that a graph records count once, when it does."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in ("kernel_launches", "dependent_launches", "graph_launches", "graphs", "up", "down", "events")
    ]


@cache
def _toolchain():
    """What a library follows from, but its source and arguments: the files here, g++, and this CPU."""
    own = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    return own + subprocess.check_output(["g++", *_FLAGS, "-dM", "-E", "-x", "c++", "-"], input=b"")


def _built(source, *arguments):
    key = hashlib.sha256(_toolchain() + repr((source, _FLAGS, arguments)).encode()).hexdigest()
    path = cache_folder() / "emulated" / f"{key[:24]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as file:
            command = ["g++", *_FLAGS, f"-I{HERE}", "-x", "c++", "-", "-x", "none", *map(str, arguments)]
            subprocess.run([*command, "-o", file.name], input=source, text=True, check=True)
    return path


def toolkit():
    """Where NVIDIA's wheels are."""
    return next(Path(folder, "nvidia/cu13") for folder in sys.path if Path(folder, "nvidia/cu13").exists())


@cache
def driver_library():
    """pycuda links to the whole API, so what driver.cpp lacks is defined to fail as not supported."""
    [extension] = Path(find_spec("pycuda").origin).parent.glob("_driver*.so")
    names = sorted(set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", extension.read_bytes())))
    others = "".join(f'extern "C" __attribute__((weak)) int {name.decode()}() {{ return 801; }}\n' for name in names)
    flags = ["-O3", f"-I{toolkit() / 'include'}", "-fcf-protection=none", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1"]
    return _built(others, *sorted(HERE.glob("*.cpp")), *flags)


def _call(statement):
    """An `asm` statement, as a call of device.h's function for that instruction."""
    instruction, _, text = "".join(re.findall(r'"([^"]*)"', statement[1])).rstrip(";").partition(" ")
    values = _OPERAND.findall(statement[2])
    operands = re.findall(r"\{[^}]*\}|%?\d+", text)
    if text.startswith("{"):
        operands[0] = operands[0].replace("%", "&%")
    return f"{instruction.replace('.', '_')}({re.sub(r'%([0-9]+)', lambda n: values[int(n[1])], ', '.join(operands))});"


def _check_syntax(source, architecture):
    """By NVRTC's front end, in a tenth of the time that machine code takes. test_compiling.py goes all the way."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--fdevice-syntax-only", b"--no-cache", b"-w"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    assert not status, log.decode()


def kernel_library(source, architecture):
    """It is not optimized: that would take longer than it saved."""
    [(threads, name, parameters)] = _KERNEL.findall(source)
    changing = [one.split("*")[1] for one in parameters.split(",") if "*" in one and "const " not in one]
    dynamic_bytes = 0
    for _, start, nbytes in _DYNAMIC.findall(source):
        assert int(start) == dynamic_bytes
        dynamic_bytes += int(nbytes)
    source = re.sub("extern __shared__.*", "", _DYNAMIC.sub(r"__shared__ __align__(16) u8 \1[\3];", source))
    sizes = dict(_SHARED.findall(source))
    text = _SHARED.sub(
        lambda found: f"u8 *const {found[1]} = shared_array({[*sizes].index(found[1])}, {found[2]});", source
    )
    if "griddepcontrol" in source:
        text = _KERNEL.sub(r"\g<0> toggle_hidden(CHANGING_BUFFERS);", text)
    lines = [
        '#include "device.h"',
        f"#define CHANGING_BUFFERS {', '.join(changing)}",
        _ASM.sub(_call, text),
        f"Entry {name}_entry = entry_of<{', '.join([name, *sizes.values()])}>(",
        f'    "{name}", {threads}, {dynamic_bytes}, {name});',
        f"int architecture = {architecture};",
    ]
    flags = ["-O0", f"-D__CUDA_ARCH__={architecture}0", *_AS_ON_A_GPU, "-Wl,-Bsymbolic", "-nostdlib", "-lgcc"]
    return _built("\n".join(lines), *flags, driver_library())


@cache
def install(*, null=False):
    """Call this before anything looks for devices. Gives the counts.

    With `null` there is one card like an H100, for timing the host: nothing is compiled, run or copied.
    """
    library = ctypes.CDLL(str(driver_library()), ctypes.RTLD_GLOBAL)
    ctypes.c_bool.in_dll(library, "emulated_is_null").value = null
    from pyllama.backends.cuda import device

    def emulated_code(source, architecture):
        if null:
            return b"\0"
        _check_syntax(source, architecture)
        return bytes(kernel_library(source, architecture)) + b"\0"

    device.machine_code = emulated_code
    return Counts.in_dll(library, "emulated_counts")

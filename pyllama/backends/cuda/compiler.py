"""Compiles CUDA source with NVRTC, which needs no GPU, and keeps the machine code on disk."""

import hashlib
from typing import Any

from cuda.bindings import nvrtc

from pyllama import progress
from pyllama.backends.code_files import read_sealed, write_sealed
from pyllama.errors import ComputeError, UnsupportedError
from pyllama.files import cache_folder

OLDEST = 75  # compute capability
_OPTIONS = ("--fmad=false", "--no-cache", "-w")  # only `fma` is fused, so that two kernels can give the same bits


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ComputeError(f"NVRTC failed: {result[0].name}")
    return result[1:]


def architectures() -> list[int]:
    """The compute capabilities that kernels can be compiled for."""
    try:
        [known] = _checked(nvrtc.nvrtcGetSupportedArchs())
    except RuntimeError as error:  # the library is loaded at the first call
        raise UnsupportedError(
            f"NVRTC cannot be loaded; pyllama's [cuda] extra has it: {error}".splitlines()[0]
        ) from error
    return [one for one in known if one >= OLDEST]


def nvrtc_version() -> str:
    return ".".join(map(str, _checked(nvrtc.nvrtcVersion())))


def _compile(source: str, architecture: int) -> bytes:
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        options = [option.encode() for option in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            text = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, text))
            raise ComputeError(f"NVRTC cannot compile a kernel for sm_{architecture}: {text.decode(errors='replace')}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def machine_code(source: str, architecture: int) -> bytes:
    """A cubin. Unlike PTX, it loads under a driver that is older than NVRTC."""
    key = hashlib.sha256(repr((source, architecture, _OPTIONS, nvrtc_version())).encode()).hexdigest()
    path = cache_folder() / "cuda" / f"sm_{architecture}_{key[:24]}.bin"
    if (code := read_sealed(path)) is None:
        progress.report(f"Compiling kernels for this GPU (sm_{architecture}); they are kept for next time")
        write_sealed(path, code := _compile(source, architecture))
    return code

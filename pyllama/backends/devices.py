"""Finds the devices beside the CPU. A vendor's package is imported only if its driver seems to be there too."""

import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pyllama.errors import ArgumentError, LlamaError
from pyllama.ggml.backend import Device


class Survey(NamedTuple):
    devices: list[Device]
    absences: list[str]  # why a kind of device was not found


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _may_have_opencl_gpu() -> bool:
    """On Linux each driver is registered by a file. PoCL's is for the CPU, and is slow to load."""
    if sys.platform != "linux" or any(name.startswith(("OCL_ICD_", "OPENCL_VENDOR_PATH")) for name in os.environ):
        return True
    folders = (Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors"))
    return any("pocl" not in path.name.lower() for folder in folders for path in folder.glob("*.icd"))


class _Kind(NamedTuple):
    name: str  # of its devices; in lower case, of its package here and of its extra
    packages: tuple[str, ...]
    may_have_gpu: Callable[[], bool]


_KINDS = (
    _Kind("CUDA", ("pycuda", "cuda.bindings"), _has_cuda_driver),
    _Kind("OpenCL", ("pyopencl",), _may_have_opencl_gpu),
)
_found: dict[str, Survey] = {}
_lock = threading.Lock()


def _is_installed(package: str) -> bool:
    with suppress(ImportError, ValueError):
        return find_spec(package) is not None
    return False


def _search(kind: _Kind) -> Survey:
    if missing := next((package for package in kind.packages if not _is_installed(package)), None):
        return Survey([], [f"{kind.name}: {missing} is not installed; pyllama's [{kind.name.lower()}] extra has it"])
    if kind.name == "CUDA" and not _has_cuda_driver():
        return Survey([], ["CUDA: NVIDIA's driver is not installed"])
    try:
        devices, absences = importlib.import_module(f"pyllama.backends.{kind.name.lower()}.device").find_devices()
    except (ImportError, OSError, LlamaError) as error:
        devices, absences = [], [str(error)]
    return Survey(devices, [f"{kind.name}: {absence}" for absence in absences])


def _of_kind(kind: _Kind) -> Survey:
    with _lock:
        if kind.name not in _found:
            _found[kind.name] = _search(kind)
        return _found[kind.name]


def survey() -> Survey:
    each = [_of_kind(kind) for kind in _KINDS]
    return Survey([one for kind in each for one in kind.devices], [one for kind in each for one in kind.absences])


def default_devices() -> list[Device]:
    """The GPUs of the first kind that has any, so that a card with two drivers counts once."""
    if os.environ.get("PYLLAMA_NO_GPU"):
        return []
    for kind in _KINDS:
        is_likely = _is_installed(kind.packages[0]) and kind.may_have_gpu()
        if is_likely and (gpus := [device for device in _of_kind(kind).devices if device.is_gpu]):
            return gpus
    return []


def named_device(name: str) -> Device:
    wanted = name.lower()
    kinds = [kind for kind in _KINDS if wanted.startswith(kind.name.lower())]
    for device in (device for kind in kinds for device in _of_kind(kind).devices):
        if device.name.lower() == wanted:
            return device
    names = ", ".join(device.name for device in survey().devices) or "none"
    reasons = "".join(f" ({absence})" for kind in kinds for absence in _of_kind(kind).absences)
    raise ArgumentError(f"there is no device {name!r}{reasons}; the devices are: {names}")

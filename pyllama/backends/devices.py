"""Finds the devices beside the CPU. A vendor's package is imported only if its driver seems to be there too."""

import ctypes
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pyllama.errors import ArgumentError, ComputeError, LlamaError, OutOfMemoryError
from pyllama.ggml.backend import Device

log = logging.getLogger(__name__)

_PCI, _DEV = Path("/sys/bus/pci/devices"), Path("/dev")
_GPU_NODES = ("dri/renderD*", "nvidiactl", "dxg", "mali*", "kgsl*")
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086
_NO_CUDA_GPU = (34, 100)  # from cuInit: the library is the toolkit's stub; the driver sees no card


class Absence(NamedTuple):
    """Why a device, or a whole kind of device, cannot be used."""

    reason: str
    is_of_gpu: bool = False  # the driver itself has shown that a GPU is there


class Survey(NamedTuple):
    devices: list[Device]
    absences: list[str]  # why a kind of device was not found


def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _has_cuda_driver() -> bool:
    try:
        _cuda_driver()
    except OSError:
        return False
    return True


def _cuda_driver_has_gpu() -> bool:
    """Asks the driver directly, because pycuda cannot be imported under one that is too old."""
    with suppress(OSError, AttributeError):
        return _cuda_driver().cuInit(0) not in _NO_CUDA_GPU
    return False


def _gpu_vendors() -> set[int]:
    """The makers of the display controllers on the PCI bus, which Linux lists even if they have no driver."""
    with suppress(OSError, ValueError):
        displays = (path for path in _PCI.iterdir() if (path / "class").read_bytes().startswith(b"0x03"))
        return {int((path / "vendor").read_bytes(), 16) for path in displays}
    return set()


def _may_have_opencl_gpu() -> bool:
    """On Linux each driver is registered by a file. PoCL's is for the CPU, and is slow to load."""
    if sys.platform != "linux" or any(name.startswith(("OCL_ICD_", "OPENCL_VENDOR_PATH")) for name in os.environ):
        return True
    folders = (Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors"))
    return any("pocl" not in path.name.lower() for folder in folders for path in folder.glob("*.icd"))


def _may_have_webgpu() -> bool:
    """On Linux a driver reaches its GPU through a device file. Mesa's drivers are often installed with no GPU."""
    return sys.platform != "linux" or any(any(_DEV.glob(pattern)) for pattern in _GPU_NODES)


class _DeviceKind(NamedTuple):
    name: str  # of its devices; in lower case, of its package here
    extra: str
    packages: tuple[str, ...]
    may_have_gpu: Callable[[], bool]
    vendors: set[int]  # of the GPUs that it can drive


class _Discovery(NamedTuple):
    devices: list[Device]
    absences: list[Absence]


_KINDS = (  # by preference: CUDA alone has matrix instructions, and OpenCL has no subgroups
    _DeviceKind("CUDA", "cuda", ("pycuda", "cuda.bindings"), _has_cuda_driver, {_NVIDIA}),
    _DeviceKind("WebGPU", "wgpu", ("wgpu",), _may_have_webgpu, {_NVIDIA, _AMD, _INTEL}),
    _DeviceKind("OpenCL", "opencl", ("pyopencl",), _may_have_opencl_gpu, {_NVIDIA, _AMD, _INTEL}),
)
_found: dict[str, _Discovery] = {}
_warned: set[str] = set()
_lock = threading.Lock()


def _is_installed(package: str) -> bool:
    with suppress(ImportError, ValueError):
        return find_spec(package) is not None
    return False


def _search(kind: _DeviceKind) -> _Discovery:
    if missing := next((package for package in kind.packages if not _is_installed(package)), None):
        return _Discovery([], [Absence(f"{missing} is not installed; pyllama's [{kind.extra}] extra has it")])
    if kind.name == "CUDA" and not _has_cuda_driver():
        return _Discovery([], [Absence("NVIDIA's driver is not installed")])
    try:
        return _Discovery(*importlib.import_module(f"pyllama.backends.{kind.name.lower()}.device").find_devices())
    except (ImportError, OSError, LlamaError) as error:
        return _Discovery([], [Absence(str(error))])


def _of_kind(kind: _DeviceKind) -> _Discovery:
    with _lock:
        if kind.name not in _found:
            _found[kind.name] = _search(kind)
        return _found[kind.name]


def _reasons(kind: _DeviceKind) -> list[str]:
    return [f"{kind.name}: {absence.reason}" for absence in _of_kind(kind).absences]


def survey() -> Survey:
    devices = [device for kind in _KINDS for device in _of_kind(kind).devices]
    return Survey(devices, [reason for kind in _KINDS for reason in _reasons(kind)])


def _enabled_kinds() -> list[_DeviceKind]:
    """Those whose extra is installed, unless the user has switched GPUs off."""
    return [] if os.environ.get("PYLLAMA_NO_GPU") else [kind for kind in _KINDS if _is_installed(kind.packages[0])]


def _gpus(kind: _DeviceKind) -> list[Device]:
    return [device for device in _of_kind(kind).devices if device.is_gpu] if kind.may_have_gpu() else []


def default_devices() -> list[Device]:
    """The GPUs of the first kind that has any, so that a card with two drivers counts once."""
    return next(filter(None, map(_gpus, _enabled_kinds())), [])


def _faults(kind: _DeviceKind, *, searches_bus: bool) -> list[str]:
    """Why a kind that gave no GPU cannot use one that is there. Empty if there is none, or the user has hidden it."""
    absences = _of_kind(kind).absences if kind.may_have_gpu() else []
    if known := [absence.reason for absence in absences if absence.is_of_gpu]:
        return known
    is_seen = kind.name == "CUDA" and bool(absences) and _cuda_driver_has_gpu()
    is_hidden = any(name.endswith(("_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")) for name in os.environ)
    if is_seen or (searches_bus and not is_hidden and kind.vendors & _gpu_vendors()):
        return [absence.reason for absence in absences] or ["no driver for it was found"]
    return []


def require_proven(device: Device) -> None:
    """Raise unless the device has passed its self-test, now or before. One that a user made may have no such test."""
    if fault := getattr(device, "fault", lambda: None)():
        raise ComputeError(f"{device.name} ({device.description}) is refused: {fault}")


def _proven(devices: list[Device], faults: list[str]) -> list[Device]:
    """Adds to `faults` why any others are passed over."""
    passed = []
    for device in devices:
        try:
            require_proven(device)
            passed.append(device)
        except (ComputeError, OutOfMemoryError) as error:
            faults.append(str(error))
    return passed


def devices_for_model() -> list[Device]:
    """The default devices that pass their self-test, with one warning in a process if a GPU had to be passed over."""
    first, faults = default_devices(), list[str]()
    gpus = _proven(first, faults)
    for kind in _enabled_kinds():
        if not gpus and _gpus(kind) != first:
            gpus = _proven(_gpus(kind), faults)
        if gpus and _gpus(kind):
            for reason in _reasons(kind):
                log.info("%s", reason)
            break
        faults += [f"{kind.name}: {reason}" for reason in _faults(kind, searches_bus=not first)]
    message = " ".join("; ".join(dict.fromkeys(faults)).split())
    with _lock:
        is_new = message not in _warned
        _warned.add(message)
    if faults and is_new:
        place = ", ".join(device.name for device in gpus) or "the CPU"
        log.warning("a GPU is installed but cannot be used, so this runs on %s (%s)", place, message)
    return gpus


def named_device(name: str) -> Device:
    lower = name.lower()
    kinds = [kind for kind in _KINDS if lower.startswith(kind.name.lower())]
    for device in (device for kind in kinds for device in _of_kind(kind).devices):
        if device.name.lower() == lower:
            return device
    names = ", ".join(device.name for device in survey().devices) or "none"
    reasons = "".join(f" ({reason})" for kind in kinds for reason in _reasons(kind))
    raise ArgumentError(f"there is no device {name!r}{reasons}; the devices are: {names}")

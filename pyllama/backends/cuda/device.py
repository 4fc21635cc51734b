"""The CUDA driver."""

import atexit
import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver as bindings

from pyllama.backends.cuda.compiler import architectures, machine_code, nvrtc_version
from pyllama.backends.cuda.launching import CudaKernel, Plan, Queue, Timer
from pyllama.backends.cuda.renderer import CudaRenderer, features_of
from pyllama.backends.devices import Absence
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Copies, Driver, Launch
from pyllama.backends.gpu.language.kernel import Pointer, Unit
from pyllama.backends.gpu.language.routine import Routine
from pyllama.backends.gpu.source_cache import cached_routine, source_of
from pyllama.errors import ComputeError
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: other libraries' work on the default stream cannot spoil a capture
_OLDEST_DRIVER = 13000
_STAGING_BYTES = 64 << 10  # for the small results of a session. The driver stages large ones as well as this could.


def _immortal(thing: Any) -> Any:
    """pycuda complains of what is destroyed on another thread than its context was made on, as it may be at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _free(memory: Any) -> None:
    memory.free()
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(memory))


class _CudaAllocation:
    def __init__(self, address: int) -> None:
        self.address = address


def _address(pointer: Pointer) -> int:
    return int(pointer.allocation.address + pointer.offset)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class CudaDriver(Driver):
    is_gpu, error_type = True, cuda.Error

    def __init__(self, name: str, device: Any, architecture: int) -> None:
        super().__init__()
        self.name, self.description, self._device, self._architecture = name, device.name(), device, architecture
        self.units = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.largest_allocation = device.total_memory()
        self.features = features_of(architecture)
        self.version = f"CUDA {_dotted(cuda.get_driver_version())}, NVRTC {nvrtc_version()}"
        self.drives_display = bool(device.get_attribute(cuda.device_attribute.KERNEL_EXEC_TIMEOUT))
        self._downloads: list[tuple[Array, memoryview]] = []  # each result, and where it is staged
        self._staged_bytes = 0
        self._unwanted: deque[Callable[[], object]] = deque()
        self._last_thread: int | None = None
        atexit.register(self._shut_others_out)

    def _shut_others_out(self) -> None:
        """pycuda aborts the process if a thread ends during its turn, as a daemon would at exit."""
        if os.getpid() == self._process:
            self._last_thread = threading.get_ident()
            with self._lock:
                pass

    @property
    def _is_shut_out(self) -> bool:
        return self._last_thread not in (None, threading.get_ident())

    @cached_property
    def _context(self) -> Any:
        return _immortal(self._device.retain_primary_context())

    @cached_property
    def _context_handle(self) -> Any:
        return bindings.CUcontext(self._context.handle)

    @cached_property
    def stream(self) -> Any:
        return _immortal(cuda.Stream(_NON_BLOCKING))

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self.name, bindings.CUstream(self.stream.handle), self.free_with)

    @cached_property
    def _staging(self) -> memoryview:
        """Pinned memory. A copy to any other makes the host wait for the device, each time."""
        return memoryview(_immortal(cuda.pagelocked_empty(_STAGING_BYTES, np.uint8)))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._is_shut_out:
            raise SystemExit  # which ends a thread quietly
        self._context.push()
        try:
            yield
        finally:
            try:
                self._finish()
            finally:
                cuda.Context.pop()

    def run(self, plan: Callable[[], None], inputs: Copies, outputs: Copies) -> None:
        """pycuda's own stack of contexts is slow, and is needed only to make or free something, so this avoids it."""
        needs_stack = self._unwanted or "_staging" not in vars(self)
        if needs_stack or self._last_thread is not None or os.getpid() != self._process:
            super().run(plan, inputs, outputs)
            return
        with self._lock:
            self._queue.call(bindings.cuCtxPushCurrent, self._context_handle)
            try:
                try:
                    self._run(plan, inputs, outputs)
                finally:
                    self._wait()
            except cuda.Error as error:
                raise ComputeError(f"{self.name}: {error}") from error
            finally:
                bindings.cuCtxPopCurrent()

    def _wait(self) -> None:
        """Wait for the device, and deliver what was downloaded."""
        downloads, self._downloads, self._staged_bytes = self._downloads, [], 0
        self.stream.synchronize()
        for out, staged in downloads:
            out.data.cast("B")[:] = staged

    def _finish(self) -> None:
        """Wait, and then free what is no longer wanted."""
        self._wait()
        while self._unwanted:
            self._unwanted.popleft()()

    def free_with(self, owner: object, free: Callable[[], object]) -> None:
        """The collector may strike on any thread, and during a capture, so freeing waits for the end of a turn."""
        weakref.finalize(owner, self._free_soon, free).atexit = False

    def _free_soon(self, free: Callable[[], object]) -> None:
        self._unwanted.append(free)
        if os.getpid() == self._process and not self._is_shut_out and self._lock.acquire(blocking=False):
            try:
                with suppress(cuda.Error), self._turn():  # a broken device says so at its next use
                    pass
            finally:
                self._lock.release()

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, cuda.MemoryError)

    @property
    def total_memory(self) -> int:
        return self.largest_allocation

    def _open(self) -> None:
        _ = self._context

    def _memory(self) -> Memory:
        self._finish()
        return Memory(*cuda.mem_get_info())

    def _allocate(self, nbytes: int) -> _CudaAllocation | None:
        self._finish()
        try:
            memory = _immortal(cuda.mem_alloc(nbytes))
        except cuda.MemoryError:  # pycuda has run the collector, which may have found some to free
            return self._allocate(nbytes) if self._unwanted else None
        allocation = _CudaAllocation(int(memory))
        self.free_with(allocation, partial(_free, memory))
        cuda.memset_d8_async(allocation.address, 0, nbytes, self.stream)
        return allocation

    def upload(self, to: Pointer, data: Array) -> None:
        cuda.memcpy_htod_async(_address(to), data, self.stream)  # from pageable memory, it returns once that is read

    def download(self, out: Array, source: Pointer) -> None:
        start, stop = self._staged_bytes, self._staged_bytes + out.nbytes
        if start < stop <= _STAGING_BYTES:
            cuda.memcpy_dtoh_async(staged := self._staging[start:stop], _address(source), self.stream)
            self._downloads.append((out, staged))
            self._staged_bytes = stop
        else:
            cuda.memcpy_dtoh_async(out, _address(source), self.stream)

    def routine_of(self, unit: Unit) -> Routine:
        return cached_routine(unit, self.features, CudaRenderer)

    def build(self, routine: Routine) -> CudaKernel:
        return CudaKernel(self._queue, routine, machine_code(source_of(routine, CudaRenderer), self._architecture))

    def plan(self, launches: Iterable[Launch]) -> Callable[[], None]:
        return Plan(self._queue, launches)

    def timer(self, launches: Sequence[Launch], *, each: bool) -> Callable[[], list[float]]:
        return Timer(self._queue, [[launch] for launch in launches] if each else [launches])


def find_devices() -> tuple[list[GpuDevice], list[Absence]]:
    """Those that can run the kernels, under the driver's numbers, and what is wrong with any others."""
    known, devices, absences = architectures(), [], []
    try:
        cuda.init()
        version, count = cuda.get_driver_version(), cuda.Device.count()
    except cuda.Error as error:
        return [], [Absence(str(error))]
    if version < _OLDEST_DRIVER:
        reason = f"NVIDIA's driver is for CUDA {_dotted(version)}, and 13.0 is needed"
        return [], [Absence(reason, count > 0)]
    for at in range(count):
        try:
            device = cuda.Device(at)
            major, minor = device.compute_capability()
            # Machine code also runs on later minor versions.
            if fitting := [one for one in known if 10 * major <= one <= 10 * major + minor]:
                devices.append(GpuDevice(CudaDriver(f"CUDA{at}", device, max(fitting))))
            else:
                span = f"{min(known) / 10} to {max(known) / 10}"
                reason = f"{device.name()} has compute capability {major}.{minor}, and kernels are for {span}"
                absences.append(Absence(reason, True))
        except cuda.Error as error:
            absences.append(Absence(f"card {at} does not answer: {error}", True))
    return devices, absences if count else [Absence("the driver found no device")]

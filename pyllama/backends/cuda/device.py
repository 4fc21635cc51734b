"""The CUDA driver."""

import atexit
import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import pycuda.driver as cuda
from cuda.bindings import driver as bindings

from pyllama.backends.cuda.compiler import DIALECT, architectures, machine_code
from pyllama.backends.devices import Absence
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Driver, Kernel, Launch, Pointer
from pyllama.errors import ComputeError, OutOfMemoryError
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: other libraries' work on the default stream cannot spoil a capture
_AS_GRAPH_NODE = 1  # CU_EVENT_RECORD_EXTERNAL: otherwise a captured event only orders work, and has no time
_OLDEST_DRIVER = 13000


def _immortal(thing: Any) -> Any:
    """pycuda complains of what is destroyed on another thread than its context was made on, as it may be at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _free(memory: Any) -> None:
    memory.free()
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(memory))


class _Allocation:
    def __init__(self, address: int) -> None:
        self.address = address


def _address(pointer: Pointer) -> int:
    return int(pointer.allocation.address + pointer.offset)


class CudaDriver(Driver):
    is_gpu, dialect, error_type = True, DIALECT, cuda.Error

    def __init__(self, name: str, device: Any, architecture: int) -> None:
        super().__init__()
        self.name, self.description, self._device, self._architecture = name, device.name(), device, architecture
        self.units = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.largest_allocation = device.total_memory()
        self._functions: dict[Kernel, Any] = {}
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
    def stream(self) -> Any:
        return _immortal(cuda.Stream(_NON_BLOCKING))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._is_shut_out:
            raise SystemExit  # which ends a thread quietly
        self._context.push()
        try:
            yield
        finally:
            try:
                self._free_unwanted()
            finally:
                cuda.Context.pop()

    def _free_unwanted(self) -> None:
        self.stream.synchronize()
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
        self._free_unwanted()
        return Memory(*cuda.mem_get_info())

    def _allocate(self, nbytes: int) -> _Allocation | None:
        self._free_unwanted()
        try:
            memory = _immortal(cuda.mem_alloc(nbytes))
        except cuda.MemoryError:  # pycuda has run the collector, which may have found some to free
            return self._allocate(nbytes) if self._unwanted else None
        allocation = _Allocation(int(memory))
        self.free_with(allocation, partial(_free, memory))
        cuda.memset_d8_async(allocation.address, 0, nbytes, self.stream)
        return allocation

    def upload(self, to: Pointer, data: Array) -> None:
        cuda.memcpy_htod_async(_address(to), data, self.stream)  # from pageable memory, it returns once that is read

    def download(self, out: Array, source: Pointer) -> None:
        cuda.memcpy_dtoh_async(out, _address(source), self.stream)

    def build(self, source: str) -> object:
        return _immortal(cuda.module_from_buffer(machine_code(source, self._architecture)))

    def plan(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return _Plan(self, launches)

    def timer(self, launches: Sequence[Launch], *, each: bool) -> Callable[[], list[float]]:
        return _Timer(self, [[launch] for launch in launches] if each else [launches])

    def function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            codes = "".join(parameter.code for parameter in kernel.signature.parameters)
            self._functions[kernel] = kernel.module.get_function(kernel.signature.name).prepare(codes)
        return self._functions[kernel]

    def launch(self, launch: Launch) -> None:
        kernel, groups, arguments = launch
        values = [_address(one) if isinstance(one, Pointer) else 0 if one is None else one for one in arguments]
        self.function(kernel).prepared_async_call((groups, 1), (kernel.signature.threads, 1, 1), self.stream, *values)

    def checked(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """What a call of cuda-bindings gave."""
        if result[0] != bindings.CUresult.CUDA_SUCCESS:
            kind = OutOfMemoryError if result[0] == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY else ComputeError
            raise kind(f"{self.name}: a graph of kernels failed with {result[0].name}")
        return result[1:]


class _Graph:
    """Launches that are recorded at their first use as a graph."""

    def __init__(self, driver: CudaDriver, launches: Sequence[Launch]) -> None:
        self._driver, self._launches = driver, launches
        self._stream = bindings.CUstream(driver.stream.handle)
        self._graph: Any = None

    def _launch_graph(self) -> None:
        if self._graph is None:
            self._graph = self._record()
            self._driver.free_with(self, partial(bindings.cuGraphExecDestroy, self._graph))
        self._driver.checked(bindings.cuGraphLaunch(self._graph, self._stream))

    def _launch_each(self) -> None:
        for launch in self._launches:
            self._driver.launch(launch)

    def _record(self) -> Any:
        checked, relaxed = self._driver.checked, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            checked(bindings.cuStreamBeginCapture(self._stream, relaxed))
            self._launch_each()
        finally:
            ended = bindings.cuStreamEndCapture(self._stream)
        [graph] = checked(ended)
        try:
            return checked(bindings.cuGraphInstantiate(graph, 0))[0]
        finally:
            bindings.cuGraphDestroy(graph)


class _Plan(_Graph):
    """The first run launches each kernel. The second records them as a graph, and from then on a run is one call."""

    _has_run = False

    def __call__(self) -> None:
        if self._has_run and self._launches:
            self._launch_graph()
        else:
            self._launch_each()
            self._has_run = True


class _Timer(_Graph):
    """A graph with an event before and after each part. Launched from Python, the parts would wait for the host."""

    def __init__(self, driver: CudaDriver, parts: Sequence[Sequence[Launch]]) -> None:
        super().__init__(driver, [launch for part in parts for launch in part])
        self._parts, self._events = parts, list[Any]()
        driver.free_with(self, partial(_destroy_events, self._events))
        self._events.extend(driver.checked(bindings.cuEventCreate(0))[0] for _ in range(len(parts) + 1))
        for launch in self._launches:
            driver.function(launch.kernel)  # which may load it, and so is best done before a capture

    def __call__(self) -> list[float]:
        self._launch_graph()
        self._driver.stream.synchronize()
        return [self._driver.checked(bindings.cuEventElapsedTime(*pair))[0] / 1e3 for pair in pairwise(self._events)]

    def _launch_each(self) -> None:
        for event, part in zip(self._events, [*self._parts, ()], strict=True):
            self._driver.checked(bindings.cuEventRecordWithFlags(event, self._stream, _AS_GRAPH_NODE))
            for launch in part:
                self._driver.launch(launch)


def _destroy_events(events: Sequence[Any]) -> None:
    for event in events:
        bindings.cuEventDestroy(event)


def find_devices() -> tuple[list[GpuDevice], list[Absence]]:
    """Those that can run the kernels, under the driver's numbers, and what is wrong with any others."""
    known, devices, absences = architectures(), [], []
    try:
        cuda.init()
        version, count = cuda.get_driver_version(), cuda.Device.count()
    except cuda.Error as error:
        return [], [Absence(str(error))]
    if version < _OLDEST_DRIVER:
        reason = f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, and 13.0 is needed"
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

"""The OpenCL driver."""

import os
import struct
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice, starmap
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from pyllama.backends.code_files import is_private_folder
from pyllama.backends.devices import Absence
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Driver, GroupTooLargeError, Launch, group_size
from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.language.routine import Routine
from pyllama.backends.opencl.renderer import OpenClRenderer
from pyllama.files import cache_folder
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array, round_up

_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_FIRST_USE_FAILED = (cl.status_code.OUT_OF_RESOURCES, cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)
_NO_DEVICE = cl.status_code.DEVICE_NOT_FOUND
_FLUSHED_AT_ONCE = 64  # launches; a driver need start none until it is flushed
_POCL = "Portable Computing Language"
_MESA = ("rusticl", "Clover")


class _OpenClKernel(NamedTuple):
    program: Any
    name: str
    threads: int
    codes: str  # for each parameter, its type as the struct module has it


class _ClAllocation:
    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer, self.nbytes = buffer, nbytes


class OpenClDriver(Driver):
    error_type = cl.Error

    def __init__(self, name: str, device: Any, *, is_gpu: bool) -> None:
        super().__init__()
        self.name, self.description, self._device, self.is_gpu = name, device.name.strip(), device, is_gpu
        self.units, self.largest_allocation = device.max_compute_units, device.max_mem_alloc_size
        self.features = Features(
            threads=group_size(_max_threads(device)),
            shared_bytes=min(device.local_mem_size, 32 << 10),
            packed_dot=_version(device) >= (3, 0) and "cl_khr_integer_dot_product" in device.extensions.split(),
            bundles=device.platform.name != _POCL,  # which takes minutes to compile one of three matmuls
            max_buffers=1 << 8,
            max_binding=1 << 62,
        )
        self.version = f"{device.platform.name} {device.driver_version}"
        self.drives_display, self.is_unified = _is_gpu(device), _is_integrated(device)
        self._allocations: weakref.WeakSet[_ClAllocation] = weakref.WeakSet()
        self._kernels: dict[_OpenClKernel, Any] = {}
        if device.platform.name == _POCL:
            # PoCL 3 miscompiles the comparisons that its vectorizer keeps across a barrier. Only this turns that off.
            os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")

    @cached_property
    def _context(self) -> Any:
        return cl.Context([self._device])

    @cached_property
    def _queue(self) -> Any:
        return cl.CommandQueue(self._context)

    @property
    def total_memory(self) -> int:
        return int(self._device.global_mem_size)

    def _open(self) -> None:
        _ = self._queue

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            yield
        finally:
            if "_queue" in vars(self):
                self._queue.finish()

    def _is_out_of_memory(self, error: Exception) -> bool:
        return getattr(error, "code", None) in _NO_MEMORY

    def _memory(self) -> Memory:
        """OpenCL cannot tell what other programs hold."""
        total = self.total_memory
        return Memory(total - sum(allocation.nbytes for allocation in self._allocations), total)

    def _allocate(self, nbytes: int) -> _ClAllocation | None:
        nbytes = round_up(nbytes, 4)
        if nbytes > self._memory().free:
            return None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            # Most drivers allocate only now.
            cl.enqueue_fill_buffer(self._queue, buffer, np.uint32(0), 0, nbytes).wait()
        except cl.Error as error:
            if self._is_out_of_memory(error) or error.code in _FIRST_USE_FAILED:
                return None
            raise
        self._allocations.add(allocation := _ClAllocation(buffer, nbytes))
        return allocation

    def upload(self, to: Pointer, data: Array) -> None:
        cl.enqueue_copy(self._queue, to.allocation.buffer, data, dst_offset=to.offset)

    def download(self, out: Array, source: Pointer) -> None:
        cl.enqueue_copy(self._queue, out, source.allocation.buffer, src_offset=source.offset)

    def build(self, routine: Routine) -> object:
        options = ["-cl-std=CL3.0" if self.features.packed_dot else "-cl-std=CL1.2", "-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program, folder = (
            cl.Program(self._context, OpenClRenderer(routine).source()),
            cache_folder() / "opencl-programs",
        )
        with warnings.catch_warnings(action="ignore"):  # pyopencl warns of any word in a build's log
            if not is_private_folder(folder):
                program.int_ptr  # noqa: B018 - turns pyopencl's cache off
            program.build(options, cache_dir=str(folder))
        kernel = _OpenClKernel(program, routine.name, routine.threads, "".join(one.code for one in routine.parameters))
        shared = _new_object(kernel)
        if (
            most := shared.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        ) < kernel.threads:
            raise GroupTooLargeError(f"{self.name} runs the kernel {kernel.name} in groups of at most {most} threads")
        self._kernels[kernel] = shared
        return kernel

    def plan(self, launches: Iterable[Launch]) -> Callable[[], None]:
        return _ClPlan(self._queue, list(launches), self._kernels)

    @cached_property
    def _timed_queue(self) -> Any:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def timer(self, launches: Sequence[Launch], *, each: bool) -> Callable[[], list[float]]:
        plan = _ClPlan(self._timed_queue, launches, self._kernels)

        def run() -> list[float]:
            self._queue.finish()
            events = plan.events()
            if each:
                return [(event.profile.end - event.profile.start) / 1e9 for event in events]
            return [(events[-1].profile.end - events[0].profile.start) / 1e9 if events else 0.0]

        return run


def _new_object(kernel: _OpenClKernel) -> Any:
    return cl.Kernel(kernel.program, kernel.name)


def _set_arguments(kernel: Any, launch: Launch) -> None:
    values, offsets = [], []
    for code, argument in zip(launch.kernel.codes, launch.arguments, strict=True):
        if isinstance(argument, Pointer):
            values.append(argument.allocation.buffer)
            offsets.append(struct.pack("q", argument.offset))
        else:
            values.append(struct.pack(code, argument))
    for index, value in enumerate(values + offsets):
        kernel.set_arg(index, value)


class _ClPlan:
    """From the second run on, each launch has a kernel object with its arguments set, and takes no Python.

    Those are slow to make, and most prompts' programs run once. So the first run uses the `shared` ones.
    """

    def __init__(self, queue: Any, launches: Sequence[Launch], shared: dict[_OpenClKernel, Any]) -> None:
        self._queue, self._shared, self._has_run = queue, shared, False
        self._launches = launches  # a kernel object does not keep its buffers

    def __call__(self) -> None:
        calls = iter(self._own_calls) if self._has_run else map(self._shared_call, self._launches)
        self._enqueue(calls, deque(maxlen=0))
        self._has_run = True

    def events(self) -> deque[Any]:
        """Run to the end, and give each launch's event."""
        events = deque[Any]()
        try:
            self._enqueue(iter(self._own_calls), events)
        finally:
            self._queue.finish()
        return events

    def _enqueue(self, calls: Iterator[tuple[Any, ...]], events: deque[Any]) -> None:
        for _ in range(0, len(self._launches), _FLUSHED_AT_ONCE):
            events.extend(starmap(cl.enqueue_nd_range_kernel, islice(calls, _FLUSHED_AT_ONCE)))
            self._queue.flush()

    @cached_property
    def _own_calls(self) -> list[tuple[Any, ...]]:
        return [self._call(_new_object(launch.kernel), launch) for launch in self._launches]

    def _shared_call(self, launch: Launch) -> tuple[Any, ...]:
        return self._call(self._shared[launch.kernel], launch)

    def _call(self, kernel: Any, launch: Launch) -> tuple[Any, ...]:
        _set_arguments(kernel, launch)
        threads = launch.kernel.threads
        return self._queue, kernel, (launch.groups * threads,), (threads,)


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU and not device.type & cl.device_type.CPU)


def _preferred(devices: Sequence[Any]) -> list[Any]:
    """The GPUs that are used unasked.

    Layers follow free memory, so an integrated GPU would take most of them from a card. A card with two drivers would
    be counted twice, so each maker's cards come from one driver: its own, before Mesa's.
    """
    gpus = [one for one in devices if _is_gpu(one)]
    gpus = [one for one in gpus if not _is_integrated(one)] or gpus
    drivers: dict[int, Any] = {}
    for one in sorted(gpus, key=lambda one: one.platform.name in _MESA):
        drivers.setdefault(one.vendor_id, one.platform)
    return [one for one in gpus if one.platform == drivers[one.vendor_id]]


def _is_integrated(device: Any) -> bool:
    with suppress(cl.Error):  # the question is deprecated from OpenCL 2.0
        return bool(device.host_unified_memory)
    return False


def _version(device: Any) -> tuple[int, ...]:
    return tuple(map(int, device.version.split()[1].split(".")[:2]))


def _max_threads(device: Any) -> int:
    return int(min(device.max_work_group_size, device.max_work_item_sizes[0]))


def _lack(device: Any) -> str | None:
    needs = {
        "OpenCL 1.2": _version(device) >= (1, 2),
        "a compiler": device.available and device.compiler_available,
        f"groups of {MIN_THREADS} threads": _max_threads(device) >= MIN_THREADS,
        "16 KiB of local memory": device.local_mem_size >= 16 << 10,
        "little-endian numbers": device.endian_little,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def find_devices() -> tuple[list[GpuDevice], list[Absence]]:
    """Those that can run the kernels, the preferred first, and what is wrong with any others."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return [], [Absence("no driver is installed")]
    usable, absences = [], []
    for platform in platforms:
        try:
            for device in platform.get_devices():
                if lack := _lack(device):
                    absences.append(Absence(f"{device.name.strip()} lacks {lack}", _is_gpu(device)))
                else:
                    usable.append(device)
        except cl.Error as error:
            absences.append(Absence(f"{platform.name} cannot be used: {error}", error.code != _NO_DEVICE))
    preferred = _preferred(usable)
    usable.sort(key=lambda device: (device not in preferred, not device.type & cl.device_type.GPU))
    devices = [GpuDevice(OpenClDriver(f"OpenCL{at}", one, is_gpu=one in preferred)) for at, one in enumerate(usable)]
    return devices, absences if devices or absences else [Absence("its drivers found no device")]

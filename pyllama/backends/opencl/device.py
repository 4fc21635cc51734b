"""The OpenCL driver."""

import os
import struct
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Driver, Launch, Pointer
from pyllama.backends.gpu.source import Dialect, Signature
from pyllama.files import cache_folder
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array, round_up

_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _opening(signature: Signature) -> str:
    """A pointer into a buffer is the buffer and an offset, since OpenCL's sub-buffers may not overlap."""
    pointers = [parameter for parameter in signature.parameters if parameter.is_pointer]
    parameters = [*map(str, signature.parameters), *(f"i64 {name}_offset" for _, name in pointers)]
    moves = (f"if ({name}) {name} = (GLOBAL {type})((GLOBAL u8 *){name} + {name}_offset);" for type, name in pointers)
    size = f"__attribute__((reqd_work_group_size({signature.threads}, 1, 1)))"
    return f"__kernel {size} void {signature.name}({', '.join(parameters)}) {{ {' '.join(moves)}"


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


class _Allocation:
    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer, self.nbytes = buffer, nbytes


class OpenClDriver(Driver):
    error_type = cl.Error

    def __init__(self, name: str, device: Any) -> None:
        super().__init__()
        self.name, self.description, self._device = name, device.name.strip(), device
        self.is_gpu = bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU
        self.units, self.largest_allocation = device.max_compute_units, device.max_mem_alloc_size
        self.dialect = Dialect("dialect_opencl.h", _opening)
        self._allocations: weakref.WeakSet[_Allocation] = weakref.WeakSet()

    @cached_property
    def _context(self) -> Any:
        return cl.Context([self._device])

    @cached_property
    def _queue(self) -> Any:
        return cl.CommandQueue(self._context)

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
        total = self._device.global_mem_size
        return Memory(total - sum(allocation.nbytes for allocation in self._allocations), total)

    def _allocate(self, nbytes: int) -> _Allocation | None:
        nbytes = round_up(nbytes, 4)
        if nbytes > self._memory().free:
            return None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            cl.enqueue_fill_buffer(
                self._queue, buffer, np.uint32(0), 0, nbytes
            ).wait()  # most drivers allocate only now
        except cl.Error as error:
            if self._is_out_of_memory(error) or error.code == cl.status_code.OUT_OF_RESOURCES:
                return None
            raise
        self._allocations.add(allocation := _Allocation(buffer, nbytes))
        return allocation

    def upload(self, to: Pointer, data: Array) -> None:
        cl.enqueue_copy(self._queue, to.allocation.buffer, data, dst_offset=to.offset)

    def download(self, out: Array, source: Pointer) -> None:
        cl.enqueue_copy(self._queue, out, source.allocation.buffer, src_offset=source.offset)

    def build(self, source: str) -> object:
        options = ["-cl-std=CL1.2", "-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program, folder = cl.Program(self._context, source), cache_folder() / "opencl"
        with warnings.catch_warnings(action="ignore"):  # pyopencl warns of any word in a build's log
            if not _is_writable(folder):
                program.int_ptr  # noqa: B018 - turns pyopencl's cache off, which would fail
            return program.build(options, cache_dir=str(folder))

    def plan(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return _Plan(self._queue, launches)


def _with_arguments(launch: Launch) -> Any:
    module, signature = launch.kernel
    kernel, values, offsets = cl.Kernel(module, signature.name), [], []
    for parameter, argument in zip(signature.parameters, launch.arguments, strict=True):
        if parameter.is_pointer:
            pointer = argument if isinstance(argument, Pointer) else None
            values.append(pointer.allocation.buffer if pointer else None)
            offsets.append(struct.pack("q", pointer.offset if pointer else 0))
        else:
            values.append(struct.pack(parameter.code, argument))
    for index, value in enumerate(values + offsets):
        kernel.set_arg(index, value)
    return kernel


class _Plan:
    """Each launch has a kernel object of its own, with its arguments set, so a run takes no Python for each."""

    def __init__(self, queue: Any, launches: Sequence[Launch]) -> None:
        self._launches = launches  # a kernel object does not keep its buffers
        self._calls = [
            (queue, _with_arguments(one), (one.groups * one.kernel.signature.threads,), (one.kernel.signature.threads,))
            for one in launches
        ]

    def __call__(self) -> None:
        deque(starmap(cl.enqueue_nd_range_kernel, self._calls), maxlen=0)


def _lack(device: Any) -> str | None:
    version = tuple(map(int, device.version.split()[1].split(".")[:2]))
    needs = {
        "OpenCL 1.2": version >= (1, 2),
        "a compiler": device.available and device.compiler_available,
        "groups of 256 threads": min(device.max_work_group_size, device.max_work_item_sizes[0]) >= 256,
        "32 KiB of local memory": device.local_mem_size >= 32 << 10,
        "little-endian numbers": device.endian_little,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def find_devices() -> tuple[list[GpuDevice], list[str]]:
    """Those that can run the kernels, GPUs first, and what is wrong with any others."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return [], ["no driver is installed"]
    usable, absences = [], []
    for platform in platforms:
        try:
            for device in platform.get_devices():
                if lack := _lack(device):
                    absences.append(f"{device.name.strip()} lacks {lack}")
                else:
                    usable.append(device)
        except cl.Error as error:
            absences.append(f"{platform.name} cannot be used: {error}")
    usable.sort(key=lambda device: not device.type & cl.device_type.GPU)
    devices = [GpuDevice(OpenClDriver(f"OpenCL{at}", device)) for at, device in enumerate(usable)]
    return devices, absences if devices or absences else ["its drivers found no device"]

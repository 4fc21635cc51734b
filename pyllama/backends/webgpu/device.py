"""The WebGPU driver."""

import platform
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from pyllama.backends.cpu import host
from pyllama.backends.devices import Absence
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Driver, Launch, group_size
from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.language.routine import Routine
from pyllama.backends.webgpu import native
from pyllama.backends.webgpu.adapters import Gpu, gpus, preferred
from pyllama.backends.webgpu.bindings import QUAD_BYTES, BindingLimits
from pyllama.backends.webgpu.native import Dispatch, NativeDevice, WebGpuError
from pyllama.backends.webgpu.passes import CountedPasses
from pyllama.backends.webgpu.plans import DispatchLimits, Shader, parts_of, submissions_of
from pyllama.errors import OutOfMemoryError
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array, Bytes, round_up

_MAX_BINDING = 2**31 - 256  # offsets in WGSL are i32
_MAX_BINDINGS = 24  # Metal has 31 for buffers of all kinds
_BINDING_SLACK = 512  # a binding starts and ends at aligned places
_MAX_SHARED_BYTES = 32 << 10
_READBACK_BYTES = 8 << 20
_MAX_QUERIES = 4096  # in a set
_PLANS_AHEAD, _PASSES_AHEAD = 4, 64  # that are kept recorded; Metal loses the device at about 1,300 passes
_TIMED_AHEAD = 512  # likewise
_UNKNOWN_CARD_BYTES = 2 << 30  # Windows moves what does not fit to the CPU's memory
_UNITS = {"discrete": 64, "integrated": 32, "software": 2}  # WebGPU does not tell


class _WgpuAllocation:
    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer, self.nbytes = buffer, nbytes


def _max_threads(adapter: native.Adapter) -> int:
    return min(adapter.limits["maxComputeInvocationsPerWorkgroup"], adapter.limits["maxComputeWorkgroupSizeX"])


class WebGpuDriver(Driver):
    """With `is_plain`, shaders keep their bounds checks and have no packed dot product."""

    error_type = WebGpuError

    def __init__(self, name: str, gpu: Gpu, *, is_gpu: bool, is_plain: bool = False) -> None:
        super().__init__()
        self.gpu, self._is_plain, adapter, limits = gpu, is_plain, gpu.adapter, gpu.adapter.limits
        self.name, self.description, self.is_gpu = name, f"{adapter.name}, {adapter.backend}", is_gpu
        own_version = gpu.physical.driver_version if gpu.physical else platform.version()  # Metal is the system's
        self.version = f"{adapter.driver} {adapter.driver_version} {own_version}, wgpu {native.library_version()}"
        self.units, self.is_unified = _UNITS[adapter.kind], adapter.kind != "discrete"
        self.drives_display = adapter.kind != "software"
        self.largest_allocation = limits["maxBufferSize"] // QUAD_BYTES * QUAD_BYTES
        binding_bytes = min(limits["maxStorageBufferBindingSize"], _MAX_BINDING) // QUAD_BYTES * QUAD_BYTES
        alignment = max(limits["minStorageBufferOffsetAlignment"], QUAD_BYTES)
        self.limits = DispatchLimits(
            BindingLimits(min(limits["maxStorageBuffersPerShaderStage"], _MAX_BINDINGS), binding_bytes, alignment),
            limits["minUniformBufferOffsetAlignment"],
            limits["maxComputeWorkgroupsPerDimension"],
            16 << 20 if adapter.kind == "discrete" or adapter.backend == "Metal" else 4 << 20,
        )
        self.features = Features(
            threads=group_size(_max_threads(adapter)),
            shared_bytes=min(limits["maxComputeWorkgroupStorageSize"], _MAX_SHARED_BYTES),
            lanes=min(gpu.lanes, 32),
            packed_dot=not is_plain,  # wgpu writes it out where the hardware lacks it
            half_stores=native.F16 in adapter.features,
            checks_barriers=gpu.uses_fxc,
            max_buffers=self.limits.bindings.number,
            max_binding=binding_bytes - _BINDING_SLACK,
        )
        self._allocations: weakref.WeakSet[_WgpuAllocation] = weakref.WeakSet()
        self._downloads: list[tuple[Bytes, int]] = []  # each with its offset in the readback buffer
        self._readback_used, self._has_writes = 0, False
        self._replayed: list[_WgpuPlan] = []  # in this session
        self._ahead: deque[weakref.ref[_WgpuPlan]] = deque()

    @cached_property
    def device(self) -> NativeDevice:
        return NativeDevice(self.gpu.adapter, checks_bounds=self._is_plain)

    @cached_property
    def _readback(self) -> Any:
        return self.device.buffer(_READBACK_BYTES, "readback")

    @cached_property
    def passes(self) -> CountedPasses:
        return CountedPasses(self.device)

    def _open(self) -> None:
        _ = self._readback, self.passes

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._open()
        try:
            yield
            self._record_ahead()
        finally:
            self._replayed.clear()
            self.finish()

    def finish(self) -> None:
        """Wait for the device, fill what has been downloaded, and make sure that every pass ran."""
        if is_due := self.passes.unchecked:
            self._read(self.passes.finished, self.passes.buffer, 0)
        self._fill_downloads()
        if is_due:
            self.passes.check()

    def _fill_downloads(self) -> None:
        downloads, nbytes, has_writes = self._downloads, self._readback_used, self._has_writes
        self._downloads, self._readback_used, self._has_writes = [], 0, False
        if has_writes:
            self.device.submit()
        if downloads:
            self.device.read(self._readback, nbytes, downloads)
        else:
            self.device.wait()

    def note_replay(self, plan: "_WgpuPlan") -> None:
        self._replayed.append(plan)

    def _record_ahead(self) -> None:
        """Commands cannot be replayed, so those of a plan's next run are recorded while the device is at this one."""
        for plan in self._replayed[-_PLANS_AHEAD:]:
            with suppress(ValueError):
                self._ahead.remove(weakref.ref(plan))
            self._ahead.append(weakref.ref(plan))
            plan.recorded = [*map(self.passes.record, plan.submissions)]
        while len(self._ahead) > _PLANS_AHEAD:
            if oldest := self._ahead.popleft()():
                oldest.recorded = []

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, WebGpuError) and error.is_out_of_memory

    def _system_memory(self) -> Memory:
        """Memory that is shared with the CPU is never more than three quarters of the RAM, unless Metal says so."""
        if self.gpu.adapter.backend == "Metal" and (recommended := self.device.metal_memory()).total:
            return recommended
        ram = host.total_memory()
        assumed = ram // 2 if self.is_unified else _UNKNOWN_CARD_BYTES  # Windows lends a GPU half
        free, total = self.gpu.physical.memory() if self.gpu.physical else (assumed, assumed)
        return Memory(free, min(total, ram * 3 // 4) if self.is_unified else total)

    @cached_property
    def _total_memory(self) -> int:
        return self._system_memory().total

    @property
    def total_memory(self) -> int:
        with suppress(WebGpuError):
            return self._total_memory
        return 0

    def _unallocated(self) -> int:
        return self.total_memory - sum(allocation.nbytes for allocation in self._allocations)

    def _memory(self) -> Memory:
        self.finish()
        return Memory(min(self._system_memory().free, self._unallocated()), self.total_memory)

    def _allocate(self, nbytes: int) -> _WgpuAllocation | None:
        nbytes = round_up(max(nbytes, 1), QUAD_BYTES)
        if nbytes > self._unallocated():
            return None
        try:
            allocation = _WgpuAllocation(self.device.buffer(nbytes, "storage"), nbytes)
        except WebGpuError as error:
            if error.is_out_of_memory:
                return None
            raise
        self._allocations.add(allocation)
        return allocation

    def upload(self, to: Pointer, data: Array) -> None:
        """WebGPU copies whole words, so the other bytes of a first and a last word are read first."""
        data, before, after = data.reshape(-1).view(np.uint8), to.offset % 4, -(to.offset + data.nbytes) % 4
        if before or after:
            head, tail = np.empty(before, np.uint8), np.empty(after, np.uint8)
            self.download(head, to.plus(-before))
            self.download(tail, to.plus(data.size))
            self.finish()
            data = np.concatenate([head, data, tail])
        self.device.write(to.allocation.buffer, to.offset - before, data)
        self._has_writes = True

    def download(self, out: Array, source: Pointer) -> None:
        self._read(out, source.allocation.buffer, source.offset)

    def _read(self, out: Array, buffer: Any, offset: int) -> None:
        data, step = out.reshape(-1).view(np.uint8), _READBACK_BYTES - 8
        for at in range(0, data.size, step):
            part, before = data[at : at + step], offset % 4
            if self._readback_used + (nbytes := round_up(before + part.size, 4)) > _READBACK_BYTES:
                self._fill_downloads()
            start = self._readback_used
            self.device.copy(self._readback, start, buffer, offset + at - before, nbytes)
            self._downloads.append((part, start + before))
            self._readback_used, self._has_writes = start + nbytes, False

    def build(self, routine: Routine) -> Shader:
        return Shader(self.device, routine, self.limits)

    def _parts(self, launches: Sequence[Launch]) -> list[Any]:
        try:
            return parts_of(self.device, launches, self.limits)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{self.name}: {error}") from None

    def plan(self, launches: Iterable[Launch]) -> Callable[[], None]:
        kept = list(launches)
        return _WgpuPlan(self, kept, submissions_of(self._parts(kept), self.limits))

    def timer(self, launches: Sequence[Launch], *, each: bool) -> Callable[[], list[float]]:
        parts = self._parts(launches)
        spans = [[part.dispatch] for part in parts] if each else submissions_of(parts, self.limits)
        clock = self._by_timestamps if native.TIMESTAMPS in self.gpu.adapter.features else self._by_host

        def run() -> list[float]:
            times = clock(spans)
            if not each:
                return [times[-1][1] - times[0][0] if times else 0.0]
            seconds = [0.0] * len(launches)
            for part, (start, stop) in zip(parts, times, strict=True):
                seconds[part.launch] += max(stop - start, 0.0)
            return seconds

        return run

    def _by_timestamps(self, spans: Sequence[Sequence[Dispatch]]) -> list[tuple[float, float]]:
        """When each span starts and stops. Many are recorded at a time, so that few wait for the host."""
        device, ticks = self.device, np.zeros(2 * len(spans), np.int64)
        sets = [(at, device.queries(min(ticks.size - at, _MAX_QUERIES))) for at in range(0, ticks.size, _MAX_QUERIES)]
        recorded = (
            device.record(own, sets[2 * at // _MAX_QUERIES][1], 2 * at % _MAX_QUERIES) for at, own in enumerate(spans)
        )
        while some := list(islice(recorded, _TIMED_AHEAD)):
            for commands in some:
                device.submit(commands)
        self.finish()
        for at, queries in sets:
            own = ticks[at : at + _MAX_QUERIES]
            device.resolve(queries, own.size, buffer := device.buffer(own.nbytes, "timestamps"))
            self._read(own, buffer, 0)
        self.finish()
        return [(start, stop) for start, stop in ((ticks - ticks[:1]) * device.tick_seconds).reshape(-1, 2).tolist()]

    def _by_host(self, spans: Sequence[Sequence[Dispatch]]) -> list[tuple[float, float]]:
        times = []
        for dispatches in spans:
            commands = self.device.record(dispatches)
            self.finish()
            start = time.perf_counter()
            self.device.submit(commands)
            self.finish()
            times.append((start, time.perf_counter()))
        return times


class _WgpuPlan:
    def __init__(self, driver: WebGpuDriver, launches: Sequence[Launch], submissions: list[list[Dispatch]]) -> None:
        self._driver, self._launches, self.submissions = driver, launches, submissions
        self.recorded: list[Any] = []
        self._has_run = False  # most prompts' plans run once

    def __call__(self) -> None:
        passes, recorded, self.recorded = self._driver.passes, self.recorded, []
        for commands in recorded or map(passes.record, self.submissions):
            passes.submit(commands)
        if self._has_run and len(self.submissions) <= _PASSES_AHEAD:
            self._driver.note_replay(self)
        self._has_run = True


def _lack(adapter: native.Adapter) -> str | None:
    least = Features()
    needs = {
        f"groups of {MIN_THREADS} threads": _max_threads(adapter) >= MIN_THREADS,
        "16 KiB of workgroup memory": adapter.limits["maxComputeWorkgroupStorageSize"] >= least.shared_bytes,
        f"{least.max_buffers} storage buffers": adapter.limits["maxStorageBuffersPerShaderStage"] >= least.max_buffers,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def find_devices() -> tuple[list[GpuDevice], list[Absence]]:
    """Those that can run the kernels, and what is wrong with any others."""
    usable, absences = [], []
    for gpu in gpus():
        if lack := _lack(gpu.adapter):
            absences.append(Absence(f"{gpu.adapter.name} lacks {lack}", gpu.adapter.kind != "software"))
        else:
            usable.append(gpu)
    best = preferred(usable)
    drivers = [WebGpuDriver(f"WebGPU{at}", gpu, is_gpu=gpu in best) for at, gpu in enumerate(usable)]
    devices = [GpuDevice(driver) for driver in drivers]
    for driver in drivers:
        if driver.gpu.uses_fxc and (adapter := driver.gpu.adapter).kind != "software":
            reason = f"has no Vulkan driver; -dev {driver.name} uses Direct3D 12, which is slow to start"
            absences.append(Absence(f"{adapter.name} {reason}", is_of_gpu=True))
    return devices, absences if devices or absences else [
        Absence("no Vulkan, Metal or Direct3D 12 driver has a device")
    ]

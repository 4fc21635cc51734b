"""The few calls of webgpu.h that the driver makes, through wgpu's own cffi layer.

wgpu's classes take four times as long to record a dispatch, cannot leave out the bounds checks of shaders, share one
instance with the rest of the process, and only log the loss of a device.
"""

import ctypes
import importlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu

from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array, Bytes

if not wgpu.__version__.startswith("0.33."):  # it may be there for another package, and its header changes
    raise ImportError(f"wgpu {wgpu.__version__} is installed, and 0.33 is needed; pyllama's [wgpu] extra has it")
_native = importlib.import_module("wgpu.backends.wgpu_native")
ffi, lib = _native.ffi, _native.lib

SUBGROUPS, F16, TIMESTAMPS = (
    lib.WGPUNativeFeature_Subgroup,
    lib.WGPUFeatureName_ShaderF16,
    lib.WGPUFeatureName_TimestampQuery,
)

_COPIED = lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_USAGES = {
    "storage": _COPIED | lib.WGPUBufferUsage_Storage,
    "constants": _COPIED | lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_Uniform,
    "timestamps": _COPIED | lib.WGPUBufferUsage_QueryResolve,
    "readback": lib.WGPUBufferUsage_CopyDst | lib.WGPUBufferUsage_MapRead,
}
_BINDING_TYPES = {
    "uniform": lib.WGPUBufferBindingType_Uniform,
    "storage": lib.WGPUBufferBindingType_ReadOnlyStorage,
    "writable": lib.WGPUBufferBindingType_Storage,
}
_BACKENDS = {
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_D3D12: "D3D12",
}
_KINDS = {lib.WGPUAdapterType_DiscreteGPU: "discrete", lib.WGPUAdapterType_CPU: "software"}
_VULKAN, _METAL, _D3D12 = 1, 4, 8  # of WGPUInstanceBackend, which cffi cannot read
_PROCESS = os.getpid()


class WebGpuError(Exception):
    def __init__(self, message: str, *, is_out_of_memory: bool = False) -> None:
        super().__init__(" ".join(message.split()))
        self.is_out_of_memory = is_out_of_memory


class Adapter(NamedTuple):
    handle: Any
    name: str
    backend: str  # Metal, Vulkan or D3D12
    kind: str  # discrete, integrated or software
    ids: tuple[int, int]  # the vendor's, and the model's
    driver: str
    driver_version: str
    limits: Mapping[str, int]  # under webgpu.h's names
    features: frozenset[int]


class Pipeline(NamedTuple):
    handle: Any
    layout: Any  # of its one bind group


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    groups: int


def _text(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.data else ""


def _owned(handle: Any, release: Any) -> Any:
    """A forked child must leave its parent's objects alone."""
    return ffi.gc(handle, lambda own, pid=os.getpid, first=_PROCESS: pid() == first and release(own))


@contextmanager
def _without_warnings() -> Iterator[None]:
    """wgpu warns of what a driver lacks for drawing, which is no concern here."""
    logger = logging.getLogger("wgpu")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def library_version() -> int:
    return int(lib.wgpuGetVersion())


@cache
def _instance() -> Any:
    extras = ffi.new("WGPUInstanceExtras *", {"chain": {"sType": lib.WGPUSType_InstanceExtras}})
    extras.backends = _METAL if sys.platform == "darwin" else _VULKAN | _D3D12
    return lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)]))


def _adapter(handle: Any) -> Adapter:
    info, limits = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
    lib.wgpuAdapterGetInfo(handle, info)
    lib.wgpuAdapterGetLimits(handle, limits)
    name, driver, version = _text(info.device), _text(info.vendor), _text(info.description)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    backend, kind = _BACKENDS[info.backendType], _KINDS.get(info.adapterType, "integrated")
    own_limits = {key: getattr(limits, key) for key in dir(limits) if key != "nextInChain"}
    features = frozenset(one for one in (SUBGROUPS, F16, TIMESTAMPS) if lib.wgpuAdapterHasFeature(handle, one))
    return Adapter(handle, name, backend, kind, (info.vendorID, info.deviceID), driver, version, own_limits, features)


@_without_warnings()
def adapters() -> list[Adapter]:
    """All but OpenGL's."""
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(_instance(), ffi.NULL, ffi.NULL))
    lib.wgpuInstanceEnumerateAdapters(_instance(), ffi.NULL, handles)
    return [_adapter(handle) for handle in handles]


class NativeDevice:
    """It lasts as long as the process, and serves one thread at a time.

    wgpu reports a failure to a callback, and ends the process if the failed object is then submitted. So each method
    raises what has been reported, and once the device is lost nothing more is submitted.
    """

    @_without_warnings()
    def __init__(self, adapter: Adapter, *, checks_bounds: bool) -> None:
        self._errors: list[WebGpuError] = []
        self._loss: str | None = None
        self._is_mapped, self.handle = False, ffi.NULL
        self._checks = lib.WGPUShaderRuntimeChecks_BoundsChecks if checks_bounds else lib.WGPUShaderRuntimeChecks_None
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", self._note_loss)
        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", self._note_error)
        self._on_map = ffi.callback("WGPUBufferMapCallback", self._note_mapping)
        features, limits = (
            ffi.new("WGPUFeatureName[]", [*adapter.features]),
            ffi.new("WGPULimits *", {**adapter.limits}),
        )
        request = {"requiredFeatureCount": len(features), "requiredFeatures": features, "requiredLimits": limits}
        request["deviceLostCallbackInfo"] = {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_loss}
        request["uncapturedErrorCallbackInfo"] = {"callback": self._on_error}
        on_device = ffi.callback("WGPURequestDeviceCallback", self._note_device)
        reply = {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": on_device}
        lib.wgpuAdapterRequestDevice(
            adapter.handle, ffi.new("WGPUDeviceDescriptor *", request), reply
        )  # answers at once
        self._check()
        self._queue = lib.wgpuDeviceGetQueue(self.handle)

    def _note_device(self, status: int, handle: Any, message: Any, *_: object) -> None:
        self.handle = handle
        if status != lib.WGPURequestDeviceStatus_Success:
            self._errors.append(WebGpuError(_text(message)))

    def _note_loss(self, device: Any, reason: int, message: Any, *_: object) -> None:
        self._loss = f"the device was lost, as when its driver is reset ({_text(message)})"

    def _note_error(self, device: Any, type: int, message: Any, *_: object) -> None:
        self._errors.append(WebGpuError(_text(message), is_out_of_memory=type == lib.WGPUErrorType_OutOfMemory))

    def _note_mapping(self, status: int, message: Any, *_: object) -> None:
        self._is_mapped = status == lib.WGPUMapAsyncStatus_Success

    def _check(self) -> None:
        errors, self._errors = self._errors, []
        if self._loss or errors:
            raise WebGpuError(self._loss) if self._loss else errors[0]

    def _made(self, handle: Any, release: Any) -> Any:
        owned = _owned(handle, release)
        self._check()
        return owned

    def buffer(self, nbytes: int, use: str) -> Any:
        """Zeros. `use` is a key of `_USAGES`."""
        request = ffi.new("WGPUBufferDescriptor *", {"usage": _USAGES[use], "size": nbytes})
        return self._made(lib.wgpuDeviceCreateBuffer(self.handle, request), lib.wgpuBufferRelease)

    def write(self, buffer: Any, offset: int, data: Array | bytearray) -> None:
        """Whole words, which arrive ahead of the next submission."""
        source = ffi.from_buffer(data)
        lib.wgpuQueueWriteBuffer(self._queue, buffer, offset, source, len(source))
        self._check()

    def pipeline(self, source: str, binding_types: Sequence[str]) -> Pipeline:
        """The types are keys of `_BINDING_TYPES`."""
        code = ffi.new("char[]", source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", [{"sType": lib.WGPUSType_ShaderSourceWGSL}, [code, len(code) - 1]])
        request = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
        handle = lib.wgpuDeviceCreateShaderModuleTrusted(self.handle, request, self._checks)
        module = self._made(handle, lib.wgpuShaderModuleRelease)
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(binding_types))
        for number, (entry, type) in enumerate(zip(entries, binding_types, strict=True)):
            entry.binding, entry.visibility, entry.buffer.type = (
                number,
                lib.WGPUShaderStage_Compute,
                _BINDING_TYPES[type],
            )
        request = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(entries), "entries": entries})
        layout = self._made(lib.wgpuDeviceCreateBindGroupLayout(self.handle, request), lib.wgpuBindGroupLayoutRelease)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        request = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 1, "bindGroupLayouts": layouts})
        whole = self._made(lib.wgpuDeviceCreatePipelineLayout(self.handle, request), lib.wgpuPipelineLayoutRelease)
        stage = {"module": module, "entryPoint": [ffi.NULL, lib.WGPU_STRLEN]}
        request = ffi.new("WGPUComputePipelineDescriptor *", {"layout": whole, "compute": stage})
        handle = lib.wgpuDeviceCreateComputePipeline(self.handle, request)
        return Pipeline(self._made(handle, lib.wgpuComputePipelineRelease), layout)

    def bind_group(self, layout: Any, ranges: Sequence[tuple[Any, int, int]]) -> Any:
        """Each range is a buffer, an offset and a size."""
        entries = ffi.new("WGPUBindGroupEntry[]", [(ffi.NULL, number, *own) for number, own in enumerate(ranges)])
        request = ffi.new(
            "WGPUBindGroupDescriptor *", {"layout": layout, "entryCount": len(ranges), "entries": entries}
        )
        return self._made(lib.wgpuDeviceCreateBindGroup(self.handle, request), lib.wgpuBindGroupRelease)

    def _encoder(self) -> Any:
        return self._made(lib.wgpuDeviceCreateCommandEncoder(self.handle, ffi.NULL), lib.wgpuCommandEncoderRelease)

    def _finished(self, encoder: Any) -> Any:
        return self._made(lib.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)

    def record(self, dispatches: Iterable[Dispatch], queries: Any = None, first_query: int = 0) -> Any:
        """Commands that can be submitted once. Two of the `queries` get the times of their start and their end."""
        encoder, request = self._encoder(), ffi.new("WGPUComputePassDescriptor *")
        if queries:
            times = ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, queries, first_query, first_query + 1])
            request.timestampWrites = times
        own = _owned(lib.wgpuCommandEncoderBeginComputePass(encoder, request), lib.wgpuComputePassEncoderRelease)
        use, bind = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch, no_offsets = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL
        for pipeline, bind_group, groups in dispatches:
            use(own, pipeline)
            bind(own, 0, bind_group, 0, no_offsets)
            dispatch(own, groups, 1, 1)
        lib.wgpuComputePassEncoderEnd(own)
        return self._finished(encoder)

    def submit(self, commands: Any = None) -> None:
        """With no commands, it sends only what has been written."""
        self._encoder()  # which fails harmlessly on a lost device
        lib.wgpuQueueSubmit(self._queue, 1 if commands else 0, [commands] if commands else ffi.NULL)

    def copy(self, to: Any, to_offset: int, source: Any, offset: int, nbytes: int) -> None:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder := self._encoder(), source, offset, to, to_offset, nbytes)
        self.submit(self._finished(encoder))

    def wait(self) -> None:
        """For all that was submitted. Memory that nothing refers to is freed then."""
        self._check()
        lib.wgpuDevicePoll(self.handle, True, ffi.NULL)
        self._check()

    def read(self, readback: Any, nbytes: int, parts: Iterable[tuple[Bytes, int]]) -> None:
        """Wait, and fill each array from its offset in the buffer's first bytes."""
        self.wait()
        reply = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_map}
        self._is_mapped = False
        lib.wgpuBufferMapAsync(readback, lib.WGPUMapMode_Read, 0, nbytes, reply)
        lib.wgpuDevicePoll(self.handle, True, ffi.NULL)
        try:
            self._check()
            if not self._is_mapped:
                raise WebGpuError("results could not be read")
            data = np.frombuffer(ffi.buffer(lib.wgpuBufferGetConstMappedRange(readback, 0, nbytes), nbytes), np.uint8)
            for out, offset in parts:
                out[:] = data[offset : offset + out.size]
        finally:
            if self._is_mapped:
                lib.wgpuBufferUnmap(readback)

    def queries(self, count: int) -> Any:
        request = ffi.new("WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": count})
        return self._made(lib.wgpuDeviceCreateQuerySet(self.handle, request), lib.wgpuQuerySetRelease)

    def resolve(self, queries: Any, count: int, to: Any) -> None:
        """Write their times, as 64-bit counts of `tick_seconds`."""
        lib.wgpuCommandEncoderResolveQuerySet(encoder := self._encoder(), queries, 0, count, to, 0)
        self.submit(self._finished(encoder))

    @property
    def tick_seconds(self) -> float:
        return float(lib.wgpuQueueGetTimestampPeriod(self._queue)) / 1e9

    def metal_memory(self) -> Memory:
        """The size that Metal recommends for a process, and what this one has left of it."""
        from rubicon.objc.runtime import objc_id, send_message

        device = objc_id(int(ffi.cast("uintptr_t", lib.wgpuDeviceGetNativeMetalDevice(self.handle))))
        names = "recommendedMaxWorkingSetSize", "currentAllocatedSize"
        total, used = (send_message(device, name, restype=ctypes.c_uint64) for name in names)
        return Memory(max(total - used, 0), total)

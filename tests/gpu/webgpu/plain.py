"""A device that has only what WebGPU guarantees, so that wgpu refuses whatever needs more."""

from functools import cache

from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.webgpu.device import WebGpuDriver

DEFAULT_LIMITS = {  # from the table of limits in the WebGPU specification
    "maxBindGroups": 4,
    "maxStorageBuffersPerShaderStage": 8,
    "maxUniformBuffersPerShaderStage": 12,
    "maxUniformBufferBindingSize": 65536,
    "maxStorageBufferBindingSize": 134217728,
    "minUniformBufferOffsetAlignment": 256,
    "minStorageBufferOffsetAlignment": 256,
    "maxBufferSize": 268435456,
    "maxComputeWorkgroupStorageSize": 16384,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupsPerDimension": 65535,
}


def plain_driver(device, **limits):
    gpu = device.library.driver.gpu
    adapter = gpu.adapter._replace(limits={**gpu.adapter.limits, **DEFAULT_LIMITS, **limits}, features=frozenset())
    return WebGpuDriver(f"{device.name}-plain", gpu._replace(adapter=adapter), is_gpu=device.is_gpu, is_plain=True)


@cache
def plain_device(device):
    return GpuDevice(plain_driver(device))

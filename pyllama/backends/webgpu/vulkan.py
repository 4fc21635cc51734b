"""Asks Vulkan what wgpu does not pass on: a device's memory, and the least size of its subgroups."""

import ctypes
import sys
from ctypes import Structure, addressof, byref, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from pyllama.ggml.backend import Memory

_VERSION_1_1 = 1 << 22 | 1 << 12
_DEVICE_LOCAL = 1
_MAX_HEAPS, _MAX_MEMORY_TYPES = 16, 32


def _chained(type: int, following: Structure | None = None, /, **fields: Any) -> Any:
    """A structure that starts with its sType and pNext. A driver skips one that it does not know, leaving zeros."""

    class Chained(Structure):
        _fields_ = (("sType", c_uint32), ("pNext", c_void_p), *fields.items())

    return Chained(type, addressof(following) if following else None)


class _Heap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class PhysicalDevice:
    def __init__(self, loader: ctypes.CDLL, handle: c_void_p) -> None:
        self._loader, self._handle = loader, handle
        varying = _chained(1000225000, min_size=c_uint32, rest=c_uint32 * 3)  # ...SubgroupSizeControlProperties
        fixed = _chained(1000094000, varying, size=c_uint32, rest=c_uint32 * 3)  # ...SubgroupProperties
        whole = _chained(1000059001, fixed, versions=c_uint32 * 2, ids=c_uint32 * 2, rest=c_uint64 * 101)
        loader.vkGetPhysicalDeviceProperties2(handle, byref(whole))
        self.ids: tuple[int, ...] = tuple(whole.ids)  # the vendor's, and the model's
        self.driver_version: int = whole.versions[1]
        self.min_subgroup_size: int = varying.min_size or fixed.size

    def memory(self) -> Memory:
        """Of the largest heap on the device. All of it counts as free where the driver keeps no budget."""
        budget = _chained(1000237000, limits=c_uint64 * _MAX_HEAPS, usage=c_uint64 * _MAX_HEAPS)
        types = c_uint32 * (1 + 2 * _MAX_MEMORY_TYPES)
        whole = _chained(1000059006, budget, types=types, count=c_uint32, heaps=_Heap * _MAX_HEAPS)
        self._loader.vkGetPhysicalDeviceMemoryProperties2(self._handle, byref(whole))
        total, at = max(
            (one.size, at) for at, one in enumerate(whole.heaps[: whole.count]) if one.flags & _DEVICE_LOCAL
        )
        return Memory(max(min(budget.limits[at] or total, total) - budget.usage[at], 0), total)


@cache
def physical_devices() -> list[PhysicalDevice]:
    """In the loader's order, which is also wgpu's. The instance lasts as long as the process."""
    loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application = _chained(0, names=c_void_p * 3, engine_version=c_uint32, api_version=c_uint32)
    application.api_version = _VERSION_1_1
    request = _chained(1, flags=c_uint32, application=c_void_p, layers_and_extensions=c_void_p * 4)
    request.application = addressof(application)
    instance, count = c_void_p(), c_uint32()
    if loader.vkCreateInstance(byref(request), None, byref(instance)):
        return []
    loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
    handles = (c_void_p * count.value)()
    if loader.vkEnumeratePhysicalDevices(instance, byref(count), handles):
        return []
    return [PhysicalDevice(loader, c_void_p(handle)) for handle in handles[: count.value]]

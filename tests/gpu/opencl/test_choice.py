from types import SimpleNamespace

import pyopencl as cl
import pytest

from pyllama.backends.devices import default_devices, survey
from pyllama.backends.opencl.device import find_devices


def test_a_device_that_is_the_cpu_is_used_only_when_named(monkeypatch):
    monkeypatch.setenv("OCL_ICD_ASSUME_ICD_EXTENSION", "1")  # any such variable makes the drivers worth loading
    processors = [device for device in survey().devices if not device.is_gpu]
    assert processors
    assert not set(processors) & set(default_devices())


AMD, INTEL = 0x1002, 0x8086
DEVICES = {  # driver, maker, and whether it shares the CPU's memory
    "Iris": ("Intel(R) OpenCL Graphics", INTEL, True),
    "Arc": ("Intel(R) OpenCL Graphics", INTEL, False),
    "Radeon under Mesa": ("rusticl", AMD, False),
    "Radeon": ("AMD Accelerated Parallel Processing", AMD, False),
    "second Radeon": ("AMD Accelerated Parallel Processing", AMD, False),
}
ABLE = {"type": cl.device_type.GPU, "version": "OpenCL 3.0", "available": True, "compiler_available": True}
ABLE |= {"max_work_group_size": 256, "max_work_item_sizes": [256] * 3, "local_mem_size": 32 << 10}
ABLE |= {"endian_little": True, "max_compute_units": 8, "max_mem_alloc_size": 1 << 30, "global_mem_size": 4 << 30}
ABLE |= {"driver_version": "1", "extensions": "cl_khr_icd"}


class Platform:
    def __init__(self, name):
        self.name, self.devices = name, []

    def get_devices(self):
        return self.devices


@pytest.mark.parametrize(
    ("present", "unasked"),
    [
        (["Iris"], ["Iris"]),
        (["Iris", "Arc"], ["Arc"]),
        (["Iris", "Radeon under Mesa"], ["Radeon under Mesa"]),
        (["Radeon under Mesa", "Radeon", "second Radeon", "Arc"], ["Radeon", "second Radeon", "Arc"]),
    ],
)
def test_cards_come_before_integrated_gpus_and_count_once(monkeypatch, present, unasked):
    platforms = {}
    for name in present:
        driver, maker, is_integrated = DEVICES[name]
        own = platforms.setdefault(driver, Platform(driver))
        own.devices.append(
            SimpleNamespace(name=name, platform=own, vendor_id=maker, host_unified_memory=is_integrated, **ABLE)
        )
    monkeypatch.setattr(cl, "get_platforms", platforms.values)
    found, _ = find_devices()
    assert [device.description for device in found][: len(unasked)] == unasked
    assert [device.is_gpu for device in found] == [at < len(unasked) for at in range(len(present))]

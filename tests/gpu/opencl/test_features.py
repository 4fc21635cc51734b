"""The real driver, under a device that claims other limits or extensions."""

import pyopencl as cl
import pytest

from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import GroupTooLargeError
from pyllama.backends.opencl import device as opencl
from tests.gpu.running import check_case
from tests.gpu.small_cases import CASES


def claiming(monkeypatch, device, **properties):
    for name, value in properties.items():
        monkeypatch.setattr(cl.Device, name, value)
    real = device.library.driver._device
    assert opencl._lack(real) is None
    return GpuDevice(opencl.OpenClDriver(device.name, real, is_gpu=False))


def test_the_least_device_computes_rightly(monkeypatch, device):
    least = claiming(monkeypatch, device, max_work_group_size=100, local_mem_size=16 << 10)
    assert least.library.driver.features[:2] == (64, 16 << 10)
    for name in ("products-Q4_1", "attention-F16"):
        check_case(least, CASES[name])


def test_groups_shrink_to_a_kernels_own_limit(monkeypatch, device):
    own = claiming(monkeypatch, device)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 96)
    check_case(own, CASES["rowwise"])
    assert own.library.driver.features.threads == 64
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 32)
    with pytest.raises(GroupTooLargeError, match=f"{device.name} runs the kernel .* at most 32 threads"):
        check_case(claiming(monkeypatch, device), CASES["normed_matmul"])


def test_the_dot_product_extension_is_used_from_opencl_3(monkeypatch, device):
    """Where the compiler lacks it, as PoCL's does, the same source falls back to plain products."""
    extended = {"extensions": "cl_khr_icd cl_khr_integer_dot_product"}
    assert not claiming(monkeypatch, device, version="OpenCL 2.1 ", **extended).library.driver.features.packed_dot
    own = claiming(monkeypatch, device, version="OpenCL 3.0 ", **extended)
    check_case(own, CASES["normed_matmul"])
    assert any("dot_4x8packed_ss_int" in kernel.program.source for kernel in own.library.kernels.values())

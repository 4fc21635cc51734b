"""These tests run on the devices that --devices names, or else on the default GPUs. They fail if there is none."""

import os

import pytest

from pyllama.backends.devices import default_devices, named_device, survey


def pytest_addoption(parser):
    parser.addoption("--devices", help="such as OpenCL0,OpenCL1; most tests take the first")
    parser.addoption("--emulate-cuda", action="store_true", help="in place of NVIDIA's driver")


def pytest_configure(config):
    del os.environ["PYLLAMA_NO_GPU"]
    config.addinivalue_line("markers", "alone: fails on a real card if another process takes or frees memory meanwhile")
    if config.getoption("--emulate-cuda"):
        from tests.gpu.cuda import emulation

        emulation.install()


def _named(name):
    """WebGPU0-plain is that adapter with WebGPU's default limits and no optional feature."""
    if not name.endswith("-plain"):
        return named_device(name)
    from tests.gpu.webgpu.plain import plain_device

    return plain_device(named_device(name.removesuffix("-plain")))


@pytest.fixture(scope="session")
def devices(request):
    names = request.config.getoption("--devices")
    found = [_named(name) for name in names.split(",")] if names else default_devices()
    assert found, f"there is no GPU: {survey().absences}"
    return found


@pytest.fixture(scope="session")
def device(devices):
    return devices[0]

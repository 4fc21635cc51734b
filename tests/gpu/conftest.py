"""These tests run on the devices that --devices names, or else on the default GPUs. None is skipped for lack of one."""

import pytest

from pyllama.backends.devices import default_devices, named_device, survey


def pytest_addoption(parser):
    parser.addoption("--devices", help="such as OpenCL0,OpenCL1; most tests take the first")
    parser.addoption("--emulate-cuda", action="store_true", help="in place of NVIDIA's driver")


def pytest_configure(config):
    if config.getoption("--emulate-cuda"):
        from tests.gpu.cuda import emulation

        emulation.install()


@pytest.fixture(scope="session")
def devices(request):
    names = request.config.getoption("--devices")
    found = [named_device(name) for name in names.split(",")] if names else default_devices()
    assert found, f"there is no GPU: {survey().absences}"
    return found


@pytest.fixture(scope="session")
def device(devices):
    return devices[0]

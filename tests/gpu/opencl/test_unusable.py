"""A GPU that cannot be used gets one line from a tool, which then runs on the CPU."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from pyllama.backends import devices
from tests.gpu.opencl.test_choice import ABLE, AMD, Platform
from tests.support import commands


def failing(code):
    def call(*_):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine="a call"))

    return call


@pytest.fixture
def platform(monkeypatch):
    """The only one, with a Radeon."""
    own = Platform("AMD")
    own.devices = [SimpleNamespace(name="Radeon", platform=own, vendor_id=AMD, host_unified_memory=False, **ABLE)]
    monkeypatch.setattr(cl, "get_platforms", lambda: [own])
    monkeypatch.setenv("OCL_ICD_ASSUME_ICD_EXTENSION", "1")
    for name, value in {"_found": {}, "_warned": set(), "_gpu_vendors": set, "_KINDS": devices._KINDS[2:]}.items():
        monkeypatch.setattr(devices, name, value)
    return own


@pytest.fixture
def said(tiny_path):
    def run(layers="auto"):
        flags = f"-m {tiny_path},{tiny_path} -p 0 -n 1 -r 1 -o csv -ngl {layers}"
        done = commands.run_here("llama-bench", *flags.split())
        assert (done.returncode, done.stdout.count(b'"CPU"')) == (0, 2), done.stderr
        return [line for line in done.stderr.decode().splitlines() if not line.startswith("Compiling")]

    return run


def test_an_old_card_gets_a_line_unless_the_cpu_was_asked_for(platform, said):
    platform.devices[0].version = "OpenCL 1.1 Mesa"
    assert said(layers=0) == []
    assert said() == [
        "warning: a GPU is installed but cannot be used, so this runs on the CPU (OpenCL: Radeon lacks OpenCL 1.2)"
    ]


def test_a_failing_driver_gets_a_line(platform, said):
    platform.get_devices = failing(cl.status_code.OUT_OF_RESOURCES)
    [line] = said()
    assert "runs on the CPU (OpenCL: AMD cannot be used: a call failed: OUT_OF_RESOURCES" in line


def test_a_card_that_cannot_be_opened_gets_a_line(platform, said, monkeypatch):
    monkeypatch.setattr(cl, "Context", failing(cl.status_code.DEVICE_NOT_AVAILABLE))
    [line] = said()
    assert line.startswith("warning: OpenCL0 cannot be opened, and counts as full: a call failed: DEVICE_NOT_AVAILABLE")


def test_an_old_processor_and_a_driver_without_a_card_get_none(platform, said):
    platform.devices[0].version, platform.devices[0].type = "OpenCL 1.1 pocl", cl.device_type.CPU
    assert said() == []
    devices._found.clear()
    platform.get_devices = failing(cl.status_code.DEVICE_NOT_FOUND)
    assert said() == []

"""Looking for devices, where packages or drivers are missing or broken. tests/gpu has the devices themselves."""

import os
import subprocess
import sys

import pytest

from pyllama.backends import devices
from pyllama.errors import ArgumentError


@pytest.fixture(autouse=True)
def nothing_found_yet(monkeypatch):
    monkeypatch.setattr(devices, "_found", {})
    monkeypatch.setattr(devices, "_warned", set())
    monkeypatch.delenv("PYLLAMA_NO_GPU")


def test_missing_packages_are_explained(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    assert devices.default_devices() == []
    assert devices.survey() == (
        [],
        [
            "CUDA: pycuda is not installed; pyllama's [cuda] extra has it",
            "WebGPU: wgpu is not installed; pyllama's [wgpu] extra has it",
            "OpenCL: pyopencl is not installed; pyllama's [opencl] extra has it",
        ],
    )
    with pytest.raises(ArgumentError, match=r"no device 'cuda0' \(CUDA: pycuda is not installed.*devices are: none"):
        devices.named_device("cuda0")


def test_a_missing_driver_and_a_broken_package_are_explained(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None if name == "wgpu" else name)
    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: False)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "pyllama.backends.opencl.device", raising=False)
    cuda, _, opencl = devices.survey().absences
    assert cuda == "CUDA: NVIDIA's driver is not installed"
    assert opencl.startswith("OpenCL: import of pyopencl halted")
    assert devices.default_devices() == []


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Adds a device to the PCI bus of a machine that has the [cuda] extra, and no driver."""
    monkeypatch.setattr(devices, "_PCI", tmp_path)
    monkeypatch.setattr(devices, "find_spec", lambda name: None if name in ("pyopencl", "wgpu") else name)
    monkeypatch.setattr(devices, "_cuda_driver", lambda: devices.ctypes.CDLL("no such library"))
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)

    def add(vendor, kind):
        (folder := tmp_path / f"{vendor}-{kind}").mkdir()
        (folder / "vendor").write_text(f"0x{vendor}\n")
        (folder / "class").write_text(f"0x{kind}\n")

    return add


def test_a_card_without_a_driver_gets_one_warning(plug_in, caplog):
    plug_in("1a03", "030000")  # a server's console
    plug_in("10de", "040300")  # NVIDIA's, but for sound
    assert (devices.devices_for_model(), caplog.messages) == ([], [])
    plug_in("10de", "030200")
    assert devices.devices_for_model() == devices.devices_for_model() == []
    assert caplog.messages == [
        "a GPU is installed but cannot be used, so this runs on the CPU (CUDA: no driver for it was found)"
    ]


@pytest.mark.parametrize(("name", "value"), [("PYLLAMA_NO_GPU", "1"), ("CUDA_VISIBLE_DEVICES", "")])
def test_a_card_that_the_user_has_hidden_gets_none(plug_in, caplog, monkeypatch, name, value):
    plug_in("10de", "030000")
    monkeypatch.setenv(name, value)
    assert (devices.devices_for_model(), caplog.messages) == ([], [])


def test_a_card_that_both_kinds_fail_to_use_gets_one_line(plug_in, caplog, monkeypatch):
    plug_in("10de", "030000")
    monkeypatch.setattr(devices, "find_spec", lambda name: None if name == "wgpu" else name)
    monkeypatch.setenv("OCL_ICD_ASSUME_ICD_EXTENSION", "1")
    devices._found["OpenCL"] = devices._Discovery([], [devices.Absence("two\nlines")])
    assert devices.devices_for_model() == []
    [message] = caplog.messages
    assert message.endswith("(CUDA: no driver for it was found; OpenCL: two lines)")


def test_a_run_on_the_cpu_imports_no_gpu_code(tiny_path):
    script = f"""
import sys
from tests.support import engine
engine.decode_all(engine.context(engine.load({str(tiny_path)!r}, n_gpu_layers=0)), [1])
print([name for name in sys.modules if name.endswith(("pycuda", "pyopencl", "wgpu", "backends.gpu"))])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"

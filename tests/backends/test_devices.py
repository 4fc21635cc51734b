"""Looking for devices, where packages or drivers are missing or broken. tests/gpu has the devices themselves."""

import subprocess
import sys

import pytest

from pyllama.backends import devices
from pyllama.errors import ArgumentError


@pytest.fixture(autouse=True)
def nothing_found_yet(monkeypatch):
    monkeypatch.setattr(devices, "_found", {})
    monkeypatch.delenv("PYLLAMA_NO_GPU")


def test_missing_packages_are_explained(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    assert devices.default_devices() == []
    assert devices.survey() == (
        [],
        [
            "CUDA: pycuda is not installed; pyllama's [cuda] extra has it",
            "OpenCL: pyopencl is not installed; pyllama's [opencl] extra has it",
        ],
    )
    with pytest.raises(ArgumentError, match=r"no device 'cuda0' \(CUDA: pycuda is not installed.*devices are: none"):
        devices.named_device("cuda0")


def test_a_missing_driver_and_a_broken_package_are_explained(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: name)
    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: False)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "pyllama.backends.opencl.device", raising=False)
    cuda, opencl = devices.survey().absences
    assert cuda == "CUDA: NVIDIA's driver is not installed"
    assert opencl.startswith("OpenCL: import of pyopencl halted")
    assert devices.default_devices() == []


def test_a_run_on_the_cpu_imports_no_gpu_code(tiny_path):
    script = f"""
import sys
from tests.support import engine
engine.decode_all(engine.context(engine.load({str(tiny_path)!r}, n_gpu_layers=0)), [1])
print([name for name in sys.modules if name.endswith(("pycuda", "pyopencl", "backends.gpu"))])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"

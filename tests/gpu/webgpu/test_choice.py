import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pyllama.backends.cpu import host
from pyllama.backends.webgpu import native, vulkan
from pyllama.backends.webgpu.device import find_devices
from pyllama.ggml.backend import Memory
from tests.gpu.webgpu.plain import DEFAULT_LIMITS

GIB = 1 << 30
ADAPTERS = {  # backend, kind, vendor and model, driver
    "Iris": ("Vulkan", "integrated", (0x8086, 1), "Intel"),
    "Iris on D3D12": ("D3D12", "integrated", (0x8086, 1), ""),
    "Radeon": ("Vulkan", "discrete", (0x1002, 2), "radv"),
    "second Radeon": ("Vulkan", "discrete", (0x1002, 2), "radv"),
    "Radeon on AMDVLK": ("Vulkan", "discrete", (0x1002, 2), "AMD open-source driver"),
    "Radeon on D3D12": ("D3D12", "discrete", (0x1002, 2), ""),
    "llvmpipe": ("Vulkan", "software", (0x10005, 0), "llvmpipe"),
}


@pytest.fixture
def machine(monkeypatch):
    """Gives the devices of one with those adapters. Vulkan's nth device has n GiB free of 24, and subgroups of 16."""
    for name in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def devices_of(*names, **limits):
        features = frozenset([native.SUBGROUPS])
        found = [native.Adapter(None, name, *ADAPTERS[name], "1", DEFAULT_LIMITS | limits, features) for name in names]
        physical = [
            SimpleNamespace(ids=one.ids, driver_version=1, min_subgroup_size=16, memory=lambda n=n: Memory(n, 24 * GIB))
            for n, one in enumerate([one for one in found if one.backend == "Vulkan"], 1)
        ]
        monkeypatch.setattr(native, "adapters", lambda: found)
        monkeypatch.setattr(vulkan, "physical_devices", lambda: physical)
        return find_devices()

    return devices_of


@pytest.mark.parametrize(
    ("present", "unasked", "only_named"),
    [
        (["llvmpipe"], [], ["llvmpipe"]),
        (["llvmpipe", "Iris on D3D12", "Iris"], ["Iris"], ["llvmpipe"]),
        (["Iris", "Radeon"], ["Radeon"], ["Iris"]),
        (["Radeon on D3D12", "Iris"], ["Iris"], ["Radeon on D3D12"]),
        (["llvmpipe", "Iris on D3D12"], [], ["Iris on D3D12", "llvmpipe"]),
        (["Radeon on D3D12", "Radeon", "second Radeon", "Radeon on AMDVLK"], ["Radeon", "second Radeon"], []),
    ],
)
def test_each_gpu_counts_once_and_cards_come_first(machine, present, unasked, only_named):
    found, absences = machine(*present)
    assert [(device.name, device.description.split(",")[0], device.is_gpu) for device in found] == [
        (f"WebGPU{at}", name, name in unasked) for at, name in enumerate(unasked + only_named)
    ]
    assert absences == [
        (f"{name} has no Vulkan driver; -dev WebGPU{at} uses Direct3D 12, which is slow to start", True)
        for at, name in enumerate(unasked + only_named)
        if "D3D12" in name
    ]


@pytest.mark.parametrize("visible", ["", "-1", "1", "0,2", "0,0", "0,9,1", "1,0", "0, GPU-4f2a"])
def test_cards_that_a_variable_hides_are_not_taken_through_vulkan(machine, monkeypatch, visible):
    is_used = visible in ("1,0", "0, GPU-4f2a")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [device.is_gpu for device in machine("Radeon", "second Radeon")[0]] == [is_used] * 2


def test_another_version_of_wgpu_is_explained_and_not_called():
    script = "import wgpu; wgpu.__version__ = '0.19.0'; from pyllama.backends import devices; print(devices.survey())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "WebGPU: wgpu 0.19.0 is installed, and 0.33 is needed" in done.stdout


def test_two_cards_of_one_model_each_have_their_own_heap(machine):
    found, _ = machine("Iris", "Radeon", "second Radeon")
    assert [device.library.driver.gpu.physical.memory().free for device in found] == [2, 3, 1]


@pytest.mark.parametrize(
    ("name", "lanes", "gibibytes"),
    [("Radeon", 16, 24), ("Iris", 16, 12), ("Iris on D3D12", 4, 8), ("Radeon on D3D12", 4, 2)],
)
def test_subgroups_and_memory_are_those_that_are_certain(machine, monkeypatch, name, lanes, gibibytes):
    monkeypatch.setattr(host, "total_memory", lambda: 16 * GIB)
    [device], _ = machine(name)
    assert (device.library.driver.features.lanes, device.library.driver.total_memory) == (lanes, gibibytes * GIB)


def test_only_direct3d_pays_for_barriers_that_its_compiler_can_check(machine):
    found, _ = machine("Iris", "Radeon on D3D12")
    assert [device.library.driver.features.checks_barriers for device in found] == [False, True]


def test_an_adapter_below_the_least_limits_is_named(machine):
    assert machine("Iris", maxStorageBuffersPerShaderStage=4) == ([], [("Iris lacks 8 storage buffers", True)])


def test_listing_the_devices_prints_no_errors_where_there_is_no_desktop(device):
    script = "from tools.flags.devices import *; add_listing_flag(p := argparse.ArgumentParser()); p.parse_args()"
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    done = subprocess.run(
        [sys.executable, "-c", script, "--list-devices"], capture_output=True, text=True, env=environment
    )
    assert f"  {device.name}: {device.description} (" in done.stdout
    assert (done.stdout.count(device.description.split(",")[0]), done.stderr) == (1, "")

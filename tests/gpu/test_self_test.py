"""A device's first use, with a real driver that is made to go wrong."""

import pytest

from pyllama.backends import devices
from pyllama.backends.gpu import self_test
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.errors import ComputeError, OutOfMemoryError
from tests.support import engine, tiny


@pytest.fixture(autouse=True)
def nothing_tested_yet(monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(devices, "_warned", set())


@pytest.fixture
def restart(device):
    """Gives the device as a new process would find it, though with any kernels that are compiled by now."""

    def anew():
        own = GpuDevice(device.library.driver)
        own.library.kernels = device.library.kernels
        return own

    return anew


@pytest.fixture
def plans(device, monkeypatch):
    """The launches of each plan that is made."""
    driver, made = device.library.driver, []
    monkeypatch.setattr(driver, "plan", lambda launches, plan=driver.plan: made.append(launches) or plan(launches))
    return made


def lose_a_group(monkeypatch, device, word):
    """The driver leaves out the last group of the kernels with that word in their names, whenever they are built."""
    driver = device.library.driver

    def plan(launches, plan=driver.plan):
        wrong = [kernel for unit, kernel in device.library.kernels.items() if word in unit.name]
        cut = [one._replace(groups=one.groups - 1) if one.kernel in wrong else one for one in launches]
        return plan([launch for launch in cut if launch.groups])

    monkeypatch.setattr(driver, "plan", plan)


def test_a_pass_is_kept_until_the_driver_or_the_kernels_change(restart, plans, monkeypatch, tmp_path):
    (source := tmp_path / "kernel.py").write_text("one")
    monkeypatch.setattr(self_test, "_source_folders", lambda driver: [tmp_path])

    def is_tested():
        plans.clear()
        assert restart().fault() is None
        return bool(plans)

    assert [is_tested(), is_tested()] == [True, False]
    monkeypatch.setattr(restart().library.driver, "version", "newer")
    assert [is_tested(), is_tested()] == [True, False]
    source.write_text("two")
    assert is_tested()


def test_a_device_that_computes_wrongly_is_refused_by_name_and_otherwise_passed_over(
    restart, monkeypatch, tiny_path, caplog
):
    lose_a_group(monkeypatch, wrong := restart(), "atten")
    with pytest.raises(ComputeError, match=rf"{wrong.name} \(.*\) is refused: it computes attention wrongly"):
        engine.load(tiny_path, devices=[wrong])
    monkeypatch.setattr(wrong.library.driver, "plan", None)  # the verdict is kept
    monkeypatch.setattr(devices, "default_devices", lambda: [restart()])
    monkeypatch.setattr(devices, "_KINDS", ())
    for _ in range(2):
        assert engine.decode_all(engine.context(engine.load(tiny_path, devices=None)), tiny.TOKENS[:2]).any()
    [message] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert message.startswith(f"a GPU is installed but cannot be used, so this runs on the CPU ({wrong.name} (")


def test_a_plan_that_is_wrong_only_when_it_is_replayed_is_found(restart, monkeypatch):
    driver = restart().library.driver

    def plan(launches, plan=driver.plan):
        runs = iter([plan(launches)])
        return lambda: next(runs, lambda: None)()

    monkeypatch.setattr(driver, "plan", plan)
    assert "computes Q4_K matmul, F16 matmul" in restart().fault()


def test_a_failure_that_may_pass_is_not_kept(restart, monkeypatch):
    def fail(*_):
        raise ComputeError("the driver was reset")

    own = restart()
    with monkeypatch.context() as patch:
        patch.setattr(own.library.driver, "_allocate", lambda nbytes: None)
        with pytest.raises(OutOfMemoryError, match=f"{own.name} has no room"):
            own.fault()
    with monkeypatch.context() as patch:
        patch.setattr(own.library.driver, "plan", fail)
        assert own.fault() == "it could not run its self-test (the driver was reset)"
    assert own.fault() is restart().fault() is None

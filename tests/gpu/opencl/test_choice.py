from pyllama.backends.devices import default_devices, survey


def test_a_device_that_is_the_cpu_is_used_only_when_named(monkeypatch):
    monkeypatch.setenv("OCL_ICD_ASSUME_ICD_EXTENSION", "1")  # any such variable makes the drivers worth loading
    processors = [device for device in survey().devices if not device.is_gpu]
    assert processors
    assert not set(processors) & set(default_devices())

from tests.support import engine
from tests.support.fake_device import FakeDevice


def test_a_gpu_with_no_room_for_a_layer_gets_one_warning(tiny_path, caplog):
    engine.load(tiny_path, devices=[FakeDevice()])
    engine.load(tiny_path, devices=[FakeDevice(total=20_000)], n_gpu_layers=0)
    assert caplog.messages == []
    engine.load(tiny_path, devices=[FakeDevice(total=20_000)])
    assert caplog.messages == ["no layer fits on a GPU, so this runs on the CPU (Fake0 has 0.02 MiB free)"]

"""What only the emulated driver can show. It has a Hopper, an Ampere, a Turing and a Pascal card."""

import gc
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from cuda.bindings import driver as bindings

import include_api as api
from pyllama.backends.devices import default_devices, named_device, survey
from pyllama.backends.gpu.driver import GroupTooLargeError, Launch
from pyllama.backends.gpu.language import F32, Buffer, Float, Int, item, kernel
from pyllama.backends.gpu.language.kernel import trace
from pyllama.errors import ComputeError, OutOfMemoryError
from pyllama.ggml import GgmlType
from tests.gpu.cuda import emulation
from tests.gpu.running import check_case
from tests.support import engine, tiny
from tests.support.op_cases import CASES


@kernel
def scale_and_add(factor: Float, values: Buffer, term: Int):
    values.floats[item()] = values.floats[item()] * factor + term.to(F32)


def launches_on(driver, values, factors):
    """Each multiplies 64 floats by a factor, and takes 3 off."""
    steps = [scale_and_add.in_groups(1, 64, factor=factor, values=values, term=-3) for factor in factors]
    built = driver.build(trace(steps[0].unit, driver.features))
    return [Launch(built, step.groups, step.arguments) for step in steps]


def test_cards_are_found_unless_hidden_and_one_that_is_too_old_is_explained(monkeypatch):
    assert [device.description for device in default_devices()] == [
        f"Emulated {name}" for name in ("Hopper", "Ampere", "Turing")
    ]
    assert any("Emulated Pascal has compute capability 6.1" in absence for absence in survey().absences)
    monkeypatch.setenv("PYLLAMA_NO_GPU", "1")
    assert default_devices() == []


@pytest.mark.parametrize(
    "name",
    ["matmul-Q6_K", "matmul-F16", "matmul-BF16", "large_matmul-Q4_K", "expert_matmul-Q8_0", "attention-window-21"],
)
@pytest.mark.parametrize("card", ["CUDA1", "CUDA2"], ids=["Ampere", "Turing"])
def test_older_cards_agree_with_the_reference(card, name):
    """Ampere has no dependent launch. Turing also has no asynchronous copies, and smaller tensor cores."""
    check_case(named_device(card), CASES[name])


def test_a_driver_tells_its_version_and_whether_its_card_has_a_watchdog():
    drivers = [device.library.driver for device in default_devices()]
    assert [driver.drives_display for driver in drivers] == [False, False, True]
    assert drivers[0].version == "CUDA 13.0, NVRTC {}.{}".format(*version("nvidia-cuda-nvrtc").split("."))


def test_a_kernel_that_cannot_have_its_threads_is_refused(monkeypatch):
    monkeypatch.setenv("EMULATED_MAX_THREADS", "32")
    driver = named_device("CUDA0").library.driver
    with (
        pytest.raises(GroupTooLargeError, match="CUDA0 runs scale_and_add in groups of at most 32, not 64"),
        driver.session(),
    ):
        launches_on(driver, driver.allocate(256), [1.0])


@pytest.mark.parametrize(("name", "dependent"), [("CUDA0", 2), ("CUDA1", 0)])
def test_on_hopper_each_kernel_of_a_plan_but_the_first_may_start_early(name, dependent):
    counts, driver, expected = emulation.install(), named_device(name).library.driver, 0.0
    with driver.session():
        plan = driver.plan(launches_on(driver, values := driver.allocate(256), [0.5, -2.0, 4.0]))
    for is_launched_or_recorded in (True, True, False):
        before, result = counts.dependent_launches, np.empty(64, np.float32)
        with driver.session():
            plan()
            driver.download(result, values)
        expected = ((expected * 0.5 - 3) * -2 - 3) * 4 - 3
        assert (result == expected).all()
        assert counts.dependent_launches - before == dependent * is_launched_or_recorded


def test_a_run_that_fails_says_so_and_leaves_no_context_current():
    driver, result = named_device("CUDA0").library.driver, np.empty(64, np.float32)
    with driver.session():
        values = driver.allocate(256)
        sound, faulty = (driver.plan(launches_on(driver, place, [2.0])) for place in (values, values.plus(256)))
    for _ in range(2):  # the first may have to make things
        driver.run(sound, [(np.arange(64, dtype=np.float32), values)], [(result, values)])
        assert np.array_equal(result, 2 * np.arange(64) - 3)
        with pytest.raises(ComputeError, match="CUDA0: cuStreamSynchronize failed"):
            driver.run(faulty, [], [])
        assert bindings.cuCtxPopCurrent()[0] == bindings.CUresult.CUDA_ERROR_INVALID_CONTEXT


def test_downloads_of_any_size_give_the_bytes_of_their_moment():
    driver, rng, pairs = named_device("CUDA0").library.driver, np.random.default_rng(0), []
    with driver.session():
        place = driver.allocate(1 << 20)
        for shape in [(3,), (2, 5), (0, 4), (20_000,), (20_000,), (1,), (1 << 19,), (7,)]:
            driver.upload(place, data := rng.random(shape).astype(np.float16))
            driver.download(result := np.empty_like(data), place)
            pairs.append((result, data))
            if shape == (1,):
                driver.allocate(1)  # which waits for the device
    assert all(np.array_equal(*pair) for pair in pairs)


def test_a_token_is_one_graph_launch_and_moves_only_its_inputs_and_logits(tiny_path):
    counts, model = emulation.install(), engine.load(tiny_path, devices=["CUDA0"], n_gpu_layers=99)
    gc.collect()
    graphs, ctx = counts.graphs, engine.context(model)
    for token in tiny.TOKENS[:2]:
        engine.decode_all(ctx, [token])
    before = emulation.Counts.from_buffer_copy(counts)
    logits = engine.decode_all(ctx, tiny.TOKENS[2:3])
    assert (counts.kernel_launches, counts.graph_launches) == (before.kernel_launches, before.graph_launches + 1)
    assert counts.down - before.down == logits.nbytes
    assert counts.up - before.up < 2048  # a few small inputs, each aligned to 256 bytes
    assert counts.graphs == graphs + 1
    api.llama_free(ctx)
    assert counts.graphs == graphs


@pytest.mark.parametrize(("each", "parts", "dependent"), [(True, 3, 0), (False, 1, 2)])
def test_a_timer_is_one_graph_launch_whose_parts_do_not_overlap_and_gives_back_its_events(each, parts, dependent):
    counts, driver = emulation.install(), named_device("CUDA0").library.driver
    gc.collect()
    before = emulation.Counts.from_buffer_copy(counts)
    with driver.session():
        timer = driver.timer(launches_on(driver, driver.allocate(256), [1.0] * 3), each=each)
        assert len(timer()) == parts
    assert (counts.graph_launches - before.graph_launches, counts.events - before.events) == (1, parts + 1)
    assert counts.dependent_launches - before.dependent_launches == dependent
    del timer
    assert (counts.graphs, counts.events) == (before.graphs, before.events)


def test_a_full_card_says_what_is_free():
    backend = named_device("CUDA2").backend()
    held = backend.zeros((100, 1 << 18), GgmlType.F32)
    with pytest.raises(
        OutOfMemoryError, match=r"CUDA2 has no room for 1000.0 MiB more: 9\d\d of its 1024 MiB are free"
    ):
        backend.zeros((1000, 1 << 18), GgmlType.F32)
    assert not held.storage.read(0, 64).any()


def test_memory_that_only_a_cycle_holds_is_found_when_it_is_needed():
    backend = named_device("CUDA2").backend()
    gc.collect()
    gc.disable()
    try:
        cycle = [backend.zeros((600, 1 << 18), GgmlType.F32)]
        cycle.append(cycle)
        del cycle
        assert backend.zeros((600, 1 << 18), GgmlType.F32).nbytes == 600 << 20
    finally:
        gc.enable()


def in_a_process(script):
    start = "from tests.gpu.cuda import emulation\nfrom tests.support import engine\nemulation.install()\n"
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_a_process_that_used_a_card_on_another_thread_exits_quietly(tiny_path):
    script = f"""
import threading
kept = []
def work():
    kept.append(engine.context(engine.load({str(tiny_path)!r}, devices=["CUDA0"], n_gpu_layers=99)))
    before = emulation.install().graph_launches
    for token in range(3):
        engine.decode_all(kept[0], [token])
    print(emulation.install().graph_launches - before)
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
    assert in_a_process(script) == (0, "2\n", "")


def test_a_process_exits_quietly_while_a_daemon_uses_a_card():
    script = """
import threading, time
from pyllama.backends.devices import named_device
driver, busy = named_device("CUDA0").library.driver, threading.Event()
def work():
    while True:
        with driver.session():
            busy.set()
            time.sleep(0.001)
threading.Thread(target=work, daemon=True).start()
busy.wait()
"""
    assert in_a_process(script) == (0, "", "")


@pytest.mark.parametrize("error", [2, 46], ids=["out of memory", "unavailable"])
def test_a_card_that_cannot_be_opened_counts_as_full(tiny_path, monkeypatch, error):
    monkeypatch.setenv("EMULATED_REFUSAL", str(error))
    script = f"""
import logging
from pyllama.backends.devices import survey
from pyllama.api.model import core_model
logging.basicConfig()
model = engine.load({str(tiny_path)!r}, n_gpu_layers=-1)
engine.decode_all(engine.context(model), [1])
first, second = survey().devices[:2]
print(*first.memory(), first in core_model(model).placement.devices, second.memory().free > 0)
"""
    status, said, warned = in_a_process(script)
    assert (status, said) == (0, f"0 {4 << 30} False True\n"), warned
    assert "CUDA0 cannot be opened, and counts as full" in warned

"""What only the emulated driver can show. It has an Ampere, a Turing and a Pascal card."""

import gc
import subprocess
import sys

import pytest

import include_api as api
from pyllama.backends.devices import default_devices, named_device, survey
from pyllama.backends.gpu.source import Unit
from pyllama.backends.gpu.steps import Call
from pyllama.errors import ComputeError, OutOfMemoryError
from pyllama.ggml import GgmlType
from tests.gpu.cuda import emulation
from tests.gpu.running import check_case
from tests.support import engine, tiny
from tests.support.op_cases import CASES


def test_cards_are_found_unless_hidden_and_one_that_is_too_old_is_explained(monkeypatch):
    assert [device.description for device in default_devices()] == ["Emulated Ampere", "Emulated Turing"]
    assert any("Emulated Pascal has compute capability 6.1" in absence for absence in survey().absences)
    monkeypatch.setenv("PYLLAMA_NO_GPU", "1")
    assert default_devices() == []


@pytest.mark.parametrize("name", ["matmul-Q4_K", "matmul-Q6_K", "matmul-Q2_K", "expert_matmul-Q8_0"])
def test_turings_smaller_tensor_cores(name):
    check_case(named_device("CUDA1"), CASES[name])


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
    assert counts.up - before.up < 1024
    assert counts.graphs == graphs + 1
    api.llama_free(ctx)
    assert counts.graphs == graphs


def test_a_timer_is_one_graph_launch_and_gives_back_its_events():
    counts, library = emulation.install(), named_device("CUDA0").library
    gc.collect()
    before = emulation.Counts.from_buffer_copy(counts)
    with library.driver.session():
        step = Call("limits.multiply_floats").in_groups(1, out=library.driver.allocate(1024), turns=1)
        timer = library.driver.timer(library.launches([step] * 3), each=True)
        assert len(timer()) == 3
    assert (counts.graph_launches - before.graph_launches, counts.events - before.events) == (1, 4)
    del timer
    assert (counts.graphs, counts.events) == (before.graphs, before.events)


def test_a_full_card_says_what_is_free():
    backend = named_device("CUDA1").backend()
    held = backend.zeros((100, 1 << 18), GgmlType.F32)
    with pytest.raises(
        OutOfMemoryError, match=r"CUDA1 has no room for 1000.0 MiB more: 9\d\d of its 1024 MiB are free"
    ):
        backend.zeros((1000, 1 << 18), GgmlType.F32)
    assert not held.storage.read(0, 64).any()


def test_the_emulation_notices_threads_that_part_ways_at_a_barrier(monkeypatch):
    from pyllama.backends.gpu import source

    text, library = source._text("rowwise.c"), named_device("CUDA1").library
    broken = text.replace("if (centered) {", "if (THREAD > 40) {")
    monkeypatch.setattr(source, "_text", lambda file, real=source._text: broken if file == "rowwise.c" else real(file))
    monkeypatch.setattr(library, "modules", {u: m for u, m in library.modules.items() if u != Unit("rowwise.c")})
    with pytest.raises(ComputeError, match="CUDA1: cuStreamSynchronize failed"):
        check_case(named_device("CUDA1"), CASES["norms"])


def test_memory_that_only_a_cycle_holds_is_found_when_it_is_needed():
    backend = named_device("CUDA1").backend()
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
    kept.append(engine.context(engine.load({str(tiny_path)!r}, n_gpu_layers=99)))
    for token in range(3):
        engine.decode_all(kept[0], [token])
thread = threading.Thread(target=work)
thread.start()
thread.join()
print(emulation.install().graph_launches)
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

import gc
import os
import threading

import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend, host
from pyllama.errors import OutOfMemoryError
from pyllama.ggml.buffer import reserve
from tests.support import commands, engine, tiny
from tests.support.op_cases import CASES, Case


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity here")
def test_with_one_cpu_allowed_no_worker_starts_even_if_eight_are_asked_for(tiny_path):
    source = """
        import os, sys, threading
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from tests.support.engine import api, logits_of
        logits_of(sys.argv[1], [5, 6], n_threads=8, n_threads_batch=8)
        print(api.llama_context_default_params().n_threads, threading.active_count())
    """
    assert commands.script(source, tiny_path).stdout.split() == [b"1", b"1"]


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 4),
        ("4:cpu,cpuacct:/x", {"cpu/x/cpu.cfs_quota_us": "50000", "cpu/x/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_the_default_count_respects_quota_and_physical_cores(tmp_path, monkeypatch, own, files, expected):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    for name, text in (files | siblings | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in {"_CGROUP": tmp_path, "_CPUS": tmp_path, "_OWN_CGROUPS": tmp_path / "own"}.items():
        monkeypatch.setattr(host, name, value)
    monkeypatch.setattr(host, "_allowed_cpus", lambda: set(range(8)))
    assert host.default_threads() == expected


def test_more_threads_than_cores_give_the_same_bits_every_time(monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda: 7)
    one, many = Case(CpuBackend(1)), Case(CpuBackend(7))
    build = CASES["matmul_with_what_follows-Q4_0"]
    expected, program = one.backend.compile(one.graph(build)).run(one.feeds), many.backend.compile(many.graph(build))
    for _ in range(300):
        assert all(map(np.array_equal, program.run(many.feeds), expected))


def test_workers_end_with_their_context(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda: 3)
    before = set(threading.enumerate())
    ctx = engine.context(tiny_model, n_threads_batch=3)
    engine.decode_all(ctx, tiny.TOKENS)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    gc.disable()  # freeing must not wait for a collection
    try:
        engine.api.llama_free(ctx)
        for worker in workers:
            worker.join(30)
    finally:
        gc.enable()
    assert not any(worker.is_alive() for worker in workers)


def test_weights_that_are_large_for_the_machine_stay_in_the_file(tiny_path, monkeypatch):
    def kinds():
        tensors = engine.load(tiny_path)._target.tensors
        return {type(tensor.buffer).__name__ for tensor in tensors.values()}

    assert "PanelBuffer" in kinds()
    monkeypatch.setattr(host, "total_memory", lambda: tiny_path.stat().st_size)
    assert kinds() == {"MappedBuffer"}


@pytest.mark.parametrize(("kind", "times"), [("RLIMIT_DATA", 1), ("RLIMIT_AS", 2)])
def test_a_limit_on_the_process_counts_as_its_memory(monkeypatch, kind, times):
    resource = pytest.importorskip("resource")
    limits = {getattr(resource, kind): times << 20}
    monkeypatch.setattr(resource, "getrlimit", lambda which: (limits.get(which, resource.RLIM_INFINITY),) * 2)
    assert host.memory() == (1 << 20, 1 << 20)


def test_a_cache_that_the_system_refuses_names_the_context_size(tiny_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "zeros", lambda *_: reserve(2**62))
    with pytest.raises(OutOfMemoryError, match=r"KV cache does not fit, but a smaller n_ctx \(-c\) may"):
        engine.logits_of(tiny_path, [5])

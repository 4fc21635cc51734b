"""Programs that every rank of a job runs. Rank 0 compares a split model with a whole one, and fails if they differ."""

import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.backends.cpu.backend import CpuProgram
from pyllama.backends.mpi import rank_device, watchdog
from pyllama.runtime.mpi import current_job
from tests.support import encoder_models, engine
from tests.support.architectures import TOKENS

SIZES = {"n_threads": 1, "n_threads_batch": 1, "n_ctx": 256, "n_ubatch": 8}


def join(**params):
    from mpi4py import MPI

    print(f"rank {MPI.COMM_WORLD.Get_rank()} is process {os.getpid()}", flush=True)
    if api.llama_mpi_init(api.llama_mpi_params(device="none", **params)):
        sys.exit()


def both(path, **params):
    return engine.load(path, devices="MPI", **params), engine.load(path)


def read(ctx, tokens):
    assert api.llama_decode(ctx, api.llama_batch_get_one(list(tokens))) == 0
    return api.llama_get_logits(ctx)


def talk(model):
    """A prompt of more micro-batches than may be under way, then single tokens, then logits for a whole batch."""
    ctx = engine.context(model, **SIZES)
    if api.llama_model_has_encoder(model):
        encoder_models.encode(ctx, encoder_models.SOURCE[:20])
    rows = [read(ctx, (TOKENS * 3)[:40]), *(read(ctx, [token]) for token in TOKENS[:3])]
    return np.concatenate([*rows, engine.decode_all(ctx, TOKENS[:8])])


def same_logits(*paths):
    join()
    n_ranks = len(current_job().names)
    for path in paths:
        split, whole = both(path, tensor_split=[1] * n_ranks)
        placed = core_model(split).placement
        assert len(set(placed.layers[:-1])) == min(n_ranks, len(placed.layers) - 1)
        np.testing.assert_array_equal(talk(split), talk(whole), path)
        assert not placed.uses_gpu


def memory(*paths):
    def steps(model, other):
        ctx, found = engine.context(model, n_seq_max=3, **SIZES), []
        cells = api.llama_get_memory(ctx)
        engine.decode_all(ctx, TOKENS[:20])
        api.llama_memory_seq_cp(cells, 0, 1, -1, -1)
        found += [engine.decode_all(ctx, [7, 8], 1), engine.decode_all(ctx, [9], 0)]
        if api.llama_memory_can_shift(cells) and api.llama_memory_seq_rm(cells, 0, 4, 10):
            api.llama_memory_seq_add(cells, 0, 10, -1, -6)
            found.append(engine.decode_all(ctx, [5], 0))
        saved, whole = api.llama_state_seq_get_data(ctx, 1), api.llama_state_get_data(ctx)
        found.append(engine.decode_all(ctx, [3], 1))
        for target in (model, other):
            fresh = engine.context(target, n_seq_max=3, **SIZES)
            api.llama_state_seq_set_data(fresh, saved, 2)
            np.testing.assert_array_equal(engine.decode_all(fresh, [3], 2), found[-1])
            api.llama_state_set_data(fresh, whole)
            np.testing.assert_array_equal(engine.decode_all(fresh, [3], 1), found[-1])
        api.llama_memory_clear(cells, True)
        return np.concatenate([*found, engine.decode_all(ctx, TOKENS[:3])])

    join()
    for path in paths:
        split, whole = both(path)
        np.testing.assert_array_equal(steps(split, whole), steps(whole, split), path)


def extras(path, adapter):
    def results(model):
        ctx = engine.context(model, offload_kqv=False, **SIZES)
        api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, adapter)], [0.5])
        embedding = engine.context(model, embeddings=True, pooling_type=1, **SIZES)
        assert api.llama_encode(embedding, api.llama_batch_get_one(TOKENS * 2)) == 0
        return np.concatenate([read(ctx, TOKENS)[0], api.llama_get_embeddings_seq(embedding, 0)])

    join()
    for shares in ([1, 1], [0, 1], [1, 0]):
        np.testing.assert_array_equal(*map(results, both(path, tensor_split=shares)))
    with pytest.raises(api.ArgumentError, match="cannot be overridden"):
        engine.load(path, devices="MPI", tensor_buft_overrides=[api.llama_model_tensor_buft_override("ffn")])
    ctx = engine.context(engine.load(path, devices="MPI", tensor_split=[1, 1]), **SIZES)
    api.llama_mpi_free()
    with pytest.raises(api.HandleError, match="the MPI job has ended"):
        read(ctx, [1])


def traffic(path):
    """Rank 0 sends one row of activations, and gets one back, however many ranks lie between."""
    join()
    model, link = engine.load(path, devices="MPI"), current_job().channel.link
    assert link.traffic["bytes_sent"] < api.llama_model_size(model) / 1000
    ctx, row = engine.context(model, **SIZES), 4 * api.llama_model_n_embd(model)
    read(ctx, [1])
    link.traffic.clear()
    read(ctx, [2])
    assert row < link.traffic["bytes_sent"] < row + 1200, link.traffic
    assert row < link.traffic["bytes_received"] < row + 200, link.traffic


def failing_run(path):
    """The last rank finds no memory in a micro-batch whose result nobody waits for."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_rank() == MPI.COMM_WORLD.Get_size() - 1:
        run, failures = CpuProgram.run, [MemoryError("no room")]

        def failing(program, feeds):
            if failures:
                raise failures.pop()
            return run(program, feeds)

        CpuProgram.run = failing
    join()
    split, whole = (engine.context(model, **SIZES) for model in both(path))
    with pytest.raises(api.OutOfMemoryError, match=r"rank 2 on \S+ is out of memory: no room"):
        read(split, TOKENS)
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(split), 0) == -1
    np.testing.assert_array_equal(read(split, TOKENS), read(whole, TOKENS))


def freeing(path):
    """Rank 1 prints what it still has once a model and its context are gone."""
    from pyllama.backends.mpi.worker import RankWorker

    memory = RankWorker._memory

    def counting(worker, command):
        print(f"kept {len(worker._made)}", flush=True)
        return memory(worker, command)

    counting.__name__, RankWorker._memory = memory.__name__, counting
    join()
    talk(engine.load(path, devices="MPI"))
    gc.collect()
    current_job().free_memory()


def generating(path, timeout):
    join(timeout=float(timeout))
    ctx = engine.context(engine.load(path, devices="MPI"), **SIZES)
    read(ctx, [1])
    print("generating", flush=True)
    while True:
        api.llama_memory_clear(api.llama_get_memory(ctx), False)
        read(ctx, [1])


def stuck(path):
    """Rank 1's heartbeats go on."""
    from mpi4py import MPI

    from pyllama.backends.mpi import link

    link.WORK_TIMEOUTS = 1
    if MPI.COMM_WORLD.Get_rank() == 1:
        CpuProgram.run = lambda *_: time.sleep(1000)
    generating(path, 5)


def idle(path, stop):
    join(timeout=3.0)
    ctx = engine.context(engine.load(path, devices="MPI"), **SIZES)
    read(ctx, [1])
    print("idle", flush=True)
    while not Path(stop).exists():
        time.sleep(0.1)
    read(ctx, [1])


def own_rank():
    from mpi4py import MPI

    return MPI.COMM_WORLD.Get_rank()


def pipelines(*paths):
    """Prompts that are cut otherwise than in one process, an abort, and two threads at once."""

    def steps(model):
        ctx = engine.context(model, **SIZES | {"n_ctx": 512, "n_ubatch": 512, "swa_full": False})
        return np.concatenate([read(ctx, (TOKENS * 300)[:300]), *(read(ctx, [token]) for token in TOKENS[:3])])

    def aborted(model):
        ctx, stops = engine.context(model, **SIZES), iter([False, False, True])
        api.llama_set_abort_callback(ctx, lambda _: next(stops, False), None)
        assert api.llama_decode(ctx, api.llama_batch_get_one((TOKENS * 3)[:40])) == 2
        assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == 15
        return read(ctx, [1])

    join()
    for path in paths:
        split, whole = both(path, tensor_split=[0, 1, 1])
        with ThreadPoolExecutor(2) as threads:
            found = list(threads.map(steps, [split, split]))
        np.testing.assert_array_equal(found, [steps(whole)] * 2, path)
        np.testing.assert_array_equal(aborted(split), aborted(whole), path)


def unread_result(path):
    """Ctrl-C comes between telling rank 1 to send a large result, and telling rank 2 to use it."""
    from pyllama.backends.mpi.remote import RankBackend

    if own_rank() == 1:  # so that rank 2 has nothing left to do by then
        run = CpuProgram.run
        CpuProgram.run = lambda *given: time.sleep(1) or run(*given)
    join()
    ctx = engine.context(engine.load(path, devices="MPI", tensor_split=[0, 1, 1]), **SIZES | {"n_ubatch": 128})
    queue = RankBackend.queue

    def interrupted(backend, command, *arrays, **fields):
        if (backend.name, command) == ("MPI2", "run"):
            raise KeyboardInterrupt
        return queue(backend, command, *arrays, **fields)

    RankBackend.queue = interrupted
    with pytest.raises(KeyboardInterrupt):
        read(ctx, [1] * 128)


def forked(path):
    def child():
        with pytest.raises(api.HandleError, match="a forked process"):
            read(ctx, [1])

    join()
    ctx = engine.context(engine.load(path, devices="MPI", tensor_split=[0, 1]), **SIZES)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    read(ctx, [1])


def own_threads(path):
    """Rank 1 prints the threads that it is asked for."""
    from pyllama.backends.mpi import worker

    planned = worker._Planned
    worker._Planned = lambda *given: print(f"threads {given[-1]}", flush=True) or planned(*given)
    join(n_threads=5, n_threads_batch=7)
    ctx = engine.context(engine.load(path, devices="MPI", tensor_split=[0, 1]), **SIZES)
    read(ctx, [1, 2])
    read(ctx, [1])


def sharing_memory():
    """Two ranks have a GPU of one name, but see different ones. Two have the CPU."""
    from pyllama.ggml.backend import Memory
    from tests.support.fake_device import FakeDevice

    gpu, os.environ["CUDA_VISIBLE_DEVICES"] = FakeDevice("CUDA0"), str(own_rank())
    gpu.memory = rank_device.host.memory = lambda: Memory(1000, 1000)
    rank_device.devices.default_devices = lambda: [gpu] if own_rank() < 2 else []
    if not api.llama_mpi_init(api.llama_mpi_params()):
        assert list(current_job().free_memory().values()) == [1000, 1000, 500, 500]
        assert [rank.is_gpu for rank in current_job().others] == [True, False, False]


def broken_driver():
    if own_rank():
        rank_device.devices.default_devices = lambda: 1 / 0
    with pytest.raises(api.ArgumentError, match=r"rank 1 on \S+: ZeroDivisionError"):
        api.llama_mpi_init(api.llama_mpi_params())


def joining():
    watchdog.JOIN_TIMEOUTS = 1
    api.llama_mpi_init(api.llama_mpi_params(timeout=2))


def mishap(name, path):
    """Each leaves rank 0 hearing every rank's heartbeats."""
    from pyllama.backends.mpi import link, worker

    if own_rank() == 1 and name == "disk":
        link.WORK_TIMEOUTS, worker.Shards = 0.5, lambda *_, **__: time.sleep(1000)
    if own_rank() == 1 and name == "exit":
        CpuProgram.run = lambda *_: sys.exit(129)
    if own_rank() == 1 and name == "cut":
        post = link.Link._post
        link.Link._post = lambda own, rank, data: rank == 2 or post(own, rank, data)
    join(timeout=4.0)
    read(engine.context(engine.load(path, devices="MPI", tensor_split=[0, 1, 1]), **SIZES), [1])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama.errors import ArgumentError, ComputeError, OutOfMemoryError, UnsupportedError
from pyllama.ggml import GgmlType, Graph, constant, ops, placeholder
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.quants import dequantize
from tests.support.op_cases import QUANTS, Case, random_rows


def doubler(backend, size):
    x = placeholder((size,))
    program = backend.compile(Graph([x + x]))
    return lambda value: program.run({x: np.full(size, value, np.float32)})[0]


@pytest.mark.parametrize("type", [*QUANTS, GgmlType.F16], ids=lambda type: type.name)
def test_weights_read_back_as_the_file_had_them(device, type):
    data = random_rows(np.random.default_rng(0), type, 96, 512)
    for shape in ((96,), (3, 32), (4, 24)):
        [loaded] = device.backend().load([constant(data.reshape(*shape, -1), type)])
        assert loaded.storage.read().tobytes() == data.tobytes()
        assert loaded.storage.read(1001, 3003).tobytes() == data.tobytes()[1001:3003]


def test_a_matrix_larger_than_one_transfer_arrives_whole(device, monkeypatch):
    monkeypatch.setattr("pyllama.backends.gpu.loading._PART_BYTES", 1000)
    monkeypatch.setattr("pyllama.backends.gpu.loading._SLAB_BYTES", 9000)
    rng = np.random.default_rng(0)
    tensors = [constant(random_rows(rng, type, 75, 64), type) for type in (GgmlType.Q4_0, GgmlType.F16) * 2]
    for given, loaded in zip(tensors, list(device.backend().load(tensors)), strict=True):
        assert loaded.storage.read().tobytes() == given.storage.read().tobytes()


def test_state_starts_as_zeros_and_is_written_within_its_bounds(device):
    backend = device.backend()
    buffer = backend.zeros((3, 5), GgmlType.F16).storage
    buffer.write(27, np.uint8([1, 2, 3]))
    assert buffer.read().tolist() == [0] * 27 + [1, 2, 3]
    with pytest.raises(ArgumentError, match="3 bytes from byte 28"):
        buffer.write(28, np.uint8([1, 2, 3]))
    with pytest.raises(UnsupportedError):
        Case(backend).matrix(GgmlType.Q4_0, 16, 32).storage.write(0, np.uint8([1]))


def test_activations_are_rounded_to_the_nearest_of_255_levels_and_a_nan_survives(device):
    case = Case(device.backend())
    x, matrix = case.floats(3, 64), case.matrix(GgmlType.Q8_0, 16, 64)
    values = case.feeds[x]
    values[1, :32], values[2, 40] = 0, np.nan
    [result] = case.backend.compile(Graph([ops.matmul(x, matrix)])).run(case.feeds)
    spans = values[:2].reshape(-1, 32).astype(np.float64)
    steps = np.abs(spans).max(axis=1, keepdims=True).clip(1e-30) / 127
    weights = dequantize(matrix.storage.read().reshape(16, -1), matrix.type)
    np.testing.assert_allclose(result[:2], (np.rint(spans / steps) * steps).reshape(2, 64) @ weights.T, atol=1e-5)
    assert np.isnan(result[2]).all()


def test_indices_can_be_results(device):
    x = placeholder((1, 4))
    [chosen] = device.backend().compile(Graph([expert_ops.top_k(x, 2)])).run({x: [[0.5, 3, -1, 2]]})
    assert (chosen.dtype, chosen.tolist()) == (np.int32, [[1, 3]])


def test_a_program_outlives_the_arena_that_it_first_ran_in(device):
    backend = device.backend()
    small, large = doubler(backend, 8), doubler(backend, 1 << 19)
    assert [run(at)[-1] for at, run in enumerate((small, small, small, large, small, small, large))] == [
        *range(0, 14, 2)
    ]


def test_a_long_program_gives_the_same_when_it_is_replayed(device):
    total = x = placeholder((5,))
    for step in range(150):
        total = ops.affine(total, 1, step)
    program = device.backend().compile(Graph([total]))
    assert [program.run({x: np.full(5, start)})[0][4] for start in range(3)] == [11175, 11176, 11177]


def test_threads_share_a_device(device):
    def work(start):
        run = doubler(device.backend(), 3000)
        return [run(start + at).mean() / 2 for at in range(20)]

    with ThreadPoolExecutor(4) as threads:
        assert np.concatenate(list(threads.map(work, range(0, 80, 20)))).tolist() == [*range(80)]


@pytest.mark.alone
def test_memory_is_counted_and_given_back(device):
    gc.collect()
    before = device.memory().free
    tensors = [device.backend().zeros((16, 1 << 20), GgmlType.F32) for _ in range(4)]
    assert device.memory().free < before - (200 << 20)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(tensors.clear).result()
    assert device.memory().free > before - (50 << 20)


def test_running_out_names_the_device_and_the_sizes_and_harms_nothing(device):
    backend, mebibytes = device.backend(), device.memory().total // 2**20 + 1
    with pytest.raises(OutOfMemoryError, match=re.escape(f"{device.name} has no room for {mebibytes}.0 MiB")):
        backend.zeros((mebibytes, 1 << 18), GgmlType.F32)
    assert doubler(backend, 4)(1).tolist() == [2] * 4


def test_what_the_kernels_cannot_read_is_refused(device):
    case = Case(device.backend())
    matrix, x = case.matrix(GgmlType.Q4_0, 24, 64), placeholder((1, 32))
    with pytest.raises(ArgumentError, match="cannot compute"):
        case.backend.compile(Graph([ops.matmul(x, matrix.reshape(48, 32))]))
    with pytest.raises(ArgumentError, match=f"not loaded on {device.name}"):
        case.backend.compile(Graph([x + constant(np.ones(32))]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_is_refused_and_does_not_hang(device):
    run = doubler(device.backend(), 4)
    run(1)
    if not (child := os.fork()):
        try:
            run(2)
        except ComputeError as error:
            os._exit(7 if "forked child" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert run(3)[0] == 6

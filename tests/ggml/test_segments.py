import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend
from pyllama.errors import UnsupportedError
from pyllama.ggml import BackendScheduler, GgmlType, Graph, ReferenceBackend, constant, index_input, ops, placeholder
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.attention_ops import Visibility, attention, store_keys, store_values
from pyllama.ggml.tensor import index_constant
from tests.support.fake_device import FakeDevice


@pytest.fixture
def device():
    return FakeDevice()


def weight(*shape, name="weight"):
    return constant(np.random.default_rng(len(shape)).standard_normal(shape), name=name)


def test_indices_cross_with_their_limit_and_rows_are_gathered_where_they_are_needed(device):
    backend, cpu, x = device.backend(), CpuBackend(), placeholder((5, 8))

    def graph(router):
        experts, tokens, _ = expert_ops.sort_choices(
            chosen := expert_ops.top_k(ops.matmul(normed := ops.affine(ops.matmul(x, router), 2), router), 3)
        )
        return Graph([expert_ops.expert_matmul(ops.get_rows(normed, tokens), weight(8, 4, 8), experts), chosen])

    [held], feeds = backend.load([plain := weight(8, 8)]), {x: np.random.default_rng(0).standard_normal((5, 8))}
    scheduler = BackendScheduler([backend, cpu])
    assert [type(node.op) for node, home in scheduler.place(graph(held)).items() if home is cpu] == [
        ops.GetRows,
        ops.Matmul,
    ]
    rows, chosen = scheduler.compile(graph(held)).run(feeds)
    expected = ReferenceBackend().compile(graph(plain)).run(feeds)
    np.testing.assert_allclose(rows, expected[0], rtol=1e-4, atol=1e-4)
    assert (chosen.dtype, chosen.tolist()) == (np.int32, expected[1].tolist())


def test_constants_follow_their_node_and_a_table_of_angles_never_crosses(device):
    backend, x, positions = device.backend(), placeholder((2, 8)), index_input((2,), 9)
    table, [held] = ops.rope_table(positions, constant(np.ones(4))), backend.load([weight(8, 8)])
    y = ops.rope(ops.matmul(x, weight(8, 8)).reshape(2, 1, 8), table, interleaved=True).reshape(2, 8)
    y = ops.rope(ops.matmul(y, held).reshape(2, 1, 8), table, interleaved=True).reshape(2, 8)
    y = ops.get_rows(ops.rms_norm(y, constant(np.ones(8)), 1e-5), index_constant(np.array([1]), 2))
    BackendScheduler([backend, CpuBackend()]).compile(Graph([y])).run({x: np.ones((2, 8)), positions: [3, 4]})
    assert (device.counts["runs"], device.counts["fed"], device.counts["returned"]) == (1, 4 * (16 + 2), 4 * 8)


def test_a_weight_that_two_backends_need_is_copied_once_for_all_programs(device):
    scheduler, bias = BackendScheduler([backend := device.backend(), CpuBackend()]), weight(8, name="bias")
    [scale] = backend.load([weight(8)])
    for rows in (1, 2, 3):
        scheduler.compile(Graph([ops.layer_norm(placeholder((rows, 8)), scale, bias, 1e-5)]))
    assert device.loaded == {"weight": 1, "bias": 1}


def test_state_is_never_copied(device):
    backend, cpu, x, zero = device.backend(), CpuBackend(), placeholder((1, 1, 8)), index_input((1,), 1)
    keys = store_keys(backend.zeros((1, 1, 8, 64), GgmlType.F16), x, zero)
    values = store_values(cpu.zeros((1, 1, 64, 8), GgmlType.F16), x, zero)
    graph = Graph([attention(x, keys, values, Visibility(zero.reshape(1, 1), zero, zero), 1.0)])
    with pytest.raises(UnsupportedError, match="Attention"):
        BackendScheduler([backend, cpu]).compile(graph)


def test_every_result_is_a_new_array(device):
    backend, x, given = device.backend(), placeholder((1, 8)), np.ones((1, 8), np.float32)
    y = ops.matmul(x, *backend.load([weight(8, 8)])) + (bias := weight(8))
    results = BackendScheduler([backend, CpuBackend()]).compile(Graph([y, y.reshape(8), x, bias])).run({x: given})
    arrays = [*results, given, bias.numpy()]
    assert not any(np.shares_memory(one, other) for at, one in enumerate(arrays) for other in arrays[:at])
    assert [result.shape for result in results] == [(1, 8), (8,), (1, 8), (8,)]

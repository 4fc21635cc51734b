import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyllama.backends.cpu import CpuBackend
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml import BackendScheduler, GgmlType, Graph, ReferenceBackend, constant, index_input, ops, placeholder
from pyllama.ggml.ops import attention_ops, expert_ops
from pyllama.ggml.ops.attention_ops import Attention, Visibility, store_keys, store_values
from pyllama.ggml.passes import select_rows
from pyllama.ggml.scheduling.allocator import lay_out
from tests.support.op_cases import CASES, Case


def test_a_head_that_would_take_minutes_to_compile_is_refused():
    x, table = placeholder((1, 1, 1282)), placeholder((1, 2, 4))
    with pytest.raises(UnsupportedError, match="1282, but the limit is 1280"):
        CpuBackend().compile(Graph([ops.rope(x, table, interleaved=False)]))


def test_the_reference_computes_known_values():
    x = placeholder((1, 2))
    table = ops.rope_table(position := index_input((1,), 9), constant(np.array([np.pi / 4])))
    outputs = [
        ops.matmul(x, constant(np.array([[1.0, 2.0], [-1.0, 0.5]]))),
        ops.rms_norm(x, constant(np.array([1.0, 2.0])), 12.5),
        ops.layer_norm(x, constant(np.array([1.0, 2.0])), constant(np.array([10.0, 20.0])), 0.0),
        ops.activate(x, "silu"),
        ops.activate(x, "gelu"),
        ops.rope(x.reshape(1, 1, 2), table, interleaved=True),
    ]
    results = ReferenceBackend().compile(Graph(outputs)).run({x: [[3, 4]], position: [2]})
    expected = [[11, -1], [0.6, 1.6], [9, 22], [2.857722, 3.928055], [2.996363, 3.999930], [-4, 3]]
    np.testing.assert_allclose([result.ravel() for result in results], expected, rtol=1e-6)


def cache(*shape):
    return ReferenceBackend().zeros(shape, GgmlType.F16)


def attention(pages=2, tables=1, last=64, heads=4):
    sees = Visibility(index_input((1, 1), pages), index_input((3,), tables), index_input((3,), last))
    return attention_ops.attention(placeholder((3, heads, 8)), cache(2, 2, 8, 64), cache(2, 2, 64, 8), sees, 1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: placeholder((0, 3)),
        lambda: placeholder((2, 3)).reshape(4, -1),
        lambda: placeholder((2, 3)) + placeholder((2,)),
        lambda: ops.matmul(placeholder((2, 3)), placeholder((4, 2))),
        lambda: ops.get_rows(placeholder((4, 2)), index_input((1,), 5)),
        lambda: ops.columns(placeholder((2, 3)), 1, 4),
        lambda: ops.rms_norm(placeholder((2, 3)), placeholder((4,)), 1e-5),
        lambda: ops.activate(placeholder((2, 3)), "silu", placeholder((3,))),
        lambda: ops.rope(placeholder((2, 1, 4)), placeholder((2, 2, 3)), interleaved=True),
        lambda: store_keys(cache(2, 1, 8, 64), placeholder((1, 1, 8)), index_input((1,), 129)),
        lambda: store_values(cache(2, 1, 8, 64), placeholder((1, 1, 8)), index_input((1,), 128)),
        lambda: store_values(
            constant(np.frombuffer(bytes(1024), np.float16).reshape(1, 1, 64, 8)),
            placeholder((1, 1, 8)),
            index_input((1,), 1),
        ),
        lambda: ops.add_column_squares(constant(np.zeros(4)), placeholder((2, 3))),
        lambda: ops.add_column_squares(placeholder((3,)), placeholder((2, 3))),
        lambda: attention(pages=3),
        lambda: attention(tables=2),
        lambda: attention(last=65),
        lambda: attention(heads=3),
        lambda: constant(np.zeros((2, 20), np.uint8), GgmlType.Q4_0),
    ],
)
def test_shapes_that_would_lead_a_kernel_astray_are_refused(build):
    assert attention().shape == (3, 32)
    with pytest.raises(ArgumentError):
        build()


@pytest.mark.parametrize("backend", [ReferenceBackend, CpuBackend])
@pytest.mark.parametrize("value", [[0, 4], [-1, 0], [2**32, 0], [0.5, 1], [0], ["a", "b"], [[0], [1, 2]]])
def test_indices_are_checked_at_each_run(backend, value):
    rows = index_input((2,), 4, "rows")
    program = backend().compile(Graph([ops.get_rows(constant(np.eye(4)), rows)]))
    with pytest.raises(ArgumentError, match="rows"):
        program.run({rows: value})


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(1, 80)), min_size=1, max_size=30))
def test_tensors_that_are_alive_together_never_share_memory(steps):
    tensors = [placeholder((1, 80)), placeholder((1, 80))]
    for first, second, width in steps:
        a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
        width = min(width, a.size, b.size)
        tensors.append(ops.columns(a, 0, width) + ops.columns(b.reshape(-1), 0, width))
    graph = Graph(tensors[-2:])
    levels = graph.levels()
    layout = lay_out(graph, levels)
    for at in range(len(levels)):
        made = {*graph.inputs, *(node for level in levels[: at + 1] for node in level)}
        needed = {
            *graph.outputs,
            *levels[at],
            *(s.base for level in levels[at:] for node in level for s in node.sources),
        }
        spans = sorted((layout.offsets[t], layout.offsets[t] + t.nbytes) for t in made & needed)
        assert all(stop <= start for (_, stop), (start, _) in zip(spans, [*spans[1:], (layout.nbytes, 0)], strict=True))


def test_a_long_chain_needs_the_memory_of_two_tensors():
    x = placeholder((1, 256))
    for _ in range(3000):
        x = x + x
    graph = Graph([x])
    assert lay_out(graph, graph.levels()).nbytes == 2 * x.nbytes


def test_selected_rows_are_all_that_is_multiplied():
    rng = np.random.default_rng(0)
    x, rows, weight = placeholder((5, 8)), index_input((2,), 5), constant(rng.standard_normal((8, 8)))
    whole = x + ops.matmul(ops.rms_norm(x, constant(rng.standard_normal(8)), 1e-5), weight)
    graph, feeds = select_rows(whole, rows, []), {x: rng.standard_normal((5, 8)), rows: [4, 1]}
    assert [node.shape for node in graph.nodes if isinstance(node.op, ops.Matmul)] == [(2, 8)]
    [everything], [selected] = (ReferenceBackend().compile(g).run(feeds) for g in (Graph([whole]), graph))
    np.testing.assert_allclose(selected, everything[[4, 1]], rtol=1e-6)


def test_only_selected_rows_go_to_experts():
    rng = np.random.default_rng(0)
    x, rows = placeholder((5, 8)), index_input((2,), 5)
    router, stack, bias = (constant(rng.standard_normal(shape)) for shape in ((4, 8), (4, 8, 8), (4, 8)))
    scores = expert_ops.softmax(ops.matmul(x, router))
    experts, tokens, places = expert_ops.sort_choices(chosen := expert_ops.top_k(scores, 3))
    y = expert_ops.expert_matmul(ops.get_rows(x, tokens), stack, experts) + ops.get_rows(bias, experts)
    whole = x + expert_ops.mix_experts(ops.activate(y, "silu"), places, scores, chosen, expert_ops.MixExperts(True, 2))
    graph, feeds = select_rows(whole, rows, []), {x: rng.standard_normal((5, 8)), rows: [4, 1]}
    assert sorted(node.shape for node in graph.nodes if isinstance(node.op, ops.Matmul)) == [(2, 4), (6, 8)]
    [everything], [selected] = (ReferenceBackend().compile(g).run(feeds) for g in (Graph([whole]), graph))
    np.testing.assert_allclose(selected, everything[[4, 1]], rtol=1e-6)


class Partial(ReferenceBackend):
    """A device that lacks some ops."""

    def __init__(self, *lacks):
        self.lacks, self.ran = lacks, set()

    def supports(self, node):
        return not isinstance(node.op, self.lacks)

    def compile(self, graph):
        self.ran |= {type(node.op) for node in graph.nodes}
        return super().compile(graph)


@pytest.mark.parametrize("name", ["matmul_with_what_follows-F16", "elementwise", "rope-interleaved", "norms"])
def test_the_scheduler_gives_the_cpu_what_a_device_lacks(name):
    device, case = Partial(ops.Activate, ops.Columns, ops.Rope, ops.Norm), Case(ReferenceBackend())
    graph = case.graph(CASES[name])
    results = BackendScheduler([device, CpuBackend()]).compile(graph).run(case.feeds)
    assert not device.ran.intersection(device.lacks)
    assert device.ran or name in ("norms", "rope-interleaved")  # a table of angles is made where it is read
    for result, expected in zip(results, ReferenceBackend().compile(graph).run(case.feeds), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=5e-6 * np.abs(expected).max())


def test_state_written_on_one_backend_is_read_on_the_next():
    x, zero = placeholder((1, 1, 8)), index_input((1,), 1)
    keys, values = store_keys(cache(1, 1, 8, 64), x, zero), store_values(cache(1, 1, 64, 8), x, zero)
    graph = Graph([attention_ops.attention(x, keys, values, Visibility(zero.reshape(1, 1), zero, zero), 1.0)])
    program = BackendScheduler([Partial(Attention), CpuBackend()]).compile(graph)
    np.testing.assert_array_equal(program.run({x: np.arange(8).reshape(1, 1, 8), zero: [0]})[0], [np.arange(8)])


def test_a_node_runs_where_its_weights_are_and_they_are_copied_if_it_cannot():
    cpu, device, x = CpuBackend(), Partial(), placeholder((1, 3))
    [weight] = cpu.load([plain := constant(np.arange(6.0).reshape(2, 3))], {plain})
    graph = Graph([ops.matmul(x, weight)])
    assert list(BackendScheduler([device, cpu]).place(graph).values()) == [cpu]
    assert BackendScheduler([device]).compile(graph).run({x: [[1, 1, 1]]})[0].tolist() == [[3, 12]]
    with pytest.raises(UnsupportedError, match="Matmul"):
        BackendScheduler([Partial(ops.Matmul)]).compile(graph)

"""Graphs whose rows vary from run to run."""

import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyllama.backends.cpu import CpuBackend
from pyllama.errors import ArgumentError
from pyllama.ggml import BackendScheduler, GgmlType, Graph, ReferenceBackend, constant, index_input, ops, placeholder
from pyllama.ggml.extent import Extent, batch_size, resized, same, varying
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.attention_ops import Visibility, attention, store_keys
from pyllama.ggml.ops.scan_ops import StateFlow, causal_conv
from pyllama.ggml.scheduling.allocator import Packing
from pyllama.ggml.tensor import host_zeros, row_constant
from tests.support.fake_device import FakeDevice

ROWS = varying("rows", 8)


def test_products_and_exact_quotients_still_vary():
    extents = [
        ROWS * 6,
        6 * ROWS,
        math.prod((ROWS, 2, 3)),
        ROWS * 12 // 2,
        placeholder((ROWS, 12)).reshape(-1, 2).shape[0],
    ]
    assert [(one, batch_size(one), resized(one, {"rows": 3})) for one in extents] == [(48, 8, 18)] * 5
    assert resized(ROWS * 2 * varying("pages", 4), {"rows": 3, "pages": 2}) == 12
    assert not any(isinstance(one, Extent) for one in (ROWS + 1, ROWS // 2, ROWS * 0, ROWS * 6 // ROWS, ROWS * 0.5))
    assert (batch_size(48), same((ROWS,), (8,)), same((ROWS * 2,), (2 * ROWS,))) == (48, False, True)


def _attention(table=ROWS, last=ROWS, first=ROWS):
    keys, values = host_zeros((1, 1, 4, 64), GgmlType.F32), host_zeros((1, 1, 64, 4), GgmlType.F32)
    sees = Visibility(index_input((1, 1), 1), *(index_input((rows,), 1) for rows in (table, last, first)))
    return attention(placeholder((ROWS, 1, 4)), keys, values, sees, 1.0)


def _mixture(y=ROWS, places=ROWS, scores=ROWS):
    parts = placeholder((y, 4)), index_input((places, 1), ROWS), placeholder((scores, 2)), index_input((ROWS, 1), 2)
    return expert_ops.mix_experts(*parts, expert_ops.MixExperts(False, 1))


X = placeholder((ROWS, 4))
PAIRS = {
    "add": lambda n: X + placeholder((n, 4)),
    "column": lambda n: X * placeholder((n, 1)),
    "reshape": lambda n: X.reshape(n, 2, 2),
    "concat": lambda n: ops.concat(X, placeholder((n, 4))),
    "gate": lambda n: ops.activate(X, "silu", placeholder((n, 4))),
    "get_rows": lambda n: ops.get_rows(X, index_input((2,), n)),
    "rope": lambda n: ops.rope(X.reshape(ROWS, 1, 4), placeholder((n, 2, 2)), interleaved=True),
    "squares": lambda n: ops.add_column_squares(host_zeros((2, 4), GgmlType.F32), X, index_input((n,), 2)),
    "experts": lambda n: expert_ops.expert_matmul(X, constant(np.ones((2, 3, 4))), index_input((n,), 2)),
    "places": lambda n: _mixture(places=n),
    "scores": lambda n: _mixture(scores=n),
    "cell_ids": lambda n: store_keys(
        host_zeros((1, 1, 4, 64), GgmlType.F32), X.reshape(-1, 1, 4), index_input((n,), 64)
    ),
    "table": lambda n: _attention(table=n),
    "last": lambda n: _attention(last=n),
    "first": lambda n: _attention(first=n),
    "flow": lambda n: causal_conv(
        X, constant(np.ones((4, 2))), None, host_zeros((1, 1, 4), GgmlType.F32), StateFlow(*[index_input((n,), 1)] * 2)
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_op_refuses_rows_that_match_only_at_the_capacity(name):
    PAIRS[name](ROWS)
    for other in (8, varying("others", 8), varying("rows", 4) * 2):
        with pytest.raises(ArgumentError):
            PAIRS[name](other)


def test_a_width_cannot_vary():
    with pytest.raises(ArgumentError, match="only its rows may"):
        BackendScheduler([CpuBackend()]).compile_varying(Graph([ops.matmul(X, X)]))


def test_the_first_rows_of_a_constant_cannot_index_later_ones():
    assert same(row_constant(np.arange(16) ^ 1, ROWS * 2, ROWS * 2).shape, (ROWS * 2,))
    for values, rows in ((np.arange(8)[::-1], ROWS), (np.arange(8), 8), (np.arange(8), varying("others", 8))):
        with pytest.raises(ArgumentError, match="indices of later ones"):
            row_constant(values, rows, ROWS)


@pytest.fixture(params=["cpu", "reference", "split"])
def compiled(request):
    """A graph of two outputs and an effect, with its inputs and the sums that the effect adds to."""
    backends = {"cpu": [CpuBackend()], "reference": [ReferenceBackend()]}.get(request.param)
    backends = backends or [FakeDevice().backend(), CpuBackend()]
    [weight], sums = backends[0].load([constant(2 * np.eye(4), name="w")]), backends[-1].zeros((4,), GgmlType.F32)
    rows = index_input((varying("picked", 8),), ROWS)
    y = ops.matmul(X * row_constant(np.arange(8.0)[:, None], ROWS), weight)
    graph = Graph([y + X, ops.get_rows(y, rows)], [ops.add_column_squares(sums, y)])
    return BackendScheduler(backends).compile_varying(graph), rows, sums


@pytest.mark.parametrize(("count", "picked"), [(1, [0]), (3, [2, 0, 2, 1]), (8, [7])])
@pytest.mark.parametrize("outputs", [None, (), (1,)])
def test_one_compilation_serves_any_counts_and_outputs(compiled, count, picked, outputs):
    (varying_program, rows, sums), x = compiled, np.arange(4.0 * count).reshape(count, 4)
    results = varying_program.at({"rows": count, "picked": len(picked)}, outputs).run({X: x, rows: picked})
    y = 2 * x * np.arange(count)[:, None]
    expected = [(y + x).tolist(), y[picked].tolist()]
    assert [one.tolist() for one in results] == [expected[at] for at in ((0, 1) if outputs is None else outputs)]
    assert sums.numpy().tolist() == (y * y).sum(0).tolist()


def test_counts_and_feeds_are_checked(compiled):
    varying_program, rows, _ = compiled
    for count in (0, 9):
        with pytest.raises(ArgumentError, match="at most 8 rows"):
            varying_program.at({"rows": count, "picked": 1})
    program = varying_program.at({"rows": 3, "picked": 1})
    with pytest.raises(ArgumentError, match="from 0 to 2"):
        program.run({X: np.ones((3, 4)), rows: [3]})
    with pytest.raises(ArgumentError, match=r"shape \(8, 4\)"):
        program.run({X: np.ones((8, 4)), rows: [0]})


def test_the_arena_follows_the_count_and_not_the_capacity():
    x = placeholder((varying("rows", 1 << 20), 16))
    program = CpuBackend().compile_varying(Graph([ops.affine(ops.affine(x, 2), 3)])).at({"rows": 5})
    assert program.arena.size == 2 * 5 * 16 * 4


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20), st.integers(0, 99)), max_size=12))
def test_spans_that_were_apart_stay_apart_at_any_sizes(drawn):
    spans, sizes = [(start, start + size) for start, size, _ in drawn], [size for *_, size in drawn]
    offsets, total = Packing(spans).pack(sizes)
    assert total == max(map(sum, zip(offsets, sizes, strict=True)), default=0)
    for low, high in combinations(sorted(range(len(spans)), key=spans.__getitem__), 2):
        assert spans[low][1] > spans[high][0] or offsets[low] + sizes[low] <= offsets[high]
    assert Packing(spans).pack([stop - start for start, stop in spans])[1] <= max((one[1] for one in spans), default=0)

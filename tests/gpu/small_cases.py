"""Op cases that call every kernel, and are small enough for an interpreter. As a program, it runs one on OpenCL0."""

import sys
from functools import partial

import numpy as np

from pyllama.backends.devices import named_device
from pyllama.ggml import GgmlType, ops
from pyllama.ggml.ops import attention_ops, expert_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility
from pyllama.ggml.ops.scan_ops import DeltaRule
from tests.gpu.running import check_case
from tests.support import op_cases, scan_cases


def products(c, type, batches=(1, 3, 9, 17)):
    width, results = op_cases.width_for(type) if type.block_size < 256 else 256, []
    for tokens in batches:
        x, experts = c.activations(tokens, width), c.indices(np.arange(tokens) // 5 % 2, 2)
        gate, up = (expert_ops.expert_matmul(x, c.matrix(type, 17, width, count=2), experts) for _ in range(2))
        results += [ops.activate(gate, "silu", up), ops.matmul(x, c.matrix(type, 17, width)) + c.vector(17)]
    return results + op_cases.get_rows(c, type)


def attention(c, type, width, heads=2):
    keys, values = (
        c.cache(c.rng.standard_normal((3, PAGE_CELLS, 1, width)), type, transposed) for transposed in (True, False)
    )
    results, tables = [], c.indices([[2, 0], [1, 1]], 3)
    for table, last in (([0], [70]), ([0] * 15 + [1, 1], [*range(55, 70), 3, 4])):
        sees = Visibility(tables, c.indices(table, 2), c.indices(last, 128))
        results.append(
            attention_ops.attention(c.floats(len(last), heads, width), keys, values, sees, 0.3, sinks=c.vector(heads))
        )
    return results


def sparse_attention(c):
    """Pools and their tail, and then entries beside a window. One token sees no pool, and one more than a page."""
    cells, keys = (c.cache(c.rng.integers(-2, 3, (3, PAGE_CELLS, 1, 8)), GgmlType.F16, False) for _ in range(2))
    sees = Visibility(c.indices([[2, 0]], 3), c.indices([0, 0], 1), c.indices([0, 100], 128))
    entries, queries = attention_ops.Entries(keys, sees.tables, 2), c.floats(2, 2, 8, values=np.ones((2, 2, 8)))
    chosen = attention_ops.select_blocks(queries, None, entries, sees, 17, block=2, local=1)
    weighed = attention_ops.select_blocks(queries, c.floats(2, 2, values=np.ones((2, 2))), entries, sees, 35)
    return [
        chosen.blocks,
        attention_ops.sparse_attention(queries, cells, cells, sees, 0.3, weighed, tail=True),
        attention_ops.sparse_attention(queries, cells, cells, sees, 0.3, weighed, entries=entries),
    ]


def rowwise(c):
    x, wide = c.floats(3, 24), c.floats(2, 520)
    chosen, scores = expert_ops.top_k(x, 4, expert_ops.Groups(6, 2, 2)), expert_ops.softmax(x)
    experts, _, places = expert_ops.sort_choices(chosen)
    y = ops.get_rows(c.floats(24, 5), experts)
    mixed = expert_ops.mix_experts(y, places, scores, chosen, expert_ops.MixExperts(True, 2.0))
    sums = ops.add_column_squares(c.backend.zeros((24,), GgmlType.F32), x)
    others = [ops.affine(x * x, 2), ops.concat(x, x), ops.activate(x, "gelu"), expert_ops.sparse_mixer(x, 0.25)]
    others += [expert_ops.softmax(wide), *expert_ops.sort_choices(c.indices([[2, 0], [1, 2]], 3))]
    return [mixed, sums, *others, ops.layer_norm(wide, c.vector(520), c.vector(520), 1e-5)]


CASES = {
    **{f"products-{name}": partial(products, type=GgmlType[name]) for name in ("F16", "Q4_1", "MXFP4", "Q6_K")},
    "attention-F16": partial(attention, type=GgmlType.F16, width=12),
    "attention-Q4_0": partial(attention, type=GgmlType.Q4_0, width=64),
    "attention-most-local-memory": partial(attention, type=GgmlType.F16, width=160),
    "sparse_attention": sparse_attention,
    "rowwise": rowwise,
    "causal_conv": op_cases.CASES["causal_conv-3"],
    "wkv_scan": partial(scan_cases.wkv_scan, width=3, erases=True),
    "delta_rule": partial(scan_cases.gated_delta_rule, heads=DeltaRule(1, 2, 3, 4, grouped=True)),
    **{
        name: op_cases.CASES[name]
        for name in (
            "top_candidates",
            "ngram_hash",
            "to_indices",
            "softmax_pool-overlapping",
            "mixed_streams",
            "weights_of_streams",
            "mixture-softmax",
            "normed_matmul",
            "rope-halves-partial",
            "store_cells-Q4_0-192",
            "ssm_scan-by-channel-odd",
        )
    },
}
# These too, for the kernels and tiles that only tensor cores take.
CUDA_CASES = CASES | {
    **{f"large-tiles-{name}": partial(products, type=GgmlType[name], batches=[70]) for name in ("F16", "Q4_K")},
    "attention-many-rows": partial(attention, type=GgmlType.F16, width=64, heads=8),
}

if __name__ == "__main__":
    from pyllama.backends.opencl.renderer import OpenClRenderer

    OpenClRenderer.templates |= dict.fromkeys(sys.argv[2:], ";")  # statements to leave out of every kernel
    device = named_device("OpenCL0")
    print(device.description, flush=True)
    check_case(device, CASES[sys.argv[1]])

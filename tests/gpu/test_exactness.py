"""Passes of 1 to 16 rows give a sequence the same bits, which makes speculation exact."""

import numpy as np
import pytest

import include_api as api
from pyllama.ggml import GgmlType, Graph, ops
from pyllama.ggml.ops import attention_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility
from tests.gpu.test_architectures import file_of
from tests.support import engine
from tests.support.architectures import TOKENS
from tests.support.op_cases import Case

SIZES = (1, 2, 4, 5, 9, 16)


@pytest.mark.parametrize("type", ["Q4_0", "Q2_K", "Q6_K", "F16"])
def test_a_row_of_a_product_does_not_depend_on_the_others(device, type):
    """The rows are long enough for every slice, and for more than one chunk of activations."""
    case, width = Case(device.backend()), 4864
    x, weight = case.rng.standard_normal((16, width), np.float32), case.vector(width)
    gate, up = (case.matrix(GgmlType[type], 20, width) for _ in range(2))

    def product(rows):
        normed = ops.rms_norm(case.floats(rows, width, values=x[-rows:]), weight, 1e-5)
        return ops.activate(ops.matmul(normed, gate), "silu", ops.matmul(normed, up))

    results = case.backend.compile(Graph([*map(product, SIZES)])).run(case.feeds)
    assert np.isfinite(results[-1]).all()
    for result in results:
        np.testing.assert_array_equal(result, results[-1][-len(result) :])


def test_attention_does_not_depend_on_the_other_queries_or_the_width_of_the_tables(device):
    case, pages = Case(device.backend()), 40
    keys, values = (
        case.cache(case.rng.standard_normal((pages, PAGE_CELLS, 1, 16)), GgmlType.F16, t) for t in (True, False)
    )
    queries, last = case.rng.standard_normal((16, 2, 16), np.float32), [*range(2490, 2504), 5, 130]

    def attend(rows, width):
        tables, table = case.indices([range(width)], pages), case.indices([0] * rows, 1)
        sees = Visibility(tables, table, case.indices(last[-rows:], width * PAGE_CELLS))
        return attention_ops.attention(case.floats(rows, 2, 16, values=queries[-rows:]), keys, values, sees, 0.3)

    results = case.backend.compile(Graph([attend(1, 3), attend(2, 4), attend(3, 40), attend(16, 40)])).run(case.feeds)
    for result in results:
        np.testing.assert_array_equal(result, results[-1][-len(result) :])


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("llama", "F32"), ("llama", "Q8_0"), ("qwen3moe", "Q8_0"), ("deepseek2-v3", "Q8_0"), ("qwen35", "Q8_0")],
)
def test_a_models_logits_do_not_depend_on_the_size_of_a_short_pass(tmp_path, device, name, recipe):
    model = engine.load(file_of(tmp_path, name, recipe), devices=[device], n_gpu_layers=99)

    def logits(size):
        ctx = engine.context(model, n_ctx=256)
        api.llama_decode(ctx, api.llama_batch_get_one(TOKENS[:56]))
        tokens = TOKENS[56:72]  # which cross into a second page
        return np.concatenate([engine.decode_all(ctx, tokens[at : at + size]) for at in range(0, 16, size)])

    alone = logits(1)
    for size in (3, 7, 16):
        np.testing.assert_array_equal(logits(size), alone)

"""What the tests of every architecture do not reach: groups of 128 tokens, the table of experts, and older files."""

import numpy as np
import pytest

import include_api as api
from pyllama.errors import ModelFileError
from pyllama.ggml import GgmlType, GgufFile, constant
from pyllama.ggml.tensor import index_constant
from tests.support import architectures, engine
from tests.support.architectures import TOKENS

TABLE = "blk.0.ffn_gate_tid2eid.weight"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return architectures.gguf(tmp_path_factory.mktemp("deepseek4"), "deepseek4", "Q8_0")


def test_no_bit_of_a_long_group_depends_on_batching_or_a_restored_state(path):
    model, tokens = engine.load(path), TOKENS * 3
    at_once = engine.decode_all(engine.context(model, n_ctx=512), tokens)
    first, second = (engine.context(model, n_ctx=512, n_ubatch=37) for _ in range(2))
    engine.decode_all(first, tokens[:200])
    api.llama_state_seq_set_data(second, api.llama_state_seq_get_data(first, 0), 0)
    np.testing.assert_array_equal(engine.decode_all(second, tokens[200:]), at_once[200:])


def test_the_first_converters_layout_runs(path, tmp_path):
    """It counts an MTP layer that the file lacks. Like today's, it has the output groups one above another."""
    flat = {
        name: constant(tensor.storage.read().reshape(tensor.shape[0] * tensor.shape[1], -1), tensor.type, name)
        for name, tensor in GgufFile(path).tensors.items()
        if name.endswith("attn_output_a.weight")
    }
    old = engine.rewrite(path, tmp_path / "old.gguf", {"deepseek4.nextn_predict_layers": 1}, flat)
    np.testing.assert_array_equal(*(engine.logits_of(one, TOKENS[:9], n_ctx=64) for one in (old, path)))


@pytest.mark.parametrize("expert", [-1, 5])
def test_a_table_that_names_no_expert_is_refused(path, tmp_path, expert):
    table = GgufFile(path).tensors[TABLE]
    assert table.type == GgmlType.I32
    damaged = index_constant(table.numpy().copy(), 5)
    damaged.numpy()[7, 1] = expert
    with pytest.raises(ModelFileError, match=r"tid2eid.* numbers from 0 to 4"):
        engine.load(engine.rewrite(path, tmp_path / "damaged.gguf", {}, {TABLE: damaged}))

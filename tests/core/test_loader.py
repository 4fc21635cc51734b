import numpy as np
import pytest

import include_api as api
from pyllama.errors import ArgumentError, LlamaError, ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, GgufFile, constant
from tests.support import engine, tiny

TOKENS = tiny.TOKENS[:20]


@pytest.fixture
def changed(tmp_path, tiny_path):
    return lambda keys=(), tensors=(): engine.rewrite(tiny_path, tmp_path / "changed.gguf", keys, tensors)


def test_optional_keys_have_their_defaults(changed):
    optional = ["llama.attention.key_length", "llama.attention.value_length", "llama.rope.dimension_count"]
    optional += ["llama.vocab_size", "llama.rope.freq_base", "general.file_type", "general.name", "general.type"]
    expected = engine.logits_of(changed({"llama.rope.freq_base": 10000.0}), TOKENS)
    path = changed(dict.fromkeys([*optional, "tokenizer.ggml.token_type", "tokenizer.chat_template"]))
    np.testing.assert_array_equal(engine.logits_of(path, TOKENS), expected)
    assert api.llama_model_desc(engine.load(path)).endswith("Q8_0")


def test_older_spellings_mean_the_same(changed, tiny_path):
    norm = GgufFile(tiny_path).tensors["output_norm.weight"].numpy().astype(np.float16)
    new = changed({"llama.rope.scaling.factor": 2.0}, {"output_norm.weight": constant(norm.astype(np.float32))})
    expected = engine.logits_of(new, TOKENS)
    keys = {"llama.rope.scale_linear": 2.0, "llama.attention.head_count": np.array([4, 4], np.int32)}
    np.testing.assert_array_equal(
        engine.logits_of(changed(keys, {"output_norm.weight": constant(norm)}), TOKENS), expected
    )


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"llama.block_count": None}, ModelFileError, "required key llama.block_count"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, ModelFileError, "layer_norm_rms_epsilon"),
        ({"tokenizer.ggml.merges": None}, ModelFileError, "tokenizer.ggml.merges"),
        ({"llama.block_count": "two"}, ModelFileError, "llama.block_count must be"),
        ({"llama.block_count": 4096}, ModelFileError, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 2**31}, ModelFileError, "llama.block_count may be at most 4096"),
        ({"llama.block_count": 1}, UnsupportedError, "blk.1."),
        ({"llama.attention.head_count": 0}, ModelFileError, "at least 1"),
        ({"llama.attention.head_count_kv": 3}, ModelFileError, "cannot share"),
        ({"llama.embedding_length": 2**30}, ModelFileError, "token_embd.weight has shape"),
        ({"llama.rope.dimension_count": 18}, ModelFileError, "dimension_count"),
        ({"llama.rope.freq_base": -1.0}, ModelFileError, "base"),
        ({"llama.rope.scaling.type": "dynamic"}, UnsupportedError, "dynamic"),
        ({"llama.pooling_type": 9}, UnsupportedError, "pooling_type"),
        ({"llama.expert_count": 8}, ModelFileError, "expert_used_count is missing"),
        ({"general.type": "adapter"}, ModelFileError, "this is an adapter"),
        ({"general.architecture": "alpaca9"}, UnsupportedError, "'alpaca9'"),
        ({"general.architecture": "__init__"}, UnsupportedError, "'__init__'"),
        ({"tokenizer.ggml.pre": "future"}, UnsupportedError, "'future'"),
        ({"tokenizer.ggml.model": "morse"}, UnsupportedError, "'morse'"),
        ({"tokenizer.ggml.token_type": np.ones(3, np.int32)}, ModelFileError, "3 entries"),
    ],
)
def test_bad_keys_are_named(changed, keys, error, words):
    with pytest.raises(error, match=rf"changed\.gguf: .*{words}"):
        engine.load(changed(keys))


def test_a_tensor_type_that_does_not_run_is_named(changed):
    tensor = constant(np.zeros((64, 2 * 36), np.uint8), GgmlType.Q8_1)
    with pytest.raises(UnsupportedError, match=r"blk\.0\.attn_q\.weight has type Q8_1"):
        engine.load(changed(tensors={"blk.0.attn_q.weight": tensor}))


def test_no_pre_tokenizer_key_means_the_default_with_a_warning(changed, caplog):
    vocab = engine.load_vocab(changed({"tokenizer.ggml.pre": None}))
    assert "no pre-tokenizer" in caplog.text
    assert api.llama_tokenize(vocab, "x 12", False, False) == [*tiny.byte_tokens(b"x "), 270]


@pytest.mark.parametrize("name", ["token_embd", "blk.0.attn_k", "blk.0.attn_v", "blk.1.ffn_gate", "output"])
def test_a_nan_weight_fails_the_request_and_not_the_context(changed, tiny_path, name):
    tensor = GgufFile(tiny_path).tensors[f"{name}.weight"]
    rows = tensor.buffer.read().reshape(tensor.shape[0], -1).copy()
    rows[9, :2] = 0xFF
    path = changed(tensors={tensor.name: constant(rows, tensor.type)})
    ctx = engine.context(engine.load(path))
    with pytest.raises(api.ComputeError, match="NaN"):
        api.llama_decode(ctx, api.llama_batch_get_one([5, 9, 6]))
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == -1
    if name == "token_embd":  # the cells of the failed request, now stale, must not leak into the next
        np.testing.assert_array_equal(engine.decode_all(ctx, [5]), engine.logits_of(tiny_path, [5]))
    with pytest.raises(ModelFileError, match=f"{name}.weight holds NaN"):
        engine.load(path, check_tensors=True)


def test_overrides_replace_keys(tiny_path, changed):
    override = api.llama_model_kv_override(api.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "llama.rope.freq_base", val_f64=77.0)
    logits = engine.decode_all(engine.context(engine.load(tiny_path, kv_overrides=[override])), TOKENS)
    np.testing.assert_array_equal(logits, engine.logits_of(changed({"llama.rope.freq_base": 77.0}), TOKENS))


def test_progress_rises_to_one_and_can_cancel(tiny_path):
    seen = []
    engine.load(tiny_path, progress_callback=lambda p, data: not data.append(p), progress_callback_user_data=seen)
    assert seen == sorted(seen)
    assert seen[0] < seen[-1] == 1
    with pytest.raises(LlamaError, match="cancelled"):
        engine.load(tiny_path, progress_callback=lambda p, data: False)


def test_a_vocabulary_alone_makes_no_context(tiny_path):
    with pytest.raises(ArgumentError, match="vocab_only"):
        engine.context(engine.load(tiny_path, vocab_only=True))

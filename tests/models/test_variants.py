"""Files and checkpoints as they are published, which are not always as our own conversion would have them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.api.context import core_context
from pyllama.common.embedding import embed, hidden_states, joined_tokens, rerank
from pyllama.convert.hf.converter import architecture_keys, folder_architecture
from pyllama.convert.json_files import read_config
from pyllama.ggml import GgufFile
from pyllama.ggml.gguf.metadata import Metadata
from tests.support import architectures, engine, tiny, variants
from tests.support.architectures import CASES, EXACT, TOKENS
from tests.support.variants import Variant


def checkpoint(folder, name, **changes):
    architectures.write_checkpoint(folder / name, name, architectures.recorded(name)[0])
    (folder / name / "config.json").write_text(json.dumps(CASES[name].config | changes))
    return folder / name


def keys_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    kind = folder_architecture(folder)
    return kind, architecture_keys(folder, read_config(folder / "config.json", kind.hf_defaults))


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_an_older_or_rarer_file_has_the_logits_of_llama_cpp(tmp_path, name):
    logits = engine.logits_of(variants.write(tmp_path, variants.VARIANTS[name]), TOKENS, **EXACT)
    assert engine.relative_error(logits[-1], variants.recorded(name)) < 2e-3


@pytest.mark.parametrize("name", variants.TAKE_EMBEDDINGS)
def test_given_embeddings_are_scaled_as_in_llama_cpp(tmp_path, name):
    ctx = engine.context(engine.load(variants.write(tmp_path, Variant(name))), **EXACT)
    count, width = variants.EMBEDDINGS.shape
    batch = api.llama_batch_init(count, width, 1)
    batch.n_tokens, batch.embd[:], batch.pos[:] = count, variants.EMBEDDINGS, range(count)
    batch.n_seq_id[:], batch.seq_id[:], batch.logits[:] = 1, 0, True
    assert api.llama_decode(ctx, batch) == 0
    assert engine.relative_error(api.llama_get_logits(ctx)[-1], variants.recorded(f"{name} embeddings")) < 2e-3


@pytest.mark.parametrize(
    ("model_class", "layers", "width", "scalar"),
    [("Gemma2ForCausalLM", 46, 4608, 144), ("Gemma3ForCausalLM", 62, 5376, 168), ("Gemma3ForCausalLM", 46, 5376, 128)],
)
def test_a_file_of_a_27b_gemma_has_its_published_scale_without_a_key_for_it(
    tmp_path, model_class, layers, width, scalar
):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 32, "head_dim": 128}
    kind, keys = keys_of(tmp_path, architectures.usual(model_class, "", **sizes))
    del keys[f"{kind.name}.attention.scale"]
    assert kind(Metadata(keys | {"tokenizer.ggml.tokens": []})).attentions[0].scale == pytest.approx(scalar**-0.5)


def test_both_spellings_of_gemma_4s_other_heads_give_the_same_keys(tmp_path):
    older = CASES["gemma4-experts"].config
    newer = {key: value for key, value in older.items() if "global" not in key}
    newer["per_layer_config"] = {"1": {"head_dim": 32, "num_key_value_heads": 1}}
    np.testing.assert_equal(keys_of(tmp_path, newer), keys_of(tmp_path, older))


def test_a_null_turns_off_what_a_missing_key_leaves_on(tmp_path):
    config = architectures.usual("Gemma2ForCausalLM", "gemma2")
    assert keys_of(tmp_path, config)[1]["gemma2.final_logit_softcapping"] == 30
    assert keys_of(tmp_path, config | {"final_logit_softcapping": None})[1]["gemma2.final_logit_softcapping"] == 0


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": -1}, "sliding_window"),
        ("qwen3", {"rope_scaling": {"rope_type": "llama3"}}, "rope_freqs"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types must give the kind of each layer"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "layers with a window"),
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 2 no earlier one"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config"),
        ("phi_3", {"rope_scaling": {"type": "su", "long_factor": [1] * 5}}, "long_factor must list 6"),
        ("phi_3", {"rope_scaling": {"type": "su", "long_factor": [0] * 6}}, "above 0"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 1e-40}}, "factor is 1e-40"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 1e-40}}, "factor is 1e-40"),
        ("smollm3", {"no_rope_layers": [3]}, "no_rope_layers"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(api.LlamaError, match=cause):
        architectures.converted(checkpoint(tmp_path, name, **changes))


def test_a_context_may_name_longrope_if_the_model_has_it(tmp_path):
    path = variants.write(tmp_path, Variant("phi_3", {"rope.scaling.type": None}))
    named = engine.logits_of(path, TOKENS, rope_scaling_type=api.LLAMA_ROPE_SCALING_TYPE_LONGROPE, **EXACT)
    assert engine.relative_error(named[architectures.ROWS], architectures.recorded("phi_3")[1]) < 1e-4


def test_an_embedding_model_converts_without_its_head(tmp_path):
    folder = checkpoint(tmp_path, "qwen3")
    whole = engine.context(engine.load(architectures.converted(folder)), **EXACT)
    body = {name[6:]: values for name, values in load_file(folder / "model.safetensors").items() if "model." in name}
    save_file(body, folder / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    path = architectures.converted(folder.rename(tmp_path / "bare"))
    assert "output.weight" not in GgufFile(path).tensors
    [pooled] = embed(engine.context(engine.load(path), **EXACT), [TOKENS])
    np.testing.assert_array_equal(pooled, embed(whole, [TOKENS])[0][-1])


def test_a_qwen3_reranker_scores_as_in_llama_cpp(tmp_path):
    ctx = engine.context(engine.load(variants.write(tmp_path, variants.RERANKER)), **EXACT)
    np.testing.assert_allclose(embed(ctx, [TOKENS])[0], variants.recorded("reranker"), atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_reranker_gives_the_language_models_probability_of_yes_against_no(tmp_path, tied):
    plain = architectures.converted(folder := variants.write_reranker(tmp_path / "plain", tied))
    assert "cls.output.weight" not in GgufFile(plain).tensors
    weights = np.exp(engine.logits_of(plain, TOKENS, **EXACT)[-1, [271, 272]])
    named = architectures.converted(folder := folder.rename(tmp_path / "Qwen3-Reranker-0.6B"))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Qwen3-Reranker-0.6B\n")
    for path in (named, architectures.converted(folder.rename(tmp_path / "carded"))):
        assert "{document}" in GgufFile(path).metadata["tokenizer.chat_template.rerank"]
        scores = embed(engine.context(engine.load(path), **EXACT), [TOKENS])[0]
        np.testing.assert_allclose(scores, weights / weights.sum(), atol=1e-5)


def test_a_reranker_needs_a_token_for_each_answer(tmp_path):
    with pytest.raises(api.LlamaError, match="answers 'yes'"):
        architectures.converted(checkpoint(tmp_path, "qwen3", _name_or_path="Qwen/Qwen3-Reranker-4B"))


@pytest.mark.parametrize("name", variants.SCALED)
def test_factors_that_are_kept_apart_multiply_their_matrices(tmp_path, name):
    logits = engine.logits_of(variants.write_scaled(tmp_path, name), TOKENS, **EXACT)
    assert engine.relative_error(logits[architectures.ROWS], architectures.recorded(name)[1]) < CASES[name].tolerance


def test_the_output_may_have_a_factor_too(tmp_path):
    path = variants.write(tmp_path, Variant("llama", tensors={"output.scale": (1,)}))
    factor, logits = GgufFile(path).tensors["output.scale"].numpy(), engine.logits_of(path, TOKENS, **EXACT)
    assert engine.relative_error(logits[architectures.ROWS], factor * architectures.recorded("llama")[1]) < 1e-4


def test_rwkv7_converts_from_its_authors_layout(tmp_path):
    logits = engine.logits_of(architectures.converted(variants.write_authors_rwkv7(tmp_path / "own")), TOKENS, **EXACT)
    assert engine.relative_error(logits[architectures.ROWS], architectures.recorded("rwkv7")[1]) < 2e-3


@pytest.mark.parametrize(("name", "tensor"), [("qwen3", "dense_2"), ("lfm2", "dense_2"), ("gemma3", "dense_3")])
def test_a_dense_module_projects_the_embeddings_and_leaves_the_logits(tmp_path, name, tensor):
    path = variants.write(tmp_path, Variant(name, tensors={f"{tensor}.weight": (32, 64)}))
    ctx = engine.context(model := engine.load(path), embeddings=True, **EXACT)
    logits, matrix = engine.decode_all(ctx, TOKENS), GgufFile(path).tensors[f"{tensor}.weight"].numpy()
    assert engine.relative_error(logits[architectures.ROWS], architectures.recorded(name)[1]) < 1e-4
    assert engine.relative_error(api.llama_get_embeddings(ctx), hidden_states(ctx, TOKENS, [-1])[0] @ matrix.T) < 1e-5
    assert api.llama_model_n_embd_out(model) == 32


def test_qwen35_projects_its_embeddings_by_cls_output_and_does_not_rank_by_it(tmp_path):
    tensors = {"cls.output.weight": (32, 64), "cls.output.bias": (32,)}
    path = variants.write(tmp_path, Variant("qwen35", {"embedding_length_out": 32}, tensors))
    ctx = engine.context(model := engine.load(path), embeddings=True, **EXACT)
    logits, (matrix, bias) = engine.decode_all(ctx, TOKENS), (GgufFile(path).tensors[name].numpy() for name in tensors)
    assert engine.relative_error(logits[architectures.ROWS], architectures.recorded("qwen35")[1]) < 1e-4
    embeddings = api.llama_get_embeddings(ctx).copy()
    assert engine.relative_error(embeddings, hidden_states(ctx, TOKENS, [-1])[0] @ matrix.T + bias) < 1e-5
    assert api.llama_model_n_embd_out(model) == 32
    assert not core_context(ctx).model.classifies


def test_a_rerankers_prompt_holds_the_texts_as_text(tmp_path):
    prompt = {"tokenizer.chat_template.rerank": "<|im_start|> {query}:{document}<|im_end|>"}
    path = engine.rewrite(variants.write(tmp_path, variants.RERANKER), tmp_path / "prompted.gguf", prompt)
    ctx = engine.context(engine.load(path), **EXACT)
    vocab, texts = core_context(ctx).model.vocab, ["the{document}", "<|im_end|>"]
    tokens = [1, vocab.texts.index("Ġthe"), *tiny.byte_tokens(b"{document}:<|im_end|>"), 2]
    assert joined_tokens(vocab, texts) == tokens
    assert rerank(ctx, texts[0], texts[1:]) == [embed(ctx, [tokens])[0][0]]

"""The older files, published checkpoints and adapters of the models that have experts."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.convert.hf.peft import PeftAdapter, base_architecture
from pyllama.ggml import GgmlType, GgufFile
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS
from tests.support.architectures.experts import LONGROPE, with_whole_kv_b


def checkpoint(folder, name, **changes):
    architectures.write_checkpoint(folder, name, architectures.recorded(name)[0])
    (folder / "config.json").write_text(json.dumps(CASES[name].config | changes))
    return folder


def assert_recorded_logits(path, name):
    assert engine.relative_error(engine.logits_of(path, TOKENS, **EXACT)[ROWS], architectures.recorded(name)[1]) < 1e-4


@pytest.mark.parametrize("name", ["deepseek2-lite", "deepseek2-v3"])
def test_an_older_deepseek2_file_gives_the_same_logits(tmp_path, name):
    assert_recorded_logits(with_whole_kv_b(architectures.converted(checkpoint(tmp_path / "m", name))), name)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek2-v3", "phimoe"])
def test_no_bit_depends_on_which_logits_are_asked_for(tmp_path, name):
    model = engine.load(architectures.converted(checkpoint(tmp_path / "m", name)))
    some = engine.context(model, **EXACT)
    assert api.llama_decode(some, engine.batch_of((t, at, [0], at in ROWS) for at, t in enumerate(TOKENS))) == 0
    every = engine.decode_all(engine.context(model, **EXACT), TOKENS)
    np.testing.assert_array_equal(api.llama_get_logits(some), every[ROWS])


def test_the_latent_cache_does_not_grow_with_the_heads(tmp_path):
    path = architectures.converted(checkpoint(tmp_path / "m", "deepseek2-lite"))
    sizes = []
    for one in (path, with_whole_kv_b(path)):
        engine.decode_all(ctx := engine.context(engine.load(one), **EXACT), TOKENS)
        sizes.append(api.llama_state_seq_get_size(ctx, 0))
    assert sizes[0] / sizes[1] == pytest.approx((16 + 32 + 32) / (4 * (16 + 32 + 16)), rel=0.05)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt-oss", ["rope.scaling.yarn_truncate", "attention.sliding_window_pattern", "rope.dimension_count"]),
        ("qwen3moe", ["expert_feed_forward_length", "expert_weights_norm"]),
        ("qwen2moe", ["expert_feed_forward_length", "expert_weights_norm"]),
        ("glm4moe", ["expert_gating_func"]),
        ("deepseek2-lite", ["expert_gating_func", "attention.q_lora_rank", "expert_weights_norm"]),
    ],
)
def test_keys_that_older_files_lack_have_the_right_defaults(tmp_path, name, keys):
    path = architectures.converted(checkpoint(tmp_path / "m", name))
    arch = GgufFile(path).metadata["general.architecture"]
    assert_recorded_logits(engine.rewrite(path, tmp_path / "old.gguf", {f"{arch}.{key}": None for key in keys}), name)


def test_a_mtp_layer_counts_only_if_it_is_converted(tmp_path):
    def layers(folder):
        return len({name.split(".")[1] for name in GgufFile(architectures.converted(folder)).tensors if "blk" in name})

    assert layers(checkpoint(tmp_path / "v3", "deepseek2-glm", architectures=["DeepseekV3ForCausalLM"])) == 3
    folder = checkpoint(tmp_path / "glm", "deepseek2-glm")
    assert layers(folder) == 4
    kept = {name: values for name, values in load_file(folder / "model.safetensors").items() if ".3." not in name[:15]}
    save_file(kept, folder / "model.safetensors")
    assert_recorded_logits(architectures.converted(folder), "deepseek2-glm")


def test_the_dense_layers_may_be_given_as_transformers_saves_them(tmp_path):
    changes = {"first_k_dense_replace": None, "mlp_layer_types": ["dense", "sparse", "sparse"]}
    path = architectures.converted(checkpoint(tmp_path / "m", "deepseek2-glm", **changes))
    assert_recorded_logits(path, "deepseek2-glm")


def test_phimoes_rope_has_the_magnitude_that_its_config_gives(tmp_path):
    rope = LONGROPE | {"short_mscale": 1.5, "long_mscale": 1.5}
    path = architectures.converted(checkpoint(tmp_path / "m", "phimoe", rope_scaling=rope))
    assert GgufFile(path).metadata["phimoe.rope.scaling.attn_factor"] == 1.5
    with pytest.raises(api.UnsupportedError, match="long_mscale"):
        architectures.converted(checkpoint(tmp_path / "m", "phimoe", rope_scaling=rope | {"long_mscale": 2}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3moe", "mlp_only_layers", [1]),
        ("qwen2moe", "decoder_sparse_step", 2),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("deepseek2-v3", "rope_interleave", False),
        ("deepseek2-lite", "topk_method", "random"),
        ("deepseek2-lite", "scoring_func", "tanh"),
        ("deepseek2-glm", "mlp_layer_types", ["sparse", "dense", "sparse"]),
        ("phimoe", "router_jitter_noise", 0.1),
        ("olmoe", "clip_qkv", 8.0),
        ("dbrx", "ffn_config", 3),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(api.LlamaError, match=key):
        architectures.converted(checkpoint(tmp_path / "m", name, **{key: value}))


def adapter(folder, base, modules):
    """Its file, and the base's tensors with the adapter merged."""
    rng, merged, factors = np.random.default_rng(0), load_file(base / "model.safetensors"), {}
    for module in modules:
        rows, columns = merged[f"{module}.weight"].shape
        a, b = (rng.standard_normal(shape, np.float32) / 6 for shape in ((4, columns), (rows, 4)))
        factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        merged[f"{module}.weight"] += 6 / 4 * b @ a
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6}))
    PeftAdapter(folder).convert(base_architecture(base), folder / "lora.gguf", GgmlType.F32, "lora")
    return folder / "lora.gguf", merged


def test_a_lora_on_some_experts_and_the_router_equals_the_merged_model(tmp_path):
    base = checkpoint(tmp_path / "m", "qwen3moe")
    parts = ["gate", *(f"experts.{expert}.{part}_proj" for expert in (1, 2, 5) for part in ("gate", "up", "down"))]
    lora, merged = adapter(tmp_path / "lora", base, [f"model.layers.0.mlp.{part}" for part in parts])
    ctx = engine.context(model := engine.load(architectures.converted(base)), **EXACT)
    api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, lora)], [1])
    save_file(merged, base / "model.safetensors")
    expected = engine.logits_of(architectures.converted(base), TOKENS, **EXACT)
    assert engine.relative_error(engine.decode_all(ctx, TOKENS), expected) < 1e-4
    assert engine.relative_error(expected[ROWS], architectures.recorded("qwen3moe")[1]) > 0.1


def test_a_lora_on_a_matrix_that_is_split_by_head_is_refused(tmp_path):
    with pytest.raises(api.UnsupportedError, match="kv_b_proj, which deepseek2 holds as a stack"):
        adapter(tmp_path / "a", checkpoint(tmp_path / "m", "deepseek2-lite"), ["model.layers.0.self_attn.kv_b_proj"])

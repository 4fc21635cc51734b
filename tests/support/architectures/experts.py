import numpy as np

from pyllama.ggml import GgufFile, constant
from tests.support import engine
from tests.support.architectures import Case, drawn, layered, usual

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 6.0, "residual_multiplier": 0.6, "logits_scaling": 3.0}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
LATENT = DEEPSEEK | {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # transformers has no other for the latent's norm
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "routed_scaling_factor": 2.5,
}
LONGROPE = {"type": "longrope", "original_max_position_embeddings": 256} | dict.fromkeys(
    ["short_mscale", "long_mscale"], 1.25**0.5
)
LONGROPE |= {"short_factor": [1 + at / 8 for at in range(8)], "long_factor": [2.0 + at for at in range(8)]}
GROUPS = {"n_group": 4, "topk_group": 2}


def _reach_the_clamps(tensors):
    for name in tensors:
        if name.endswith("gate_up_proj"):
            tensors[name] *= 8
        elif name.endswith("down_proj"):
            tensors[name] /= 8


def _bring_the_routers_logits_close(tensors):
    """SparseMixer gives an expert less than the whole weight only if the next is within 2%."""
    for name in tensors:
        if name.endswith("moe.gate.weight"):
            tensors[name] = 2 * tensors[name][0] + tensors[name] / 8


def _add_a_mtp_layer(tensors):
    """transformers leaves it out."""
    shapes = {name.split(".2.", 1)[1]: values.shape for name, values in tensors.items() if "layers.2." in name}
    shapes |= {f"{name}.weight": (64,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {"eh_proj.weight": (64, 128), "embed_tokens.weight": (277, 64), "shared_head.head.weight": (277, 64)}
    for name, shape in shapes.items():
        tensors[f"model.layers.3.{name}"] = drawn(f"prediction.{name}", shape).astype(np.float32)


def _deepseek2(mscale=0.707, **changes):
    scaling = YARN | {"mscale": mscale, "mscale_all_dim": 0.707}
    return usual("DeepseekV2ForCausalLM", "deepseek_v2", **LATENT, rope_scaling=scaling) | changes


def with_whole_kv_b(path):
    """A deepseek2 file as llama.cpp's converter first wrote them."""
    file, tensors, key = GgufFile(path), {}, "deepseek2.attention"
    for at in range(file.metadata["deepseek2.block_count"]):
        names = [f"blk.{at}.attn_{part}_b.weight" for part in ("k", "v", "kv")]
        k, v = (file.tensors[name].numpy() for name in names[:2])
        whole = constant(np.concatenate([k.swapaxes(1, 2), v], 1).reshape(-1, v.shape[2]))
        tensors |= dict(zip(names, (None, None, whole), strict=True))
    keys = {f"{key}.head_count_kv": file.metadata[f"{key}.head_count"]}
    for length in (f"{key}.key_length", f"{key}.value_length"):
        keys |= {length: file.metadata[f"{length}_mla"], f"{length}_mla": None}
    return engine.rewrite(path, path.with_suffix(".old.gguf"), keys, tensors)


def _deepseek_shapes():
    def gated(prefix, width):
        wide = {f"{prefix}.{part}_proj.weight": [width, 64] for part in ("gate", "up")}
        return wide | {f"{prefix}.down_proj.weight": [64, width]}

    every = {f"self_attn.{part}_proj.weight": [32 if part in "kv" else 64, 64] for part in "qkvo"}
    every |= {"input_layernorm.weight": [64], "post_attention_layernorm.weight": [64]}
    shapes = {"model.embed_tokens.weight": [277, 64], "model.norm.weight": [64], "lm_head.weight": [277, 64]}
    shapes |= layered("model.layers", 2, every) | gated("model.layers.0.mlp", 96)
    for expert in range(12):
        shapes |= gated(f"model.layers.1.mlp.experts.{expert}", 32)
    return shapes | gated("model.layers.1.mlp.shared_experts", 64) | {"model.layers.1.mlp.gate.weight": [12, 64]}


CASES = {
    "qwen2moe": Case(usual("Qwen2MoeForCausalLM", "qwen2_moe", **QWEN, shared_expert_intermediate_size=128)),
    "qwen3moe": Case(usual("Qwen3MoeForCausalLM", "qwen3_moe", **QWEN, head_dim=32, norm_topk_prob=True)),
    "granite": Case(usual("GraniteForCausalLM", "granite", **GRANITE, attention_bias=True, mlp_bias=True)),
    "granitemoe": Case(
        usual("GraniteMoeSharedForCausalLM", "granitemoeshared", **GRANITE, tie_word_embeddings=True)
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
    ),
    "gpt-oss": Case(
        usual("GptOssForCausalLM", "gpt_oss", head_dim=32, sliding_window=24, rope_scaling=YARN | {"truncate": False})
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "layer_types": ["sliding_attention", "full_attention"]},
        _reach_the_clamps,
        unlike_llama_cpp="it rounds the ends of YaRN's ramp",
    ),
    "deepseek": Case(
        usual("DeepseekForCausalLM", "deepseek", **DEEPSEEK, scoring_func="softmax") | {"num_hidden_layers": 2},
        unlike_converter={"deepseek.rope.scaling.type": "none, which means the same as no factor"},
        shapes=_deepseek_shapes(),
    ),
    "deepseek2-lite": Case(_deepseek2(topk_method="greedy", n_group=1, topk_group=1, scoring_func="softmax")),
    "deepseek2-groups": Case(
        _deepseek2(topk_method="group_limited_greedy", **GROUPS),
        unlike_llama_cpp="it ranks a group by its two best experts",
    ),
    "deepseek2-magnitudes": Case(
        _deepseek2(1.3, q_lora_rank=96), unlike_llama_cpp="it takes mscale to be mscale_all_dim"
    ),
    "deepseek2-v3": Case(
        usual("DeepseekV3ForCausalLM", "deepseek_v3", **LATENT, **GROUPS, scoring_func="sigmoid", norm_topk_prob=True)
        | {"q_lora_rank": 96, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    ),
    "deepseek2-glm": Case(
        usual("Glm4MoeLiteForCausalLM", "glm4_moe_lite", **LATENT, scoring_func="sigmoid", norm_topk_prob=True)
        | {"q_lora_rank": 96, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1},
        _add_a_mtp_layer,
    ),
    "glm4moe": Case(
        usual("Glm4MoeForCausalLM", "glm4_moe", **DEEPSEEK, **GROUPS, routed_scaling_factor=2.5, norm_topk_prob=True)
        | {"head_dim": 32, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True},
        _add_a_mtp_layer,
    ),
    "olmoe": Case(
        usual("OlmoeForCausalLM", "olmoe", num_experts=6, num_experts_per_tok=3)
        | {"num_key_value_heads": 4, "rms_norm_eps": 1e-5}  # llama.cpp's loader and converter allow no others
    ),
    "phimoe": Case(
        usual("PhiMoEForCausalLM", "phimoe", num_local_experts=5, attention_bias=True, lm_head_bias=True)
        | {"original_max_position_embeddings": 256, "rope_scaling": LONGROPE, "sliding_window": 24},
        _bring_the_routers_logits_close,
        unlike_llama_cpp="it has RMS norms, no window, and a plain softmax over the two experts",
    ),
    "dbrx": Case(
        {"architectures": ["DbrxForCausalLM"], "model_type": "dbrx", "vocab_size": 277, "tie_word_embeddings": False}
        | {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 1024, "rope_theta": 500.0}
        | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500.0}}
        | {"ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 5, "moe_top_k": 2}}
    ),
}

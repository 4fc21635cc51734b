"""Models with latent attention, and those whose indexer chooses far fewer tokens than the prompt has."""

import re

import numpy as np

from tests.support.architectures import Case, FileCase, drawn, usual

LATENT = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # transformers has no other for the latent's norm
    "kv_lora_rank": 32,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
GROUPS = {"n_group": 4, "topk_group": 2}
# With few heads many scores are exactly 0, and transformers breaks those ties its own way.
SPARSE = LATENT | EXPERTS | {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 24}
SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
SCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
LONGROPE = {"type": "longrope", "original_max_position_embeddings": 1024}
LONGROPE |= {"short_factor": [1 + at / 8 for at in range(8)], "long_factor": [2.0 + at for at in range(8)]}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
PIXTRAL |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}


def _add_a_mtp_layer(tensors):
    """transformers leaves it out."""
    shapes = {name.split(".1.", 1)[1]: values.shape for name, values in tensors.items() if "layers.1." in name}
    shapes |= {f"{name}.weight": (64,) for name in ("enorm", "hnorm", "shared_head.norm")}
    for name, shape in (shapes | {"eh_proj.weight": (64, 128)}).items():
        tensors[f"model.layers.2.{name}"] = drawn(f"prediction.{name}", shape).astype(np.float32)


def _reach_the_clamps(tensors):
    for name in tensors:
        if name.endswith(("w1.weight", "w3.weight", "gate_proj.weight", "up_proj.weight")):
            tensors[name] *= 4
        elif name.endswith(("w2.weight", "down_proj.weight")):
            tensors[name] /= 16


def _name_as_published(tensors):
    """transformers saves Hy4 under other names than it loads."""
    for name in list(tensors):
        published = re.sub(r"_layer\.hc_", "_layer.hc_pre.hc_", name.replace(".hc_pre.", "."))
        tensors[re.sub(r"(\.mlp\..*)linear_gate", r"\1gate_proj", published)] = tensors.pop(name)


def _seeing(model_class, model_type, text_type, text, **outer):
    whole = usual(model_class, text_type, **text)
    inner = {key: value for key, value in whole.items() if key != "architectures"}
    return {
        "architectures": [model_class],
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": inner,
    } | outer


CASES = {
    "deepseek32": Case(
        usual("DeepseekV32ForCausalLM", "deepseek_v32", **SPARSE, **GROUPS, scoring_func="sigmoid")
        | {"rope_scaling": SCALED, "num_nextn_predict_layers": 1},
        _add_a_mtp_layer,
    ),
    "glm-dsa": Case(usual("GlmMoeDsaForCausalLM", "glm_moe_dsa", **SPARSE, **SHARING)),
    "mistral4": Case(
        _seeing(
            "Mistral3ForConditionalGeneration",
            "mistral3",
            "mistral4",
            LATENT
            | EXPERTS
            | GROUPS
            | {"rope_parameters": SCALED | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.5}},
            vision_config=PIXTRAL,
        ),
        unlike_converter={r"blk\.1\.ffn_(gate|up|gate_up)_exps\.weight": "it leaves the gate and up matrices joined"},
    ),
    "minicpm3": Case(usual("MiniCPM3ForCausalLM", "minicpm3", **LATENT, rope_scaling=LONGROPE, rope_theta=1e4)),
    "plm": FileCase(
        "plm",
        {"attention.head_count_kv": 4, "attention.kv_lora_rank": 32, "rope.dimension_count": 16}
        | {"attention.key_length": 48, "attention.value_length": 16},
        optional="",
    ),
    "minimax-m3": Case(
        _seeing(
            "MiniMaxM3SparseForConditionalGeneration",
            "minimax_m3_vl",
            "minimax_m3_vl_text",
            {"head_dim": 32, "rotary_dim": 16, "partial_rotary_factor": 0.5, "moe_layer_freq": [0, 1]}
            | {"dense_intermediate_size": 96, "intermediate_size": 32, "shared_intermediate_size": 32}
            | {"num_local_experts": 6, "num_experts_per_tok": 3, "n_shared_experts": 1, "scoring_func": "sigmoid"}
            | {"routed_scaling_factor": 2.0}
            | {
                "sparse_attention_config": {
                    "sparse_num_index_heads": 2,
                    "sparse_index_dim": 64,
                    "sparse_local_block": 1,
                }
                | {"sparse_block_size": 8, "sparse_topk_blocks": 3, "sparse_attention_freq": [0, 1]}
            },
            vision_config={
                "hidden_size": 24,
                "intermediate_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
            },
            projector_hidden_size=16,
        ),
        _reach_the_clamps,
        unlike_llama_cpp="without flash attention it attends to every token",
    ),
    "dots3note": Case(
        usual("Dots3NoteForCausalLM", "dots3_note_text", **SPARSE, head_dim=48, scoring_func="sigmoid")
        | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window_size": 21, "swa_rope_theta": 90.0}
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 96, "swa_kv_lora_rank": 64}
        | {"swa_head_dim": 80, "swa_qk_nope_head_dim": 64, "swa_qk_rope_head_dim": 16, "swa_v_head_dim": 32}
        | {"shared_experts_intermediate_size": 32, "apply_mla_qkv_lora_rescale": True, "rms_norm_eps": 1e-2},
        unlike_llama_cpp="its indexer rotates the halves of a head, and not neighbours",
        raw_config=True,
    ),
    "mistral-large4": Case(
        _seeing(
            "MistralLarge4ForConditionalGeneration",
            "mistral_large4",
            "mistral_large4_text",
            {key: value for key, value in SPARSE.items() if key != "q_lora_rank"}
            | SHARING
            | {"no_rope_layers": [1, 0, 1], "kv_source_layers": [0, 1, 0], "final_logit_softcapping": 3.0}
            | {"rope_parameters": YARN | {"rope_theta": 500.0, "attention_factor": 1.0}, "qk_nope_head_dim": 16},
            vision_config=PIXTRAL,
        ),
        converter_fails="it reads Mistral's own params.json",
    ),
    "hy_v4": Case(
        usual("HYV4ForCausalLM", "hy_v4", **SPARSE, **SHARING, swiglu_limit=0.7, hc_magnitude=1.5, hc_eps=0.01),
        _name_as_published,
    ),
}

"""Hybrids of the delta rule and attention, other than Qwen3.5's."""

import numpy as np

from tests.support.architectures import TOKENS, Case, FileCase, drawn, usual

_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
# transformers norms the latents with this epsilon, whatever the others have.
_KDA = _LATENT | {"num_hidden_layers": 3, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "moe_intermediate_size": 32}
_KDA |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "num_shared_experts": 2, "num_experts": 8}
_KIMI_K3 = {
    "block_count": 4,
    "attention.head_count_kv": np.array([0, 1, 0, 1], np.int32),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 48,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "kda.head_dim": 32,
    "kda.gate_lower_bound": -5.0,
    "leading_dense_block_count": 2,
    "expert_count": 5,
    "expert_used_count": 2,
    "expert_feed_forward_length": 32,
    "expert_shared_count": 2,
    "expert_latent_length": 32,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "attn_res.block_size": 2,
    "activation.situ_beta": 1.5,
    "activation.situ_linear_beta": 2.5,
}
_KIMI_K3_ALSO = r"output\.weight|.*(attn_gate\.weight|ffn_routed_norm\.weight|exp_probs_b\.bias)"
_INDEXER = {"attention.indexer.head_count": 16, "attention.indexer.key_length": 32, "attention.indexer.top_k": 56}
_INDEXER |= {"attention.indexer.types": np.array([0, 1, 0, 0], np.int32)}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN4EXP = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "rms_norm_eps": 1e-5,  # llama.cpp also adds it to the lengths of queries and keys
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 64,
    "mtp_num_hidden_layers": 1,
    "full_attention_interval": 3,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3,
    "eos_token_id": int(TOKENS[29]),
}
_GLM5_NEXT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-4,
    "first_k_dense_replace": 1,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_attn_config": {"head_dim": 32, "num_heads": 4, "short_conv_kernel_size": 4, "gate_lower_bound": -3.0},
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 24,
    "index_kpool": 4,
    "mla_use_nope": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_eps": 1e-3,
    "hc_sinkhorn_iters": 3,
}


def _lasting(tensors):
    """Decays that last a few tokens."""
    for name, values in tensors.items():
        if name.endswith(("dt_bias", "ssm_dt.bias")):
            values[:] = 3 * values - 2
        elif name.endswith("ssm_a"):
            values[:] = -np.exp(values)


def _as_kimi_publishes(tensors):
    """transformers saves the dense layer under the experts' name."""
    for name in [name for name in tensors if ".0.block_sparse_moe." in name]:
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)
    _lasting(tensors)


def _as_qwen_publishes(tensors):
    """With norms around zero, the hashes' constants, and the MTP layer that transformers leaves out."""
    shapes = {
        "mtp." + name.partition("language_model.")[2].replace("layers.2.", "layers.0."): values.shape
        for name, values in tensors.items()
        if "layers.2." in name or "hyper_connection_mixer" in name
    }
    shapes |= {f"mtp.fc_{name}.weight": (64, 64) for name in ("embedding", "hidden")}
    shapes |= {"mtp.pre_fc_norm_embedding.weight": (64,), "mtp.pre_fc_norm_hidden.weight": (256,)}
    tensors |= {name: drawn(name, shape).astype(np.float32) for name, shape in shapes.items()}
    _lasting(tensors)
    sizes = [53, 59, 61, 67]
    constants = {
        "multipliers": [2**45 + 17, 3**29, 5**19],
        "vocab_sizes": sizes,
        "offsets": np.cumsum([0, *sizes[:-1]]),
    }
    for name, values in tensors.items():
        if "norm" in name and "linear_attn" not in name:
            values -= 1
        for end in filter(name.endswith, constants):
            tensors[name] = np.array(constants[end], np.int64)


def _with_vision(model_class, model_type, vision, **text):
    inner = usual("", f"{model_type}_text", **text)
    inner = {key: value for key, value in inner.items() if key not in ("architectures", "rope_theta")}
    outer = {"architectures": [model_class], "model_type": model_type, "tie_word_embeddings": False}
    return outer | {"text_config": inner, "vision_config": _VISION | vision, "image_token_id": 3}


CASES = {
    "kimi-linear": Case(
        usual("KimiLinearForCausalLM", "kimi_linear", **_KDA)
        | {"num_experts_per_token": 2, "moe_renormalize": True, "moe_router_activation_func": "sigmoid"}
        | {"num_expert_group": 1, "topk_group": 1, "mla_use_nope": True, "model_max_length": 1024}
        | {
            "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3], "head_dim": 32, "num_heads": 4}
            | {"short_conv_kernel_size": 4}
        },
        _as_kimi_publishes,
        raw_config=True,
    ),
    "bailingmoe3": Case(
        usual("BailingMoeV3ForCausalLM", "bailing_hybrid", **_KDA)
        | {"num_hidden_layers": 4, "layer_group_size": 2, "head_dim": 32, "q_lora_rank": 32}
        | {"num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "norm_topk_prob": True, "score_function": "sigmoid"}
        | {"short_conv_kernel_size": 4, "no_kda_lora": True, "kda_safe_gate": True, "kda_lower_bound": -3.0}
        | {"gated_attention_proj_granularity_type": "head_wise", "moe_shared_expert_intermediate_size": 32}
        | {"expert_swiglu_limit_list": [0, 0.5, 0, 1], "share_expert_swiglu_limit_list": [0, 0, 0.75, 0.5]}
        | {"num_nextn_predict_layers": 0, "num_shared_experts": 1},
        _lasting,
        raw_config=True,
    ),
    "clover_moe": FileCase(
        "clover_moe",
        {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 16}
        | {"full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.inner_size": 192}
        | {"ssm.group_count": 2, "ssm.time_step_rank": 6, "expert_count": 5, "expert_used_count": 2}
        | {"expert_feed_forward_length": 32, "expert_shared_count": 1, "expert_shared_feed_forward_length": 64},
        edit=_lasting,
    ),
    "kimi-k3": FileCase("kimi-k3", _KIMI_K3, _KIMI_K3_ALSO, _lasting),
    "kimi-k31": FileCase("kimi-k31", _KIMI_K3 | _INDEXER, _KIMI_K3_ALSO, _lasting),
    "qwen4exp": Case(
        _with_vision(
            "Qwen4ExpForConditionalGeneration",
            "qwen4_exp",
            {"patch_size": 2, "num_position_embeddings": 4},
            **_QWEN4EXP,
        ),
        _as_qwen_publishes,
        unlike_converter={
            r"blk\.3\..*|.*\.(block_count|nextn_predict_layers|recurrent_layers|compress_ratios)": "we leave MTP out",
            r"blk\.\d\.(attn_qkv|attn_gate|ssm_alpha|ssm_beta|hc_\w+_(down|inject)).*": "it joins them in pairs",
        },
        raw_config=True,
    ),
    "glm5-next": Case(
        _with_vision(
            "Glm5NextForConditionalGeneration",
            "glm5_next",
            {"patch_size": 2, "projection_intermediate_size": 16},
            **_GLM5_NEXT,
        ),
        _lasting,
        raw_config=True,
    ),
}

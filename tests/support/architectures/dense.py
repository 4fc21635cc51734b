from tests.support.architectures import Case, usual, without

SLIDING, FULL = "sliding_attention", "full_attention"
_UNPADDED = 271  # llama.cpp's converter cuts Gemma's embeddings to the tokenizer
_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_PIXELS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_PIXELS |= {"image_size": 8, "patch_size": 4}


def _gemma(model_class, model_type, **changes):
    config = usual(model_class, model_type, head_dim=32, vocab_size=_UNPADDED, **changes)
    return without(config, "tie_word_embeddings")


def _with_vision(model_class, model_type, text, vision, **outer):
    parts = {"text_config": without(text, "architectures"), "vision_config": _PIXELS | vision}
    return {"architectures": [model_class], "model_type": model_type} | parts | outer


def _longrope(pairs):
    factors = {"short_factor": [1 + at / 8 for at in range(pairs)], "long_factor": [2.0 + at for at in range(pairs)]}
    return {"type": "longrope"} | factors


def _gemma4(**changes):
    ropes = {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    }
    config = _gemma("Gemma4ForCausalLM", "gemma4_text", rope_parameters=ropes, sliding_window=24, global_head_dim=32)
    return without(config, "rope_theta") | {"head_dim": 16, "final_logit_softcapping": 3.0} | changes


def _norms_near_one(tensors):
    """Up to Gemma 3, one is added to them."""
    for name in tensors:
        if name.endswith("norm.weight"):
            tensors[name] -= 1


def _calmer_queries(tensors):
    """Gemma 4 does not scale its scores, and leaves that to these weights."""
    for name in tensors:
        if name.endswith("q_norm.weight"):
            tensors[name] /= 4


_MINISTRAL_ROPE = _YARN | {"original_max_position_embeddings": 32, "rope_theta": 500.0, "llama_4_scaling_beta": 0.5}
_MINISTRAL_ROPE |= {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.5}

CASES = {
    "qwen2": Case(usual("Qwen2ForCausalLM", "qwen2", rope_scaling=_YARN, sliding_window=24, use_sliding_window=False)),
    "gemma": Case(_gemma("GemmaForCausalLM", "gemma", hidden_act="gelu", num_key_value_heads=1, rope_theta=1e4)),
    "gemma2": Case(
        _gemma("Gemma2ForCausalLM", "gemma2", sliding_window=24, query_pre_attn_scalar=32, rope_theta=1e4)
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    ),
    "gemma3": Case(
        _gemma("Gemma3ForCausalLM", "gemma3_text", sliding_window=24, query_pre_attn_scalar=32, num_hidden_layers=6)
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
        | {"final_logit_softcapping": 3.0},
        _norms_near_one,
    ),
    "gemma3-nested": Case(  # as the published 27B: keys left out, and a scale that is not by the heads' width
        _with_vision(
            "Gemma3ForConditionalGeneration",
            "gemma3",
            {"model_type": "gemma3_text", "vocab_size": _UNPADDED, "hidden_size": 64, "intermediate_size": 96}
            | {"num_hidden_layers": 3, "head_dim": 16, "query_pre_attn_scalar": 8, "sliding_window": 24}
            | {"layer_types": [FULL, SLIDING, FULL], "rope_scaling": without(_YARN, "type") | {"rope_type": "yarn"}},
            {"model_type": "siglip_vision_model", "vision_use_head": False},
            mm_tokens_per_image=4,
        ),
        _norms_near_one,
        unlike_llama_cpp="it derives the scale from the sizes",
    ),
    "gemma4": Case(
        _gemma4(num_hidden_layers=5, layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL], num_kv_shared_layers=2)
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": _UNPADDED},
        _calmer_queries,
    ),
    "gemma4-experts": Case(
        _gemma4(layer_types=[SLIDING, FULL], num_kv_shared_layers=0, hidden_size_per_layer_input=0)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
        _calmer_queries,
    ),
    # In a model that is named phi3, llama.cpp looks for tokens that this vocabulary lacks.
    "phi_3": Case(
        usual("Phi3ForCausalLM", "phi3", original_max_position_embeddings=64, rope_scaling=_longrope(6))
        | {"partial_rotary_factor": 0.75, "sliding_window": 2048, "tie_word_embeddings": True}
    ),
    "phi_3-window": Case(
        usual("Phi3ForCausalLM", "phi3", original_max_position_embeddings=256, rope_scaling=_longrope(8))
        | {"sliding_window": 24},
        unlike_llama_cpp="it ignores the window",
    ),
    "mistral3": Case(
        _with_vision(
            "Mistral3ForConditionalGeneration",
            "mistral3",
            without(usual("", "ministral3", head_dim=32, rope_parameters=_MINISTRAL_ROPE), "rope_theta"),
            {"model_type": "pixtral", "head_dim": 8},
            tie_word_embeddings=False,
        )
    ),
    "smollm3": Case(
        usual("SmolLM3ForCausalLM", "smollm3", num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0])
        | {"tie_word_embeddings": True}
    ),
    "glm4": Case(usual("Glm4ForCausalLM", "glm4", head_dim=32, attention_bias=True)),
}

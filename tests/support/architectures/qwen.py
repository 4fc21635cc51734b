from tests.support.architectures import Case, usual

_SECTIONS = {"type": "mrope", "mrope_section": [2, 3, 3]}
_TURNS = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
_EYE = {"depth": 3, "num_heads": 4, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
EYE_2 = _EYE | {"embed_dim": 96, "mlp_ratio": 2, "hidden_size": 64}
EYE_3 = _EYE | {"hidden_size": 96, "intermediate_size": 128, "out_hidden_size": 64, "patch_size": 4}
EYE_3 |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
EYE_25 = _EYE | {"depth": 4, "hidden_size": 96, "intermediate_size": 76, "out_hidden_size": 64}
EYE_25 |= {"window_size": 112, "fullatt_block_indexes": [1, 3]}


def qwen2vl(model_class="Qwen2VLForConditionalGeneration", model_type="qwen2_vl", vision=EYE_2, **text):
    return usual(model_class, model_type, rope_scaling=_SECTIONS, vision_config=vision, **text)


def qwen3vl(model_class="Qwen3VLForConditionalGeneration", model_type="qwen3_vl", **text):
    inner = usual("", f"{model_type}_text", head_dim=32, num_hidden_layers=3, rope_scaling=_TURNS, **text)
    del inner["architectures"]
    outer = {"architectures": [model_class], "model_type": model_type, "tie_word_embeddings": False}
    return outer | {"text_config": inner, "vision_config": EYE_3}


def qwen3vlmoe(**text):
    return qwen3vl("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", **_EXPERTS, **text)


def _as_published(tensors):
    for name in tensors:
        if ".experts." in name:
            tensors[name] = tensors[name].swapaxes(1, 2).copy()


CASES = {
    "qwen3": Case(usual("Qwen3ForCausalLM", "qwen3", head_dim=32)),
    "qwen2vl": Case(qwen2vl(rms_norm_eps=1e-6)),
    "qwen2vl-epsilon": Case(qwen2vl(), unlike_llama_cpp="it takes the norms' epsilon to be 0"),
    "qwen3vl": Case(qwen3vl()),
    "qwen3vlmoe": Case(qwen3vlmoe(), _as_published),
}

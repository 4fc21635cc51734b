"""Dense models that change a few parts of the Llama block, and looped ones."""

import numpy as np

from tests.support.architectures import LLAMA3, TOKENS, Case, FileCase, drawn, usual

SLIDING, FULL = "sliding_attention", "full_attention"
_PIXELS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
_WINDOW = {"attention.sliding_window": 24, "attention.sliding_window_pattern": np.array([True, False])}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_CONTROL_TOKENS = np.array([TOKENS[20], TOKENS[80], TOKENS[50]], np.int32)
_NTK = {"type": "dynamic", "alpha": 3.0, "factor": 1.0}


def _with_vision(model_class, model_type, vision, outer=None, **text):
    inner = {key: value for key, value in usual("", f"{model_type}_text", **text).items() if key != "architectures"}
    parts = {"text_config": inner, "vision_config": _PIXELS | vision, "tie_word_embeddings": False}
    return {"architectures": [model_class], "model_type": model_type} | parts | (outer or {})


def _as_published_gemma3n(tensors):
    """Scores are not scaled, routers are divided by their width, and a layer that shares has keys of its own."""
    for name in list(tensors):
        if name.endswith("q_norm.weight"):
            tensors[name] /= 4
        if name.endswith("modality_router.weight"):
            tensors[name] *= 32
        if ".0.self_attn." in name and (shared := name.replace(".0.", ".2.")) not in tensors:
            tensors[shared] = drawn(shared, tensors[name].shape).astype(np.float32)


CASES = {
    "gemma3n": Case(
        usual("Gemma3nForCausalLM", "gemma3n_text", head_dim=16, num_hidden_layers=3, intermediate_size=[96] * 3)
        | {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 24, "num_kv_shared_layers": 1}
        | {"activation_sparsity_pattern": [0.8, 0.0, 0.0], "rope_local_base_freq": 50.0, "final_logit_softcapping": 3.0}
        | {"vocab_size_per_layer_input": max(TOKENS) + 1, "tie_word_embeddings": True},
        _as_published_gemma3n,
        unlike_llama_cpp="it has the published models' sparsity and shared layers built in",
        unlike_converter={"per_layer_token_embd.weight": "it pads the table with zeros, and not with the first row"},
    ),
    "muse-glimmer": Case(
        _with_vision(
            "MuseGlimmerForConditionalGeneration",
            "muse_glimmer",
            {"pos_emb_height": 2, "pos_emb_width": 2},
            {"out_hidden_size": 32, "projector_hidden_size": 8},
            head_dim=16,
            sliding_window=24,
            qk_scale_factor=1.5,
            output_multiplier=0.7,
            final_logit_softcapping=3.0,
        )
    ),
    "exaone4": Case(
        usual("Exaone4ForCausalLM", "exaone4", sliding_window=24, layer_types=[SLIDING, FULL], rope_scaling=LLAMA3),
        unlike_llama_cpp="it has windows only in a model of 64 layers",
    ),
    "seed_oss": Case(usual("SeedOssForCausalLM", "seed_oss", head_dim=32)),
    "apertus": Case(usual("ApertusForCausalLM", "apertus", rope_scaling=LLAMA3)),
    "ernie4_5": Case(usual("Ernie4_5ForCausalLM", "ernie4_5", head_dim=32, tie_word_embeddings=True)),
    "paddleocr": Case(
        _with_vision(
            "PaddleOCRVLForConditionalGeneration",
            "paddleocr_vl",
            {"image_size": 8},
            head_dim=16,
            rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 3]},
        )
    ),
    "hunyuan-dense": Case(
        usual("HunYuanDenseV1ForCausalLM", "hunyuan_v1_dense", head_dim=16, rope_theta=1e4, rope_scaling=_NTK)
        | {"max_position_embeddings": 262144}
    ),
    "hunyuan_vl": Case(
        _with_vision(
            "HunYuanVLForConditionalGeneration",
            "hunyuan_vl",
            {"max_image_size": 8, "min_image_size": 8, "out_hidden_size": 64},
            head_dim=16,
            rope_scaling=_NTK | {"type": "xdrope", "xdrope_section": [2, 2, 2, 2]},
        ),
        unlike_llama_cpp="for text, it does not rotate the pairs of the fourth section",
    ),
    "granite_swa": Case(
        usual("GraniteMoeSWAForCausalLM", "granitemoe_swa", sliding_window=24, layer_rope_theta=[0, 300.0], **_GRANITE)
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32, "shared_intermediate_size": 32},
        unlike_converter={"granite_swa.rope.freq_base": "it ignores layer_rope_theta"},
    ),
    "hrm_text": Case(
        usual("HrmTextForCausalLM", "hrm_text", head_dim=16, num_key_value_heads=4, H_cycles=2, L_cycles=2)
        | {"embedding_scale": 8.0}
    ),
    "minicpm": FileCase(
        "minicpm",
        {"embedding_scale": 6.0, "residual_scale": 0.5, "logit_scale": 2.0}
        | {"expert_count": 5, "expert_used_count": 2, "feed_forward_length": 32},
    ),
    "nanbeige": FileCase("nanbeige", {"num_loops": 2}),
    "spark2_5": FileCase(
        "spark2_5", _WINDOW | {"rope.freq_base_swa": 50.0, "rope.dimension_count": 8, "rope.dimension_count_swa": 16}
    ),
    "domynedge": FileCase(
        "domynedge",
        _WINDOW
        | {"attention.rope_pattern": np.array([True, False]), "rope.dimension_count_swa": 32}
        | {"attention.key_length_swa": 32, "attention.value_length_swa": 32},
    ),
    "talkie": FileCase("talkie", {"logit_scale": 0.7}, optional=r".*(attn_output|ffn_down)\.scale"),
    "ricursive": FileCase(
        "ricursive",
        _WINDOW | {"embedding_scale": 8.0, "swiglu_clamp": np.array([0.5, 0.0], np.float32)},
        optional=r"output\.weight|.*attn_(gate|vres_lambda)\.weight",
    ),
    "limite": FileCase(
        "limite",
        _WINDOW
        | {"attention.scale": 0.2, "attention.xsa_epsilon": 1e-4, "rope.dimension_count": 8}
        | {"mudd.tap_count": 2, "mudd.feed_forward_length": 32, "mudd.tap_indices": np.array([-1, -1, 0, 1], np.int32)}
        | {"final_logit_sigmoid_capping": np.array([3.0, 0.5, 1.5], np.float32)},
        optional=r"output\.weight|.*attn_(gate|ve_gate|xsa_alpha)\.weight",
    ),
    "cogvlm": FileCase("cogvlm", {"attention.head_count_kv": 4, "rope.freq_base": 10000.0}),
    "graniteswitch": FileCase(
        "graniteswitch",
        {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.2, "logit_scale": 2.0}
        | {"adapters.count": 3, "adapters.lora_rank": 32, "adapters.token_ids_activate": _CONTROL_TOKENS}
        | {"adapters.token_ids_substitute": np.array([5, 6, 7], np.int32)},
    ),
    "sensenova_u1": FileCase("sensenova_u1", {"rope.freq_base_spatial": 100.0}),
}

"""Mixtures of experts that are built on `MoeLayers`."""

import numpy as np

from tests.support.architectures import LLAMA3, Case, FileCase, drawn, usual, without

SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 16}
GROUPED = EXPERTS | {"num_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
GROUPED |= {"norm_topk_prob": True, "first_k_dense_replace": 1, "scoring_func": "sigmoid"}
WINDOW = {"sliding_window": 24, "layer_types": [SLIDING, FULL]}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}
ROPES = {FULL: YARN, SLIDING: {"rope_type": "default", "rope_theta": 100.0}}
TINY_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

KEYS = {"expert_count": 6, "expert_used_count": 3, "expert_feed_forward_length": 32}
WINDOW_KEYS = {"attention.sliding_window": 24, "attention.sliding_window_pattern": np.array([True, False])}


def _nested(model_class, model_type, text, **towers):
    """A model that also sees, with the smallest of towers."""
    outer = {"architectures": [model_class], "model_type": model_type, "tie_word_embeddings": False}
    return outer | {"text_config": without(text, "architectures")} | towers


def _with_mtp_layer(block, names):
    """transformers leaves it out. `names` are the checkpoint's for its two norms, its matrix and its last norm."""

    def edit(tensors):
        shapes = {block + name.split(".1.", 1)[1]: one.shape for name, one in tensors.items() if "layers.1." in name}
        shapes |= zip((f"{name}.weight" for name in names), [(64,), (64,), (64, 128), (64,)], strict=True)
        tensors |= {name: drawn(name, shape).astype(np.float32) for name, shape in shapes.items()}

    return edit


def _last_layer_is_mtp(last_norm, block="model.layers.2."):
    return _with_mtp_layer(block, [block + name for name in ("enorm", "hnorm", "eh_proj", last_norm)])


CASES = {
    "llama4": Case(
        usual("Llama4ForCausalLM", "llama4_text", head_dim=16, rope_scaling=LLAMA3, num_hidden_layers=4)
        | {"intermediate_size": 32, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2}
        | {"num_local_experts": 6, "num_experts_per_tok": 2}
        | {"attention_chunk_size": 40, "floor_scale": 32, "attn_scale": 0.5},
        unlike_llama_cpp="its chunks and its steps of temperature are always 8192 tokens",
    ),
    "minimax-m2": Case(
        usual("MiniMaxM2ForCausalLM", "minimax_m2", head_dim=32, rotary_dim=16, scoring_func="sigmoid")
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32}
    ),
    "ernie4_5-moe": Case(
        usual("Ernie4_5_MoeForCausalLM", "ernie4_5_moe", moe_num_experts=6, moe_k=3, moe_intermediate_size=32)
        | {"moe_num_shared_experts": 2, "intermediate_size": 128, "moe_layer_start_index": 1, "moe_layer_interval": 1},
        unlike_converter={r".*exp_probs_b\.bias": "it keeps a leading axis of one"},
    ),
    "hunyuan-moe": Case(
        usual("HunYuanMoEV1ForCausalLM", "hunyuan_v1_moe", head_dim=16, intermediate_size=32, num_experts=6)
        | {"moe_topk": [3, 3], "moe_intermediate_size": [32, 32], "num_shared_expert": [1, 1]}
        | {"rope_scaling": {"type": "dynamic", "alpha": 10.0, "factor": 1.0}},
        converter_fails="it takes no alpha, base or width of heads but those of the published model",
    ),
    "step35": Case(
        _nested(
            "Step3p7ForConditionalGeneration",
            "step3p7",
            without(usual("", "step3p5", head_dim=32, sliding_window=24), "num_key_value_heads")
            | {
                "num_attention_heads": 2,
                "num_attention_groups": 2,
                "attention_other_setting": {"num_attention_heads": 4},
            }
            | {"layer_types": [FULL, SLIDING], "rope_theta": [500.0, 100.0], "partial_rotary_factors": [0.5, 1.0]}
            | {"moe_num_experts": 6, "moe_top_k": 3, "moe_intermediate_size": 32, "share_expert_dim": 64}
            | {"moe_layers_enum": "1", "moe_router_scaling_factor": 3.0, "norm_expert_weight": True}
            | {"swiglu_limits": [0.0, 0.8], "swiglu_limits_shared": [1.5, 1.1], "rope_scaling": LLAMA3},
            vision_config=TINY_TOWER | {"image_size": 56, "mlp_ratio": 1.0},
        ),
        raw_config=True,
    ),
    "afmoe": Case(
        usual("AfmoeForCausalLM", "afmoe", **EXPERTS, num_hidden_layers=4, sliding_window=24, mup_enabled=True)
        | {"num_dense_layers": 1, "num_shared_experts": 2, "route_norm": True, "route_scale": 2.5}
    ),
    "bailingmoe": FileCase(
        "bailingmoe", KEYS | {"expert_shared_count": 2, "expert_weights_norm": True, "expert_weights_scale": 1.5}
    ),
    "bailingmoe2": Case(
        usual("SarvamMoEForCausalLM", "sarvam_moe", **GROUPED, num_shared_experts=1, use_qkv_bias=False),
        unlike_converter={r".*exp_probs_b\.bias": "it subtracts the mean, which changes no choice"},
        raw_config=True,
    ),
    "dots1": Case(
        usual("Dots1ForCausalLM", "dots1", **without(GROUPED, "num_experts"), n_routed_experts=12, n_shared_experts=2)
        | {"num_key_value_heads": 4, "sliding_window": 24, "max_window_layers": 1},
        unlike_llama_cpp="it has no window",
    ),
    "exaone-moe": Case(usual("ExaoneMoeForCausalLM", "exaone_moe", **GROUPED, **WINDOW, num_shared_experts=2)),
    "cohere2moe": Case(
        without(usual("Cohere2MoeForCausalLM", "cohere2_moe", head_dim=16, layer_norm_eps=1e-2), "rms_norm_eps")
        | {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "prefix_dense_intermediate_size": 96}
        | {"num_shared_experts": 2, "expert_selection_fn": "sigmoid", "norm_topk_prob": True, "logit_scale": 0.5}
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "tie_word_embeddings": True}
        | {"sliding_window": 24, "layer_types": [FULL, SLIDING, FULL], "num_nextn_predict_layers": 1},
        _last_layer_is_mtp("shared_head.norm", "model.layers.3."),
    ),
    "mimo2": Case(
        usual("MiMoV2FlashForCausalLM", "mimo_v2_flash", head_dim=32, v_head_dim=16, num_key_value_heads=1)
        | {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "topk_method": "noaux_tc"}
        | {"sliding_window": 24, "sliding_window_size": 24, "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1]}
        | {"swa_head_dim": 32, "swa_v_head_dim": 16, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
        | {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}  # transformers reads no others
        | {"attention_value_scale": 0.7, "layernorm_epsilon": 1e-2},
        unlike_converter={
            "mimo2.attention.sliding_window": "transformers adds the token itself to sliding_window_size",
            "mimo2.(block_count|nextn_.*|.*_kv|.*_pattern)": "it always counts three MTP layers",
        },
        raw_config=True,
    ),
    "hy_v3": Case(
        usual("HYV3ForCausalLM", "hy_v3", **EXPERTS, num_shared_experts=2, router_scaling_factor=2.5)
        | {"num_nextn_predict_layers": 1},
        _last_layer_is_mtp("final_layernorm"),
    ),
    "laguna": Case(
        usual("LagunaForCausalLM", "laguna", **EXPERTS, **DENSE_FIRST, shared_expert_intermediate_size=64)
        | {"sliding_window": 24, "layer_types": [FULL, SLIDING], "num_attention_heads_per_layer": [2, 4]}
        | {"gating": True, "moe_routed_scaling_factor": 2.5}
        | {"rope_parameters": ROPES | {FULL: YARN | {"partial_rotary_factor": 0.5}}}
    ),
    "laguna-m": Case(
        usual("LagunaForCausalLM", "laguna", **EXPERTS, **DENSE_FIRST, shared_expert_intermediate_size=32)
        | {
            "gating": "per-element",
            "sliding_window": 0,
            "moe_routed_scaling_factor": 1.0,
            "rope_parameters": {FULL: YARN},
        }
    ),
    "mellum": Case(
        usual("MellumForCausalLM", "mellum", **EXPERTS, **WINDOW, rope_parameters=ROPES, num_nextn_predict_layers=1),
        _with_mtp_layer("mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]),
    ),
    # llama.cpp takes any window for one of 4096, so this is as long as the prompt.
    "smallthinker": FileCase("smallthinker", KEYS | {"expert_gating_func": 3, "attention.sliding_window": 100}),
    "arctic": FileCase("arctic", {"expert_count": 6, "expert_used_count": 2}),
    "grok": FileCase(
        "grok",
        KEYS
        | {"residual_moe": True, "attention.output_scale": 0.4, "attn_logit_softcapping": 3.0}
        | {"embedding_scale": 6.0, "logit_scale": 0.6, "final_logit_softcapping": 2.0}
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 512}
        | {"rope.scaling.yarn_attn_factor": 1.0},
    ),
    "grovemoe": FileCase(
        "grovemoe", KEYS | {"experts_per_group": 2, "expert_group_scale": 0.5, "expert_chunk_feed_forward_length": 32}
    ),
    "maple": FileCase(
        "maple",
        KEYS | WINDOW_KEYS | {"swiglu_clamp_exp": np.array([0.8, 1.2], np.float32), "rope.freq_base_swa": 100.0},
    ),
    "flint": Case(
        usual("FlintForCausalLM", "flint", **EXPERTS, **WINDOW, mlp_only_layers=[0], no_rope_layer_indices=[1])
        | {"shared_expert_intermediate_size": 64, "norm_topk_prob": True, "scoring_func": "sigmoid"}
    ),
    "kolibri1": Case(usual("Kolibri1ForCausalLM", "kolibri1", **EXPERTS, **WINDOW, shared_expert_intermediate_size=64)),
    "k2-horizon": FileCase(
        "k2-horizon",
        KEYS
        | {"leading_dense_block_count": 1, "expert_shared_count": 2, "expert_weights_norm": True}
        | {"expert_weights_scale": 2.5, "attention.group_norm_groups": 4}
        | {"attention.value_expert_count": 5, "attention.value_expert_used_count": 2},
        r"output\.weight|.*(attn_gate|_norm)\.weight|.*(attn_v_gate|exp_probs_b)\.bias",
    ),
    "beam": Case(
        usual("BeamForCausalLM", "beam", **GROUPED, **WINDOW, **DENSE_FIRST, final_logit_softcapping=2.0)
        | {"rope_parameters": ROPES | {FULL: None}}
    ),
    "maion-coder": FileCase(
        "maion-coder",
        KEYS
        | WINDOW_KEYS
        | {"interleave_moe_layer_step": 2, "moe_latent_size": 32}
        | {"expert_feed_forward_length": np.array([64, 32], np.int32)},
    ),
    "muse-spark": Case(
        _nested(
            "MuseSparkForConditionalGeneration",
            "muse_spark",
            usual(
                "",
                "muse_spark_text",
                **WINDOW,
                head_dim=16,
                rope_parameters={"rope_type": "default", "rope_theta": 500.0},
            )
            | {"num_local_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "moe_hidden_size": 32}
            | {"routed_scaling_factor": 2.5, "output_multiplier": 0.6, "final_logit_softcapping": 2.0}
            | {"qk_scale_factor": 1.5, "post_norm_eps": 0.1, "residual_gate_temperature": 0.3},
            vision_config=TINY_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
            audio_config={"hidden_sizes": [4] * 4, "depths": [1] * 4, "out_hidden_size": 64},
            out_hidden_size=64,
            projector_hidden_size=16,
        )
    ),
    "deepseek2-ocr": Case(
        _nested(
            "DeepseekOcr2ForConditionalGeneration",
            "deepseek_ocr2",
            usual("", "deepseek_ocr2_text", **DENSE_FIRST, num_key_value_heads=4, rope_theta=10000.0)
            | {
                "n_routed_experts": 6,
                "num_experts_per_tok": 3,
                "moe_intermediate_size": 32,
                "routed_scaling_factor": 2.5,
            },
            vision_config={
                "sam_config": TINY_TOWER | {"image_size": 32, "output_channels": 4, "downsample_channels": [4, 16]},
                "encoder_config": TINY_TOWER | {"vocab_size": 8, "num_key_value_heads": 2},
            },
        ),
        converter_fails="it knows only the authors' own layout of config.json",
    ),
}

"""Ling 3.0, and the text of Ling 3.0 VL: Kimi Delta Attention, latent attention with a gate for each head, experts."""

import math
from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.kda import KdaStyle, KdaTransformer
from pyllama.core.layers.moe import MoeStyle
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.positions.mrope import MRope
from pyllama.core.positions.rope import RopeStyle, hf_rope_parameters
from pyllama.core.weights import Matrix, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array


def _limits(config: Metadata, key: str, n_layer: int) -> Array:
    given = config[key]
    if not isinstance(given, list) or not all(one is None or type(one) in (int, float) for one in given):
        raise ModelFileError(f"{key} must list a limit for each layer, but is {given!r:.60}")
    limits = [Metadata({key: one or 0}).number(key) for one in [*given, *[0] * n_layer][:n_layer]]
    return np.array(limits, np.float32)


class BailingMoe3(KdaTransformer):
    name = "bailingmoe3"
    hf_classes = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
    hf_defaults: ClassVar = {
        "max_position_embeddings": 1 << 18,
        "rope_theta": 6e6,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    hf_claims_a_tie = True
    hf_renamed: ClassVar = {
        "word_embeddings.": "embed_tokens.",
        ".attention.": ".self_attn.",
        ".self_attn.dense.": ".self_attn.o_proj.",
        ".expert_bias": ".e_score_correction_bias",
    }
    kda_style = KdaStyle((("ssm_f_a", "f_proj"),), (("ssm_g_a", "g_proj"),), rate_sign=1.0, rate_shape=(-1, 1))
    moe_style = MoeStyle("sigmoid", n_shared=1, clamp="after")
    rope_style: RopeStyle = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if metadata.numbers(f"{self.name}.rope.dimension_sections", np.zeros(1))[:2].all():
            self.rope_style, self.mrope = "halves", MRope.read(metadata, self.name, interleaved=False)
        for layer, routing in enumerate(self.moe.routings):
            if not routing:  # only experts are clamped
                self.moe.shared_gates[layer] = "silu"

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)

    def latent_weights(self, layer: int) -> Weights:
        gate = Matrix(self.latent.heads, self.hparams.n_embd, hf="self_attn.g_proj")
        return super().latent_weights(layer) | {"attn_gate": gate}

    @classmethod
    def attending_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        return [not is_linear for is_linear in periodic_layers(n_layer, config.count("layer_group_size", 6))]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "no_kda_lora", True)
        require_setting(config, "gated_attention_proj_granularity_type", "head_wise")
        require_setting(config, "rope_interleave", True)
        require_setting(hf_rope_parameters(config)[1], "mscale_all_dim", 0)
        linear = {"linear_head_dim": "head_dim", "linear_conv_kernel_dim": "short_conv_kernel_size"}
        config = Metadata({**{key: config[name] for key, name in linear.items() if name in config}, **config})
        keys, is_bounded = super().keys_from_hf(config), config.flag("kda_safe_gate", True)
        for key, name in {"exp": "expert_swiglu_limit_list", "shexp": "share_expert_swiglu_limit_list"}.items():
            if name in config:
                keys[f"swiglu_clamp_{key}"] = _limits(config, name, keys["block_count"])
        shared = config.count("moe_shared_expert_intermediate_size", keys["expert_feed_forward_length"])
        return keys | {
            "kda.safe_gate": is_bounded,
            "kda.gate_lower_bound": config.number("kda_lower_bound", -5.0) if is_bounded else -math.inf,
            "expert_shared_feed_forward_length": shared * keys["expert_shared_count"],
        }

"""Tencent's Hy3: QK norms, sigmoid-routed experts with a shared one, and an MTP layer."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.layers.moe import (
    MoeNames,
    MoeStyle,
    MoeTransformer,
    moe_keys_from_hf,
    sparse_layer_keys,
)
from pyllama.core.layers.mtp import with_mtp_layers
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

_HF = MoeNames(router="mlp.router.gate", bias="mlp.expert_bias", shared="mlp.shared_mlp")


class HyV3(MoeTransformer):
    name = "hy_v3"
    hf_classes = ("HYV3ForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11158840.0,
    }
    hf_has_mtp = drafts = True
    rope_style = "halves"
    head_norms = routers_decide = True
    moe_style = MoeStyle("sigmoid", n_shared=1, hf=_HF)

    def ffn_weights(self, layer: int) -> Weights:
        """llama.cpp's name for the routing bias has no ending."""
        weights = super().ffn_weights(layer)
        if bias := weights.get("exp_probs_b.bias"):
            weights |= {"exp_probs_b": bias, "exp_probs_b.bias": replace(bias, hf=None)}
        return weights

    def declared_name(self, hf_name: str) -> str | None:
        return super().declared_name(hf_name.replace(".final_layernorm.", ".shared_head.norm."))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config, leading_dense=False)
        n_dense, n_shared = config.integer("first_k_dense_replace", 1), config.count("num_shared_experts", 1)
        keys |= sparse_layer_keys(config, [layer >= n_dense for layer in range(keys["block_count"])])
        keys = with_mtp_layers(keys, config.integer("num_nextn_predict_layers", 0))
        return keys | {
            "expert_shared_feed_forward_length": n_shared * keys["expert_feed_forward_length"],
            "expert_gating_func": 2,
            "expert_weights_norm": config.flag("route_norm", True),
            "expert_weights_scale": config.number("router_scaling_factor", 2.826),
        }

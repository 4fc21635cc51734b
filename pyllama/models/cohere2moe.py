"""Cohere's North Mini Code: attention beside experts behind one norm, and RoPE in windowed and dense layers."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, leading_dense_layers, moe_keys_from_hf
from pyllama.core.layers.mtp import with_mtp_layers
from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.windows import read_rope_layers, typed_layers, window_pattern_keys
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the first layer of so many has no window, unless the file lists them


class Cohere2Moe(MoeTransformer):
    name = "cohere2moe"
    hf_classes = ("Cohere2MoeForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "norm_topk_prob": True,
        "num_experts_per_tok": 2,
        "sliding_window": 4096,
    }
    hf_has_mtp = drafts = True
    rope_style = "interleaved"
    moe_style = MoeStyle("sigmoid")

    def __init__(self, metadata: Metadata) -> None:
        self.centered_norms = not metadata.number(f"{self.name}.attention.layer_norm_rms_epsilon", 0.0)
        super().__init__(metadata)
        self.logit_scale = metadata.number(f"{self.name}.logit_scale") or 1.0
        self.windows = self.read_windows(metadata, _PERIOD, None, full_first=True)
        usual = [self.windows[layer] or not self.moe.routings[layer] for layer in range(self.hparams.n_layer)]
        self.rope_layers = [*read_rope_layers(metadata, self.name, usual), *[True] * self.hparams.n_mtp_layers]

    def layer_weights(self, layer: int) -> Weights:
        attention = attention_weights(self.hparams, "self_attn")
        return {"attn_norm": self.norm_weight(self.hf_attn_norm)} | attention | self.ffn_weights(layer)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        normed = g.norm(x, w.attn_norm)
        mixed = ops.affine(self.feed_forward(g, w, normed), 0.5 if w.get("ffn_up_shexp") else 1)  # with the shared
        return x + self.self_attention(g, w, normed) + mixed

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "expert_selection_fn", "softmax", "sigmoid")
        keys: dict[str, Any] = {"rope.scaling.type": "none"}
        keys |= super().keys_from_hf(config) | moe_keys_from_hf(config)
        if "rms_norm_eps" not in config:
            del keys["attention.layer_norm_rms_epsilon"]
        if n_shared := keys.get("expert_shared_count"):
            require_setting(config, "shared_expert_combination_strategy", "average")
            keys["expert_shared_feed_forward_length"] = n_shared * keys["expert_feed_forward_length"]
        is_softmax = config.get("expert_selection_fn", "softmax") == "softmax"  # of the chosen alone
        n_layer = keys["block_count"]
        n_dense = min(leading_dense_layers(config), n_layer)
        dense_period = config.count("prefix_dense_sliding_window_pattern", 1)
        slides = typed_layers(config) or [
            *periodic_layers(n_dense, dense_period),
            *periodic_layers(n_layer - max(n_dense, 0), config.count("sliding_window_pattern", _PERIOD)),
        ]
        if dense_period != 1:
            keys["attention.rope_pattern"] = np.array(slides)
        keys = with_mtp_layers(
            keys | window_pattern_keys(config, slides), config.integer("num_nextn_predict_layers", 0)
        )
        return keys | {
            "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-5),
            "feed_forward_length": config.count("prefix_dense_intermediate_size", keys["feed_forward_length"]),
            "leading_dense_block_count": n_dense,
            "expert_gating_func": 1 if is_softmax else 2,
            "expert_weights_norm": is_softmax or config.flag("norm_topk_prob"),
            "logit_scale": config.number("logit_scale", 0.0625),
        }

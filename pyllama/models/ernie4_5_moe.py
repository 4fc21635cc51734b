"""ERNIE 4.5 21B-A3B and 300B-A47B: softmax-routed experts with a routing bias, and perhaps shared ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import require_setting
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer
from pyllama.core.layers.standard import attention_weights
from pyllama.core.weights import Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Ernie45Moe(MoeTransformer):
    name = "ernie4_5-moe"
    hf_classes = ("Ernie4_5_MoeForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 500000.0}
    hf_has_mtp = True
    rope_style = "interleaved"
    moe_style = MoeStyle(normalize="always", hf=MoeNames(bias="mlp.moe_statics.e_score_correction_bias"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._has_biases = metadata.flag(f"{self.name}.use_bias", True)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """A model has a bias on every dense matrix, or on none."""
        return {"use_bias": any(name.endswith(("ffn_down.bias", "ffn_down_shexp.bias")) for name in tensors)}

    def is_inert(self, tensor: str) -> bool:
        return tensor.endswith("attn_output.bias") and not self._has_biases

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        first = metadata.integer(f"{self.name}.leading_dense_block_count", 0)
        step = metadata.count(f"{self.name}.interleave_moe_layer_step")
        return lambda layer: layer >= first and (layer + 1) % step == 0

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, "self_attn")

    def ffn_weights(self, layer: int) -> Weights:
        weights = super().ffn_weights(layer)
        if routing := self.moe.routings[layer]:
            bias = weights["exp_probs_b.bias"]
            weights["exp_probs_b.bias"] = replace(bias, hf_shape=(1, routing.count), from_hf=np.ravel)
        return weights

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "moe_layer_end_index", -1, config.count("num_hidden_layers") - 1)
        width, n_shared = config.count("moe_intermediate_size"), config.integer("moe_num_shared_experts", 2)
        return super().keys_from_hf(config) | {
            "expert_count": config.count("moe_num_experts"),
            "expert_used_count": config.count("moe_k", 6),
            "expert_feed_forward_length": width,
            "expert_shared_count": n_shared,
            "expert_shared_feed_forward_length": n_shared * width,
            "leading_dense_block_count": config.integer("moe_layer_start_index", 1),
            "interleave_moe_layer_step": config.count("moe_layer_interval", 1),
        }

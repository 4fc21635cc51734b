"""Flint: QK norms, attention sinks, RoPE only in windowed layers, and sigmoid-routed experts with a shared one."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import listed_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_rope_layers, typed_layers, window_pattern_keys
from pyllama.core.weights import FromHf, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata


class Flint(MoeTransformer):
    name = "flint"
    hf_classes = ("FlintForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "mlp_only_layers": [0, 1],
        "norm_topk_prob": True,
        "num_experts_per_tok": 6,
        "sliding_window": 513,
    }
    rope_style = "halves"
    head_norms = True
    moe_style = MoeStyle("sigmoid", hf=MoeNames(bias="mlp.gate.expert_bias", shared="mlp.shared_expert"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, None, None)
        self.rope_layers = read_rope_layers(metadata, self.name, self.windows[: self.hparams.n_layer])

    def attention_weights(self, layer: int) -> Weights:
        sinks = Vector(self.hparams.n_head, hf="self_attn.softmax_offset", hf_suffix="")
        return super().attention_weights(layer) | {"attn_sinks": sinks}

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        """A checkpoint may hold a routing bias that the model does not use."""
        is_unused = tensor.endswith("exp_probs_b.bias") and not config.flag("router_expert_bias", False)
        return np.zeros_like if is_unused else None

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "decoder_sparse_step", 1)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        n_layer, shared_width = keys["block_count"], config.count("shared_expert_intermediate_size")
        dense = listed_layers(config, "mlp_only_layers", n_layer, False)
        if any(dense[sum(dense) :]):
            raise UnsupportedError("mlp_only_layers has a dense layer after a sparse one, which is not supported")
        slides = typed_layers(config) or [2 <= layer < n_layer - 1 and layer % 4 != 1 for layer in range(n_layer)]
        keys |= window_pattern_keys(config, slides)
        return keys | {
            "attention.rope_pattern": np.array(slides),
            "leading_dense_block_count": sum(dense),
            "expert_shared_count": shared_width // keys["expert_feed_forward_length"],
            "expert_shared_feed_forward_length": shared_width,
            "expert_gating_func": 2,
            "expert_weights_scale": 1.0,
        }

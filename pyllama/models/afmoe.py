"""Arcee Trinity: sandwich norms, gated attention, RoPE only in windowed layers, and sigmoid-routed experts."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_rope_layers, read_window_base, sliding_layers, window_pattern_keys
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the last layer of so many has neither a window nor RoPE


class Afmoe(MoeTransformer):
    name = "afmoe"
    hf_classes = ("AfmoeForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 16384,
        "num_dense_layers": 1,
        "num_experts_per_tok": 6,
        "num_shared_experts": 2,
        "rms_norm_eps": 1e-5,
        "sliding_window": 1024,
    }
    hf_ffn_norm, hf_post_ffn_norm = "pre_mlp_layernorm", "post_mlp_layernorm"
    rope_style = "halves"
    head_norms = post_norms = True
    moe_style = MoeStyle("sigmoid", hf=MoeNames(router="mlp.router.gate", bias="mlp.expert_bias"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, _PERIOD)
        self.rope_layers = read_rope_layers(metadata, self.name, periodic_layers(self.hparams.n_layer, _PERIOD))
        self.window_base = read_window_base(metadata, self.name)
        self.embedding_scale = metadata.number(f"{self.name}.embedding_scale", 0.0) or self.hparams.n_embd**0.5

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.gate_weights(layer, "self_attn.gate_proj")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        slides = sliding_layers(config, config.count("global_attn_every_n_layers", _PERIOD))
        if not config.flag("mup_enabled", False):
            keys["embedding_scale"] = 1.0
        keys |= window_pattern_keys(config, slides)
        return keys | {
            "attention.rope_pattern": np.array(slides),
            "expert_weights_norm": config.flag("route_norm", True),
            "expert_weights_scale": config.number("route_scale", 1.0),
        }

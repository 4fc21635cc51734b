"""LFM3, and the text of LFM3-VL: LFM2's convolutions, with gated attention in windows and over all, and post-norms."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.hybrid import in_layers, layer_kinds
from pyllama.core.layers.standard import attention_weights, embedding_weights, standard_keys_from_hf
from pyllama.core.layers.windows import read_window_base, read_windows, window_rope_keys
from pyllama.core.positions.rope import DIVISORS, divisor_weights
from pyllama.core.weights import Layer, Parameter, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.lfm2 import Lfm2

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


class Lfm3(Lfm2):
    name = "lfm3"
    hf_classes = ("Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration")
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_parameters": _ROPES,
        "sliding_window": 256,
        "tie_word_embeddings": True,
    }
    scales_window_rope = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if not self.causal:
            raise UnsupportedError("lfm3.attention.causal is false, as in a decision model, which makes no text")
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, period=None, size=None)
        self.window_base = read_window_base(metadata, self.name)

    def model_weights(self) -> Weights:
        weights = embedding_weights(self.hparams) | divisor_weights(self.rope, DIVISORS)
        return weights | {"output_norm": self.norm_weight("embedding_norm")}

    def layer_weights(self, layer: int) -> Weights:
        norms = {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}
        own = {name: replace(self.norm_weight(hf), optional=True) for name, hf in norms.items()}
        return super().layer_weights(layer) | own

    def attention_weights(self, layer: int) -> Weights:
        if layer not in self.attentions:
            return super().attention_weights(layer)
        hp, gate = self.hparams.of_layer(layer), self.gate_weights(layer, "self_attn.gate_proj", by_head=True)
        weights = attention_weights(hp, "self_attn") | self.qk_norm_weights(hp.head_dim, hp.head_dim)
        return weights | {"attn_gate": replace(gate["attn_gate"], optional=True)}

    def branch(self, g: GraphBuilder, y: Tensor, post_norm: Parameter | None) -> Tensor:
        return g.norm(y, post_norm) if post_norm else y

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, w.output_norm)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = standard_keys_from_hf(Metadata({**config, "rms_norm_eps": config.number("norm_eps", 1e-5)}))
        kinds = layer_kinds(config, "layer_types", ("conv", *_ROPES), keys["block_count"])
        return (keys | window_rope_keys(config, keys["attention.key_length"])) | {
            "attention.head_count_kv": in_layers(keys["attention.head_count_kv"], [kind != "conv" for kind in kinds]),
            "attention.sliding_window": config.count("sliding_window"),
            "attention.sliding_window_pattern": np.array([kind == "sliding_attention" for kind in kinds]),
            "shortconv.l_cache": config.count("conv_L_cache", 7),
        }

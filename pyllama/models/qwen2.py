"""Qwen 1.5 to 2.5: the Llama block, with biases on queries, keys and values."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.layers.windows import listed_window_keys, read_listed_windows, typed_layers
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Qwen2(Architecture):
    name = "qwen2"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM", "Qwen2Model")
    hf_ignored = ("rotary_emb.inv_freq",)
    hf_defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._windows = read_listed_windows(metadata, self.name, self.hparams.n_layer)

    def attention(self, layer: int) -> AttentionConfig | None:
        own = super().attention(layer)
        return own and replace(own, window=self._windows[layer])

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **self.ffn_weights(layer),
        }

    def ffn_weights(self, layer: int) -> Weights:
        return gated_ffn_weights(self.hparams, hf="mlp")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + self.ffn(g, w, g.norm(x, w.ffn_norm))

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, x, act="silu")

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        """Whether each layer has a window, for a config.json that sets use_sliding_window."""
        return typed_layers(config) or [layer >= config.integer("max_window_layers") for layer in range(n_layer)]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        keys = standard_keys_from_hf(config)
        if config.flag("use_sliding_window", False):
            keys |= listed_window_keys(config, cls.sliding_layers(config, keys["block_count"]))
        return keys

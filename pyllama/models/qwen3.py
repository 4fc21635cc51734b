"""Qwen3: the Llama block, with an RMS norm on each query and key head."""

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
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata


class Qwen3(Architecture):
    name = "qwen3"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM", "Qwen3Model")
    rope_style = "halves"

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "attn_q_norm": Vector(hp.head_dim, hf="self_attn.q_norm"),
            "attn_k_norm": Vector(hp.head_dim, hf="self_attn.k_norm"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **self.ffn_weights(layer),
        }

    def ffn_weights(self, layer: int) -> Weights:
        return gated_ffn_weights(self.hparams, hf="mlp")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        q, k = g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm))
        x = x + g.linear(g.attend(q, k, v), w.attn_output)
        return x + self.ffn(g, w, g.norm(x, w.ffn_norm))

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, x, act="silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        require_setting(config, "use_sliding_window", False)
        return standard_keys_from_hf(config)

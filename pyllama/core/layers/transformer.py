"""The Llama block, in parts that an architecture can replace one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.positions.rope import rotated_width
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Parameter, Vector, Weights, plus_one
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

if TYPE_CHECKING:
    from pyllama.core.layers.experts import Routing


class Transformer(Architecture):
    """Attention and then a gated feed-forward or experts, each behind a norm. The defaults are Llama's."""

    hf_ignored: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    hf_embedding, hf_output_norm = "embed_tokens", "norm"
    hf_attn_norm, hf_ffn_norm = "input_layernorm", "post_attention_layernorm"
    ffn_norm: ClassVar[str] = "ffn_norm"  # its name in a file
    norm_biases: ClassVar[bool] = False
    hf_norm_plus_one: ClassVar[bool] = False  # a checkpoint has a norm's weights as their difference from one
    partial_rope: ClassVar[bool] = False  # it obeys partial_rotary_factor

    activation: ops.Activation = "silu"
    routing: Routing | None = None  # if it has experts
    windows: Sequence[int] = ()  # by layer, if any has a sliding window
    max_alibi_bias = attention_cap = 0.0
    clamp = math.inf  # on the size of queries, keys and values

    def attention(self, layer: int) -> AttentionConfig | None:
        own, window = super().attention(layer), self.windows[layer] if self.windows else 0
        return own and replace(own, window=window, soft_cap=self.attention_cap, max_alibi_bias=self.max_alibi_bias)

    def norm_weight(self, hf: str, width: int | None = None) -> Vector:
        from_hf = plus_one if self.hf_norm_plus_one else None
        return Vector(width or self.hparams.n_embd, hf=hf, from_hf=from_hf, bias=self.norm_biases)

    def model_weights(self) -> Weights:
        weights = embedding_weights(self.hparams, self.hf_embedding)
        return weights | {"output_norm": self.norm_weight(self.hf_output_norm)}

    def layer_weights(self, layer: int) -> Weights:
        return {
            "attn_norm": self.norm_weight(self.hf_attn_norm),
            **self.attention_weights(layer),
            self.ffn_norm: self.norm_weight(self.hf_ffn_norm),
            **self.ffn_weights(layer),
        }

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, hf="self_attn", interleave=self.rope_style == "interleaved")

    def qk_norm_weights(self, q_width: int, k_width: int) -> Weights:
        """The QK norms, which are as wide as one head or as all of them."""
        return {
            "attn_q_norm": self.norm_weight("self_attn.q_norm", q_width),
            "attn_k_norm": self.norm_weight("self_attn.k_norm", k_width),
        }

    def ffn_weights(self, layer: int) -> Weights:
        return gated_ffn_weights(self.hparams, hf="mlp")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + self.self_attention(g, w, g.norm(x, w.get("attn_norm")))
        return x + self.feed_forward(g, w, g.norm(x, w.get(self.ffn_norm)))

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.linear(self.attend(g, w, x), w.attn_output)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """The heads' results side by side, with whichever QK norms and attention sinks the layer has."""
        q, k, v = (ops.affine(part, 1, low=-self.clamp, high=self.clamp) for part in g.qkv(w, x))
        q, k = _normed(g, q, w.get("attn_q_norm")), _normed(g, k, w.get("attn_k_norm"))
        return g.attend(g.rope(q), g.rope(k), v, w.tensor("attn_sinks.weight"))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self.routing and w.get("ffn_gate_inp"):
            return self.routing.feed_forward(g, w, x, self.activation)
        return g.gated_ffn(w, x, self.activation)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        keys = standard_keys_from_hf(config)
        if cls.partial_rope:
            keys["rope.dimension_count"] = rotated_width(config, keys["attention.key_length"])
        return keys


def _normed(g: GraphBuilder, heads: Tensor, norm: Parameter | None) -> Tensor:
    """The weights' shape tells what is normed: each head by a row of its own, each by the same, or all as one."""
    if norm is None:
        return heads
    tokens, shape = heads.shape[0], norm.weight.shape
    if len(shape) == 2:
        return (g.norm(heads, None).reshape(tokens, -1) * norm.weight.reshape(-1)).reshape(*heads.shape)
    return g.norm(heads if shape == heads.shape[-1:] else heads.reshape(tokens, -1), norm).reshape(*heads.shape)

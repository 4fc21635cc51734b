"""The Llama block, in parts that an architecture can replace one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.positions.rope import RopeConfig, rotated_width
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Parameter, Vector, Weights, plus_one
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

if TYPE_CHECKING:
    from pyllama.core.layers.experts import Routing


class Transformer(Architecture):
    """Attention and then a gated feed-forward or experts, each behind a norm. The defaults are Llama's."""

    hf_ignored: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    hf_embedding, hf_output_norm = "embed_tokens", "norm"
    hf_attn_norm, hf_ffn_norm = "input_layernorm", "post_attention_layernorm"
    hf_post_attn_norm, hf_post_ffn_norm = "post_attention_layernorm", "post_feedforward_layernorm"
    hf_q_norm, hf_k_norm = "self_attn.q_norm", "self_attn.k_norm"
    ffn_norm: ClassVar[str] = "ffn_norm"  # its name in a file
    pre_norms: ClassVar[bool] = True  # on what attention and the feed-forward read
    post_norms: ClassVar[bool] = False  # on what they add to the residual stream
    qk_norm_after_rope: ClassVar[bool] = False
    norm_biases: ClassVar[bool] = False
    hf_norm_plus_one: ClassVar[bool] = False  # a checkpoint has a norm's weights as their difference from one
    partial_rope: ClassVar[bool] = False  # it obeys partial_rotary_factor

    activation: ops.Activation = "silu"
    routing: Routing | None = None  # if it has experts
    windows: Sequence[int] = ()  # by layer, if any has a sliding window
    rope_layers: Sequence[int] = ()  # by layer, if any has no RoPE: 0 for those
    window_base = 0.0  # of RoPE in the layers with a window, if they have their own
    scales_window_rope = True  # RoPE scaling, such as YaRN, applies to those layers too
    gate_activation: ops.Activation = "sigmoid"  # of `attn_gate`
    embedding_scale = residual_scale = logit_scale = 1.0
    max_alibi_bias = attention_cap = logit_cap = 0.0
    clamp = math.inf  # on the size of queries, keys and values

    def attention(self, layer: int) -> AttentionConfig | None:
        own, window = super().attention(layer), self.windows[layer] if self.windows else 0
        return own and replace(own, window=window, soft_cap=self.attention_cap, max_alibi_bias=self.max_alibi_bias)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        if self.rope_layers and not self.rope_layers[layer]:
            return None
        if self.windows and self.windows[layer]:
            rope = replace(rope, base=self.window_base or rope.base)
            if not self.scales_window_rope:
                return replace(rope, scaling="none", ext_factor=0.0, attn_factor=1.0, divisors=None)
        return super().layer_rope(layer, rope, n_ctx)

    def norm_weight(self, hf: str, width: int | None = None) -> Vector:
        from_hf = plus_one if self.hf_norm_plus_one else None
        return Vector(width or self.hparams.n_embd, hf=hf, from_hf=from_hf, bias=self.norm_biases)

    def model_weights(self) -> Weights:
        weights = embedding_weights(self.hparams, self.hf_embedding)
        return weights | {"output_norm": self.norm_weight(self.hf_output_norm)}

    def layer_weights(self, layer: int) -> Weights:
        def norm(name: str, hf: str, is_there: bool) -> Weights:
            return {name: self.norm_weight(hf)} if is_there else {}

        return {
            **norm("attn_norm", self.hf_attn_norm, self.pre_norms),
            **self.attention_weights(layer),
            **norm("post_attention_norm", self.hf_post_attn_norm, self.post_norms),
            **norm(self.ffn_norm, self.hf_ffn_norm, self.pre_norms),
            **self.ffn_weights(layer),
            **norm("post_ffw_norm", self.hf_post_ffn_norm, self.post_norms),
        }

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        return attention_weights(hp, hf="self_attn", interleave=self.rope_style == "interleaved")

    def qk_norm_weights(self, q_width: int, k_width: int) -> Weights:
        """The QK norms, which are as wide as one head or as all of them."""
        return {
            "attn_q_norm": self.norm_weight(self.hf_q_norm, q_width),
            "attn_k_norm": self.norm_weight(self.hf_k_norm, k_width),
        }

    def gate_weights(self, layer: int, hf: str | None = None, *, by_head: bool = False) -> Weights:
        """The gate on attention's output, with a row for each of its elements or for each head."""
        hp = self.hparams.of_layer(layer)
        return {"attn_gate": Matrix(hp.n_head * (1 if by_head else hp.value_dim), hp.n_embd, hf=hf)}

    def ffn_weights(self, layer: int) -> Weights:
        return gated_ffn_weights(self.hparams.of_layer(layer), hf="mlp")

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return ops.affine(super().embed(g, w), self.embedding_scale)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = self.self_attention(g, w, g.norm(x, w.get("attn_norm")) if self.pre_norms else x)
        x = x + self.branch(g, y, w.get("post_attention_norm"))
        y = self.feed_forward(g, w, g.norm(x, w.get(self.ffn_norm)) if self.pre_norms else x)
        return x + self.branch(g, y, w.get("post_ffw_norm"))

    def branch(self, g: GraphBuilder, y: Tensor, post_norm: Parameter | None) -> Tensor:
        """What attention or the feed-forward adds to the residual stream."""
        return ops.affine(g.norm(y, post_norm) if self.post_norms else y, self.residual_scale)

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y, gate = self.attend(g, w, x), w.get("attn_gate")
        return g.linear(gated(y, g.linear(x, gate), self.gate_activation) if gate else y, w.attn_output)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """The heads' results side by side, with whichever QK norms and attention sinks the layer has."""
        q, k, v = (ops.affine(part, 1, low=-self.clamp, high=self.clamp) for part in g.qkv(w, x))
        q_norm, k_norm = w.get("attn_q_norm"), w.get("attn_k_norm")
        if self.qk_norm_after_rope and k_norm:
            # The keys' weights go on the queries, for the same scores. Cached keys can then be K-shifted.
            q, k = normed_heads(g, g.rope(q), q_norm) * k_norm.weight, g.norm(g.rope(k), None)
        else:
            q, k = g.rope(normed_heads(g, q, q_norm)), g.rope(normed_heads(g, k, k_norm))
        return g.attend(q, k, v, w.tensor("attn_sinks.weight"))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self.routing and w.get("ffn_gate_inp"):
            return self.routing.feed_forward(g, w, x, self.activation)
        return g.gated_ffn(w, x, self.activation)

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.soft_cap(ops.affine(super().head(g, w, x), self.logit_scale), self.logit_cap)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        keys = standard_keys_from_hf(config)
        if cls.partial_rope:
            keys["rope.dimension_count"] = rotated_width(config, keys["attention.key_length"])
        return keys


def gated(y: Tensor, gate: Tensor, activation: ops.Activation = "sigmoid") -> Tensor:
    """The heads' results, side by side, times a gate that has a number for each element or for each head."""
    if gate.shape[1] == y.shape[1]:
        return ops.activate(gate, activation, y)
    return (y.reshape(*gate.shape, -1) * ops.activate(gate, activation).reshape(*gate.shape, 1)).reshape(*y.shape)


def normed_heads(g: GraphBuilder, heads: Tensor, norm: Parameter | None) -> Tensor:
    """The weights' shape tells what is normed: each head by a row of its own, each by the same, or all as one."""
    if norm is None:
        return heads
    tokens, shape = heads.shape[0], norm.weight.shape
    if len(shape) == 2:
        return (g.norm(heads, None).reshape(tokens, -1) * norm.weight.reshape(-1)).reshape(*heads.shape)
    return g.norm(heads if shape == heads.shape[-1:] else heads.reshape(tokens, -1), norm).reshape(*heads.shape)

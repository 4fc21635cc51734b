"""Ricursive Ripple: gated attention whose values also read the embeddings, and RoPE only in layers with a window."""

import math
from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import dense_ffn, read_swiglu
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import (
    read_window_base,
    read_windows,
)
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 5  # the last layer of so many has no window


class Ricursive(Transformer):
    name = "ricursive"
    rope_style = "halves"
    post_norms = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        n_layer = self.hparams.n_layer
        self.rope_layers = self.windows = read_windows(metadata, self.name, n_layer, _PERIOD, size=None)
        self.window_base = read_window_base(metadata, self.name)
        self.embedding_scale = metadata.number("ricursive.embedding_scale", 0.0) or 1.0
        self._gates = [read_swiglu(metadata, "ricursive.swiglu_clamp", layer) for layer in range(n_layer)]

    def attention_weights(self, layer: int) -> Weights:
        weights = super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)
        del weights["attn_qkv"]  # values have an input of their own
        gate = replace(self.gate_weights(layer)["attn_gate"], optional=True)
        return weights | {"attn_gate": gate, "attn_vres_lambda": Vector(1, optional=True)}

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        g.kept["embeddings"] = super().embed(g, w)
        return g.kept["embeddings"]

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        if logit := w.get("attn_vres_lambda"):
            share = (1 + math.tanh(logit.weight.numpy().item() / 2)) / 2  # its sigmoid
            mixed = ops.affine(x, share) + ops.affine(g.kept["embeddings"], 1 - share)
            v = g.linear(mixed, w.attn_v).reshape(*v.shape)
        return g.attend(g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm)), v)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return dense_ffn(g, w, x, self._gates[g.layer])

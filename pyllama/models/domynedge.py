"""Domyn Edge: norms around each part of the block. Layers with a window have RoPE, and their own head width."""

from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_rope_layers, read_windows
from pyllama.core.positions.rope import RopeConfig, read_width
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class DomynEdge(Transformer):
    name = "domynedge"
    rope_style = "halves"
    post_norms = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp = self.hparams
        self.windows = read_windows(metadata, self.name, hp.n_layer, period=None, size=None)
        self.rope_layers = read_rope_layers(metadata, self.name, self.windows)
        self._window_width = metadata.count("domynedge.attention.key_length_swa", hp.head_dim)
        self._rotated_width = read_width(metadata, "domynedge.rope.dimension_count_swa", self._window_width)

    def attention(self, layer: int) -> AttentionConfig:
        hp, window = self.hparams, self.windows[layer]
        width = self._window_width if window else hp.head_dim
        return AttentionConfig(hp.n_head, hp.n_head_kv, width, width, width**-0.5, window)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return super().layer_rope(
            layer, replace(rope, width=self._rotated_width) if self.windows[layer] else rope, n_ctx
        )

    def attention_weights(self, layer: int) -> Weights:
        width = self.attentions[layer].key_width
        sizes = replace(self.hparams, head_dim=width, value_dim=width)
        return attention_weights(sizes, hf="self_attn") | {"attn_k_norm": Vector(width)}

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        return g.attend(g.rope(g.norm(q, None)), g.rope(g.norm(k, w.attn_k_norm)), v)

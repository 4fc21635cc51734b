"""Spark-X2.5: a gate on each attention head, a GELU gate, and layers with a window that have their own RoPE."""

from dataclasses import replace

from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_window_base, read_windows
from pyllama.core.positions.rope import RopeConfig, read_width
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Spark25(Transformer):
    name = "spark2_5"
    rope_style = "halves"
    activation = "gelu"
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, period=None, size=None)
        self.window_base = read_window_base(metadata, self.name)
        key = "spark2_5.rope.dimension_count_swa"
        self._window_width = read_width(metadata, key, self.hparams.head_dim) if key in metadata else self.rope.width

    def attention(self, layer: int) -> AttentionConfig:
        return replace(self.full_attention(layer), window=self.windows[layer])

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return super().layer_rope(
            layer, replace(rope, width=self._window_width) if self.windows[layer] else rope, n_ctx
        )

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.gate_weights(layer, by_head=True)

"""Maion-Coder: sandwich norms, RoPE only in windowed layers, and latent experts in every few layers."""

from collections.abc import Callable

from pyllama.core.layers.moe import MoeStyle, MoeTransformer
from pyllama.ggml.gguf.metadata import Metadata


class MaionCoder(MoeTransformer):
    name = "maion-coder"
    rope_style = "halves"
    head_norms = post_norms = True
    moe_style = MoeStyle(normalize="always", latent_key="moe_latent_size")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.rope_layers = self.read_windows(metadata, None, None)

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        step = metadata.count(f"{self.name}.interleave_moe_layer_step")
        return lambda layer: (layer + 1) % step == 0

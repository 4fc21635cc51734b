"""Maple: QK norms, RoPE only in the layers with a window, and experts with a clamped SwiGLU."""

from pyllama.core.layers.moe import MoeStyle, MoeTransformer
from pyllama.core.layers.windows import read_window_base
from pyllama.ggml.gguf.metadata import Metadata


class Maple(MoeTransformer):
    name = "maple"
    rope_style = "halves"
    head_norms = True
    moe_style = MoeStyle(normalize="always", clamp="before")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.rope_layers = self.read_windows(metadata, None, None)
        self.window_base = read_window_base(metadata, self.name)

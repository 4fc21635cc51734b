"""Ling-lite, Ling-plus and Ring-lite: the Llama block, with routed and shared experts in every layer."""

from collections.abc import Callable

from pyllama.core.layers.moe import MoeTransformer
from pyllama.ggml.gguf.metadata import Metadata


class BailingMoe(MoeTransformer):
    name = "bailingmoe"
    rope_style = "interleaved"

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        return lambda _: True

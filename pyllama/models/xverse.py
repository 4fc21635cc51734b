"""XVERSE 7B, 13B and 65B: the Llama block."""

from pyllama.core.layers.transformer import Transformer


class Xverse(Transformer):
    name = "xverse"
    rope_style = "interleaved"

"""Orion-14B: the Llama block with layer norms."""

from pyllama.core.layers.transformer import Transformer


class Orion(Transformer):
    name = "orion"
    rope_style = "halves"
    centered_norms = norm_biases = True

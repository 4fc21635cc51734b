"""openPangu-Embedded 1B and 7B: the Llama block, with biases in attention."""

from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import DIVISORS, LONG_FACTORS, SHORT_FACTORS


class PanguEmbedded(Transformer):
    name = "pangu-embedded"
    rope_style = "halves"

    def skips(self, tensor: str) -> bool:
        """The model has no factors for RoPE. llama.cpp loads them, and applies none."""
        return super().skips(tensor) or tensor in (DIVISORS, LONG_FACTORS, SHORT_FACTORS)

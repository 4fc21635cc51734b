"""Maincoder-1B: the Llama block, with QK norms after RoPE."""

from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Weights


class Maincoder(Transformer):
    name = "maincoder"
    rope_style = "interleaved"
    qk_norm_after_rope = True

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

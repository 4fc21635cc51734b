"""Jais and the Jais family: layer norms, ALiBi, and scores that are divided by a head's whole width."""

from pyllama.core.layers.classic import fused_attention_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Jais(Transformer):
    name = "jais"
    centered_norms = norm_biases = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.max_alibi_bias = metadata.number("jais.attention.max_alibi_bias", 0.0)
        self.attention_scale = 1 / self.hparams.head_dim

    def attention_weights(self, layer: int) -> Weights:
        return fused_attention_weights(self.hparams, "attn.c_attn", "attn.c_proj", bias=True)

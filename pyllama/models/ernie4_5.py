"""ERNIE 4.5 0.3B: the Llama block."""

from typing import ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor


class Ernie45(Transformer):
    name = "ernie4_5"
    hf_classes = ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }
    rope_style = "interleaved"  # in the checkpoint too

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, hf="self_attn")

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """A model has every bias or none. As in llama.cpp, the output's has no effect without the feed-forward's."""
        return super().self_attention(g, w if w.ffn_down.bias else w.with_tensors({"attn_output.bias": None}), x)

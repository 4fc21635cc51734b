"""StarCoder 2: layer norms, biases and a plain feed-forward, with RoPE, GQA and a window in every layer."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.layers.classic import (
    Classic,
    plain_ffn_weights,
)
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
)
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class Starcoder2(Classic):
    name = "starcoder2"
    hf_classes = ("Starcoder2ForCausalLM",)
    usual_settings: ClassVar = {"num_key_value_heads": 2, "max_position_embeddings": 4096}
    rope_style = "halves"
    centered_norms = True
    usual_activation = "gelu_pytorch_tanh"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.window = metadata.integer("starcoder2.attention.sliding_window", 0)

    def attention(self, layer: int) -> AttentionConfig:
        return replace(self.full_attention(layer), window=self.window)

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams) | {"output_norm": Vector(self.hparams.n_embd, hf="norm", bias=True)}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm", bias=True),
            **attention_weights(hp, hf="self_attn"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm", bias=True),
            **plain_ffn_weights(hp, "mlp.c_fc", "mlp.c_proj"),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        window = config.integer("sliding_window", 0)
        return super().keys_from_hf(config) | ({"attention.sliding_window": window} if window else {})

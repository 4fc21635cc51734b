"""BLOOM: GPT-2's block, with ALiBi in place of learned positions, and a layer norm on the embeddings."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import (
    Classic,
    fused_attention_weights,
    plain_ffn_weights,
)
from pyllama.core.layers.standard import (
    require_setting,
)
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Bloom(Classic):
    name = "bloom"
    hf_classes = ("BloomForCausalLM", "BloomModel")
    hf_prefix, hf_layers = "transformer.", "h"
    centered_norms = True
    usual_activation = "gelu_pytorch_tanh"

    def attention(self, layer: int) -> AttentionConfig:
        return replace(self.full_attention(layer), max_alibi_bias=8.0)

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="word_embeddings"),
            "token_embd_norm": Vector(hp.n_embd, hf="word_embeddings_layernorm", bias=True),
            "output_norm": Vector(hp.n_embd, hf="ln_f", bias=True),
            "output": Matrix(hp.n_vocab, hp.n_embd, hf="lm_head", optional=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        hp, attention = self.hparams, "self_attention"
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm", bias=True),
            **fused_attention_weights(
                hp, f"{attention}.query_key_value", f"{attention}.dense", grouped=True, bias=True
            ),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm", bias=True),
            **plain_ffn_weights(hp, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(super().embed(g, w), w.token_embd_norm)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "apply_residual_connection_post_layernorm", False)
        return super().keys_from_hf(config)

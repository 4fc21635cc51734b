"""BLOOM: GPT-2's block, with ALiBi in place of learned positions, and a layer norm on the embeddings."""

from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Bloom(Classic):
    name = "bloom"
    hf_classes = ("BloomForCausalLM", "BloomModel")
    hf_prefix, hf_layers = "transformer.", "h"
    centered_norms = norm_biases = True
    usual_activation = "gelu_pytorch_tanh"
    hf_embedding, hf_output_norm = "word_embeddings", "ln_f"
    max_alibi_bias = 8.0

    def model_weights(self) -> Weights:
        return super().model_weights() | {"token_embd_norm": self.norm_weight("word_embeddings_layernorm")}

    def attention_weights(self, layer: int) -> Weights:
        hp, hf = self.hparams, "self_attention"
        return fused_attention_weights(hp, f"{hf}.query_key_value", f"{hf}.dense", grouped=True, bias=True)

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(super().embed(g, w), w.token_embd_norm)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "apply_residual_connection_post_layernorm", False)
        return super().keys_from_hf(config)

"""CodeShell: StarCoder with RoPE and GQA."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights
from pyllama.core.layers.standard import attention_weights, require_setting
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Codeshell(Classic):
    name = "codeshell"
    hf_classes = ("CodeShellForCausalLM",)
    hf_prefix, hf_layers = "transformer.", "h"
    rope_style = "halves"
    centered_norms = norm_biases = True
    usual_activation = "gelu_pytorch_tanh"
    hf_embedding, hf_output_norm = "wte", "ln_f"
    hf_attn_norm, hf_ffn_norm = "ln_1", "ln_2"
    has_own_output = True

    def model_weights(self) -> Weights:
        """The two are tied, and it is the embedding that a file may leave out."""
        weights = super().model_weights()
        return weights | {"token_embd": replace(weights["token_embd"], optional=True)}

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        apart = {name: replace(matrix, hf=None) for name, matrix in attention_weights(hp, hf="").items()}
        fused = fused_attention_weights(hp, "attn.c_attn", "attn.c_proj", bias=True)
        return apart | fused | {"attn_qkv": replace(fused["attn_qkv"], replaced_by="attn_q")}

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.c_fc", "mlp.c_proj", bias=True)

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.tokens(w.get("token_embd") or w.output)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "position_embedding_type", "rope")
        require_setting(config, "scale_attn_weights", True)
        keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0} | super().keys_from_hf(config)
        if config.flag("group_query_attention", True):
            keys["attention.head_count_kv"] = config.count("num_query_groups", 1)
        return keys

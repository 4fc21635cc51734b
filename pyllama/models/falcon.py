"""Falcon: attention and feed-forward side by side, behind one layer norm (7B, 11B) or one each (40B, 180B)."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Falcon(Classic):
    name = "falcon"
    hf_classes = ("FalconForCausalLM", "RWForCausalLM")
    hf_prefix, hf_layers = "transformer.", "h"
    rope_style = "halves"
    centered_norms = norm_biases = True
    usual_activation = "gelu"
    lean_recipes = True
    hf_embedding, hf_output_norm = "word_embeddings", "ln_f"

    def layer_weights(self, layer: int) -> Weights:
        hp, norm = self.hparams, Vector(self.hparams.n_embd, bias=True)
        return {
            "attn_norm": replace(norm, hf="input_layernorm", otherwise=replace(norm, hf="ln_mlp")),
            "attn_norm_2": replace(norm, hf="ln_attn", optional=True),
            **fused_attention_weights(hp, "self_attention.query_key_value", "self_attention.dense", grouped=True),
            **plain_ffn_weights(hp, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y, second = g.norm(x, w.attn_norm), w.get("attn_norm_2")
        return x + self.self_attention(g, w, g.norm(x, second) if second else y) + self.feed_forward(g, w, y)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "alibi", False)
        require_setting(config, "parallel_attn", True)
        keys = super().keys_from_hf(config)
        if "n_head_kv" in config:  # the 40B, as it was first published
            kv_heads = config.count("n_head_kv")
        elif config.flag("new_decoder_architecture", False):
            kv_heads = config.count("num_kv_heads", keys["attention.head_count"])
        else:
            kv_heads = 1 if config.flag("multi_query", True) else keys["attention.head_count"]
        return keys | {"attention.head_count_kv": kv_heads, "tensor_data_layout": "jploski"}

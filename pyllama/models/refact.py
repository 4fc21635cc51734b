"""Refact: the Llama block, with ALiBi in place of RoPE, and one key and value head."""

import math
from dataclasses import replace
from typing import Any

from pyllama.core.layers.classic import Classic, matrix_part
from pyllama.core.layers.standard import attention_weights
from pyllama.core.positions.rope import DIVISORS
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class Refact(Classic):
    name = "refact"
    hf_classes = ("GPTRefactForCausalLM",)
    hf_prefix, hf_layers = "transformer.", "h"
    hf_embedding, hf_output_norm = "wte", "ln_f"
    max_alibi_bias = 8.0

    def layer_weights(self, layer: int) -> Weights:
        """The first checkpoints hold apart what later ones join."""
        hp = self.hparams
        kv, wide = (hp.n_head_kv * hp.head_dim, hp.n_embd), (hp.n_ff, hp.n_embd)
        usual = attention_weights(hp, hf="attn")
        return {
            "attn_norm": Vector(hp.n_embd, hf="ln_1"),
            "attn_q": replace(usual["attn_q"], hf="attn.q"),
            "attn_k": matrix_part("attn.kv", kv, 0, 2, otherwise=Matrix(*kv, hf="attn.k"), replaced_by="attn_qkv"),
            "attn_v": matrix_part("attn.kv", kv, 1, 2, otherwise=Matrix(*kv, hf="attn.v"), replaced_by="attn_qkv"),
            "attn_qkv": usual["attn_qkv"],
            "attn_output": replace(usual["attn_output"], hf="attn.c_proj"),
            "ffn_norm": Vector(hp.n_embd, hf="ln_2"),
            "ffn_gate": matrix_part("mlp.gate_up_proj", wide, 0, 2, otherwise=Matrix(*wide, hf="mlp.linear_1")),
            "ffn_up": matrix_part("mlp.gate_up_proj", wide, 1, 2, otherwise=Matrix(*wide, hf="mlp.linear_3")),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="mlp.c_proj"),
        }

    def skips(self, tensor: str) -> bool:
        return tensor == DIVISORS or super().skips(tensor)  # llama.cpp loads RoPE's, though there is no RoPE

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """The model's code fixes these, whatever config.json says."""
        keys = super().keys_from_hf(Metadata({**config, "hidden_act": "silu", "num_key_value_heads": 1}))
        return keys | {"feed_forward_length": 256 * math.ceil(8 * keys["embedding_length"] // 3 / 256)}

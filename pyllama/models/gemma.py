"""Gemma 1 and CodeGemma: the Llama block with a GELU gate, and embeddings times the root of their width."""

import math
from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats


def _plus_one(values: Floats) -> Floats:
    return values + 1


class Gemma(Architecture):
    name = "gemma"
    hf_classes: ClassVar[tuple[str, ...]] = ("GemmaForCausalLM",)
    hf_ignored = ("rotary_emb.inv_freq",)
    hf_defaults: ClassVar = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    rope_style = "halves"

    def norm_weight(self, hf: str, width: int | None = None) -> Vector:
        """A checkpoint has the weights' difference from one."""
        return Vector(width or self.hparams.n_embd, hf=hf, from_hf=_plus_one)

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams) | {"output_norm": self.norm_weight("norm")}

    def layer_weights(self, layer: int) -> Weights:
        return {
            "attn_norm": self.norm_weight("input_layernorm"),
            **attention_weights(self.hparams, hf="self_attn"),
            "ffn_norm": self.norm_weight("post_attention_layernorm"),
            **gated_ffn_weights(self.hparams, hf="mlp"),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return ops.affine(g.tokens(w.token_embd), math.sqrt(self.hparams.n_embd))

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + g.gated_ffn(w, g.norm(x, w.ffn_norm), act="gelu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "gelu_pytorch_tanh", "gelu")  # the first releases meant the same by it
        require_setting(config, "hidden_activation", "gelu_pytorch_tanh")
        require_setting(config, "use_bidirectional_attention", False, "vision")
        return standard_keys_from_hf(config)

"""Llama 1 to 3, and the models that share its block: Mistral, SmolLM, TinyLlama and others."""

import logging
from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.rope import llama3_divisors
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Floats

log = logging.getLogger(__name__)


class Llama(Architecture):
    name = "llama"
    hf_classes = ("LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM")
    hf_ignored = ("rotary_emb.inv_freq",)
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if metadata.integer("llama.expert_count", 0):
            raise UnsupportedError("llama models with experts, such as Mixtral, are not supported")

    def model_weights(self) -> Weights:
        assert self.rope
        return embedding_weights(self.hparams) | {"rope_freqs": Vector(self.rope.width // 2, optional=True)}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn", interleave=True),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **gated_ffn_weights(hp, hf="mlp"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + g.gated_ffn(w, g.norm(x, w.ffn_norm), act="silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu", "swish")
        keys = standard_keys_from_hf(config)
        if 0 < (window := config.integer("sliding_window", 0)) < keys["context_length"]:
            log.warning("llama has no sliding window, so results differ from the original's past %d tokens", window)
        return keys

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        assert self.rope
        divisors = llama3_divisors(config, self.rope)
        return {} if divisors is None else {"rope_freqs.weight": divisors}

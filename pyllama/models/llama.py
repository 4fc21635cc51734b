"""Llama 1 to 3, and the models that share its block: Mistral, Mixtral, SmolLM, TinyLlama and others."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mixture
from pyllama.core.layers.standard import (
    attention_weights,
    embedding_weights,
    gated_ffn_weights,
    require_setting,
    standard_keys_from_hf,
)
from pyllama.core.layers.windows import listed_window_keys, read_listed_windows, typed_layers
from pyllama.core.positions.rope import DIVISORS, LONG_FACTORS, SHORT_FACTORS, divisor_weights
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

# The families that obey sliding_window, by model_type, and whether layer_types may spare some of their layers.
_WINDOWED = {"mistral": True, "ministral": True, "mixtral": False, "ministral3": False, "mistral3": False}


def _sliding_layers(config: Metadata, n_layer: int) -> list[bool]:
    names = [config.get("model_type"), *(str(name).removesuffix("ForCausalLM") for name in config["architectures"])]
    if not (family := next((name for one in names if (name := str(one).lower()) in _WINDOWED), None)):
        return []
    return (_WINDOWED[family] and typed_layers(config)) or [True] * n_layer


class Llama(Architecture):
    name = "llama"
    hf_classes: ClassVar[tuple[str, ...]] = (
        "LlamaForCausalLM",
        "LlamaModel",
        "LLaMAForCausalLM",
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "MixtralForCausalLM",
    )
    hf_ignored = ("rotary_emb.inv_freq",)
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        has_experts = metadata.integer(f"{self.name}.expert_count", 0) > 0
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=True) if has_experts else None
        self._windows = read_listed_windows(metadata, self.name, self.hparams.n_layer)

    def attention(self, layer: int) -> AttentionConfig | None:
        own = super().attention(layer)
        return own and replace(own, window=self._windows[layer])

    def model_weights(self) -> Weights:
        names = (LONG_FACTORS, SHORT_FACTORS) if self.rope and self.rope.scaling == "longrope" else (DIVISORS,)
        return embedding_weights(self.hparams) | divisor_weights(self.rope, *names)

    def layer_weights(self, layer: int) -> Weights:
        hp, moe = self.hparams, "block_sparse_moe"
        ffn = gated_ffn_weights(hp, hf="mlp")
        if self.routing:
            ffn = expert_weights(self.routing, hp.n_embd, f"{moe}.gate", f"{moe}.experts", ("w1", "w3", "w2"))
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn", interleave=True),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **ffn,
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + self.ffn(g, w, g.norm(x, w.ffn_norm))

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return mixture(g, w, x, self.routing, "silu") if self.routing else g.gated_ffn(w, x, act="silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu", "swish")
        keys = standard_keys_from_hf(config)
        keys |= listed_window_keys(config, _sliding_layers(config, keys["block_count"]))
        if "num_local_experts" in config:
            keys["expert_count"] = config.count("num_local_experts")
            keys["expert_used_count"] = config.count("num_experts_per_tok", 2)
        return keys

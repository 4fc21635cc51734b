"""Phi-3, Phi-3.5 and Phi-4: the Llama block with joined matrices, and a window or LongRoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.layers.standard import gate_up_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import LONG_FACTORS, SHORT_FACTORS, RopeConfig, divisor_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Phi3(Transformer):
    name = "phi3"
    hf_classes: ClassVar[tuple[str, ...]] = (
        "Phi3ForCausalLM",
        "Phi3VForCausalLM",
        "Phi4MMForCausalLM",
        "Phi4MultimodalForCausalLM",
    )
    hf_defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    rope_style = "halves"
    partial_rope = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        window = metadata.integer(f"{self.name}.attention.sliding_window", 0)
        binds = window < self.hparams.n_ctx_train  # the 128k models give one that never does
        self.windows = [window if binds else 0] * self.hparams.n_layer

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig:
        return rope.with_long_factors(n_ctx)  # llama.cpp's files have the factors, but name no type of scaling

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, LONG_FACTORS, SHORT_FACTORS)

    def attention_weights(self, layer: int) -> Weights:
        weights = super().attention_weights(layer)
        fused = replace(weights["attn_qkv"], hf="self_attn.qkv_proj", optional=False, replaced_by="attn_q")
        apart = {name: replace(weights[name], hf=None) for name in ("attn_q", "attn_k", "attn_v")}
        return weights | apart | {"attn_qkv": fused}

    def ffn_weights(self, layer: int) -> Weights:
        return gate_up_ffn_weights(self.hparams, hf="mlp")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {
            "rope.scaling.original_context_length": config.count("original_max_position_embeddings"),
            "attention.sliding_window": config.integer("sliding_window", 0),
        }

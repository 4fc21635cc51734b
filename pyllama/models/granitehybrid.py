"""Granite 4 and Bamba: the Granite block, with a Mamba 2 mixer in place of attention in most layers."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count
from pyllama.core.layers.experts import joined_ffn_weights
from pyllama.core.layers.hybrid import ATTENTION_TYPES, MAMBA_TYPES, in_layers, layer_kinds, listed_layers
from pyllama.core.layers.mamba import Mamba2Mixer, mixer_keys, require_unlimited_steps
from pyllama.core.layers.standard import attention_weights, gated_ffn_weights, interleave_halves
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats, Shape
from pyllama.models.granite import Granite


def _attends(config: Metadata) -> list[bool]:
    count = layer_count(config, "num_hidden_layers")
    if "layer_types" not in config:
        return listed_layers(config, "attn_layer_indices", count, usual=False)
    return [
        kind in ATTENTION_TYPES for kind in layer_kinds(config, "layer_types", ATTENTION_TYPES + MAMBA_TYPES, count)
    ]


class GraniteHybrid(Granite):
    name = "granitehybrid"
    hf_classes = ("GraniteMoeHybridForCausalLM", "BambaForCausalLM")
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        mixed = [layer for layer in range(self.hparams.n_layer) if layer not in self.attentions]
        self.mixers = {layer: Mamba2Mixer.read(metadata, self.name) for layer in mixed}

    def states(self, layer: int) -> dict[str, Shape]:
        return self.mixers[layer].states() if layer in self.mixers else {}

    def attention_weights(self, layer: int) -> Weights:
        hp, mixer = self.hparams.of_layer(layer), self.mixers.get(layer)
        return mixer.weights(hp.n_embd, "mamba") if mixer else attention_weights(hp, "self_attn", interleave=True)

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        return super().ffn_weights(layer) if self.routing else joined_ffn_weights(hp.n_embd, hp.n_ff, "shared_mlp")

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.mixers.get(g.layer, super().self_attention)(g, w, x)

    @classmethod
    def for_config(cls, config: Metadata) -> type[Architecture]:
        if "BambaForCausalLM" in config["architectures"]:
            return _Bamba
        if all(_attends(config)):
            return _AllAttentionWithExperts if config.integer("num_local_experts", 8) else _AllAttention
        return cls

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        experts, shared = config.integer("num_local_experts", 8), config.count("shared_intermediate_size", 1024)
        dense = {key: value for key, value in config.items() if key != "num_local_experts"}
        keys = super().keys_from_hf(Metadata(dense | {"num_local_experts": experts} if experts else dense))
        keys["expert_shared_feed_forward_length" if experts else "feed_forward_length"] = shared
        keys["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
        if all(attends := _attends(config)):
            return keys
        require_unlimited_steps(config)
        sizes = {"d_conv": 4, "d_state": 256, "n_heads": 128, "n_groups": 1}
        inner = config.count("mamba_expand", 2) * keys["embedding_length"]
        mixer = Mamba2Mixer(inner, *(config.count(f"mamba_{key}", usual) for key, usual in sizes.items()))
        keys["attention.head_count_kv"] = in_layers(keys["attention.head_count_kv"], attends)
        return keys | mixer_keys(mixer)


# These serve only to convert. Some checkpoints of the hybrid class have no mixer, and make ordinary files.
class _AllAttention(GraniteHybrid):
    name = "granite"


class _AllAttentionWithExperts(GraniteHybrid):
    name = "granitemoe"


class _Bamba(GraniteHybrid):
    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer) | gated_ffn_weights(self.hparams, "feed_forward")
        rotated = [name for name in ("attn_q", "attn_k") if name in weights]
        return weights | {name: replace(weights[name], from_hf=self._interleave_first_half) for name in rotated}

    def _interleave_first_half(self, rows: Floats) -> Floats:
        half = self.hparams.head_dim // 2
        rotated, rest = rows.reshape(-1, 2, half, *rows.shape[1:]).swapaxes(0, 1)
        rotated = interleave_halves(rotated.reshape(-1, *rows.shape[1:]), half).reshape(rest.shape)
        return np.stack([rotated, rest], axis=1).reshape(rows.shape)

    def declared_name(self, hf_name: str) -> str | None:
        return super().declared_name(hf_name.replace("pre_ff_", "post_attention_").replace("final_layernorm", "norm"))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        own = {"num_local_experts": 0, "position_embedding_type": "rope", "attention_multiplier": 0.0}
        own["shared_intermediate_size"] = config.count("intermediate_size")
        keys = super().keys_from_hf(
            Metadata({"rms_norm_eps": 1e-5, "max_position_embeddings": 262144, **config, **own})
        )
        return keys | {"rope.dimension_count": keys["attention.key_length"] // 2}

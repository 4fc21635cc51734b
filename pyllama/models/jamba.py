"""Jamba: Mamba mixers, attention without positions in a few layers, and experts in some."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights
from pyllama.core.layers.hybrid import in_layers
from pyllama.core.layers.mamba import Mamba1Mixer, mixer_keys, step_rank_from_hf
from pyllama.core.layers.standard import attention_weights, gated_ffn_weights, require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape


class Jamba(Transformer):
    name = "jamba"
    hf_classes = ("JambaForCausalLM",)
    sizes_vary = True
    hf_output_norm, hf_ffn_norm = "final_layernorm", "pre_ff_layernorm"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mixer = Mamba1Mixer.read(metadata, self.name)
        has_experts = metadata.integer("jamba.expert_count", 0) > 1
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=False) if has_experts else None

    def states(self, layer: int) -> dict[str, Shape]:
        return {} if layer in self.attentions else self.mixer.states()

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        if layer in self.attentions:
            return attention_weights(hp, "self_attn")
        widths = {"dt": self.mixer.rank, "b": self.mixer.size, "c": self.mixer.size}
        norms = {f"ssm_{part}_norm": Vector(width, hf=f"mamba.{part}_layernorm") for part, width in widths.items()}
        return self.mixer.weights(hp.n_embd, "mamba") | norms

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        ffn = gated_ffn_weights(hp, hf="feed_forward")
        if self.routing:  # only its tensors tell whether a layer has experts
            experts = expert_weights(self.routing, hp.n_embd, "feed_forward.router", "feed_forward.experts")
            ffn = {name: replace(weight, replaced_by="ffn_gate_inp") for name, weight in ffn.items()}
            ffn |= {name: replace(one, replaced_by="ffn_down") for name, one in experts.items() if not one.optional}
        return ffn

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().self_attention(g, w, x) if g.layer in self.attentions else self.mixer(g, w, x)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "sliding_window", None)
        keys = {key: value for key, value in super().keys_from_hf(config).items() if not key.startswith("rope.")}
        period, offset = config.count("attn_layer_period", 8), config.integer("attn_layer_offset", 4)
        attends = [layer % period == offset for layer in range(keys["block_count"])]
        mixer = Mamba1Mixer(
            config.count("mamba_expand", 2) * keys["embedding_length"],
            config.count("mamba_d_conv", 4),
            config.count("mamba_d_state", 16),
            step_rank_from_hf(config, "mamba_dt_rank"),
        )
        return keys | {
            "context_length": config.count("max_position_embeddings", config.count("n_ctx", 262144)),
            "attention.head_count_kv": in_layers(keys["attention.head_count_kv"], attends),
            "expert_count": config.count("num_experts", 16),
            "expert_used_count": config.count("num_experts_per_tok", 2),
            **mixer_keys(mixer),
        }

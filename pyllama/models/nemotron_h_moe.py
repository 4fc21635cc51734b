"""Nemotron 3: Nemotron-H with experts, which may work in a narrower space and, in Puzzle models, differ by layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import MAX_LAYERS, per_layer
from pyllama.core.layers.experts import (
    Routing,
    mixture,
    router_weight,
    shared_expert,
    shared_expert_weights,
    ungated_expert_weights,
)
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.layers.standard import attention_weights
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.nemotron_h import NemotronH, layer_pattern


class NemotronHMoe(NemotronH):
    name = "nemotron_h_moe"
    hf_classes = ("NemotronHForCausalLM",)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        sparse = [layer for layer, width in enumerate(self.ffn_widths) if width]
        has_experts = metadata.integer(f"{self.name}.expert_count") != 0
        self.routings = {layer: self._routing(metadata, layer) for layer in sparse if has_experts}
        self.shared_width = metadata.count(f"{self.name}.expert_shared_feed_forward_length") if has_experts else 0
        self.latent_width = metadata.integer(f"{self.name}.moe_latent_size", 0)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        routers = (tensors.get(f"blk.{layer}.ffn_gate_inp.weight") for layer in range(min(len(tensors), MAX_LAYERS)))
        counts = [router.shape[0] if router else 0 for router in routers]
        is_pruned = any(0 < count < metadata.integer(f"{cls.name}.expert_count") for count in counts)
        return {"expert_counts": np.array(counts)} if is_pruned else {}

    def _routing(self, metadata: Metadata, layer: int) -> Routing:
        """In Puzzle models the experts' number and width, and how many are used, differ between layers."""
        if (key := f"{self.name}.expert_counts") in metadata:
            metadata = Metadata({**metadata, f"{self.name}.expert_count": per_layer(metadata, key, layer + 1)[layer]})
        routing = Routing.read(metadata, self.name, 0, normalize=False, scoring="sigmoid", layer=layer)
        return replace(routing, width=routing.width or self.hparams.of_layer(layer).n_ff // routing.used)

    def ffn_weights(self, layer: int) -> Weights:
        routing = self.routings.get(layer)
        return self._expert_weights(routing) if routing else super().ffn_weights(layer)

    def _expert_weights(self, routing: Routing) -> Weights:
        n = self.hparams.n_embd
        inner, latent = self.latent_width or n, Weights()
        if self.latent_width:
            latent["ffn_latent_down"] = Matrix(inner, n, hf="mixer.fc1_latent_proj")
            latent["ffn_latent_up"] = Matrix(n, inner, hf="mixer.fc2_latent_proj")
        return latent | {
            "ffn_gate_inp": router_weight(routing, n, "mixer.gate"),
            "exp_probs_b.bias": Values((routing.count,), hf="mixer.gate.e_score_correction_bias", hf_suffix=""),
            **ungated_expert_weights(routing, inner, "mixer.experts"),
            **shared_expert_weights(n, self.shared_width, "mixer.shared_experts", gated=False),
        }

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        routing = self.routings.get(g.layer)
        return self._experts(g, w, x, routing) if routing else super().ffn(g, w, x)

    def _experts(self, g: GraphBuilder, w: Layer, x: Tensor, routing: Routing) -> Tensor:
        y = g.linear(x, w.ffn_latent_down) if self.latent_width else x
        y = mixture(g, w, y, routing, "relu_squared", g.linear(x, w.ffn_gate_inp))
        y = g.linear(y, w.ffn_latent_up) if self.latent_width else y
        return y + shared_expert(g, w, x, "relu_squared")

    def attention(self, layer: int) -> AttentionConfig | None:
        return super().attention(layer) if layer < len(self.ffn_widths) else self.full_attention(layer)

    def prediction_weights(self, layer: int) -> Weights:
        """Unlike the others, the MTP layer has both attention and experts."""
        hp, norms = self.hparams, ("attn_norm", "post_attention_norm", "nextn.shared_head_norm")
        weights = attention_weights(hp.of_layer(layer), "mixer") | joining_weights(hp)
        weights |= self._expert_weights(self._routing(self._metadata, layer))
        return weights | {name: Vector(hp.n_embd) for name in norms}

    def predict(self, g: GraphBuilder, w: Layer, before: Tensor) -> Tensor:
        x = self.block(g, w, self.mtp_input(g, w, before))
        x = x + self._experts(g, w, g.norm(x, w.post_attention_norm), self._routing(self._metadata, g.layer))
        return ops.layer_norm(x, w.values("nextn.shared_head_norm.weight"), None, self.norm_epsilon)

    @classmethod
    def for_config(cls, config: Metadata) -> type[Architecture]:
        return cls if "E" in layer_pattern(config) else NemotronH

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | {
            "expert_count": config.count("n_routed_experts"),
            "expert_used_count": config.count("num_experts_per_tok", 2),
            "expert_feed_forward_length": config.count("moe_intermediate_size"),
            "expert_shared_count": config.count("n_shared_experts", 1),
            "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
            "expert_group_count": config.count("n_group", 1),
            "expert_group_used_count": config.count("topk_group", 1),
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
        }
        return keys | ({"moe_latent_size": config.count("moe_latent_size")} if "moe_latent_size" in config else {})

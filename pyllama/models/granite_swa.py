"""Granite SWA, dense or with experts: Granite with attention sinks, and a window in most layers."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import mixture
from pyllama.core.layers.windows import (
    listed_rope_bases,
    read_rope_layers,
    read_windows,
    typed_layers,
)
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.granite import Granite

_PERIOD = 4  # the first layer of so many has no window


class GraniteSwa(Granite):
    name = "granite_swa"
    hf_classes = ("GraniteSWAForCausalLM", "GraniteMoeSWAForCausalLM")
    hf_defaults: ClassVar = {"sliding_window": 128}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(Metadata({**metadata, "granite_swa.rope.scaling.finetuned": True}))  # no switch for RoPE here
        n_layer = self.hparams.n_layer
        self.windows = read_windows(metadata, self.name, n_layer, period=None, size=None)
        self.rope_layers = read_rope_layers(metadata, self.name, [1] * n_layer)
        self.routing = self.routing and replace(self.routing, normalize=True)

    def attention_weights(self, layer: int) -> Weights:
        sinks = Vector(self.hparams.n_head, hf="self_attn.sinks", hf_suffix="")
        return super().attention_weights(layer) | {"attn_sinks": sinks}

    def ffn_weights(self, layer: int) -> Weights:
        """Each gate is above its up matrix, in one tensor."""
        weights = super().ffn_weights(layer)
        if self.routing:
            joined = replace(weights["ffn_gate_up_exps"], optional=False, replaced_by="ffn_gate_exps")
            newer = replace(joined, hf="block_sparse_moe.experts.gate_up_proj", hf_suffix="")
            weights["ffn_gate_up_exps"] = replace(joined, hf="block_sparse_moe.input_linear", otherwise=newer)
            weights |= {
                name: replace(weights[name], hf=None, otherwise=None) for name in ("ffn_gate_exps", "ffn_up_exps")
            }
        if weights.pop("ffn_gate_shexp", None):
            weights["ffn_up_shexp"] = Matrix(2 * self.shared_width, self.hparams.n_embd, hf="shared_mlp.input_linear")
        return weights

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self.routing and self.shared_width:
            return mixture(g, w, x, self.routing, "silu") + g.gated_ffn(w, x, "silu", "_shexp")
        return super().feed_forward(g, w, x)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        is_dense = "GraniteMoeSWAForCausalLM" not in config["architectures"]
        usual = {"rms_norm_eps": 1e-5, "max_position_embeddings": 8192} if is_dense else {"num_local_experts": 8}
        keys = super().keys_from_hf(Metadata({**usual, **config}))
        n_layer = keys["block_count"]
        bases = listed_rope_bases(config, [keys["rope.freq_base"]] * n_layer)
        if len(used := set(bases) - {0}) > 1:
            raise UnsupportedError("layer_rope_theta gives the layers different bases, which is not supported")
        if shared := config.integer("shared_intermediate_size", 0):
            keys["expert_shared_feed_forward_length"] = shared
        slides = typed_layers(config) or [layer % _PERIOD != 0 for layer in range(n_layer)]
        return keys | {
            "rope.freq_base": max(used, default=keys["rope.freq_base"]),
            "attention.rope_pattern": np.array(bases) != 0,
            "attention.sliding_window": config.integer("sliding_window", 0),
            "attention.sliding_window_pattern": np.array(slides),
        }

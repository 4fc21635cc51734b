"""Poolside's Laguna XS.2 and M.1: a softplus gate on attention, heads and RoPE by layer, and sigmoid-routed experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import layer_count, per_layer, require_setting
from pyllama.core.layers.hybrid import layer_values
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_window_base, typed_layers, window_pattern_keys, window_rope_keys
from pyllama.core.positions.rope import RopeConfig, read_width
from pyllama.core.weights import Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the first layer of so many has no window
_HF = MoeNames(bias="mlp.experts.e_score_correction_bias", shared="mlp.shared_expert")


class Laguna(MoeTransformer):
    name = "laguna"
    hf_classes = ("LagunaForCausalLM",)
    hf_defaults: ClassVar = {
        "first_k_dense_replace": 1,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 8,
        "rope_parameters": {
            "full_attention": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 10000.0},
        },
        "sliding_window": 512,
    }
    rope_style = "halves"
    head_norms = partial_rope = sizes_vary = True
    scales_window_rope = False
    gate_activation = "softplus"
    moe_style = MoeStyle("sigmoid", n_shared=1, hf=_HF)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, _PERIOD, full_first=True)
        self.window_base = read_window_base(metadata, self.name)
        key, n_layer = f"{self.name}.attention.gate_per_element", self.hparams.n_layer
        self._gates_elements = per_layer(metadata, key, n_layer) if key in metadata else [False] * n_layer
        self._window_width = 0
        if (key := f"{self.name}.rope.dimension_count_swa") in metadata:
            self._window_width = read_width(metadata, key, self.hparams.head_dim)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        """Layers with a window may rotate more of each head than the others."""
        width = self._window_width if self.windows[layer] else None
        return super().layer_rope(layer, replace(rope, width=width or rope.width), n_ctx)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """A gate has a row for each head, or else as many as the output matrix has columns."""

        def gates_elements(layer: int) -> bool:
            gate, output = (tensors.get(f"blk.{layer}.attn_{name}.weight") for name in ("gate", "output"))
            return bool(gate and output and gate.shape[0] == output.shape[-1])

        layers = range(layer_count(metadata, f"{cls.name}.block_count"))
        return {"attention.gate_per_element": np.array([gates_elements(layer) for layer in layers])}

    def attention_weights(self, layer: int) -> Weights:
        gate = self.gate_weights(layer, "self_attn.g_proj", by_head=not self._gates_elements[layer])
        return super().attention_weights(layer) | gate

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "moe_apply_router_weight_on_input", False)
        require_setting(config, "moe_router_logit_softcapping", 0)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        n_layer, heads = keys["block_count"], "num_attention_heads_per_layer"
        heads = heads if heads in config else "num_attention_heads"
        if any(slides := typed_layers(config)):
            keys |= window_pattern_keys(config, slides) | window_rope_keys(config, keys["attention.key_length"])
        return keys | {
            "attention.head_count": np.array(layer_values(config, heads, n_layer, Metadata.count), np.int32),
            "attention.gate_per_element": config.get("gating", True) not in (True, "per-head"),
            "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "expert_weights_scale": config.number("moe_routed_scaling_factor", 1.0),
        }

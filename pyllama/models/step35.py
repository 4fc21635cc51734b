"""Step 3.5 and 3.7 Flash: gated heads, more of them in windowed layers, and SwiGLU that is clamped by layer."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.classic import section
from pyllama.core.layers.hybrid import layer_kinds, layer_values, listed_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf, sparse_layer_keys
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.layers.windows import read_window_base, window_pattern_keys, window_rope_keys
from pyllama.core.positions.rope import (
    DIVISORS,
    LONG_FACTORS,
    SHORT_FACTORS,
    RopeConfig,
    divisor_weights,
    rope_tensors_from_hf,
    rotated_width,
)
from pyllama.core.weights import Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_HF = MoeNames(router="moe.gate", bias="moe.router_bias", shared="share_expert")
_HF_ALIASES = {
    "num_attention_groups": "num_key_value_heads",
    "moe_num_experts": "n_routed_experts",
    "moe_top_k": "num_experts_per_tok",
    "share_expert_dims": "share_expert_dim",
}


def _slides(config: Metadata) -> list[bool]:
    """The lists of a published config.json go on into the MTP layers."""
    n_layer = config.count("num_hidden_layers")
    if "layer_types" not in config:
        return [False] * n_layer
    kinds = layer_kinds(config, "layer_types", ("sliding_attention", "full_attention"))
    slides = Metadata({"layer_types": [kind == "sliding_attention" for kind in kinds]})
    return layer_values(slides, "layer_types", n_layer, Metadata.flag)


def _standard(config: Metadata) -> Metadata:
    """A config.json with the usual names, and with RoPE's settings by the type of layer."""
    settings = {**config} | {usual: config[own] for own, usual in _HF_ALIASES.items() if own in config}
    if "rope_parameters" not in config:
        slides = _slides(config)
        bases = layer_values(config, "rope_theta", len(slides), Metadata.number)
        shares = layer_values(config, "partial_rotary_factors", len(slides), Metadata.number)
        settings["rope_parameters"] = {}
        for kind, is_windowed in {"full_attention": False, "sliding_attention": True}.items():
            at = slides.index(is_windowed) if is_windowed in slides else 0
            scaling = {} if is_windowed else section(config, "rope_scaling")
            settings["rope_parameters"][kind] = {
                "rope_theta": bases[at],
                "partial_rotary_factor": shares[at],
                **scaling,
            }
    return Metadata(settings)


def _sparse_layers(config: Metadata, n_layer: int) -> list[bool]:
    if isinstance(listed := config.get("moe_layers_enum"), str):
        return [str(layer) in listed.replace(",", " ").split() for layer in range(n_layer)]
    if listed is not None:
        return listed_layers(config, "moe_layers_enum", n_layer, False)
    if "moe_layer_freq" in config:
        return [bool(own) for own in layer_values(config, "moe_layer_freq", n_layer, Metadata.integer)]
    return [layer >= 3 for layer in range(n_layer)]


class Step35(MoeTransformer):
    name = "step35"
    hf_classes = ("Step3p5ForCausalLM", "Step3p7ForConditionalGeneration")
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "num_experts_per_tok": 8,
        "partial_rotary_factors": 1.0,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
    }
    hf_ignored = ("vit_large_projector.weight", "vit_large_projector.bias")
    hf_has_mtp = hf_norm_plus_one = True
    rope_style = "halves"
    sizes_vary = routers_decide = True
    scales_window_rope = False
    drafts_before_norm = True
    moe_style = MoeStyle("sigmoid", clamp="after", hf=_HF)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        if self.rope.width % 4:
            raise ModelFileError(f"{self.name}.rope.dimension_count is {self.rope.width}, but its half must be even")
        self.windows = self.read_windows(metadata, None, None)
        self.window_base = read_window_base(metadata, self.name, 10000.0)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        """Layers without a window rotate half as much of each head."""
        return super().layer_rope(layer, rope if self.windows[layer] else replace(rope, width=rope.width // 2), n_ctx)

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, DIVISORS, SHORT_FACTORS, LONG_FACTORS)

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)

    def attention_weights(self, layer: int) -> Weights:
        extras = self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)
        extras |= self.gate_weights(layer, "self_attn.g_proj", by_head=True)
        return super().attention_weights(layer) | {name: replace(one, optional=True) for name, one in extras.items()}

    def ffn_weights(self, layer: int) -> Weights:
        weights = super().ffn_weights(layer)
        for part in ("gate", "up", "down") if self.moe.routings[layer] else ():
            weights[f"ffn_{part}_exps"] = replace(weights[f"ffn_{part}_exps"], hf=f"moe.{part}_proj")
        return weights

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        """Only the layers without a window have divisors, but a file has room for whole heads."""
        assert self.rope
        tensors = rope_tensors_from_hf(_standard(config), replace(self.rope, width=self.rope.width // 2))
        return {name: np.concatenate([own, np.ones_like(own)]) for name, own in tensors.items()}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        config = _standard(config)
        keys, slides = super().keys_from_hf(config), _slides(config)
        head_dim, n_layer = keys["attention.key_length"], len(slides)
        if rotated_width(config, 2 * head_dim) != head_dim:
            raise UnsupportedError("partial_rotary_factors must be 0.5 in the layers with full attention")
        other, n_head = section(config, "attention_other_setting"), keys["attention.head_count"]
        n_windowed = config.count("num_sliding_attention_heads", other.count("num_attention_heads", n_head))
        n_kv = keys["attention.head_count_kv"]
        keys["attention.head_count"] = np.array([n_windowed if own else n_head for own in slides], np.int32)
        n_windowed = other.count("num_attention_groups", n_kv)
        keys["attention.head_count_kv"] = np.array([n_windowed if own else n_kv for own in slides], np.int32)
        if (scalar := config.count("query_pre_attn_scalar", head_dim)) != head_dim:
            keys["attention.scale"] = scalar**-0.5
        for key, setting in {"swiglu_clamp_exp": "swiglu_limits", "swiglu_clamp_shexp": "swiglu_limits_shared"}.items():
            if setting in config:
                keys[key] = np.array(layer_values(config, setting, n_layer, Metadata.number), np.float32)
        sparse = _sparse_layers(config, n_layer)
        keys |= window_pattern_keys(config, slides) | (window_rope_keys(config, head_dim) if any(slides) else {})
        keys |= moe_keys_from_hf(config, leading_dense=False) | sparse_layer_keys(config, sparse)
        return keys | {
            "leading_dense_block_count": [*keys["expert_layers"], True].index(True),
            "moe_every_n_layers": config.count("moe_every_n_layer", 1),
            "expert_shared_feed_forward_length": config.count("share_expert_dim"),
            "expert_weights_norm": config.flag("norm_expert_weight", True),
            "expert_weights_scale": config.number("moe_router_scaling_factor", 1.0),
        }

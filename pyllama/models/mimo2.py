"""MiMo-V2-Flash and V2.5: attention sinks and more KV heads in windowed layers, and values narrower than keys."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import layer_values, periodic_layers
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf, sparse_layer_keys
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.layers.windows import read_window_base, typed_layers, window_pattern_keys, window_rope_keys
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_ROTATED = 0.334  # of each head, unless config.json says


class MiMo2(MoeTransformer):
    name = "mimo2"
    hf_classes = ("MiMoV2FlashForCausalLM",)
    hf_defaults: ClassVar = {
        "attention_value_scale": 0.707,
        "head_dim": 192,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": _ROTATED,
        "rope_theta": 5e6,
        "sliding_window": 129,
    }
    hf_has_mtp = True
    rope_style = "halves"
    sizes_vary = routers_decide = partial_rope = True
    scales_window_rope = False
    drafts_before_norm = True
    moe_style = MoeStyle("sigmoid", "always")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, None, None)
        self.window_base = read_window_base(metadata, self.name, 10000.0)
        self._value_scale = metadata.number(f"{self.name}.attention.value_scale", 0.0) or 1.0

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)

    def attention_weights(self, layer: int) -> Weights:
        n_head = self.hparams.of_layer(layer).n_head
        sinks = Vector(n_head, hf="self_attn.attention_sink_bias", hf_suffix="", optional=True)
        return super().attention_weights(layer) | {"attn_sinks": sinks}

    def is_inert(self, tensor: str) -> bool:
        return tensor.endswith(("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias"))

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return ops.affine(super().attend(g, w, x), self._value_scale)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "attention_bias", False)
        require_setting(config, "norm_topk_prob", True)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config, leading_dense=False)
        n_layer, n_kv = keys["block_count"], keys["attention.head_count_kv"]

        def listed(key: str, usual: list[bool]) -> list[bool]:
            return [*map(bool, layer_values(config, key, n_layer, Metadata.integer))] if key in config else usual

        later = [layer > 0 for layer in range(n_layer)]
        slides = typed_layers(config) or listed("hybrid_layer_pattern", [False, *periodic_layers(n_layer, 6)[1:]])
        keys |= window_pattern_keys(config, slides) | sparse_layer_keys(config, listed("moe_layer_freq", later))
        if "sliding_window_size" in config:  # which does not count the token itself
            keys["attention.sliding_window"] = config.count("sliding_window_size") + 1
        windowed = {**config, "rope_theta": config.number("swa_rope_theta", 10000.0), "rope_scaling": None}
        n_windowed = config.count("swa_num_key_value_heads", 2 * n_kv)
        keys |= window_rope_keys(Metadata(windowed), keys["attention.key_length"])
        return keys | {
            "attention.head_count_kv": np.array([n_windowed if own else n_kv for own in slides], np.int32),
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", config.number("layernorm_epsilon", 1e-5)),
            "attention.value_length": config.count("v_head_dim", 128),
            "attention.value_scale": config.number("attention_value_scale", 1.0),
        }

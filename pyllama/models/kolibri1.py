"""Kolibri-1: sandwich norms, RoPE only in windowed layers, and a routing bias that is added to the logits."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import sliding_layers, window_pattern_keys
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 5  # the last layer of so many has no window


class Kolibri1(MoeTransformer):
    name = "kolibri1"
    hf_classes = ("Kolibri1ForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "norm_topk_prob": False,
        "num_experts_per_tok": 6,
        "sliding_window": 513,
    }
    hf_post_attn_norm, hf_post_ffn_norm = "post_attn_norm", "post_ffn_norm"
    rope_style = "halves"
    head_norms = post_norms = True
    moe_style = MoeStyle("sigmoid", hf=MoeNames(bias="moe.router.expert_bias"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.rope_layers = self.read_windows(metadata, None, None)
        self.moe.routings = [own and replace(own, biases_logits=True) for own in self.moe.routings]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        config = Metadata({**config, "intermediate_size": config.count("moe_intermediate_size")})
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        keys |= window_pattern_keys(config, sliding_layers(config, _PERIOD))
        return keys | {
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
            "expert_gating_func": 2,
        }

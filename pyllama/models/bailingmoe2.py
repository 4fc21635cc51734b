"""Ling and Ring 2.0, and Sarvam-30B: DeepSeek-V3's experts, with QK norms and one matrix for attention's inputs."""

from typing import Any, ClassVar

from pyllama.core.hparams import require_setting
from pyllama.core.layers.classic import fused_attention_weights
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class BailingMoe2(MoeTransformer):
    name = "bailingmoe2"
    hf_classes = ("SarvamMoEForCausalLM",)
    hf_defaults: ClassVar = {
        "first_k_dense_replace": 1,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "norm_topk_prob": True,
        "num_experts_per_tok": 6,
        "num_shared_experts": 1,
        "rope_theta": 8e6,
        "routed_scaling_factor": 2.5,
        "score_function": "sigmoid",
    }
    hf_embedding = "word_embeddings"
    hf_has_mtp = True
    hf_q_norm, hf_k_norm = "attention.query_layernorm", "attention.key_layernorm"
    rope_style = "halves"
    partial_rope = True
    moe_style = MoeStyle("sigmoid", hf=MoeNames(bias="mlp.gate.expert_bias"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if width := metadata.integer(f"{self.name}.expert_shared_feed_forward_length", 0):  # of each one
            count = metadata.integer(f"{self.name}.expert_shared_count")
            self.moe.shared_widths = [count * width for _ in self.moe.routings]

    def attention_weights(self, layer: int) -> Weights:
        norms = self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)
        return fused_attention_weights(self.hparams, "attention.query_key_value", "attention.dense") | norms

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "use_qk_norm", True)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        return keys | {"expert_shared_feed_forward_length": keys["expert_feed_forward_length"]}

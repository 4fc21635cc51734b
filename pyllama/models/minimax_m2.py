"""MiniMax-M2 and its successors: sigmoid-routed experts, a QK norm over all heads at once, and partial RoPE."""

from typing import Any, ClassVar

from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

_HF = MoeNames(
    router="block_sparse_moe.gate",
    bias="block_sparse_moe.e_score_correction_bias",
    experts="block_sparse_moe.experts",
    projections=("w1", "w3", "w2"),
)


class MiniMaxM2(MoeTransformer):
    name = "minimax-m2"
    hf_classes = ("MiniMaxM2ForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "num_experts_per_tok": 8,
        "rope_theta": 5e6,
        "scoring_func": "sigmoid",
    }
    rope_style = "halves"
    partial_rope = True
    moe_style = MoeStyle("sigmoid", "always", hf=_HF)

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        norms = self.qk_norm_weights(hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim)
        return super().attention_weights(layer) | norms

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        if "rotary_dim" in config and "partial_rotary_factor" not in hf_rope_parameters(config)[1]:
            keys["rope.dimension_count"] = config.count("rotary_dim")
        return keys

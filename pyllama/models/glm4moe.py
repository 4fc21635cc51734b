"""GLM-4.5 to 4.7, and 4.5V and 4.6V: DeepSeek-V3's experts, with grouped attention that rotates half of each head."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring
from pyllama.models.deepseek import DeepSeek


class Glm4Moe(DeepSeek):
    name = "glm4moe"
    hf_classes = ("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration")
    hf_defaults: ClassVar = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
    }
    rope_style = "halves"
    ffn_norm = "post_attention_norm"
    partial_rope = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mrope = MRope.read_if_any(metadata, self.name)

    def usual_scoring(self) -> Scoring:
        return "sigmoid"

    def attention_weights(self, layer: int) -> Weights:
        norms = self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)
        return super().attention_weights(layer) | {name: replace(one, optional=True) for name, one in norms.items()}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        sees = "vision_config" in config
        return super().keys_from_hf(config) | (mrope_keys_from_hf(config, (8, 12, 12)) if sees else {})

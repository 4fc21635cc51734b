"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped attention that rotates half of each head."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights
from pyllama.core.positions.rope import rotated_width
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring
from pyllama.models.deepseek import DeepSeek


class Glm4Moe(DeepSeek):
    name = "glm4moe"
    hf_classes = ("Glm4MoeForCausalLM",)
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

    def usual_scoring(self) -> Scoring:
        return "sigmoid"

    def attention_weights(self) -> Weights:
        return attention_weights(self.hparams, hf="self_attn") | {
            f"attn_{part}_norm": Vector(self.hparams.head_dim, hf=f"self_attn.{part}_norm", optional=True)
            for part in "qk"
        }

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        q, k = (g.norm(y, norm) if norm else y for y, norm in ((q, w.get("attn_q_norm")), (k, w.get("attn_k_norm"))))
        return g.attend(g.rope(q), g.rope(k), v)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        return keys | {"rope.dimension_count": rotated_width(config, keys["attention.key_length"])}

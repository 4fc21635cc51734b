"""Command R and R+, and Aya: attention and feed-forward side by side behind one layer norm, and scaled logits."""

from typing import Any, ClassVar

from pyllama.core.layers.classic import ParallelResidual
from pyllama.core.layers.standard import attention_weights, gated_ffn_weights
from pyllama.core.weights import Values, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class CommandR(ParallelResidual):
    name = "command-r"
    hf_classes: ClassVar[tuple[str, ...]] = ("CohereForCausalLM",)
    usual_settings: ClassVar = {"rope_theta": 500000.0, "max_position_embeddings": 8192}
    rope_style = "interleaved"
    centered_norms = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.logit_scale = metadata.number(f"{self.name}.logit_scale", 0.0) or 1.0

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "attn_q_norm.weight": Values((hp.n_head, hp.head_dim), hf="self_attn.q_norm", optional=True),
            "attn_k_norm.weight": Values((hp.n_head_kv, hp.head_dim), hf="self_attn.k_norm", optional=True),
            **gated_ffn_weights(hp, hf="mlp"),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys: dict[str, Any] = {"rope.scaling.type": "none"} | super().keys_from_hf(config)
        # The first Command R has its real context here, and a shorter one in the usual key.
        keys["context_length"] = config.count("model_max_length", keys["context_length"])
        return keys | {"logit_scale": config.number("logit_scale", 0.0625)}

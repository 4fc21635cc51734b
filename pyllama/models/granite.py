"""Granite: the Llama block, with a multiplier on the embeddings, the attention scores, each branch and the logits."""

from typing import Any, ClassVar

from pyllama.core.layers.experts import joined_expert_weights, joined_ffn_weights
from pyllama.core.positions.rope import RopeConfig
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.llama import Llama

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Llama):
    name = "granite"
    hf_classes: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.embedding_scale, self.residual_scale, logit_divisor = (
            metadata.number(f"{self.name}.{part}_scale", 0.0) or 1.0 for part in ("embedding", "residual", "logit")
        )
        self.logit_scale = 1 / logit_divisor
        self.shared_width = metadata.integer(f"{self.name}.expert_shared_feed_forward_length", 0)
        self._has_rope = metadata.flag(f"{self.name}.rope.scaling.finetuned", True)  # as Granite's files use that key

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return super().layer_rope(layer, rope, n_ctx) if self._has_rope else None

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams
        if not self.routing:
            return super().ffn_weights(layer)
        shared = joined_ffn_weights(hp.n_embd, self.shared_width, "shared_mlp", "_shexp") if self.shared_width else {}
        return joined_expert_weights(self.routing, hp.n_embd, "block_sparse_moe") | shared

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {key: config.number(own, 1.0) for key, own in _MULTIPLIERS.items()}

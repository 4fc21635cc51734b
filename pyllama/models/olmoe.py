"""OLMoE: a mixture of experts, with an RMS norm over all the query heads and another over all the key heads."""

from typing import Any, ClassVar

from pyllama.core.layers.experts import Routing, expert_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Olmoe(Transformer):
    name = "olmoe"
    hf_classes = ("OlmoeForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    rope_style = "halves"
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=False)

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        norms = self.qk_norm_weights(hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim)
        return super().attention_weights(layer) | norms

    def ffn_weights(self, layer: int) -> Weights:
        return expert_weights(self.routing, self.hparams.n_embd, "mlp.gate", "mlp.experts")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "clip_qkv", None)
        return super().keys_from_hf(config) | {
            "expert_count": config.count("num_experts", 64),
            "expert_used_count": config.count("num_experts_per_tok", 8),
            "expert_weights_norm": config.flag("norm_topk_prob", False),
        }

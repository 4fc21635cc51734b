"""DeepSeek-V3.2: DeepSeek-V3, with an indexer in each layer that chooses the tokens to attend to."""

from collections.abc import Collection
from typing import Any, ClassVar

from pyllama.core.layers.indexer import SparseTransformer
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.mtp import count_mtp_layers, joining_weights, with_mtp_layers
from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import RopeStyle
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class DeepSeek32(SparseTransformer, MoeTransformer):
    name = "deepseek32"
    hf_classes: ClassVar[tuple[str, ...]] = ("DeepseekV32ForCausalLM",)
    hf_defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 163840,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    }
    moe_style = MoeStyle(scoring="sigmoid")
    indexer_rope: ClassVar[RopeStyle] = "halves"

    def indexed_layers(self, metadata: Metadata) -> list[int]:
        return [1] * self.hparams.n_layer

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        return count_mtp_layers(names)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "moe_layer_freq", 1)
        require_setting(config, "topk_method", "noaux_tc")
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        return with_mtp_layers(keys, config.integer("num_nextn_predict_layers", 0))

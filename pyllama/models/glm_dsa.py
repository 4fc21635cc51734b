"""GLM-5, 5.1 and 5.2: DeepSeek-V3.2's block, where a layer may reuse the tokens that an earlier indexer chose."""

from typing import Any, ClassVar

from pyllama.core.layers.indexer import indexer_types_from_hf, read_indexed_layers
from pyllama.core.layers.standard import require_setting
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.deepseek32 import DeepSeek32

_CONTEXT_OF_5_2 = 1 << 20


class GlmDsa(DeepSeek32):
    name = "glm-dsa"
    hf_classes = ("GlmMoeDsaForCausalLM",)
    hf_defaults: ClassVar = DeepSeek32.hf_defaults | {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
    }
    indexer_rope = "interleaved"

    def indexed_layers(self, metadata: Metadata) -> list[int]:
        """GLM-5.2's first files do not list them."""
        period = 4 if self.hparams.n_ctx_train >= _CONTEXT_OF_5_2 else 1
        usual = [max(layer - 2, 0) % period == 0 for layer in range(self.hparams.n_layer)]
        return read_indexed_layers(metadata, self.name, usual)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "indexer_rope_interleave", True)
        return super().keys_from_hf(config) | indexer_types_from_hf(config)

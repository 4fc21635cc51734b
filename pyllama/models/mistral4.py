"""Mistral Small 4: latent attention and softmax experts, with queries that grow past the original context."""

from typing import Any, ClassVar

from pyllama.core.layers.latent import WarmedLatentTransformer
from pyllama.core.layers.moe import MoeTransformer, moe_keys_from_hf
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.ggml.gguf.metadata import Metadata

_YARN = {"type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}


class Mistral4(WarmedLatentTransformer, MoeTransformer):
    name = "mistral4"
    hf_classes = ("Mistral4ForCausalLM",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 1 << 20,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
    }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys, (_, rope) = super().keys_from_hf(config) | moe_keys_from_hf(config), hf_rope_parameters(config)
        if warmth := rope.number("llama_4_scaling_beta", 0.0):
            keys["attention.temperature_scale"] = warmth
            keys["attention.temperature_length"] = rope.count("original_max_position_embeddings")
        return keys

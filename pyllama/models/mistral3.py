"""Ministral 3, Devstral 2 and Mistral Small 3: Llama, with queries that grow past the original context."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import hf_rope_parameters, rope_keys_from_hf
from pyllama.core.weights import Layer
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models import find_architecture
from pyllama.models.llama import Llama

_MINISTRAL_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Mistral3(Llama):
    name = "mistral3"
    hf_classes = ("Mistral3ForConditionalGeneration", "Ministral3ForCausalLM")
    hf_defaults: ClassVar = {"num_attention_heads": 32, "num_key_value_heads": 8}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        self.rope = replace(self.rope, yarn_damping=metadata.number("mistral3.rope.scaling.yarn_log_multiplier", 0.0))
        self._growth = metadata.number("mistral3.attention.temperature_scale", 0.0)
        self._span = self.rope.original_context

    def query_scale(self, position: int) -> float:
        return 1 + self._growth * math.log1p(position // self._span)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        return g.attend(g.by_position(g.rope(q)) if self._growth else g.rope(q), g.rope(k), v)

    @classmethod
    def for_config(cls, config: Metadata) -> type[Architecture]:
        """Mistral Small 4's checkpoints name the same class."""
        return find_architecture("mistral4") if config.get("model_type") == "mistral4" else super().for_config(config)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "model_type", "ministral3", "mistral3", "mistral")
        if config.get("model_type") == "ministral3":  # for a config.json that says nothing of RoPE
            config = Metadata({"rope_scaling": _MINISTRAL_ROPE, **config})
        keys, (_, given) = super().keys_from_hf(config), hf_rope_parameters(config)
        if damping := given.number("mscale_all_dim", 0.0):
            keys.pop("rope.scaling.attn_factor", None)
            keys |= rope_keys_from_hf(config, damping) | {"rope.scaling.yarn_log_multiplier": damping}
        if growth := given.number("llama_4_scaling_beta", 0.0):
            keys["attention.temperature_scale"] = growth
            keys["rope.scaling.original_context_length"] = given.count("original_max_position_embeddings")
        return keys

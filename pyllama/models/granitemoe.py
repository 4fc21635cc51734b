"""Granite's mixture of experts, with or without a shared expert. Only its name sets its files apart."""

from typing import Any, ClassVar

from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.granite import Granite


class GraniteMoe(Granite):
    name = "granitemoe"
    hf_classes = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM")
    hf_defaults: ClassVar = {"num_local_experts": 8}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        if width := config.integer("shared_intermediate_size", 0):
            keys["expert_shared_feed_forward_length"] = width
        return keys

"""Granite's mixture of experts, with or without a shared expert. Only its name sets its files apart."""

from typing import Any

from pyllama.ggml.metadata import Metadata
from pyllama.models.granite import Granite


class GraniteMoe(Granite):
    name = "granitemoe"
    hf_classes = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(Metadata({"num_local_experts": 8, **config}))
        if width := config.integer("shared_intermediate_size", 0):
            keys["expert_shared_feed_forward_length"] = width
        return keys

"""Clover: Qwen3.5's mixture of experts, with plain RoPE, and with or without the shared expert."""

from dataclasses import replace

from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen35moe import Qwen35Moe


class CloverMoe(Qwen35Moe):
    name = "clover_moe"
    rope_sections = ()

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(Metadata({f"{self.name}.feed_forward_length": 1, **metadata}))  # no layer is dense
        self.routing = replace(self.routing, normalize=True)
        if not metadata.integer(f"{self.name}.expert_shared_count"):
            self._shared_width = 0

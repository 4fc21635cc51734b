"""llama-embed-nemotron: Llama as an encoder, for embeddings."""

from typing import Any

from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.llama import Llama


class LlamaEmbed(Llama):
    name = "llama-embed"
    hf_classes = ("LlamaBidirectionalModel",)
    generates = False

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {"attention.causal": False}

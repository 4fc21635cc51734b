"""EmbeddingGemma: Gemma 3 as an encoder, whose windows reach both ways."""

from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.layers.encoder import both_ways
from pyllama.core.spec import AttentionConfig
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gemma3 import Gemma3


class GemmaEmbedding(Gemma3):
    name = "gemma-embedding"
    hf_classes = ("Gemma3TextModel",)
    generates = False
    layers_of_27b = None

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.causal = False

    def attention(self, layer: int) -> AttentionConfig | None:
        return (own := super().attention(layer)) and both_ways(own)

    @classmethod
    def for_config(cls, config: Metadata) -> type[Architecture]:
        return cls if config.get("use_bidirectional_attention") else Gemma3

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        causal = Metadata({**config, "use_bidirectional_attention": False})
        return super().keys_from_hf(causal) | {"attention.causal": False}

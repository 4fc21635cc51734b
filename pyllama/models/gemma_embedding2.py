"""EmbeddingGemma 2, for text: Gemma 4 as an encoder, whose windows reach both ways and whose output is projected."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import both_ways
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gemma4 import Gemma4


class GemmaEmbedding2(Gemma4):
    name = "gemma-embedding2"
    hf_classes = ("EmbeddingGemma2Model", "EmbeddingGemma2TextModel")
    hf_defaults: ClassVar = {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "max_position_embeddings": 262144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 512,
        "embedding_dim": 768,
        "rope_theta": 1e6,
    }
    generates = layers_stand_alone = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.causal = False
        self.n_embd_out = metadata.integer(f"{self.name}.embedding_length_out", 0) or self.hparams.n_embd

    def attention(self, layer: int) -> AttentionConfig:
        return both_ways(super().attention(layer))

    def model_weights(self) -> Weights:
        weights = super().model_weights()
        weights.pop("per_layer_token_embd", None)
        return weights | {"output": Matrix(self.n_embd_out, self.hparams.n_embd, hf="embedding_projection")}

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.linear(super().final_norm(g, w, x), w.output)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """Its sliding_window is the reach on each side. attention_k_eq_v gives the other layers their own heads."""
        keys = super().keys_from_hf(Metadata({**config, "attention_k_eq_v": True}))
        return keys | {
            "attention.sliding_window": 2 * keys["attention.sliding_window"],
            "attention.causal": False,
            "embedding_length_out": config.count("embedding_dim"),
        }

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        return name and name.removeprefix("ple.").replace(".ple_block.", ".")

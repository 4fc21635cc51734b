"""EuroBERT and jina-embeddings-v5-text-nano: the Llama block as an encoder, for embeddings."""

from typing import Any, ClassVar

from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class EuroBert(Transformer):
    name = "eurobert"
    hf_classes = ("EuroBertModel", "EuroBertForMaskedLM")
    hf_ignored = (*Transformer.hf_ignored, "lm_head.weight", "lm_head.bias")
    hf_defaults: ClassVar = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    rope_style = "halves"
    generates = False

    def model_weights(self) -> Weights:
        return {name: weight for name, weight in super().model_weights().items() if name != "output"}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {"attention.causal": False}
